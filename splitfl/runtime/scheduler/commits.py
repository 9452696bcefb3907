"""The scheduler's account of a run's checkpoints: where a quorum starts, and what is committed."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from splitfl.core import files
from splitfl.core.errors import InputError
from splitfl.job import saved
from splitfl.job.fingerprint import Fingerprint, check_continuation
from splitfl.job.names import SCHEDULER, owner_of
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.reporting import metrics
from splitfl.runs.checkpoints import manifest, migrations
from splitfl.runs.checkpoints.lineage import Place
from splitfl.runs.checkpoints.manifest import Commit, Manifest, Part
from splitfl.runs.checkpoints.mirror import ManifestMirror
from splitfl.runtime.scheduler.resumption import Joins, Resumption, check_branch, lacking
from splitfl.transport.wire import splitfl_pb2 as pb

# Which batches the owners have added up. A mirror holds it beside the manifest.
SUMS_FILE = "sums.json"

log = logging.getLogger(__name__)


class CommitLog:
    def __init__(self, run: Path, config: Config) -> None:
        """Fills an empty folder from the mirror, and refuses a mirror that belongs to another folder."""
        self.run, self._topology = run, topology_of(config)
        companions = [metrics.FILE, saved.FILE, SUMS_FILE]
        self._mirror = ManifestMirror(config.mirror, run, companions, config.timeouts.wait) if config.mirror else None
        # The newest step that is whole in every mirror. It is kept until a newer one is, so one always is.
        self._pinned: int | None = None
        # Older steps of which a party, such as an owner that was behind, has no part to copy to its mirror.
        self._incomplete: set[int] = set()
        stored = manifest.read(run) or Manifest.new()
        files.make_folder(run / SCHEDULER)
        self.manifest = stored.model_copy(update={"branch": stored.branch.at(Place.of(run / SCHEDULER))})
        # Checkpoints past the one that the run fell back to. A damaged file may come back, so the other parties keep
        # their sound parts until the run has passed that step again. They are no part of the manifest meanwhile.
        self.ahead: tuple[Commit, ...] = ()
        if (aside := manifest.read(run, manifest.SET_ASIDE_FILE)) and aside.run_id == self.manifest.run_id:
            self.ahead = tuple(commit for commit in aside.checkpoints if self.last and commit.step > self.last.step)
        if self._mirror and stored.job:
            has_forked = self.manifest.branch.id != stored.branch.id
            self._replace(self._mirror.claim(self.manifest, self._newest, must_know=has_forked))

    @property
    def kept(self) -> tuple[Commit, ...]:
        """All that the parties must keep."""
        return self.manifest.checkpoints + self.ahead

    @property
    def last(self) -> Commit | None:
        return self.manifest.checkpoints[-1] if self.manifest.checkpoints else None

    @property
    def best(self) -> Commit | None:
        return manifest.best(self.manifest.checkpoints, self.manifest.comparable_from)

    @property
    def holders(self) -> set[str]:
        """The owners of which one must be there, since the others take the ends from it. None, if nobody need be."""
        return self.last.owners if self.last and self._topology.ends_are_common else set()

    def would_be_best(self, loss: float) -> bool:
        """For a held-out loss that has just been measured."""
        best = self.best
        if best is None or best.eval_loss is None or best.step < self.manifest.comparable_from:
            return True
        return loss < best.eval_loss

    def steps_of(self, name: str) -> list[int]:
        """Those whose checkpoints that party must keep."""
        parts = (commit.earlier.get(name) or (name in commit.digests and commit) for commit in self.kept)
        return sorted({part.step for part in parts if part})

    def left_behind(self, digests: Mapping[str, str]) -> dict[str, Part]:
        """For a checkpoint with those digests: where absent owners have their private ends."""
        parts = self.last.parts if self.last and not self._topology.ends_are_common else {}
        return {name: part for name, part in parts.items() if name not in digests}

    def check(self, job: Fingerprint, joins: Joins) -> None:
        """That the job and the parties' checkpoints are this run's, and this folder's."""
        for name, join in joins.items():
            if any(part.run_id != self.manifest.run_id for part in join.checkpoints):
                raise InputError(
                    f"the {name} holds checkpoints that the scheduler's {manifest.FILE} does not know: they are"
                    " another run's, or that file is lost; check each process's --out",
                    public=True,
                )
            check_branch(self.manifest.branch, self._newest, name, join)
        if self.last:
            check_continuation(migrations.with_later_keys(self.manifest.job), job)

    def stale_owners(self, joins: Joins) -> dict[str, InputError]:
        return self._resumption(self.last, joins).stale_owners() if self.last else {}

    def starting_point(self, joins: Joins) -> Commit | None:
        """None for a run that has committed no checkpoint. Writes nothing."""
        if self.last is None:
            return None
        if self.holders and self.holders.isdisjoint(map(owner_of, joins)):
            raise InputError(
                f"the ends of this run are with {', '.join(sorted(self.holders))}; keep one of them among the owners",
                public=True,
            )
        start, newest = self._resumption(self.last, joins).starting_point(), self.kept[-1]
        if start.step != newest.step:
            log.warning(
                "The %s has no sound checkpoint of step %d. All fall back to step %d.",
                " and the ".join(lacking(newest, joins) or newest.digests.keys() - joins.keys()),
                newest.step,
                start.step,
            )
        stored = next(commit for commit in self.kept if commit.step == start.step)
        for owner in sorted({str(owner_of(name)) for name in lacking(stored, joins)}):
            log.warning("The folder of %s lacks its last checkpoint, so it joins as an owner that is behind.", owner)
        return start

    def open(
        self, job: Fingerprint, start: Commit | None, rows: Mapping[str, int], joins: Joins, has_new_eval_rows: bool
    ) -> None:
        reached = (*(commit for commit in self.kept if commit.step < start.step), start) if start else ()
        self._replace({join.lineage.branch for join in joins.values()})
        branch, kept = self.manifest.branch.model_copy(update={"takeover": None}), self.kept
        opened = {"job": dict(job), "branch": branch, "finishing": False, "rows": self.manifest.rows | dict(rows)}
        unevaluated = start.step + start.evaluated if start else 0
        if has_new_eval_rows or unevaluated < self.manifest.comparable_from:
            opened["comparable_from"] = unevaluated
        if len(kept) > len(reached):
            aside = self.manifest.model_copy(update=opened | {"checkpoints": kept})
            manifest.write(self.run, aside, manifest.SET_ASIDE_FILE)
        self._write(checkpoints=reached, **opened)
        self._set_aside(kept)
        self._incomplete = {commit.step for commit in reached if lacking(commit, joins)}

    def commit(self, commit: Commit, keep: int) -> None:
        earlier = [other for other in self.manifest.checkpoints if other.step < commit.step]
        kept = manifest.retained([*earlier, commit], keep, self._pinned, self.manifest.comparable_from)
        self._write(checkpoints=kept)
        self._set_aside(self.ahead)

    def mirrored(self, answers: Sequence[pb.Released]) -> bool:
        """Takes the parties' word on their mirrors, and moves the scheduler's on. True if nothing is left to copy."""
        steps = {commit.step for commit in self.manifest.checkpoints}
        whole = steps.difference(*(answer.pending for answer in answers))
        if self._mirror:
            self._mirror.update(self.manifest, self._newest)
            whole &= self._mirror.copied
        if self._mirror or any(answer.mirrors for answer in answers):
            # After a restart, the mirrors have not been listed yet. The oldest is the one that was pinned.
            self._pinned = max(whole, default=min(steps, default=None) if self._pinned is None else self._pinned)
        return steps - whole <= self._incomplete

    def set_finishing(self, finishing: bool) -> None:
        self._write(finishing=finishing)

    def close(self) -> None:
        if self._mirror:
            self._mirror.close()

    @property
    def _newest(self) -> int:
        return self.kept[-1].step if self.kept else 0

    def _resumption(self, last: Commit, joins: Joins) -> Resumption:
        return Resumption(self.kept, last, self.manifest.branch, self._topology, joins)

    def _replace(self, branches: set[str]) -> None:
        """In a takeover, those branches are given up for this one."""
        if self.manifest.branch.takeover:
            self.manifest = self.manifest.model_copy(update={"branch": self.manifest.branch.replacing(branches)})

    def _set_aside(self, commits: Sequence[Commit]) -> None:
        self.ahead = tuple(commit for commit in commits if self.last and commit.step > self.last.step)
        if not self.ahead:
            (self.run / manifest.SET_ASIDE_FILE).unlink(missing_ok=True)

    def _write(self, **changes: object) -> None:
        changed = self.manifest.model_copy(update=changes)
        manifest.write(self.run, changed)
        self.manifest = changed
