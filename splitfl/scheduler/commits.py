"""The scheduler's account of a run's checkpoints: where a quorum starts, and what is committed."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from splitfl.checkpoint import manifest
from splitfl.checkpoint.manifest import Commit, Manifest, Part
from splitfl.checkpoint.mirror import ManifestMirror
from splitfl.config import saved
from splitfl.config.names import owner_of
from splitfl.config.schema import Config
from splitfl.config.terms import Terms, check_continuation
from splitfl.core.errors import InputError, RunError
from splitfl.reporting import metrics
from splitfl.scheduler.decisions import lacking
from splitfl.topology.graph import topology_of
from splitfl.wire import splitfl_pb2 as pb

log = logging.getLogger(__name__)


class CommitLog:
    def __init__(self, run: Path, config: Config) -> None:
        self._run, self._ends_are_common = run, topology_of(config).ends_are_common
        companions = [metrics.FILE, saved.FILE]
        self._mirror = ManifestMirror(config.mirror, run, companions, config.timeouts.wait) if config.mirror else None
        # The newest step that is whole in every mirror. It is kept until a newer one is, so one always is.
        self._pinned: int | None = None
        self.manifest = manifest.read(run) or Manifest.new()
        # Checkpoints past the one that the run fell back to. A damaged file may come back, so the other parties keep
        # their sound parts until the run has passed that step again. They are no part of the manifest meanwhile.
        self.ahead: tuple[Commit, ...] = ()
        if (aside := manifest.read(run, manifest.SET_ASIDE_FILE)) and aside.run_id == self.manifest.run_id:
            self.ahead = tuple(commit for commit in aside.checkpoints if self.last and commit.step > self.last.step)

    @property
    def kept(self) -> tuple[Commit, ...]:
        """All that the parties must keep."""
        return self.manifest.checkpoints + self.ahead

    @property
    def last(self) -> Commit | None:
        return self.manifest.checkpoints[-1] if self.manifest.checkpoints else None

    @property
    def best(self) -> Commit | None:
        return manifest.best(self.manifest.checkpoints)

    @property
    def holders(self) -> set[str]:
        """The owners of which one must be there, since the others take the ends from it. None, if nobody need be."""
        return self.last.owners if self.last and self._ends_are_common else set()

    def steps_of(self, name: str) -> list[int]:
        """Those whose checkpoints that party must keep."""
        parts = (commit.earlier.get(name) or (name in commit.digests and commit) for commit in self.kept)
        return sorted({part.step for part in parts if part})

    def left_behind(self, digests: Mapping[str, str]) -> dict[str, Part]:
        """For a checkpoint with those digests: where absent owners have their private ends."""
        parts = self.last.parts if self.last and not self._ends_are_common else {}
        return {name: part for name, part in parts.items() if name not in digests}

    def check(self, job: Terms, held: Mapping[str, Sequence[pb.Held]]) -> None:
        """That the job and the parties' checkpoints are this run's."""
        for name, parts in held.items():
            if any(part.run_id != self.manifest.run_id for part in parts):
                raise InputError(
                    f"the {name} holds checkpoints that the scheduler's {manifest.FILE} does not know: they are"
                    " another run's, or that file is lost; check each process's --out",
                    public=True,
                )
        if self.last:
            check_continuation(self.manifest.job, job)

    def starting_point(self, held: Mapping[str, Sequence[pb.Held]]) -> Commit | None:
        """The newest checkpoint that all hold, or None for a run that has committed none. Writes nothing.

        An owner that has lost its folder is taken out of it, if it can get the ends from the others.
        """
        if self.last is None:
            return None
        present = set(filter(None, map(owner_of, held)))
        if self.holders and not self.holders & present:
            raise InputError(
                f"the ends of this run are with {', '.join(sorted(self.holders))}; keep one of them among the owners",
                public=True,
            )
        emptied = {owner for name in held if self._ends_are_common and not held[name] and (owner := owner_of(name))}
        for commit in (one.without(emptied) for one in reversed(self.kept)):
            if (not self.holders or commit.owners & present) and not lacking(commit, held):
                if commit.step != (newest := self.kept[-1]).step:
                    log.warning(
                        "The %s has no sound checkpoint of step %d. All fall back to step %d.",
                        " and the ".join(lacking(newest, held) or newest.digests.keys() - held.keys()),
                        newest.step,
                        commit.step,
                    )
                return commit
        lost = [name for name in held if all(name in lacking(commit, held) for commit in self.manifest.checkpoints)]
        lost = lost or lacking(self.last, held)
        raise RunError(
            f"the {' and the '.join(lost)} has lost its checkpoints of this run, and will"
            " not be restarted from other weights; restore its folder (or empty it, if it has a mirror), or check"
            " its --out",
            public=True,
        )

    def open(self, job: Terms, start: Commit | None, rows: Mapping[str, int]) -> None:
        reached = (*(commit for commit in self.kept if commit.step < start.step), start) if start else ()
        self.manifest, kept = self.manifest.model_copy(update={"job": dict(job)}), self.kept
        if len(kept) > len(reached):
            manifest.write(self._run, self.manifest.model_copy(update={"checkpoints": kept}), manifest.SET_ASIDE_FILE)
        self._write(checkpoints=reached, finishing=False, rows=self.manifest.rows | dict(rows))
        self._set_aside(kept)

    def commit(self, commit: Commit, keep: int) -> None:
        earlier = [other for other in self.manifest.checkpoints if other.step < commit.step]
        self._write(checkpoints=manifest.retained([*earlier, commit], keep, self._pinned))
        self._set_aside(self.ahead)

    def mirrored(self, answers: Sequence[pb.Released]) -> bool:
        """Takes the parties' word on their mirrors, and moves the scheduler's on. True if nothing is left to copy."""
        steps = {commit.step for commit in self.manifest.checkpoints}
        whole = steps.difference(*(answer.pending for answer in answers))
        if self._mirror:
            self._mirror.update(self.manifest)
            whole &= self._mirror.copied
        if self._mirror or any(answer.mirrors for answer in answers):
            # After a restart, the mirrors have not been listed yet. The oldest is the one that was pinned.
            self._pinned = max(whole, default=min(steps, default=None) if self._pinned is None else self._pinned)
        return whole == steps

    def set_finishing(self, finishing: bool) -> None:
        self._write(finishing=finishing)

    def close(self) -> None:
        if self._mirror:
            self._mirror.close()

    def _set_aside(self, commits: Sequence[Commit]) -> None:
        self.ahead = tuple(commit for commit in commits if self.last and commit.step > self.last.step)
        if not self.ahead:
            (self._run / manifest.SET_ASIDE_FILE).unlink(missing_ok=True)

    def _write(self, **changes: object) -> None:
        changed = self.manifest.model_copy(update=changes)
        manifest.write(self._run, changed)
        self.manifest = changed
