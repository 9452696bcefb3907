"""Where a quorum resumes, and whom it turns away, as pure functions of the manifest and of what the parties hold.

A run goes back by itself only past a checkpoint that was damaged, and then replays the same steps. It never goes back
because a site has started an old backup.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from splitfl.core.errors import InputError, RunError
from splitfl.job.names import owner_of
from splitfl.job.topology import Topology
from splitfl.runs.checkpoints.lineage import Branch
from splitfl.runs.checkpoints.manifest import Commit, Part
from splitfl.transport.wire import splitfl_pb2 as pb

Joins = Mapping[str, pb.Join]


def lacking(commit: Commit, joins: Joins) -> list[str]:
    """The parties that have a part in `commit`, and do not hold it."""
    parts = commit.parts
    return [name for name, join in joins.items() if name in parts and parts[name] not in _held(join).values()]


def check_branch(branch: Branch, newest: int, name: str, join: pb.Join) -> None:
    """Refuses a scheduler whose folder is a copy or an old backup. `newest` is the last step that it has committed."""
    theirs = join.lineage
    if branch.takeover or not join.checkpoints or theirs.branch in branch.replaces:
        return
    if theirs.branch not in ("", branch.id) and not theirs.copied:
        raise InputError(
            f"the {name}'s checkpoints belong to another copy of this run's folder, and going on here would delete"
            f" them; continue that copy, or give this one a copy of the {name}'s folder, or give that copy up with:"
            " splitfl restore RUN",
            public=True,
        )
    if theirs.committed > newest:
        raise InputError(
            f"the scheduler's folder is an old copy: it ends at step {newest}, and the {name} has committed step"
            f" {theirs.committed}; continue from the newest folder, or give up the later steps with:"
            " splitfl restore RUN",
            public=True,
        )


@dataclass(frozen=True)
class Resumption:
    """For a run that has committed `last`."""

    # Oldest first. Those after `last` were set aside when the run fell back.
    kept: Sequence[Commit]
    last: Commit
    branch: Branch
    topology: Topology
    joins: Joins

    def stale_owners(self) -> dict[str, InputError]:
        """The owners with which the run cannot go on from its last checkpoint, each with the reason."""
        lack = self._owners_lacking(self.last)
        if self._adapted(self.last) or not self.last.owners - lack:
            return {}
        if not self.topology.ends_are_common:
            return {owner: self._lacks_its_ends(owner) for owner in lack if not self._is_restored(owner)}
        holders = ", ".join(sorted(self.last.owners - lack))
        reason = f"lacks the checkpoint of step {self.last.step}; start it again once one of {holders} has joined"
        if (self.last.owners - lack).isdisjoint(self._present):
            return {owner: InputError(f"the folder of {owner} {reason}", public=True) for owner in lack}
        return {}

    def starting_point(self) -> Commit:
        for commit in reversed(self.kept):
            if start := self._adapted(commit):
                return start
            if commit.step <= self.last.step and not self._is_damaged(commit):
                break
        raise self._refusal()

    def blocking(self, commit: Commit) -> list[str]:
        """The parties that lack `commit`, and that the run cannot bring up to date."""
        names, lack = lacking(commit, self.joins), self._owners_lacking(commit)
        if self.topology.ends_are_common:
            behind = lack if (commit.owners - lack) & self._present else set()
        else:
            behind = set(filter(self._is_restored, lack)) if commit.owners - lack else set()
        return [name for name in names if owner_of(name) not in behind]

    @property
    def _present(self) -> set[str]:
        return set(filter(None, map(self.topology.row_owner, self.joins)))

    def _owners_lacking(self, commit: Commit) -> set[str]:
        return set(filter(None, map(self.topology.row_owner, lacking(commit, self.joins))))

    def _is_restored(self, owner: str) -> bool:
        return all(self.joins[name].lineage.restored for name in self._parties_of(owner))

    def _parties_of(self, owner: str) -> list[str]:
        return [name for name in self.joins if owner_of(name) == owner]

    def _adapted(self, commit: Commit) -> Commit | None:
        """Without the owners that lack it, which are then behind. None if the run cannot start there."""
        common = self.topology.ends_are_common
        if self.blocking(commit) or (common and commit.owners and commit.owners.isdisjoint(self._present)):
            return None
        behind = self._owners_lacking(commit)
        start = commit.without(behind)
        for owner in () if common else behind:
            start = start.model_copy(update={"earlier": start.earlier | self._own_newest(owner, commit.step)})
        return start

    def _own_newest(self, owner: str, until: int) -> dict[str, Part]:
        """By party, the newest checkpoint that both of an owner's private ends hold. Empty if they have none."""
        held = {name: _held(self.joins[name]) for name in self._parties_of(owner)}
        steps = [step for step in set.intersection(*map(set, held.values())) if step <= until]
        return {name: parts[max(steps)] for name, parts in held.items()} if steps else {}

    def _is_damaged(self, commit: Commit) -> bool:
        """Whether the run cannot start there only because files were lost, as opposed to a folder being out of date."""
        if self.branch.takeover == "asked":
            return False

        def has_lost_it(name: str) -> bool:
            theirs = self.joins[name].lineage
            knew_it = theirs.committed >= commit.parts[name].step and theirs.branch not in self.branch.replaces
            return theirs.fetched or knew_it or self.branch.takeover == "fetched"

        blocking = self.blocking(commit)
        holders = [name for name in blocking if self.topology.ends_are_common and owner_of(name)]
        others = [name for name in blocking if name not in holders]
        return all(map(has_lost_it, others)) and (not holders or any(map(has_lost_it, holders)))

    def _lacks_its_ends(self, owner: str) -> InputError:
        return InputError(
            f"the folder of {owner} lacks its last checkpoint of this run, and its ends are private; give {owner} its"
            " newest folder, or let it go on from what that folder holds, or from new ends, by running there:"
            " splitfl restore RUN",
            public=True,
        )

    def _refusal(self) -> InputError | RunError:
        names = self.blocking(self.last)
        owners = sorted(filter(None, map(self.topology.row_owner, names)))
        if owners and not self.topology.ends_are_common and self.last.owners - set(owners):
            return self._lacks_its_ends(owners[0])
        who = " and the ".join(names)
        if usable := [commit.step for commit in self.kept if self._adapted(commit)]:
            return InputError(
                f"the {who} lacks the checkpoint of step {self.last.step}, as an old backup would; give it its newest"
                f" folder, or give up the later steps where the scheduler runs:"
                f" splitfl restore RUN --step {usable[-1]}",
                public=True,
            )
        return RunError(
            f"the {who} has lost its checkpoints of this run, and will not be restarted from other weights; restore its"
            " folder (or empty it, if it has a mirror), or check its --out",
            public=True,
        )


def _held(join: pb.Join) -> dict[int, Part]:
    """By step. A peer's word is compared with the manifest's, so it need not be valid."""
    return {one.step: Part.model_construct(step=one.step, digest=one.digest) for one in join.checkpoints}
