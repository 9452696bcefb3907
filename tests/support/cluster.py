"""A real Kubernetes control plane on loopback, with RBAC on, and a stand-in for the kubelet that it lacks."""

import functools
import os
import secrets
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import urllib3
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from kubernetes import client, config, dynamic

from tests.support.jobs import ROOT
from tests.support.processes import Ports, Process, until

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kustomize")
NAMESPACE, ACCOUNT = "splitfl", "splitfl-provider"
MANIFESTS = ROOT / "deploy" / "kubernetes"


def rendered(name):
    return list(yaml.safe_load_all(subprocess.check_output(["kustomize", "build", MANIFESTS / name], text=True)))


class Cluster:
    """Its clients are the administrator's."""

    def __init__(self, folder, address, token):
        self._folder, self._address = folder, address
        self.admin_config = self._write_config("admin", token)
        self._connection = config.new_client_from_config(str(self.admin_config))
        self.core, self.batch = client.CoreV1Api(self._connection), client.BatchV1Api(self._connection)

    def is_ready(self):
        with suppress(client.ApiException, urllib3.exceptions.HTTPError):
            return self.core.read_namespace("default")

    def create(self, item, **options):
        kind = self._api.resources.get(api_version=item["apiVersion"], kind=item["kind"])
        return kind.create(item, namespace=NAMESPACE, field_validation="Strict", **options)

    def post(self, path, body):
        self._api.request("post", f"/api/v1/namespaces/{NAMESPACE}/{path}", body)

    @functools.cached_property
    def _api(self):
        return dynamic.DynamicClient(self._connection, cache_file=str(self._folder / "discovery.json"))

    def config_for(self, account):
        """A kubeconfig with a token of that ServiceAccount."""
        answer = self.core.create_namespaced_service_account_token(account, NAMESPACE, {"spec": {"audiences": []}})
        return self._write_config(account, answer.status.token)

    def jobs(self):
        return self.batch.list_namespaced_job(NAMESPACE).items

    def pods(self):
        """Those of tenants' jobs."""
        return self.core.list_namespaced_pod(NAMESPACE, label_selector="splitfl/task").items

    def set_status(self, pod, phase, state=None, **fields):
        """`state` is that of each container."""
        facts = {"image": "splitfl", "imageID": "", "ready": False, "restartCount": 0, "state": state}
        containers = [facts | {"name": container.name} for container in pod.spec.containers if state]
        status = {"phase": phase, "containerStatuses": containers} | fields
        self.core.patch_namespaced_pod_status(pod.metadata.name, NAMESPACE, {"status": status})

    def _write_config(self, user, token):
        server = {"server": f"https://{self._address}", "certificate-authority": str(self._folder / "apiserver.crt")}
        access = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "current-context": "test",
        }
        path = self._folder / f"{user}.kubeconfig"
        path.write_text(yaml.safe_dump(access))
        return path


@contextmanager
def running_cluster(folder):
    """With deploy/kubernetes/service applied."""
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}, as from conda-forge's etcd, kubernetes-server and kustomize")
    with ExitStack() as stack:
        ports = stack.enter_context(Ports())
        store, peers, address = f"http://{ports.take()}", f"http://{ports.take()}", ports.take()

        def start(program, options):
            flags = [f"--{key}={value}" for key, value in options.items()]
            process = Process(flags, folder, folder / f"{program}.log", command=[program])
            stack.callback(process.end)
            return process

        token, key = secrets.token_hex(16), folder / "accounts.key"
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        pem = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        key.write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*pem))
        start(
            "etcd",
            {
                "data-dir": folder / "etcd",
                "listen-client-urls": store,
                "advertise-client-urls": store,
                "listen-peer-urls": peers,
                "unsafe-no-fsync": "true",
            },
        )
        server = start(
            "kube-apiserver",
            {
                "etcd-servers": store,
                "bind-address": "127.0.0.1",
                "advertise-address": "127.0.0.1",
                "endpoint-reconciler-type": "none",
                "secure-port": address.partition(":")[2],
                "cert-dir": folder,
                "token-auth-file": folder / "tokens.csv",
                "authorization-mode": "RBAC",
                "service-account-issuer": "https://splitfl.test",
                "service-account-key-file": key,
                "service-account-signing-key-file": key,
                "service-cluster-ip-range": "10.0.0.0/24",
            },
        )

        def is_up(condition):
            assert server.popen.poll() is None, server.output
            return condition()

        until(lambda: is_up((folder / "apiserver.key").exists))
        cluster = Cluster(folder, address, token)
        until(lambda: is_up(cluster.is_ready))
        start(
            "kube-controller-manager",
            {
                "kubeconfig": cluster.admin_config,
                "controllers": "job,garbagecollector,serviceaccount,deployment,replicaset",
                "leader-elect": "false",
                "secure-port": 0,
            },
        )
        for item in rendered("service"):
            cluster.create(item)
        until(lambda: cluster.core.list_namespaced_service_account(NAMESPACE).items[1:])
        yield cluster


class Kubelet:
    """Runs the command of each new pod as a process, with the pod's variables, and reports how it ends."""

    def __init__(self, cluster, logs):
        self._cluster, self._logs, self._stop = cluster, logs, threading.Event()
        self._processes, self._terminated = {}, set()
        self.pods = []

    def __enter__(self):
        self._thread = threading.Thread(target=self._work)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()
        for process in self._processes.values():
            process.end()

    def _work(self):
        while not self._stop.wait(0.2):
            pods = {pod.metadata.name: pod for pod in self._cluster.pods()}
            for name in self._processes.keys() - pods.keys():
                self._processes[name].end()
            for pod in pods.values():
                with suppress(client.ApiException):  # It has been deleted meanwhile.
                    self._tend(pod)

    def _tend(self, pod):
        name, (container,) = pod.metadata.name, pod.spec.containers
        if name not in self._processes:
            self.pods.append(pod)
            binding = {"metadata": {"name": name}, "target": {"name": "node"}}
            self._cluster.post(f"pods/{name}/binding", binding)
            variables = {one.name: one.value for one in container.env} | {"HF_HOME": str(self._logs / "home")}
            log = self._logs / f"{name}.log"
            self._processes[name] = Process(container.command, ROOT, log, variables, command=[sys.executable, "-m"])
            self._cluster.set_status(pod, "Running", {"running": {}}, podIP="127.0.0.1")
        process = self._processes[name]
        status = process.popen.poll()
        if pod.metadata.deletion_timestamp and status is not None:
            self._cluster.core.delete_namespaced_pod(name, NAMESPACE, grace_period_seconds=0)
        elif pod.metadata.deletion_timestamp and name not in self._terminated:
            self._terminated.add(name)
            process.popen.terminate()
        elif status is not None and pod.status.phase == "Running":
            ended = {"exitCode": status % 256, "message": process.output[-2048:] if status else ""}
            self._cluster.set_status(pod, "Failed" if status else "Succeeded", {"terminated": ended})


def can_use(pod, folder):
    """Whether the pod's user owns all that is in that folder."""
    paths = [folder, *Path(folder).rglob("*")]
    return {os.lstat(path).st_uid for path in paths} == {pod.spec.security_context.run_as_user}
