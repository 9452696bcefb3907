"""Where the scheduler's loop can be extended. `splitfl.federation.extensions` picks a job's extensions.

Tests add their own, to act at an exact point of a run.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING

from splitfl.reporting.records import EvalRecord, StepRecord
from splitfl.runs.checkpoints.manifest import Commit
from splitfl.runtime.scheduler.resumption import Joins
from splitfl.transport.wire import splitfl_pb2 as pb

if TYPE_CHECKING:
    from splitfl.runtime.scheduler.manager import Manager


class SchedulerExtension:
    """A quorum that only reads a checkpoint has no manager, and calls only the first three methods."""

    def before_invite(self, holders: Collection[str]) -> None:
        """It may have the mailbox go without some sites, but not without all of `holders`."""

    def relay(self, command: str, asked: Collection[str]) -> None:
        """Carries what the parties that were `asked` tell each other before they answer."""

    def lets_leave(self, name: str) -> bool:
        """That party was asked to stop. Unless an extension lets it leave, the run stops."""
        return False

    def admit(self, manager: "Manager", joins: Joins) -> None:
        """It may send some sites away, and then raises `Interrupted`."""

    def before_begin(self, manager: "Manager", start: Commit | None, begins: dict[str, pb.Begin]) -> None:
        """`begins` are by party, and may be added to."""

    def after_begin(self, manager: "Manager") -> None:
        """Every party is ready, and the run's metrics end with the step that they are at."""

    def before_step(self, manager: "Manager", step: int, command: pb.Train) -> None:
        """It may change `command`."""

    def allows_step(self, manager: "Manager", command: pb.Train) -> bool:
        """If it does not, the run ends with the step that it has reached."""
        return True

    def after_decision(self, manager: "Manager", step: int) -> None:
        """The parties have been told to apply or to skip the step."""

    def before_record(self, manager: "Manager", record: StepRecord) -> StepRecord:
        """The step is over. Returns what to record of it."""
        return record

    def after_record(self, manager: "Manager", record: StepRecord | EvalRecord) -> None:
        """It is in the run's metrics."""

    def before_commit(self, manager: "Manager", commit: Commit) -> Commit:
        """Every party has written its part. Returns what to commit."""
        return commit

    def before_release(self, manager: "Manager") -> None:
        """The manifest may have changed."""

    def changes(self) -> list[str]:
        """Who comes or goes, in words. If anyone does, this step is committed and a new quorum is formed."""
        return []

    def after_training(self, manager: "Manager", regroups: bool) -> None:
        """The quorum's last step is committed. Unless it `regroups`, the run is about to end."""
