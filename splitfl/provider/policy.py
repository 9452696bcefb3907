"""What a provider allows: its tenants, their models and limits, its devices, and where jobs run."""

import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, get_args

import psutil
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, JsonValue, ValidationError, model_validator

from splitfl.core.errors import InputError
from splitfl.job import yaml_text
from splitfl.job.schema import AnyCase, Count, OwnerName, PartyConfig, Positive, Section, Timeouts
from splitfl.launch.child import MAX_RESTARTS
from splitfl.transport.provider_client import ANY_MODEL
from splitfl.transport.route import HOST_NAME

# Without TLS there is one tenant: whoever can reach the port, on this machine.
LOCAL_TENANT = "local"
Engine = Literal["torch", "mindspore", "tensorflow"]
_OWN_POD_FIELDS = {"containers", "volumes", "securityContext", "restartPolicy", "automountServiceAccountToken"}
# By the type of pydantic's error.
_WORDING = {
    "extra_forbidden": "is no key of a policy",
    "model_type": "should hold keys and values",
    "dict_type": "should hold keys and values",
    "list_type": "should be a list, in square brackets",
    "too_short": "should not be empty",
    "byte_size": "should be a size such as 8GiB",
    "byte_size_unit": "should be a size such as 8GiB",
}
_LEAST_GPU_MEMORY = 1 << 20


def _as_mapping(value: Any) -> Any:
    """A list of names stands for those names with nothing set."""
    value = [value] if isinstance(value, str) else value
    return dict.fromkeys(value) if isinstance(value, list) and all(isinstance(one, str) for one in value) else value


def _device(value: str) -> str:
    if value != "cpu" and not (value.startswith("gpu:") and value[4:].isdecimal()):
        raise ValueError("should be cpu, or gpu:NUMBER")
    return value


def _host_name(value: str) -> str:
    if not re.fullmatch(HOST_NAME, value):
        raise ValueError("should be a full host name without a port, such as provider.example")
    return value


def _backbone_settings(value: dict[str, Any]) -> dict[str, Any]:
    if odd := value.keys() - {"engine", "precision", "recompute", "reduce", "threads", "max_cut_bytes"}:
        raise ValueError(f"cannot set {min(odd)}")
    PartyConfig.model_validate(value)
    return value


def _within_volume(value: str) -> str:
    if PurePosixPath(value).is_absolute() or ".." in PurePosixPath(value).parts:
        raise ValueError("should be a path from the volume's root, such as provider, or . for the root itself")
    return value


def _pod_fields(value: dict[str, Any]) -> dict[str, Any]:
    if odd := value.keys() & _OWN_POD_FIELDS:
        raise ValueError(f"cannot set {min(odd)}, which the service sets")
    return value


# By the name that a job gives: where its files are, if that is not the name itself. NAME@REVISION pins a hub's model.
Models = Annotated[dict[str, str | None], BeforeValidator(_as_mapping)]


class Limits(Section):
    """Jobs that run at once, their memory together, and the disk of all that are kept. None: no limit."""

    jobs: Count | None = None
    memory: ByteSize | None = None
    disk: ByteSize | None = None


class Tenant(Limits):
    """What is left at None is as for all tenants."""

    models: Models | None = None
    export: bool | None = None


class Runner(Section):
    kind: Annotated[Literal["local", "torchrun", "kubernetes"], AnyCase] = "local"
    # Under torchrun, for each backbone.
    ranks: Count = 1
    # For Kubernetes. The claim is of the volume that holds the service's --out.
    image: str | None = None
    claim: str | None = None
    namespace: str = "default"
    # Where --out lies in that volume. By default, where it lies under its mount point.
    sub_path: Annotated[str, AfterValidator(_within_volume)] | None = None
    # Its keys become variables in each pod, such as HF_TOKEN.
    secret: str | None = None
    # More fields of each pod's spec, such as nodeSelector.
    pod: Annotated[dict[str, JsonValue], AfterValidator(_pod_fields)] = {}

    @model_validator(mode="after")
    def _check(self) -> "Runner":
        if self.kind == "kubernetes" and not (self.image and self.claim):
            raise ValueError("kubernetes needs an image and a claim")
        if (self.image or self.claim) and "kind" not in self.model_fields_set:
            raise ValueError("has an image or a claim, which only Kubernetes uses; add kind: kubernetes")
        if self.ranks > 1 and self.kind != "torchrun":
            raise ValueError("several ranks need the kind torchrun")
        return self


class Policy(Section):
    tenants: Annotated[dict[Annotated[OwnerName, AnyCase], Tenant | None], BeforeValidator(_as_mapping)] = {}
    # The names by which tenants reach the service, for an ingress that routes by them.
    host_names: list[Annotated[str, AnyCase, AfterValidator(_host_name)]] = []
    models: Models = {}
    # Whether a job may train a built-in model from random weights.
    from_scratch: bool = True
    # The factories of own models that may be imported, and the memory that a job of each is given.
    code: dict[str, ByteSize] = {}
    export: bool = True
    devices: Annotated[list[Annotated[str, AnyCase, AfterValidator(_device)]], Field(min_length=1)] = ["cpu"]
    # Of every GPU, or by device. By default, the service asks this machine's.
    gpu_memory: ByteSize | dict[str, ByteSize] | None = None
    # Those that can use the devices.
    engines: Annotated[list[Annotated[Engine, AnyCase]], Field(min_length=1)] | None = None
    limits: Limits = Limits()
    backbone: Annotated[dict[str, JsonValue], AfterValidator(_backbone_settings)] = {}
    runner: Runner = Runner()
    timeouts: Timeouts = Timeouts()
    # A job's processes are ended once no owner has been linked to them for this many seconds.
    idle_seconds: Positive = 30.0
    max_restarts: Count = MAX_RESTARTS

    @model_validator(mode="after")
    def _check(self) -> "Policy":
        if self.gpus and self.runner.kind == "kubernetes" and not self.gpu_memory:
            raise ValueError("gpu_memory: the service cannot see a cluster's GPUs, so give one's memory, such as 80GiB")
        if isinstance(self.gpu_memory, dict) and self.gpu_memory.keys() != {f"gpu:{gpu}" for gpu in self.gpus}:
            raise ValueError("gpu_memory: should be one size, or a size for each GPU in devices")
        if self.gpu_memory and not self.gpus:
            raise ValueError("gpu_memory: devices lists no GPU; add one, as in devices: [gpu:0]")
        if self.gpu_memory and min(map(self.memory_of, self.gpus)) < _LEAST_GPU_MEMORY:
            raise ValueError("gpu_memory: should have a unit, as in 80GiB")
        if self.runner.kind == "torchrun" and self.allowed_engines != ["torch"]:
            raise ValueError("engines: torchrun runs only torch")
        forced = str(self.backbone.get("engine", "")).lower()
        if forced and forced not in self.allowed_engines and self.runner.kind != "torchrun":
            raise ValueError(f"backbone.engine: set it to {self.allowed_engines[0]}, or list {forced} in engines")
        return self

    def tenant(self, name: str) -> Tenant:
        own = self.tenants.get(name) or Tenant()
        shared = {"models": self.models, "export": self.export}
        return own.model_copy(update={key: value for key, value in shared.items() if getattr(own, key) is None})

    @property
    def gpus(self) -> list[str]:
        return [device.removeprefix("gpu:") for device in dict.fromkeys(self.devices) if device != "cpu"]

    def memory_of(self, gpu: str) -> int:
        """Of one of `gpus`, once the service has started."""
        return self.gpu_memory[f"gpu:{gpu}"] if isinstance(self.gpu_memory, dict) else self.gpu_memory or 0

    @property
    def allowed_engines(self) -> list[str]:
        """The builds of MindSpore and TensorFlow that splitfl installs cannot use a GPU."""
        if self.engines:
            return list(dict.fromkeys(self.engines))
        return ["torch"] if self.gpus or self.runner.kind == "torchrun" else list(get_args(Engine))

    @property
    def overall(self) -> Limits:
        """By default, jobs on this machine have its memory."""
        is_here = self.runner.kind != "kubernetes" and not self.gpus
        memory = self.limits.memory or (psutil.virtual_memory().total if is_here else None)
        return self.limits.model_copy(update={"memory": memory})


def read(path: Path | None) -> Policy:
    """Without a file, it is for a trial on one machine."""
    try:
        return Policy.model_validate(_lowered(yaml_text.read(path) or {}) if path else {"models": ANY_MODEL})
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"])).removesuffix(".[key]")
        said = _WORDING.get(problem["type"], problem["msg"].removeprefix("Input "))
        if problem["type"] == "value_error":
            said = str(problem["ctx"]["error"])
        if problem["loc"][:1] == ("gpu_memory",):
            key, said = "gpu_memory", "should be a size such as 80GiB, or a size for each GPU in devices"
        where = f"{path}: {key:.200}" if key else path
        raise InputError(f"{where}: {said}; docs/provider.md lists the keys") from None


def _lowered(tree: Any) -> Any:
    """Keys may be in any letter case, but for the names of models and of code, and Kubernetes' own."""
    if not isinstance(tree, dict):
        return tree
    kept = ("models", "code", "pod")
    return {key.lower(): value if key.lower() in kept else _lowered(value) for key, value in tree.items()}
