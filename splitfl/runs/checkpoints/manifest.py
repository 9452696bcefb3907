"""The scheduler's list of committed checkpoints. A checkpoint exists once this file names it."""

import operator
import secrets
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import Field, field_validator, model_validator

from splitfl.core import files
from splitfl.core.errors import InputError, RunError
from splitfl.job import fingerprint
from splitfl.job.load import build
from splitfl.job.names import owner_of
from splitfl.job.topology import Topology, topology_of
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.lineage import Branch
from splitfl.runs.checkpoints.record import Damaged, Digest, Record, Step, Versioned, parse_record, read_record

FILE = "manifest.json"
# The manifest as it was before a fall back to an older checkpoint, until the run has passed the newer ones again.
SET_ASIDE_FILE = ".manifest-before-fallback.json"

T = TypeVar("T")


class Part(Record):
    """One party's checkpoint."""

    step: Step
    digest: Digest


class Commit(Record):
    step: Step
    updates: Step
    digests: dict[str, Digest]
    # False for one that is kept only as long as it is the best.
    regular: bool
    evaluated: bool
    eval_loss: float | None
    # With averaged ends: this step ended with an average.
    averaged: bool = Field(default=False, exclude_if=operator.not_)
    # With private ends: the last checkpoints of the parties that were absent.
    earlier: dict[str, Part] = Field(default={}, exclude_if=operator.not_)

    @property
    def parts(self) -> dict[str, Part]:
        """By party."""
        return self.earlier | {name: Part(step=self.step, digest=digest) for name, digest in self.digests.items()}

    @property
    def owners(self) -> set[str]:
        """Those that took part."""
        return set(filter(None, map(owner_of, self.digests)))

    def without(self, owners: Collection[str]) -> "Commit":
        digests = {name: digest for name, digest in self.digests.items() if owner_of(name) not in owners}
        earlier = {name: part for name, part in self.earlier.items() if owner_of(name) not in owners}
        return self.model_copy(update={"digests": digests, "earlier": earlier})


class Manifest(Versioned):
    run_id: str
    branch: Branch
    job: dict[str, str]
    checkpoints: tuple[Commit, ...]
    # The last step is committed, and the scheduler is still telling the parties so.
    finishing: bool = False
    # By owner: its training rows when it last took part.
    rows: dict[str, Step] = Field(default={}, exclude_if=operator.not_)
    # Evaluations before this step were of held-out rows that have been corrected since.
    comparable_from: Step = Field(default=0, exclude_if=operator.not_)

    @field_validator("checkpoints")
    @classmethod
    def _in_order(cls, checkpoints: tuple[Commit, ...]) -> tuple[Commit, ...]:
        steps = [commit.step for commit in checkpoints]
        if steps != sorted(set(steps)):
            raise ValueError
        return checkpoints

    @model_validator(mode="after")
    def _has_each_partys_digest(self) -> "Manifest":
        try:
            parties = self.topology.parties.keys()
        except InputError:
            raise ValueError from None
        # Owners come and go.
        always = {name for name in parties if not owner_of(name)}
        for commit in self.checkpoints:
            if {name for name in commit.digests if not owner_of(name)} != always or bool(commit.owners) == (
                always == parties
            ):
                raise ValueError
        return self

    @classmethod
    def new(cls) -> "Manifest":
        return cls(run_id=secrets.token_hex(8), branch=Branch.new(), job={}, checkpoints=())

    @property
    def topology(self) -> Topology:
        """Its parties and links are the run's. Its edges have no codecs."""
        family = {key: value for key, value in self.job.items() if key == "model.family"}
        return topology_of(build(fingerprint.settings_in(fingerprint.topology_fingerprint(self.job) | family)))

    def seen_by(self, owner: str) -> "Manifest":
        """Without the other owners' parts, and so without the checkpoints that it has no part in."""

        def own(by_party: dict[str, T]) -> dict[str, T]:
            return {name: value for name, value in by_party.items() if owner_of(name) in (None, owner)}

        commits = [
            one.model_copy(update={"digests": own(one.digests), "earlier": {}})
            for one in self.checkpoints
            if owner in one.owners
        ]
        return self.model_copy(update={"checkpoints": tuple(commits), "rows": {}, "branch": Branch(id=self.branch.id)})

    def choose(self, which: str) -> Commit:
        """`which` is "last", "best" or a step."""
        named = {str(commit.step): commit for commit in self.checkpoints}
        steps = ", ".join(named)
        if not self.checkpoints:
            raise InputError("this run has no checkpoint yet")
        named["last"] = self.checkpoints[-1]
        if lowest := best(self.checkpoints, self.comparable_from):
            named["best"] = lowest
        if which.lower() not in named:
            raise InputError(f"this run has no checkpoint '{which}'; it keeps the steps {steps}")
        return named[which.lower()]


def best(checkpoints: Sequence[Commit], comparable_from: int = 0) -> Commit | None:
    """One from before the step `comparable_from` is the best only while no later one has been evaluated."""
    scored = [commit for commit in checkpoints if commit.eval_loss is not None]
    return min(scored, key=lambda commit: (commit.step < comparable_from, commit.eval_loss), default=None)


def retained(
    checkpoints: Sequence[Commit], keep: int, pinned: int | None, comparable_from: int = 0
) -> tuple[Commit, ...]:
    """The last `keep` regular checkpoints, that of the step `pinned`, and the best on each set of held-out rows."""
    kept: list[Commit | None] = [*[commit for commit in checkpoints if commit.regular][-keep:]]
    kept.append(best(checkpoints, comparable_from))
    kept.append(best([commit for commit in checkpoints if commit.step < comparable_from]))
    return tuple(commit for commit in checkpoints if commit in kept or commit.step == pinned)


def read(run: Path, name: str = FILE) -> Manifest | None:
    if not (run / name).exists():
        return None
    try:
        return read_record(Manifest, run / name, migrations.manifest)
    except Damaged as damage:
        raise InputError(f"{damage}; restore it from a backup, or choose another --out") from None


def parse(data: bytes, source: str) -> Manifest:
    try:
        return parse_record(Manifest, data, source, migrations.manifest)
    except Damaged as damage:
        raise InputError(f"{damage}; restore it from a backup") from None


def write(run: Path, manifest: Manifest, name: str = FILE) -> None:
    try:
        files.replace_text(run / name, manifest.model_dump_json(indent=2))
    except OSError as error:
        raise RunError(f"cannot write {run / name}: {error.strerror}; make room and start again") from None
