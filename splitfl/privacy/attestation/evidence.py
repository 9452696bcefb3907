"""What a provider sends an owner: the hardware's report, and all that is needed to check it offline."""

import hashlib
import json
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from splitfl.core.errors import InputError

MAX_BYTES = 2**20
REPORT_DATA_BYTES = 64

Technology = Literal["sev-snp", "tdx"]
# "unprotected links" is NVIDIA's Protected PCIe, in which the GPUs' traffic with each other is not encrypted.
GpuMode = Literal["confidential", "off", "devtools", "simulation", "unprotected links", "not ready"]


class Refused(InputError):
    """A provider's evidence does not show what the job asks for."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, ser_json_bytes="base64", val_json_bytes="base64")


class Gpu(Record):
    name: Annotated[str, Field(pattern=r"^[ -~]{1,96}$")]
    mode: GpuMode

    @property
    def confidential(self) -> bool:
        return self.mode == "confidential"

    def fault(self) -> str:
        return f"the provider's {self.name} is not in its confidential mode ({self.mode})"


class Event(Record):
    """An entry of dstack's log. A colon ends the name in what is hashed, so a name cannot hold one."""

    name: Annotated[str, Field(pattern=r"^[ -9;-~]{1,128}$")]
    payload: bytes


class Evidence(Record):
    technology: Technology
    report: bytes
    # SEV-SNP, in DER: the key that signed the report, AMD's signing key and AMD's root; the root's revocation list.
    certificates: Annotated[tuple[bytes, ...], Field(max_length=3)] = ()
    revocations: bytes = b""
    # TDX: Intel's certificates, revocation lists and firmware levels, as dcap-qvl's JSON.
    collateral: str = ""
    # TDX under dstack: what was measured into RTMR3.
    events: Annotated[tuple[Event, ...], Field(max_length=1024)] = ()
    gpus: Annotated[tuple[Gpu, ...], Field(max_length=64)] = ()

    def encode(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode()


def decode(data: bytes) -> Evidence:
    if len(data) > MAX_BYTES:
        raise untrusted("the provider's evidence is larger than 1 MiB, which no real report is")
    try:
        return Evidence.model_validate_json(data)
    except ValidationError:
        raise malformed() from None


def malformed() -> Refused:
    return Refused("the provider's evidence cannot be read; check that both sites run the same release of splitfl")


def untrusted(cause: str) -> Refused:
    """For a cause that no setting overrides."""
    return Refused(f"{cause}; send this provider nothing")


def bound(report_data: bytes, gpus: tuple[Gpu, ...]) -> bytes:
    """What the hardware signs. It covers the GPUs, so that nobody on the way can change them or leave them out."""
    if not gpus:
        return report_data
    state = json.dumps([[gpu.name, gpu.mode] for gpu in gpus]).encode()
    return hashlib.sha512(b"splitfl gpus\0" + report_data + state).digest()
