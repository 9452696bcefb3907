"""The provider's record of each job, in the job's own folder."""

import json
import logging
import secrets
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from google.protobuf.message import DecodeError
from pydantic import BaseModel

from splitfl.checkpoint import migrations
from splitfl.provider.admission import Needs
from splitfl.storage import files
from splitfl.wire import splitfl_pb2 as pb

_FILE = "job.json"
State = Literal["open", "ended", "stopped", "failed", "deleted"]

log = logging.getLogger(__name__)


class Job(BaseModel):
    format_version: Literal[2] = 2
    tenant: str
    name: str
    # The submission, in hexadecimal. It is admitted anew at each start, under the policy of that day.
    submission: str
    needs: Needs
    backbones: list[str]
    # The tenants of these names may take part, each as that owner.
    owners: list[str]
    # An open job runs whenever its owners ask for it.
    state: State = "open"
    reason: str = ""
    # It was training when this was written.
    has_a_place: bool = False
    seconds: float = 0.0
    bytes: int = 0

    @property
    def id(self) -> str:
        return f"{self.tenant}/{self.name}"

    def folder(self, out: Path) -> Path:
        return out / "jobs" / self.tenant / self.name

    def save(self, out: Path) -> None:
        files.make_folder(self.folder(out))
        files.replace_text(self.folder(out) / _FILE, self.model_dump_json(indent=2))

    def delete(self, out: Path) -> None:
        """All but what it has used."""
        files.make_folder(out / "deleted")
        used = self.model_copy(update={"submission": "", "state": "deleted"}).model_dump_json()
        files.replace_text(out / "deleted" / f"{secrets.token_hex(8)}.json", used)
        shutil.rmtree(self.folder(out), ignore_errors=True)

    def disk(self, out: Path) -> int:
        total = 0
        with suppress(OSError):  # A checkpoint may be released meanwhile.
            for path in self.folder(out).rglob("*") if self.state != "deleted" else ():
                total += path.stat().st_size
        return total

    def as_told(self, out: Path, state: str, reason: str, exports: bool) -> pb.Job:
        usage = {"disk": self.disk(out), "memory": self.needs.memory, "bytes": self.bytes}
        return pb.Job(name=self.id, state=state, reason=reason, exports=exports, seconds=self.seconds, **usage)


def kept_in(out: Path, with_deleted: bool = False) -> Iterator[Job]:
    for path in sorted([*out.glob(f"jobs/*/*/{_FILE}"), *(out.glob("deleted/*.json") if with_deleted else ())]):
        try:
            yield Job.model_validate(migrations.provider_job(json.loads(path.read_bytes())))
        except (OSError, ValueError, KeyError, TypeError, DecodeError):
            log.warning(
                "%s is damaged. Its checkpoints are kept, and the job goes on once it is submitted again.", path
            )
