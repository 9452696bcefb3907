"""What a tracker is given, and what it must do."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from splitfl.core import seeds
from splitfl.job.fingerprint import settings_in
from splitfl.runs.checkpoints.manifest import Manifest

# The sections whose numbers are a run's hyperparameters.
_SECTIONS = ("train", "optimizer", "lora")
BEFORE_ALL = -1


class Point(NamedTuple):
    """The numbers of a step or of an evaluation."""

    step: int
    is_evaluation: bool
    numbers: dict[str, float]

    @property
    def position(self) -> int:
        """It rises from each line of `metrics.jsonl` to the next."""
        return position_of(self.step, self.is_evaluation)


def position_of(step: int, is_evaluation: bool) -> int:
    return 2 * step + is_evaluation


class Subject(NamedTuple):
    """The run that is tracked. Of all this, `folder` is never sent."""

    id: str
    name: str
    hyperparameters: dict[str, float]
    folder: Path

    @classmethod
    def of(cls, manifest: Manifest, owner: str, folder: Path) -> "Subject":
        """A copy of a run's folder goes its own way, so each branch is a tracked run of its own."""
        id_ = seeds.digest(manifest.run_id, manifest.branch.id, owner).hex()[:16]
        job = settings_in(manifest.job).items()
        chosen = {key: value for key, value in job if key.startswith(_SECTIONS) and isinstance(value, int | float)}
        return cls(id_, f"{owner or 'splitfl'}-{id_[:8]}", chosen, folder)


class Tracker(Protocol):
    """Making one opens the tracked run, or continues it. After any error it is dropped, and another is made."""

    # The position of the last point that the tracked run had when it was opened.
    reached: int

    def send(self, points: Sequence[Point]) -> None: ...

    def close(self) -> None: ...
