"""Tells a run's folders from their copies and their backups, which have the same run id and the same checkpoints.

A *branch* is the history that one scheduler's folder writes. A copy of that folder starts another. Each party's folder
notes the branch that it serves and how far that has come, so it never takes orders from a copy or from an old backup.
"""

import os
import secrets
import socket
from pathlib import Path
from typing import Literal

from splitfl.core import files, seeds
from splitfl.job.names import SCHEDULER
from splitfl.runs.checkpoints.record import Damaged, Digest, Record, Step, Versioned, read_record
from splitfl.runs.checkpoints.store import Store, writing

FILE = "lineage.json"


class Place(Record):
    """Where a folder is. It is the same folder as long as it keeps one of these marks."""

    # A folder that is renamed keeps this one. One in a snapshot keeps its inode too, but is on another file system.
    disk_and_inode: Digest
    # A folder that is restored from a backup keeps this one.
    host_and_path: Digest
    # A volume that is attached to another host keeps this one.
    path_and_inode: Digest

    @classmethod
    def of(cls, folder: Path) -> "Place":
        inode, path = folder.stat().st_ino, folder.resolve()
        return cls(
            disk_and_inode=seeds.digest(os.statvfs(folder).f_fsid, inode).hex(),
            host_and_path=seeds.digest(socket.gethostname(), path).hex(),
            path_and_inode=seeds.digest(path, inode).hex(),
        )

    def is_same(self, other: "Place") -> bool:
        return not set(self).isdisjoint(other)


class Branch(Record):
    """The scheduler's side, which is part of the manifest."""

    id: str
    place: Place | None = None
    # The branches that were given up for this one.
    replaces: tuple[str, ...] = ()
    # At the next start, this one replaces whichever branch the parties serve. `splitfl restore` has asked for that, or
    # the folder was fetched from its mirror.
    takeover: Literal["asked", "fetched"] | None = None

    @classmethod
    def new(cls) -> "Branch":
        return cls(id=secrets.token_hex(8))

    def is_copy_at(self, place: Place) -> bool:
        return self.place is not None and not self.place.is_same(place)

    def at(self, place: Place) -> "Branch":
        """The branch that the folder at `place` writes."""
        forks = self.takeover or self.is_copy_at(place)
        replaces = (*self.replaces, self.id) if self.takeover else self.replaces
        return self.model_copy(
            update={"id": Branch.new().id if forks else self.id, "place": place, "replaces": replaces}
        )

    def replacing(self, branches: set[str]) -> "Branch":
        return self.model_copy(update={"replaces": tuple(sorted({*self.replaces, *branches} - {self.id, ""}))})


class Lineage(Versioned):
    """A party's side."""

    place: Place
    # Empty if the folder may serve any.
    branch: str = ""
    # The newest step of which the party has been told that it is committed.
    committed: Step = 0
    # `splitfl restore` has asked to go on from what this folder holds.
    restored: bool = False
    # It was filled from its mirror, which may have lacked the newest checkpoints.
    fetched: bool = False
    # The step that the folder was at when it had no record. The scheduler that came then may have been a copy, and the
    # original would need this checkpoint, so it is kept until `splitfl restore` is run here.
    inherited: tuple[Step, ...] = ()


def read(folder: Path) -> Lineage:
    """Without a sound record, every checkpoint in the folder is taken to be committed."""
    try:
        return read_record(Lineage, folder / FILE)
    except Damaged:
        return Lineage(place=Place.of(folder), committed=max(Store(folder).steps(), default=0))


def is_copy(folder: Path) -> bool:
    """Whether it last served a run at another place."""
    return not read(folder).place.is_same(Place.of(folder))


def write(folder: Path, lineage: Lineage) -> None:
    with writing(folder / FILE):
        files.replace_text(folder / FILE, lineage.model_dump_json(indent=2))


def serve(folder: Path, branch: str, committed: int) -> None:
    """Call it before any checkpoint is deleted on that branch's orders."""
    before = read(folder)
    inherited = before.inherited
    is_beside_scheduler = (folder.parent / SCHEDULER).exists()
    if not (before.branch or before.restored or before.fetched or is_beside_scheduler):
        inherited = tuple(step for step in Store(folder).steps() if step == committed)
    lineage = Lineage(place=Place.of(folder), branch=branch, committed=committed, inherited=inherited)
    if lineage != before:
        write(folder, lineage)
