"""What a provider allows: its tenants, their models and limits, its devices, and where jobs run."""

from pathlib import Path
from typing import Annotated, Any, Literal

import psutil
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, JsonValue, ValidationError, model_validator

from splitfl.core.errors import InputError
from splitfl.job import yaml_text
from splitfl.job.schema import AnyCase, Count, OwnerName, PartyConfig, Positive, Section, Timeouts
from splitfl.launch.child import MAX_RESTARTS
from splitfl.transport.provider_client import ANY_MODEL

# Without TLS there is one tenant: whoever can reach the port, on this machine.
LOCAL_TENANT = "local"


def _as_mapping(value: Any) -> Any:
    """A list of names stands for those names with nothing set."""
    value = [value] if isinstance(value, str) else value
    return dict.fromkeys(value) if isinstance(value, list) and all(isinstance(one, str) for one in value) else value


def _device(value: str) -> str:
    if value != "cpu" and not (value.startswith("gpu:") and value[4:].isdecimal()):
        raise ValueError("should be cpu, or gpu:NUMBER")
    return value


def _backbone_settings(value: dict[str, Any]) -> dict[str, Any]:
    if odd := value.keys() - {"engine", "precision", "recompute", "reduce", "threads", "max_cut_bytes"}:
        raise ValueError(f"cannot set {min(odd)}")
    PartyConfig.model_validate(value)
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

    @model_validator(mode="after")
    def _check(self) -> "Runner":
        if self.kind == "kubernetes" and not (self.image and self.claim):
            raise ValueError("kubernetes needs an image and a claim")
        if self.ranks > 1 and self.kind != "torchrun":
            raise ValueError("several ranks need the kind torchrun")
        return self


class Policy(Section):
    tenants: Annotated[dict[Annotated[OwnerName, AnyCase], Tenant | None], BeforeValidator(_as_mapping)] = {}
    models: Models = {}
    # Whether a job may train a built-in model from random weights.
    from_scratch: bool = True
    # The factories of own models that may be imported, and the memory that a job of each is given.
    code: dict[str, ByteSize] = {}
    export: bool = True
    devices: Annotated[list[Annotated[str, AnyCase, AfterValidator(_device)]], Field(min_length=1)] = ["cpu"]
    limits: Limits = Limits()
    backbone: Annotated[dict[str, JsonValue], AfterValidator(_backbone_settings)] = {}
    runner: Runner = Runner()
    timeouts: Timeouts = Timeouts()
    # A job's processes are ended once no owner has been linked to them for this many seconds.
    idle_seconds: Positive = 30.0
    max_restarts: Count = MAX_RESTARTS

    def tenant(self, name: str) -> Tenant:
        own = self.tenants.get(name) or Tenant()
        shared = {"models": self.models, "export": self.export}
        return own.model_copy(update={key: value for key, value in shared.items() if getattr(own, key) is None})

    @property
    def gpus(self) -> list[str]:
        return [device.removeprefix("gpu:") for device in dict.fromkeys(self.devices) if device != "cpu"]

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
        key = ".".join(map(str, problem["loc"]))
        said = problem["ctx"]["error"] if problem["type"] == "value_error" else problem["msg"]
        if problem["type"] == "extra_forbidden":
            said = "is no key of a policy"
        raise InputError(f"{path}: {key:.200}: {said}; docs/provider.md lists the keys") from None


def _lowered(tree: Any) -> Any:
    """Keys may be in any letter case, but for the names of models and of code."""
    if not isinstance(tree, dict):
        return tree
    return {key.lower(): value if key.lower() in ("models", "code") else _lowered(value) for key, value in tree.items()}
