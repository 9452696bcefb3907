"""The keys of `privacy.attestation`."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from splitfl.job.section import Section, Whole, listed


def _measurement(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[0-9a-fA-F]{96}", value.strip()):
        raise ValueError("should be 96 hexadecimal digits, in quotes")
    return value.strip().lower()


def _measurements(value: Any) -> Any:
    found = listed(value)
    if not (found and isinstance(found, list)):
        raise ValueError("should list a measurement; splitfl attest HOST:PORT shows a provider's")
    return found


Measurement = Annotated[str, BeforeValidator(_measurement)]
Level = Annotated[Whole, Field(le=255)]
TdxStatus = Literal[
    "UpToDate",
    "SWHardeningNeeded",
    "ConfigurationNeeded",
    "ConfigurationAndSWHardeningNeeded",
    "OutOfDate",
    "OutOfDateConfigurationNeeded",
]


class AmdFirmware(Section):
    """The lowest security patch levels. None: as AMD's bulletins ask of the provider's processor."""

    snp: Level | None = None
    microcode: Level | None = None


class IntelFirmware(Section):
    statuses: Annotated[list[TdxStatus], Field(min_length=1), BeforeValidator(listed)] = Field(default=["UpToDate"])
    # Intel numbers its assessments, and the provider chooses which to send.
    evaluation: Whole = 17


class MinFirmware(Section):
    """Each generation of AMD's counts its levels anew, so a level for one says nothing of another."""

    milan: AmdFirmware = AmdFirmware()
    genoa: AmdFirmware = AmdFirmware()
    turin: AmdFirmware = AmdFirmware()
    tdx: IntelFirmware = IntelFirmware()


class Requirements(Section):
    """What a provider's machine must show, whatever it runs."""

    # A file of certificates that are trusted in place of AMD's and Intel's roots.
    root: str | None = None
    min_firmware: MinFirmware = MinFirmware()
    # Whether SEV-SNP evidence must come with AMD's revocation list.
    require_crl: bool = True


class Attestation(Requirements):
    measurements: Annotated[list[Measurement], BeforeValidator(_measurements)]
