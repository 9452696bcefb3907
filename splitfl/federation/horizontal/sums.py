"""Keeps owners from summing the same thing twice among different members. The difference would be one owner's share.

So steps that are replayed with other owners take the batches that come next, and not those that they took before.
"""

from collections.abc import Collection
from pathlib import Path

from pydantic import Field

from splitfl.core import files
from splitfl.core.errors import InputError
from splitfl.runs.checkpoints.manifest import Commit
from splitfl.runs.checkpoints.record import Damaged, Step, Versioned, read_record
from splitfl.runs.checkpoints.store import writing
from splitfl.runtime.scheduler.commits import SUMS_FILE


class Sums(Versioned):
    run_id: str
    # These owners have taken the steps after `since`, each with the batch of its number plus `offset`.
    owners: tuple[str, ...] = ()
    since: Step = 0
    offset: Step = 0
    # The last batch whose sum anyone may have seen.
    last_batch: Step = 0
    # With averaged ends, by owner: the step whose mean it was given as a newcomer, and the owners in that mean.
    means: dict[str, tuple[Step, tuple[str, ...]]] = Field(default_factory=dict)

    def resumed(self, step: int, owners: tuple[str, ...]) -> "Sums":
        """For those owners, from the checkpoint of that step."""
        if owners == self.owners and step >= self.since:
            return self
        return self.model_copy(update={"owners": owners, "since": step, "offset": max(0, self.last_batch - step)})


class SumLog:
    """The record is on the disk before the sum that it tells of is taken."""

    def __init__(self, run: Path, run_id: str) -> None:
        self._path, self._sums = run / SUMS_FILE, Sums(run_id=run_id)
        try:
            stored = read_record(Sums, self._path) if self._path.exists() else self._sums
        except Damaged as damage:
            raise InputError(f"{damage}; restore it from a backup, or choose another --out") from None
        if stored.run_id == run_id:
            self._sums = stored

    def resume(self, step: int, owners: Collection[str]) -> None:
        self._sums = self._sums.resumed(step, tuple(sorted(owners)))

    def take_batch(self, step: int) -> int:
        """Returns the number of that step's batch."""
        batch = step + self._sums.offset
        self._write(last_batch=max(batch, self._sums.last_batch))
        return batch

    def give_mean(self, start: Commit, present: Collection[str], may_read_each_other: bool) -> dict[str, InputError]:
        """With averaged ends, the newcomers are about to get the mean over the `present` owners that hold `start`.

        Returns those to whom that would show one owner's weights, each with the reason. It notes the others.
        """
        givers = tuple(sorted(start.owners.intersection(present)))
        newcomers = [] if start.averaged else [owner for owner in present if owner not in givers]

        def would_read_one(newcomer: str) -> bool:
            step, earlier = self._sums.means.get(newcomer, (start.step, givers))
            has_another_mean = step == start.step and earlier != givers
            return has_another_mean or (len(givers) == 1 and not may_read_each_other)

        refused = {owner: _would_read(owner, start.step) for owner in filter(would_read_one, newcomers)}
        if newcomers and not refused:
            self._write(means=self._sums.means | dict.fromkeys(newcomers, (start.step, givers)))
        return refused

    def _write(self, **changes: object) -> None:
        self._sums = self._sums.model_copy(update=changes)
        with writing(self._path):
            files.replace_text(self._path, self._sums.model_dump_json())


def _would_read(owner: str, step: int) -> InputError:
    return InputError(
        f"{owner} lacks the checkpoint of step {step}, and the mean over the owners that are there would show it one"
        f" owner's weights; start {owner} again once the others have all joined, or have passed a later checkpoint",
        public=True,
    )
