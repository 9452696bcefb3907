"""Where a guest gets its hardware's report: Linux's configfs-tsm, or dstack's agent."""

import json
import socket
import uuid
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from splitfl.core.errors import InputError, RunError
from splitfl.privacy.attestation.evidence import MAX_BYTES, Event, Technology

CONFIGFS = Path("/sys/kernel/config/tsm/report")
DSTACK_SOCKET = Path("/var/run/dstack.sock")

_TECHNOLOGIES: dict[str, Technology] = {"sev_guest": "sev-snp", "tdx_guest": "tdx"}
_TIMEOUT_SECONDS = 30


class NotConfidential(InputError):
    """This machine cannot give a report."""


@dataclass(frozen=True)
class RawReport:
    technology: Technology
    report: bytes
    # SEV-SNP: the certificates that the host supplies, if it does.
    certificate_table: bytes = b""
    events: tuple[Event, ...] = ()


def report(report_data: bytes) -> RawReport:
    if DSTACK_SOCKET.is_socket():
        return _from_dstack(report_data)
    if CONFIGFS.is_dir():
        return _from_configfs(report_data)
    raise _not_confidential()


def _not_confidential() -> NotConfidential:
    return NotConfidential(
        "the provider does not run in a confidential VM; start it in an AMD SEV-SNP or Intel TDX guest, "
        "where it can reach configfs-tsm or dstack's socket",
        public=True,
    )


def _from_configfs(report_data: bytes) -> RawReport:
    # Each request has an entry of its own, so that no other can replace its data.
    entry = CONFIGFS / f"splitfl-{uuid.uuid4().hex}"
    try:
        entry.mkdir()
    except OSError as error:
        raise NotConfidential(
            f"the provider cannot ask for a report in {CONFIGFS} ({error.strerror}); "
            "run it as root in an AMD SEV-SNP or Intel TDX guest",
            public=True,
        ) from None
    try:
        technology = _TECHNOLOGIES.get((entry / "provider").read_text().strip())
        if technology is None:
            raise _not_confidential()
        (entry / "inblob").write_bytes(report_data)
        signed = (entry / "outblob").read_bytes()
        table = (entry / "auxblob").read_bytes() if technology == "sev-snp" else b""
    except OSError as error:
        raise RunError(
            f"the provider's VM gave no report ({error.strerror}); check its host's quote service", public=True
        ) from None
    finally:
        with suppress(OSError):
            entry.rmdir()
    return RawReport(technology, signed, certificate_table=table)


class _Agent(HTTPConnection):
    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(_TIMEOUT_SECONDS)
        self.sock.connect(str(DSTACK_SOCKET))


def _from_dstack(report_data: bytes) -> RawReport:
    request = json.dumps({"report_data": report_data.hex()})
    try:
        with closing(_Agent("localhost")) as agent:
            agent.request("POST", "/GetQuote", request, {"Content-Type": "application/json"})
            answer = json.loads(agent.getresponse().read(MAX_BYTES))
        events = tuple(
            Event(name=event["event"], payload=bytes.fromhex(event["event_payload"]))
            for event in json.loads(answer["event_log"])
            if event["imr"] == 3
        )
        return RawReport("tdx", bytes.fromhex(answer["quote"]), events=events)
    except (OSError, HTTPException, ValueError, KeyError, TypeError):
        raise RunError(
            f"dstack's agent gave the provider no TDX quote; check that the container may write to {DSTACK_SOCKET}, "
            "and the host's quote service",
            public=True,
        ) from None
