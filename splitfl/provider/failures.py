"""Why a job's backbones have ended: what they report to the service, and what it does and tells the tenant."""

from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from splitfl.core import hub
from splitfl.core.errors import InputError, PeerError, SplitflError

HUB_OUTAGE = "the provider cannot reach the Hugging Face Hub, and keeps trying"
_MAX_TEXT, _MAX_BYTES = 800, 1 << 14


class Report(BaseModel, frozen=True):
    """Of the error that ends one backbone. It holds only what the tenant may read."""

    public_text: str
    is_a_peers: bool
    is_hub_outage: bool


class Action(Enum):
    # The cause passes by itself, and is no fault of the job.
    WAIT = auto()
    RESTART = auto()
    FAIL = auto()


class Verdict(NamedTuple):
    action: Action
    reason: str


def write_report(path: Path, error: SplitflError) -> None:
    text = error.for_peers("")[:_MAX_TEXT].encode(errors="backslashreplace").decode()
    report = Report(
        public_text=text, is_a_peers=isinstance(error, PeerError), is_hub_outage=isinstance(error, hub.Outage)
    )
    with suppress(OSError):  # On a full disk, the service goes by the exit status.
        path.write_text(report.model_dump_json(), encoding="utf-8")


def read_reports(paths: Sequence[Path]) -> list[Report]:
    """A backbone that has crashed leaves none."""
    found = []
    for path in paths:
        with suppress(OSError, ValueError), path.open("rb") as file:
            found.append(Report.model_validate_json(file.read(_MAX_BYTES)))
    return found


def verdict(status: int, reports: Sequence[Report], log_advice: str) -> Verdict:
    """On backbones that have ended with that nonzero `status`. `log_advice` says how the tenant learns the cause."""
    if any(report.is_hub_outage for report in reports):
        return Verdict(Action.WAIT, HUB_OUTAGE)
    # Such an error, as when the GPU is out of memory, has ended the owner's processes and would only come again.
    for report in reports:
        if report.public_text and not report.is_a_peers:
            return Verdict(Action.FAIL, report.public_text)
    if status != InputError.status:
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        return Verdict(Action.RESTART, f"its backbone {how}")
    if reports and all(report.is_a_peers for report in reports):
        return Verdict(Action.FAIL, reports[0].public_text)
    advice = f"check the job with splitfl simulate, and if it runs there, {log_advice}"
    return Verdict(Action.FAIL, f"its backbone cannot run it; {advice}")
