"""The Kubernetes runner and the manifests, against a real API server, under the shipped Role and namespace."""

import json
import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from kubernetes import client

import splitfl
from splitfl.core.errors import PeerError
from splitfl.provider import policy, service
from splitfl.provider.kubernetes import PERMISSIONS, KubernetesRunner
from tests.planning.test_plan import LLAMA_8B
from tests.support.cluster import ACCOUNT, MANIFESTS, NAMESPACE, Kubelet, can_use, rendered, running_cluster
from tests.support.hub import on
from tests.support.jobs import Run, train
from tests.support.middleboxes import ConnectProxy, clear_proxy_variables
from tests.support.own import own_job
from tests.support.processes import until
from tests.support.service import OUT_OF_MEMORY, Provider, state, submit

pytestmark = pytest.mark.slow

SHIPPED = policy.read(MANIFESTS / "service" / "policy.yaml").runner.model_dump(exclude_unset=True)
# A test's folder stands for the volume, which is not mounted.
RUNNER = SHIPPED | {"sub_path": "provider"}
SITES = sorted({path.parent.name for path in MANIFESTS.glob("*/kustomization.yaml")} - {"common"})


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def cluster(control_plane, monkeypatch, ports):
    monkeypatch.setenv("KUBECONFIG", str(control_plane.config_for(ACCOUNT)))
    monkeypatch.setattr(KubernetesRunner, "addresses", lambda _, count, __: [ports.take() for _ in range(count)])
    monkeypatch.setattr("splitfl.provider.kubernetes._POLL_SECONDS", 0.1)
    monkeypatch.setattr("splitfl.provider.dispatcher._RETRY_SECONDS", 0.1)
    yield control_plane
    until(lambda: not control_plane.jobs() and not control_plane.pods())


def pod_of(cluster, tenant, besides=None):
    """Asks for the tenant's job until it has one."""

    def found():
        state(tenant)
        return [pod for pod in cluster.pods() if pod.metadata.name != (besides and besides.metadata.name)]

    (pod,) = until(found)
    return pod


def test_a_job_trains_in_a_pod_and_gets_its_solo_result(cluster, job, tmp_path, ports):
    with Kubelet(cluster, tmp_path), Provider(tmp_path, ports, runner=RUNNER).running() as provider:
        run = provider.train("acme", job | on("torch"), tmp_path / "run")
        until(lambda: provider.client("acme").jobs()[0].state == "ended")
    assert run.losses == train(job | on("torch"), tmp_path / "solo").losses


def test_a_stopped_job_saves_before_its_pod_goes(cluster, job, tmp_path, ports):
    run, provider = Run(tmp_path / "run"), Provider(tmp_path, ports, runner=RUNNER)
    with ThreadPoolExecutor(1) as pool, Kubelet(cluster, tmp_path), provider.running():
        owner = pool.submit(provider.train, "acme", job | on("torch") | {"train.steps": 100_000}, run.path)
        until(lambda: run.losses)
        provider.client("acme", "job").stop()
        owner.result(60)
        until(lambda: provider.client("acme").jobs()[0].state == "stopped")
    assert (provider.out / f"jobs/acme/job/backbone/step-{len(run.losses):08}").is_dir()


def test_a_full_gpu_in_a_pod_ends_the_job_once_and_its_log_is_kept(cluster, tmp_path, ports):
    job = own_job(tmp_path, on("torch")) | {"model.family": "tests.support.service:out_of_memory"}
    provider = Provider(tmp_path, ports, runner=RUNNER, code={job["model.family"]: "1GiB"})
    with Kubelet(cluster, tmp_path) as kubelet, provider.running():
        with pytest.raises(PeerError, match=OUT_OF_MEMORY):
            provider.train("acme", job, tmp_path / "run")
        until(lambda: provider.client("acme").jobs()[0].state == "failed")
        assert provider.client("acme").jobs()[0].reason == OUT_OF_MEMORY and len(kubelet.pods) == 1
    assert "/private/place is full" in (provider.out / "jobs/acme/job/output.log").read_text()


def test_a_pod_owns_its_folders_and_sees_no_others_wherever_out_lies_in_the_volume(cluster, tmp_path, ports):
    volume = Path("/dev/shm")
    if not os.path.ismount(volume):
        pytest.skip("needs a mount at /dev/shm")
    with (
        tempfile.TemporaryDirectory(dir=volume) as folder,
        Provider(Path(folder), ports, runner=SHIPPED).running() as provider,
    ):
        pod = pod_of(cluster, submit(provider))
        mounts = [mount for mount in pod.spec.containers[0].volume_mounts if mount.name == "out"]
        seen = [provider.out / name for name in ("jobs/acme/one", "shared-weights", "hub-cache")]
        assert [volume / mount.sub_path for mount in mounts] == [Path(mount.mount_path) for mount in mounts] == seen
        (kit,) = seen[0].glob("start-*")
        assert can_use(pod, kit) and all(path.stat().st_uid == kit.stat().st_uid for path in seen)


def test_a_gpu_pod_asks_the_node_for_no_gpu_memory_and_has_the_token_and_the_cache(cluster, tmp_path, ports):
    (tmp_path / "large").mkdir()
    (tmp_path / "large" / "config.json").write_text(json.dumps(LLAMA_8B))
    rules = {"models": {"large": str(tmp_path / "large")}, "devices": ["gpu:0"], "gpu_memory": "400GiB"}
    runner = RUNNER | {"secret": "tokens", "pod": {"nodeSelector": {"pool": "H100"}}}
    with Provider(tmp_path, ports, runner=runner, **rules).running() as provider:
        tenant = submit(provider, settings={"model.pretrained": "large", "data.seq_length": 64})
        pod = pod_of(cluster, tenant)
        assert tenant.jobs()[0].memory > 100 << 30
    (container,) = pod.spec.containers
    assert 2 << 30 < int(container.resources.requests["memory"]) < 8 << 30
    assert container.resources.limits["nvidia.com/gpu"] == "1" and pod.spec.node_selector == {"pool": "H100"}
    assert "nvidia.com/gpu" in [toleration.key for toleration in pod.spec.tolerations]
    assert container.env_from[0].secret_ref.name == "tokens"
    assert {one.name: one.value for one in container.env}["HF_HUB_CACHE"] == str(provider.out / "hub-cache")


def test_a_pod_without_a_node_or_an_image_waits_with_the_reason_and_is_not_billed(cluster, tmp_path, ports, caplog):
    with Provider(tmp_path, ports, runner=RUNNER).running() as provider:
        tenant = submit(provider)
        pod = pod_of(cluster, tenant)
        unscheduled = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "0/3 nodes"}
        cluster.set_status(pod, "Pending", conditions=[unscheduled])
        until(lambda: state(tenant).reason == "the provider's cluster has no node with room for it")
        waiting = {"waiting": {"reason": "ImagePullBackOff", "message": "registry.private denies"}}
        cluster.set_status(pod, "Pending", waiting, conditions=[unscheduled | {"status": "True"}], podIP="127.0.0.1")
        until(lambda: state(tenant).reason == "the provider's cluster cannot pull its image; tell the provider")
        assert (state(tenant).state, state(tenant).seconds) == ("waiting", 0)
        assert "registry.private denies" in caplog.text
        cluster.set_status(pod, "Running", {"running": {}})
        assert tenant.await_start().state == "running"


def test_a_deleted_pod_is_replaced_and_one_past_its_memory_ends_the_job(cluster, tmp_path, ports):
    with Provider(tmp_path, ports, runner=RUNNER).running() as provider:
        tenant = submit(provider)
        first = pod_of(cluster, tenant)
        cluster.core.delete_namespaced_pod(first.metadata.name, NAMESPACE)
        second = pod_of(cluster, tenant, besides=first)
        cluster.set_status(second, "Failed", {"terminated": {"exitCode": 137, "reason": "OOMKilled"}})
        until(lambda: tenant.jobs()[0].state == "failed")
        assert "took more than twice" in tenant.jobs()[0].reason


def test_a_cluster_that_refuses_a_job_costs_no_restart_and_its_words_stay_with_the_provider(
    cluster, tmp_path, ports, caplog
):
    hard = {"hard": {"count/jobs.batch": "0"}}
    cluster.core.create_namespaced_resource_quota(NAMESPACE, {"metadata": {"name": "private"}, "spec": hard})
    cluster.core.patch_namespaced_resource_quota_status("private", NAMESPACE, {"status": hard | {"used": hard["hard"]}})
    with Provider(tmp_path, ports, runner=RUNNER, max_restarts=1).running() as provider:
        tenant = submit(provider)
        try:
            until(lambda: state(tenant) and caplog.text.count("exceeded quota: private") > 2)
            assert state(tenant).reason == "the provider's cluster refuses it; tell the provider"
        finally:
            cluster.core.delete_namespaced_resource_quota("private", NAMESPACE)
        assert pod_of(cluster, tenant).status.phase == "Pending"


@pytest.mark.parametrize("fields", [{"nodeSelecter": {"pool": "H100"}}, {"nodeSelector": {"pool": "no label"}}])
def test_a_mistake_in_the_pods_fields_stops_the_service_from_starting(cluster, tmp_path, ports, fields):
    with pytest.raises(splitfl.InputError, match=r"runner\.pod.*nodeSelect"):
        service.serve(ports.take(), tmp_path, policy.Policy(runner=RUNNER | {"pod": fields}), threading.Event())


def test_a_new_service_ends_the_pods_of_one_that_was_killed(cluster, tmp_path, ports, monkeypatch):
    provider = Provider(tmp_path, ports, runner=RUNNER)
    with monkeypatch.context() as killed:
        killed.setattr("splitfl.provider.dispatcher.Dispatcher.close", lambda _: None)
        with provider.running():
            left = pod_of(cluster, submit(provider))
    shutil.rmtree(provider.out / "jobs")
    assert [pod.metadata.name for pod in cluster.pods()] == [left.metadata.name]
    with provider.running():
        assert provider.client("acme").jobs() == [] and cluster.jobs() == []
        until(lambda: not cluster.pods())


@pytest.fixture
def in_a_pod(cluster, tmp_path, monkeypatch):
    access = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    server = access["clusters"][0]["cluster"]
    (tmp_path / "token").write_text(access["users"][0]["user"]["token"])
    monkeypatch.setattr("kubernetes.config.incluster_config.SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr("kubernetes.config.incluster_config.SERVICE_CERT_FILENAME", server["certificate-authority"])
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", server["server"].rpartition(":")[2])


def test_a_service_in_a_pod_uses_the_token_that_is_mounted_there(cluster, in_a_pod, tmp_path, ports):
    with Provider(tmp_path, ports, runner=RUNNER).running() as provider:
        assert pod_of(cluster, submit(provider)).status.phase == "Pending"


def test_a_service_in_a_pod_leaves_the_proxy_for_the_hub_out_of_its_way_to_the_cluster(in_a_pod, tmp_path, monkeypatch):
    clear_proxy_variables(monkeypatch)
    with ConnectProxy({}) as proxy:
        monkeypatch.setenv("https_proxy", f"http://{proxy.address}")
        KubernetesRunner(tmp_path, policy.Policy(runner=RUNNER).runner, has_gpus=False)
    assert proxy.asked == []


def test_a_service_without_the_role_names_what_it_lacks(cluster, tmp_path, ports, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.config_for("default")))
    with pytest.raises(splitfl.InputError, match=r"may not create jobs, list jobs, .* in splitfl; bind it to the Role"):
        service.serve(ports.take(), tmp_path, policy.Policy(runner=RUNNER), threading.Event())


def test_the_shipped_service_gets_its_pod_and_its_role_grants_only_what_the_runner_asks(cluster):
    (pod,) = until(lambda: cluster.core.list_namespaced_pod(NAMESPACE, label_selector="!splitfl/task").items)
    assert pod.spec.service_account_name == ACCOUNT
    objects = {item["kind"]: item for item in rendered("service")}
    granted = {(*rule["apiGroups"], *rule["resources"]): tuple(rule["verbs"]) for rule in objects["Role"]["rules"]}
    assert granted == PERMISSIONS
    shipped = SHIPPED["claim"], SHIPPED["namespace"], SHIPPED["image"]
    claim = objects["PersistentVolumeClaim"]["metadata"]
    assert shipped == (claim["name"], claim["namespace"], pod.spec.containers[0].image)


def test_the_namespace_refuses_a_pod_without_the_restricted_security_context(cluster):
    pod = {"metadata": {"name": "lax"}, "spec": {"containers": [{"name": "lax", "image": "splitfl"}]}}
    with pytest.raises(client.ApiException, match="violates PodSecurity"):
        cluster.core.create_namespaced_pod(NAMESPACE, pod, dry_run="All")


@pytest.mark.parametrize("site", [site for site in SITES if site != "service"])
def test_a_sites_manifests_pass_a_restricted_namespace_and_no_probe_ends_a_long_start(cluster, site):
    jobs = []
    for item in rendered(site):
        cluster.create(item, dry_run="All")
        if item["kind"] == "Job":
            jobs.append(item["spec"]["template"]["spec"])
    assert jobs
    for spec in jobs:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
        (container,) = cluster.create(pod, dry_run="All").spec.containers
        if container.livenessProbe and "backbone" not in container.args:  # Only an owner warms up or audits.
            assert container.startupProbe.periodSeconds * container.startupProbe.failureThreshold > 30 * 86_400
