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

from splitfl.core import files
from splitfl.core.errors import reason
from splitfl.provider.sizing import Needs
from splitfl.runs.checkpoints import migrations
from splitfl.transport.wire import splitfl_pb2 as pb

FILE = "job.json"
_DELETED = "deleted"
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
        self.folder(out).mkdir(parents=True, exist_ok=True)
        files.replace_text(self.folder(out) / FILE, self.model_dump_json(indent=2))

    def delete(self, out: Path) -> None:
        """All but what it has used. The disk may be full, so the checkpoints go first, and the record is moved."""
        folder, kept = self.folder(out), out / _DELETED / f"{secrets.token_hex(8)}.json"
        for path in list(folder.glob("*/")):
            shutil.rmtree(path, ignore_errors=True)
        kept.parent.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            (folder / FILE).rename(kept)
        shutil.rmtree(folder, ignore_errors=True)
        try:
            files.replace_text(kept, self.model_copy(update={"submission": "", "state": "deleted"}).model_dump_json())
        except OSError as error:
            log.warning("Cannot write %s: %s. It has the job's usage as it was last saved.", kept, reason(error))

    def disk(self, out: Path) -> int:
        if self.state == "deleted":
            return 0
        total = 0
        with suppress(OSError):  # A checkpoint may be released meanwhile.
            for path in self.folder(out).rglob("*"):
                total += path.stat().st_size
        return total

    def reserved_disk(self, out: Path) -> int:
        """An open job counts with all that it may come to hold."""
        return max(self.disk(out), self.needs.disk) if self.state == "open" else self.disk(out)

    def as_told(self, out: Path, state: str, reason: str, exports: bool) -> pb.Job:
        usage = {"disk": self.disk(out), "memory": self.needs.memory, "bytes": self.bytes}
        return pb.Job(name=self.id, state=state, reason=reason, exports=exports, seconds=self.seconds, **usage)


def kept_in(out: Path, with_deleted: bool = False) -> Iterator[Job]:
    paths = list(out.glob(f"jobs/*/*/{FILE}"))
    if with_deleted:
        paths += out.glob(f"{_DELETED}/*.json")
    for path in sorted(paths):
        try:
            job = Job.model_validate(migrations.provider_job(json.loads(path.read_bytes())))
            if path.name != FILE:  # On a full disk, it was only moved.
                job.state = "deleted"
            yield job
        except (OSError, ValueError, KeyError, TypeError, DecodeError):
            log.warning(
                "%s is damaged. Its checkpoints are kept, and the job goes on once it is submitted again.", path
            )
