"""The scheduler's side of the protocol: each method is one round of messages with the parties that have joined."""

import math
import re
import secrets
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from splitfl.core.errors import InputError, ProtocolError
from splitfl.data.batches import batches_in
from splitfl.job import defaults
from splitfl.job.fingerprint import agree, job_fingerprint
from splitfl.job.names import SCHEDULER
from splitfl.job.schema import Config
from splitfl.job.topology import Topology
from splitfl.runs.checkpoints.manifest import Commit
from splitfl.runtime.scheduler.extension import SchedulerExtension
from splitfl.runtime.scheduler.resumption import lacking
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb
from splitfl.transport.wire.frames import ACTIVITIES, MAX_EVAL_BATCHES

_GOODBYE_SECONDS = 5.0


class Quorum:
    def __init__(
        self, mailbox: Mailbox, config: Config, stop: threading.Event, extensions: Sequence[SchedulerExtension]
    ) -> None:
        """`stop` is set when a party asks for that."""
        self._mailbox, self._stop, self._extensions = mailbox, stop, extensions
        self._shape = {key: value for key, value in job_fingerprint(config).items() if key in defaults.SHAPE}
        edges = [edge for route in mailbox.topology.routes for edge in route.edges]
        self._untrained = {edge.source for edge in edges if edge.withholds_gradients}
        # What each party said once it was ready.
        self.ready: dict[str, pb.Ready] = {}
        # Whether a party has asked for a checkpoint of the current step.
        self.wants_checkpoint = False
        # What each party said to the first range of the last evaluation.
        self.first_scores: dict[str, pb.Score] = {}

    @property
    def topology(self) -> Topology:
        return self._mailbox.topology

    @property
    def heads(self) -> list[str]:
        """Those that take part."""
        return [route.last for route in self.topology.present_routes.values()]

    @property
    def train_rows(self) -> int:
        """Of the owner that has the most."""
        return max(self.ready[head].train_rows for head in self.heads)

    @property
    def evaluates(self) -> bool:
        return any(self.ready[head].eval_rows for head in self.heads)

    @property
    def validates(self) -> bool:
        return any(self.ready[head].validation_rows for head in self.heads)

    def gather(self, holders: Collection[str] = ()) -> dict[str, pb.Join]:
        """Opens a quorum. Its id is random, so a restarted scheduler needs no memory of the last."""
        self._mailbox.await_links()
        for extension in self._extensions:
            extension.before_invite(holders)
        self.wants_checkpoint = False
        self._mailbox.quorum_id = 1 + secrets.randbits(63)
        return self._ask(0, "join", invite=pb.Invite(absent=sorted(self.topology.absent), shape=self._shape))

    def begins(self, run_id: str, commit: Commit | None) -> dict[str, pb.Begin]:
        """What tells each party to go to `commit`."""
        begins = {name: pb.Begin(run_id=run_id, restore=commit is not None) for name in self.topology.present}
        if commit is None:
            return begins
        behind = [owner for owner in self.topology.present_owners if owner not in commit.owners]
        for name, begin in begins.items():
            if behind:
                begin.behind.extend(behind)
                begin.updates = commit.updates
            if name in commit.earlier:
                begin.own_step = commit.earlier[name].step
        return begins

    def begin(self, step: int, begins: Mapping[str, pb.Begin]) -> None:
        self.ready = self.ask_each(step, "ready", "begin", begins)

    def restore(self, run_id: str, commit: Commit, joins: dict[str, pb.Join]) -> None:
        """Brings parties that only read their checkpoints to `commit`."""
        if absent := lacking(commit, joins) or sorted(joins.keys() - commit.parts.keys()):
            raise InputError(f"the {absent[0]} does not hold this run's checkpoint of step {commit.step}")
        agree({name: join.fingerprint for name, join in joins.items()})
        self.begin(commit.step, self.begins(run_id, commit))

    def train(self, step: int, command: pb.Train) -> dict[str, pb.Vote]:
        votes: dict[str, pb.Vote] = self._ask(step, "vote", train=command)
        groups, senders = set(self.topology.clip_groups), {SCHEDULER, *votes}
        for name, vote in votes.items():
            norms = vote.squared_norms
            known = set(norms) <= groups and set(vote.received_bytes) <= senders and 0 <= vote.loss_weight <= 1
            if not known or any(square < 0 for square in norms.values()) or not 1 <= vote.loss_scale < math.inf:
                raise ProtocolError(name, "an impossible vote")
        self._heed({name: vote.score for name, vote in votes.items()})
        return votes

    def decide(self, step: int, decision: pb.Decision, rescales: Mapping[str, float]) -> None:
        for name in self.topology.present:
            own = pb.Decision(rescale=rescales.get(name))
            own.MergeFrom(decision)
            if name in self._untrained:  # A clip factor follows from the labels.
                own.clip_factors.update(dict.fromkeys(decision.clip_factors, 1.0))
            self._mailbox.send(name, step=step, decision=own)

    def evaluate(
        self,
        step: int,
        size: int,
        rows: Mapping[str, int] | None = None,
        details: Mapping[str, pb.Evaluate] | None = None,
        may_stop: bool = True,
    ) -> dict[str, pb.Score] | None:
        """By head. In micro-batches of `size` rows, a few at a time, so that a stop need not wait. None if one came.

        `rows` are by head, if they are not its held-out ones. `details` are by party, and are added to its commands.
        """
        routes, rows = self.topology.present_routes, rows or {head: self.ready[head].eval_rows for head in self.heads}
        lengths = {number: batches_in(rows[route.last], size) for number, route in routes.items()}
        totals = {route.last: pb.Score() for number, route in routes.items() if lengths[number]}
        for first in range(0, max(lengths.values()), MAX_EVAL_BATCHES):
            if may_stop and self._stop.is_set():
                return None
            counts = {
                number: min(MAX_EVAL_BATCHES, length - first) for number, length in lengths.items() if length > first
            }
            commands = {name: pb.Evaluate(first=first, counts=counts) for name in self.topology.present}
            for name, own in (details or {}).items():
                commands[name].MergeFrom(own)
            scores = self.ask_each(step, "score", "evaluate", commands)
            self.first_scores = self.first_scores if first else scores
            self._heed(scores)
            for head, total in totals.items():
                total.metrics.update(scores[head].metrics)
                total.loss_sum += scores[head].loss_sum
                total.tokens = min(total.tokens + scores[head].tokens, 2**63)
        return totals

    def save(self, step: int, stored: Mapping[str, str]) -> dict[str, str]:
        """The digests of that step's checkpoint. The parties in `stored` have written theirs."""
        questions = {name: pb.Empty() for name in self.topology.present if name not in stored}
        digests = {name: saved.digest for name, saved in self.ask_each(step, "saved", "save", questions).items()}
        for name, digest in digests.items():
            if not re.fullmatch("[0-9a-f]{64}", digest):
                raise ProtocolError(name, "a checkpoint digest that is none")
        return dict(stored) | digests

    def release(self, step: int, branch: str, steps_of: Callable[[str], list[int]], last: bool) -> list[pb.Released]:
        questions = {name: pb.Release(keep=steps_of(name), branch=branch, last=last) for name in self.topology.present}
        return list(self.ask_each(step, "released", "release", questions).values())

    def dismiss(self, names: Collection[str], step: int) -> None:
        """Ends those parties, and leaves the others without a word."""
        self._mailbox.announce_end(_GOODBYE_SECONDS, True, names, step=step, finish=pb.Finish())

    def finish(self, step: int, early: bool, patience: float) -> None:
        """A party that died at the last moment has `patience` seconds to come back and hear that the run is over."""
        self._mailbox.announce_end(patience, until_answered=True, step=step, finish=pb.Finish(early=early))

    def ask_each(self, step: int, answer: str, command: str, questions: Mapping[str, Any]) -> dict[str, Any]:
        """One round. `command` and `answer` name the frames' bodies, and `questions` are by party."""
        mailbox = self._mailbox
        mailbox.status.activity = ACTIVITIES.get(command, mailbox.status.activity)
        for name, body in questions.items():
            mailbox.send(name, step=step, **{command: body})
        for extension in self._extensions:
            extension.relay(command, questions)
        return {name: mailbox.receive(name, answer, step) for name in questions}

    def _ask(self, step: int, answer: str, **question: Any) -> dict[str, Any]:
        ((command, body),) = question.items()
        return self.ask_each(step, answer, command, dict.fromkeys(self.topology.present, body))

    def _heed(self, scores: Mapping[str, pb.Score]) -> None:
        self.wants_checkpoint = any(score.wants_checkpoint for score in scores.values())
        for name, score in scores.items():
            if score.stop and not any(extension.lets_leave(name) for extension in self._extensions):
                self._stop.set()
