"""Runs each start of a job as a Kubernetes Job, and follows its pod. `pods.py` says what is in that Job."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from splitfl.core.errors import InputError
from splitfl.provider.pods import Pods
from splitfl.provider.policy import Runner
from splitfl.provider.runners import RunnerError, Task

# By API group and resource. deploy/kubernetes/service/role.yaml grants just these.
PERMISSIONS = {("batch", "jobs"): ("create", "list", "delete"), ("", "pods"): ("list", "delete")}
_FIRST_PORT = 7401
_SERVICE_LABEL, _TASK_LABEL = "splitfl/service", "splitfl/task"
_POLL_SECONDS, _REQUEST_SECONDS = 1.0, 10
# After this long without a pod, the provider is told where to look.
_NO_POD_SECONDS = 30.0

# What a tenant is told of a pod that waits. Kubernetes' own words name images, secrets and nodes.
_NO_POD = "the provider's cluster has not created its pod yet"
_NO_NODE = "the provider's cluster has no node with room for it"
_STARTING = "its pod is starting"
_NO_IMAGE = "the provider's cluster cannot pull its image; tell the provider"
_NO_CONTAINER = "the provider's cluster cannot start its pod; tell the provider"
# By the reason for which a container waits.
_WAITING = {"ContainerCreating": _STARTING, "PodInitializing": _STARTING} | dict.fromkeys(
    ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "ImageInspectError"), _NO_IMAGE
)

log = logging.getLogger(__name__)


class KubernetesRunner:
    def __init__(self, out: Path, settings: Runner, has_gpus: bool) -> None:
        self._api, self._pods = _Api(settings.namespace), Pods(out, settings, has_gpus)
        self._service = _digest(f"{settings.claim} {out}")
        self._api.check_permissions()
        if settings.pod:
            self._api.check_pod_fields(settings.pod)
        # Pods outlive the service that has started them.
        selector = f"{_SERVICE_LABEL}={self._service}"
        for job in self._api.jobs(selector):
            self._api.delete_job(job.metadata.name)
        self._api.kill_pods(selector)

    def addresses(self, count: int, stack: ExitStack) -> list[str]:
        return [f"0.0.0.0:{_FIRST_PORT + number}" for number in range(count)]

    def start(self, task: Task) -> "_Job":
        name = f"splitfl-{_digest(task.label)}"
        self._api.create_job(self._pods.prepare(task, name, {_SERVICE_LABEL: self._service, _TASK_LABEL: name}))
        return _Job(self._api, name, task.log)


class _Job:
    def __init__(self, api: "_Api", name: str, log_file: Path) -> None:
        self._api, self._name, self._selector, self._log_file = api, name, f"{_TASK_LABEL}={name}", log_file
        self._host: str | None = None
        self._status: int | None = None
        self._obstacle: str | None = _STARTING
        self._created, self._polled = time.monotonic(), 0.0
        self._seen = self._stopped = self._is_out_of_memory = False

    def host(self) -> str | None:
        return self._host

    def status(self) -> int | None:
        if self._status is None and time.monotonic() - self._polled > _POLL_SECONDS:
            self._polled = time.monotonic()
            if pods := self._api.pods(self._selector):
                self._read(pods[0].status)
            else:
                self._read_absence()
        return self._status

    def obstacle(self) -> str | None:
        return self._obstacle

    def exceeds(self, memory: int) -> bool:
        return self._is_out_of_memory

    def stop(self) -> None:
        self._api.delete_job(self._name)
        self._stopped = True

    def kill(self) -> None:
        self._api.delete_job(self._name)
        self._api.kill_pods(self._selector)

    def _read_absence(self) -> None:
        """A pod that is not there has been deleted, or is still to come."""
        jobs = [] if self._seen else self._api.jobs(self._selector)
        if not jobs or jobs[0].status.failed:
            self._status = 0 if self._stopped else 1
        elif time.monotonic() - self._created > _NO_POD_SECONDS:
            self._wait_for(_NO_POD, f"it has no pod; kubectl describe job {self._name} says why")

    def _read(self, pod: Any) -> None:
        self._seen = True
        states = [container.state for container in pod.container_statuses or ()]
        failed = [state.terminated for state in states if state.terminated and state.terminated.exit_code]
        if failed or pod.phase == "Failed":
            self._status = failed[0].exit_code if failed else 1
            self._is_out_of_memory = any(one.reason == "OOMKilled" for one in failed)
            self._keep([pod.message, *(one.message for one in failed)])
        elif pod.phase == "Succeeded":
            self._status = 0
        elif pod.phase == "Pending":
            self._wait_for(*_why_pending(pod))
        elif pod.pod_ip:
            self._host = f"[{pod.pod_ip}]" if ":" in pod.pod_ip else pod.pod_ip
            self._obstacle = None

    def _wait_for(self, obstacle: str, cause: str) -> None:
        if obstacle not in (self._obstacle, _STARTING):
            log.warning("The Kubernetes Job %s waits: %s", self._name, cause)
        self._obstacle = obstacle

    def _keep(self, last_words: list[str | None]) -> None:
        """The pod is about to be deleted, and its log with it."""
        with suppress(OSError), open(self._log_file, "a", encoding="utf-8", opener=_not_following) as file:
            for text in filter(None, last_words):
                print(text.rstrip(), file=file)


def _not_following(path: str, flags: int) -> int:
    """A pod can write to its job's folder."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)


def _why_pending(pod: Any) -> tuple[str, str]:
    """For the tenant, and for the provider."""
    for condition in pod.conditions or ():
        if condition.type == "PodScheduled" and condition.status == "False":
            return _NO_NODE, f"{condition.reason}: {condition.message}"
    for container in pod.container_statuses or ():
        waiting = container.state.waiting
        if waiting and waiting.reason:
            return _WAITING.get(waiting.reason, _NO_CONTAINER), f"{waiting.reason}: {waiting.message}"
    return _STARTING, ""


class _Api:
    """The requests that the runner makes, all in one namespace."""

    def __init__(self, namespace: str) -> None:
        try:
            from kubernetes import client, config
        except ImportError:
            raise InputError(
                "runner.kind: kubernetes is not installed; run: pip install 'splitfl[kubernetes]'"
            ) from None
        access = client.Configuration()
        try:
            config.load_kube_config(os.environ.get("KUBECONFIG"), client_configuration=access)
        except config.ConfigException as error:
            try:
                config.load_incluster_config(access)
            except config.ConfigException:
                raise InputError(
                    f"runner.kind is kubernetes, but no cluster is configured ({error!s:.200});"
                    " run the service in a pod, or set KUBECONFIG"
                ) from None
            access.proxy = None  # A pod's https_proxy is for the hub, and cannot reach the cluster's own addresses.
        connection = client.ApiClient(access)
        self._batch, self._core = client.BatchV1Api(connection), client.CoreV1Api(connection)
        self._authorization, self._namespace = client.AuthorizationV1Api(connection), namespace

    def check_permissions(self) -> None:
        missing = [
            f"{verb} {resource}"
            for (group, resource), verbs in PERMISSIONS.items()
            for verb in verbs
            if not self._may({"group": group, "resource": resource, "verb": verb, "namespace": self._namespace})
        ]
        if missing:
            raise InputError(
                f"runner.namespace: the service may not {', '.join(missing)} in {self._namespace};"
                " bind it to the Role in deploy/kubernetes/service/role.yaml"
            )

    def check_pod_fields(self, fields: dict[str, Any]) -> None:
        pod = fields | {"restartPolicy": "Never", "containers": [{"name": "trial", "image": "trial"}]}
        job = {"metadata": {"generateName": "splitfl-"}, "spec": {"template": {"spec": pod}}}
        try:
            self.create_job(job, dry_run="All")
        except RunnerError as error:
            raise InputError(f"runner.pod: {error}") from None
        except ValidationError as error:  # Later releases of the client check a request themselves.
            field = error.errors()[0]["loc"][4]
            raise InputError(
                f"runner.pod.{field}: should be a field of a pod's spec, as Kubernetes writes it"
            ) from None

    def create_job(self, job: dict[str, Any], **options: str) -> None:
        with _asking():
            self._batch.create_namespaced_job(
                self._namespace, job, field_validation="Strict", _request_timeout=_REQUEST_SECONDS, **options
            )

    def jobs(self, selector: str) -> list[Any]:
        return self._list(self._batch.list_namespaced_job, selector)

    def pods(self, selector: str) -> list[Any]:
        return self._list(self._core.list_namespaced_pod, selector)

    def delete_job(self, name: str) -> None:
        """Its pod is sent SIGTERM, and has time to save."""
        self._delete(self._batch.delete_namespaced_job, name, propagation_policy="Background")

    def kill_pods(self, selector: str) -> None:
        for pod in self.pods(selector):
            self._delete(self._core.delete_namespaced_pod, pod.metadata.name, grace_period_seconds=0)

    def _may(self, attributes: dict[str, str]) -> bool:
        review = {"spec": {"resourceAttributes": attributes}}
        with _asking():
            answer = self._authorization.create_self_subject_access_review(review, _request_timeout=_REQUEST_SECONDS)
        return bool(answer.status.allowed)

    def _list(self, request: Any, selector: str) -> list[Any]:
        with _asking():
            return request(self._namespace, label_selector=selector, _request_timeout=_REQUEST_SECONDS).items

    def _delete(self, request: Any, name: str, **options: Any) -> None:
        with _asking(unless_gone=True):
            request(name, self._namespace, _request_timeout=_REQUEST_SECONDS, **options)


@contextmanager
def _asking(unless_gone: bool = False) -> Iterator[None]:
    from kubernetes.client import ApiException
    from urllib3.exceptions import HTTPError

    try:
        yield
    except ApiException as error:
        if unless_gone and error.status == HTTPStatus.NOT_FOUND:
            return
        cause = error.reason
        with suppress(ValueError, TypeError, KeyError):
            cause = json.loads(error.body)["message"]
        raise RunnerError(
            f"Kubernetes refuses: {cause!s:.600}", public="the provider's cluster refuses it; tell the provider"
        ) from None
    except HTTPError as error:
        raise RunnerError(
            f"Kubernetes does not answer: {error!s:.600}", public="the provider's cluster does not answer"
        ) from None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]
