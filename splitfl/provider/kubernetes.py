"""Runs each start of a job as a Kubernetes Job, whose one pod has a container for each backbone."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from splitfl.core.errors import InputError, RunError
from splitfl.provider.policy import Runner
from splitfl.provider.runners import Task

_FIRST_PORT = 7401
_SERVICE_LABEL, _TASK_LABEL = "splitfl/service", "splitfl/task"
_POLL_SECONDS, _REQUEST_SECONDS, _SAVE_SECONDS = 1.0, 10, 600


class KubernetesRunner:
    def __init__(self, out: Path, settings: Runner, has_gpus: bool) -> None:
        try:
            from kubernetes import client, config
        except ImportError:
            raise InputError(
                "runner.kind: kubernetes is not installed; run: pip install 'splitfl[kubernetes]'"
            ) from None
        try:
            config.load_config()
        except config.ConfigException as error:
            raise InputError(f"runner.kind is kubernetes, but no cluster is configured: {error}") from None
        self._out, self._settings, self._has_gpus = out, settings, has_gpus
        self._batch, self._core = client.BatchV1Api(), client.CoreV1Api()
        self._service = _digest(f"{settings.claim} {out}")
        # Pods outlive the service that has started them.
        self.delete(f"{_SERVICE_LABEL}={self._service}", at_once=True)

    def addresses(self, count: int, stack: ExitStack) -> list[str]:
        return [f"0.0.0.0:{_FIRST_PORT + number}" for number in range(count)]

    def start(self, task: Task) -> "_Job":
        name = f"splitfl-{_digest(task.label)}"
        labels = {_SERVICE_LABEL: self._service, _TASK_LABEL: name}
        # Of the service's volume, a job sees its own folder and the shared weights, and not the CA or another job.
        mounts = [
            {"name": "out", "mountPath": str(folder), "subPath": str(folder.relative_to(self._out))}
            for folder in (task.job_folder, task.shared_folder)
        ]
        # A container's own is 64 MB, which is too small for NCCL.
        mounts.append({"name": "shm", "mountPath": "/dev/shm"})
        memory = task.memory // len(task.commands)
        limits = {"memory": str(2 * memory)}
        if self._has_gpus:
            limits["nvidia.com/gpu"] = "1"
        containers = [
            {
                "name": f"backbone-{number}",
                "image": self._settings.image,
                "command": ["splitfl", *command],
                "resources": {"requests": {"memory": str(memory)}, "limits": limits},
                "volumeMounts": mounts,
                "securityContext": {"allowPrivilegeEscalation": False},
            }
            for number, command in enumerate(task.commands, 1)
        ]
        pod = {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": _SAVE_SECONDS,
            "containers": containers,
            "volumes": [
                {"name": "out", "persistentVolumeClaim": {"claimName": self._settings.claim}},
                {"name": "shm", "emptyDir": {"medium": "Memory"}},
            ],
        }
        # The service starts it again itself, and only when its owners still want it.
        spec = {"backoffLimit": 0, "template": {"metadata": {"labels": labels}, "spec": pod}}
        body = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "labels": labels}, "spec": spec}
        with _asking():
            self._batch.create_namespaced_job(self._settings.namespace, body, _request_timeout=_REQUEST_SECONDS)
        return _Job(self, f"{_TASK_LABEL}={name}")

    def pods(self, selector: str) -> list[Any]:
        with _asking():
            options = {"label_selector": selector, "_request_timeout": _REQUEST_SECONDS}
            return self._core.list_namespaced_pod(self._settings.namespace, **options).items

    def delete(self, selector: str, at_once: bool) -> None:
        """A pod is sent SIGTERM, and unless `at_once`, has time to save."""
        namespace = self._settings.namespace
        options = {"label_selector": selector, "_request_timeout": _REQUEST_SECONDS}
        with _asking():
            self._batch.delete_collection_namespaced_job(namespace, propagation_policy="Background", **options)
            if at_once:
                self._core.delete_collection_namespaced_pod(namespace, grace_period_seconds=0, **options)


class _Job:
    def __init__(self, runner: KubernetesRunner, selector: str) -> None:
        self._runner, self._selector = runner, selector
        self._host: str | None = None
        self._status: int | None = None
        self._polled, self._seen, self._stopped = 0.0, False, False

    def host(self) -> str | None:
        return self._host

    def status(self) -> int | None:
        if time.monotonic() - self._polled > _POLL_SECONDS:
            self._polled = time.monotonic()
            self._read(self._runner.pods(self._selector))
        return self._status

    def memory(self) -> int:
        return 0

    def stop(self) -> None:
        self._runner.delete(self._selector, at_once=False)
        self._stopped = True

    def kill(self) -> None:
        self._runner.delete(self._selector, at_once=True)

    def _read(self, pods: list[Any]) -> None:
        if not pods:
            if self._seen:
                self._status = 0 if self._stopped else 1
            return
        self._seen = True
        status = pods[0].status
        self._host = status.pod_ip and (f"[{status.pod_ip}]" if ":" in status.pod_ip else status.pod_ip)
        codes = [one.state.terminated.exit_code for one in status.container_statuses or () if one.state.terminated]
        self._status = next(filter(None, codes), {"Succeeded": 0, "Failed": 1}.get(status.phase))


@contextmanager
def _asking() -> Iterator[None]:
    from kubernetes.client import ApiException
    from urllib3.exceptions import HTTPError

    try:
        yield
    except (ApiException, HTTPError) as error:
        raise RunError(f"Kubernetes did not do as asked: {' '.join(str(error).split()):.600}") from None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]
