"""The Kubernetes Job for one start of a job. Its one pod has a container for each backbone."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

from splitfl.core.errors import InputError
from splitfl.provider.policy import Runner
from splitfl.provider.runners import Task, memory_limit

# In the service's --out: the downloads that all its pods share.
HUB_CACHE = "hub-cache"
# That of deploy/Dockerfile.
_IMAGE_USER = 10001
_USUAL_SECRET = "splitfl-hub"
_GPU = "nvidia.com/gpu"
_SAVE_SECONDS, _KEPT_SECONDS = 600, 3600


class Pods:
    def __init__(self, out: Path, settings: Runner, has_gpus: bool) -> None:
        self._out, self._settings, self._has_gpus = out, settings, has_gpus
        self._out_in_volume = _place_in_volume(out) if settings.sub_path is None else PurePosixPath(settings.sub_path)

    def prepare(self, task: Task, name: str, labels: dict[str, str]) -> dict[str, Any]:
        """Readies the task's folders, and returns its Job, which passes the Pod Security level `restricted`."""
        cache = self._out / HUB_CACHE
        cache.mkdir(exist_ok=True)
        # Of the service's volume, a job sees these alone, and not the CA or another job.
        folders = [task.job_folder, task.shared_folder, cache]
        user, group = _hand_over(task.folder, folders)
        pod: dict[str, Any] = {"enableServiceLinks": False, "terminationGracePeriodSeconds": _SAVE_SECONDS}
        if self._has_gpus:
            pod["tolerations"] = [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}]
        pod |= self._settings.pod
        pod |= {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            # Under an fsGroup, the kubelet would open the whole volume to that group, with the CA's key.
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": user,
                "runAsGroup": group,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [self._container(task, number, folders) for number in range(len(task.commands))],
            "volumes": [
                {"name": "out", "persistentVolumeClaim": {"claimName": self._settings.claim}},
                {"name": "shm", "emptyDir": {"medium": "Memory"}},
            ],
        }
        spec = {
            # The service starts it again itself, and only when its owners still want it.
            "backoffLimit": 0,
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": {"metadata": {"labels": labels}, "spec": pod},
        }
        return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "labels": labels}, "spec": spec}

    def _container(self, task: Task, number: int, folders: list[Path]) -> dict[str, Any]:
        mounts = [
            {"name": "out", "mountPath": str(one), "subPath": str(self._out_in_volume / one.relative_to(self._out))}
            for one in folders
        ]
        # A container's own is 64 MB, which is too small for NCCL.
        mounts.append({"name": "shm", "mountPath": "/dev/shm"})
        memory = task.memory // len(task.commands)
        limits = {"memory": str(memory_limit(memory))}
        if self._has_gpus:
            limits[_GPU] = "1"
        # The image's HF_HOME may lie above a mount, in a folder that the container runtime has made for root.
        variables = {"HF_HUB_CACHE": str(self._out / HUB_CACHE), "HF_HOME": "/tmp/huggingface"}
        secret = self._settings.secret
        return {
            "name": f"backbone-{number + 1}",
            "image": self._settings.image,
            "command": ["splitfl", *task.commands[number]],
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "envFrom": [{"secretRef": {"name": secret or _USUAL_SECRET, "optional": not secret}}],
            "resources": {"requests": {"memory": str(memory)}, "limits": limits},
            "volumeMounts": mounts,
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }


def _place_in_volume(out: Path) -> PurePosixPath:
    real = out.resolve()
    root = next(folder for folder in (real, *real.parents) if os.path.ismount(folder))
    if root == root.parent:
        raise InputError(
            f"--out {out} is on no mounted volume; put it on that of runner.claim, or set runner.sub_path to its path"
            " within that volume"
        )
    return PurePosixPath(real.relative_to(root))


def _hand_over(kit: Path, folders: list[Path]) -> tuple[int, int]:
    """Returns the user and the group that a pod runs as. Only its owner can read a kit, and no pod runs as root."""
    owner = kit.stat()
    if owner.st_uid:
        return owner.st_uid, owner.st_gid
    for folder in folders:
        for _, _, names, descriptor in os.fwalk(folder):
            for name in (".", *names):
                try:
                    os.chown(name, _IMAGE_USER, _IMAGE_USER, dir_fd=descriptor, follow_symlinks=False)
                except FileNotFoundError:  # It was the draft of a job that is running.
                    continue
    return _IMAGE_USER, _IMAGE_USER
