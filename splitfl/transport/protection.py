"""How a link to another process is protected, and what a run's attested provider has shown."""

import hashlib
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from splitfl.core import files
from splitfl.job.names import PROVIDER
from splitfl.job.schema import Config
from splitfl.job.topology import Topology
from splitfl.privacy.attestation.evidence import Technology
from splitfl.privacy.attestation.report import Report
from splitfl.transport.security import is_loopback

PLAINTEXT, LOOPBACK, TLS, ATTESTED = "plaintext", "loopback", "tls", "attested"
# In a run's folder. It has a file for each machine that differs, so no two processes add to one file.
ATTESTATIONS = "attestations"


class Attested(BaseModel, frozen=True):
    technology: Technology
    measurement: str
    # False if the job has named a root of its own.
    vendor_root: bool
    firmware: str
    gpus: tuple[str, ...]


def protection_of(config: Config, topology: Topology, name: str, peer: str) -> str:
    """As the process `name` sees it. `LOOPBACK` is plaintext that stays on this machine."""
    if config.provider and topology.site_of(peer) == PROVIDER:
        if config.privacy.attestation:
            return ATTESTED
        is_encrypted, address = bool(config.provider.kit), config.provider.address
    else:
        is_encrypted = bool(config.node(name).tls)
        address = config.address(peer) if peer in topology.dialled_by(name) else config.bound_address(name)
    if is_encrypted:
        return TLS
    return LOOPBACK if is_loopback(address) else PLAINTEXT


def record_attestation(run: Path, report: Report) -> None:
    """A run's folder may be read-only."""
    text = Attested(
        technology=report.technology,
        measurement=report.measurement,
        vendor_root=report.vendor_root,
        firmware=report.firmware,
        gpus=tuple(gpu.name for gpu in report.gpus),
    ).model_dump_json(indent=2)
    path = run / ATTESTATIONS / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.json"
    with suppress(OSError):
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            files.replace_text(path, text + "\n")


def attestations(run: Path) -> list[Attested]:
    """Each that has differed, at any connection that was made from this folder."""
    found = []
    for path in sorted((run / ATTESTATIONS).glob("*.json")):
        with suppress(OSError, ValueError):
            found.append(Attested.model_validate_json(path.read_bytes()))
    return found
