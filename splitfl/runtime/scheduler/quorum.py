"""The scheduler's side of the protocol: each method is one round of messages with the parties that have joined."""

import math
import re
import secrets
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from splitfl.core.errors import InputError, ProtocolError
from splitfl.data.batches import batches_in
from splitfl.federation.horizontal import relay
from splitfl.federation.vertical.relay import pass_on
from splitfl.job import defaults
from splitfl.job.names import SCHEDULER, owner_of
from splitfl.job.schema import Config
from splitfl.job.terms import agree, job_terms
from splitfl.job.topology import Topology
from splitfl.runs.checkpoints.manifest import Commit
from splitfl.runtime.scheduler.attendance import Attendance
from splitfl.runtime.scheduler.decisions import shares
from splitfl.runtime.scheduler.resumption import lacking
from splitfl.transport.mailbox import Interrupted, Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb
from splitfl.transport.wire.frames import ACTIVITIES, MAX_EVAL_BATCHES

_GOODBYE_SECONDS = 5.0


class Quorum:
    def __init__(self, mailbox: Mailbox, config: Config, stop: threading.Event, only: str | None = None) -> None:
        """`stop` is set when a party asks for that. With `only`, that owner alone takes part."""
        self._mailbox, self._stop = mailbox, stop
        self.attendance, self._min_owners = Attendance(mailbox, config, only), config.federation.min_owners
        self._shape = {key: value for key, value in job_terms(config).items() if key in defaults.SHAPE}
        edges = [edge for route in mailbox.topology.routes for edge in route.edges]
        self._untrained = {edge.source for edge in edges if edge.withholds_gradients}
        # What each party said once it was ready.
        self.ready: dict[str, pb.Ready] = {}
        # The owners that were asked to stop, and that the others can do without.
        self.leaving: set[str] = set()
        # Whether a party has asked for a checkpoint of the current step.
        self.wants_checkpoint = False

    @property
    def topology(self) -> Topology:
        return self._mailbox.topology

    @property
    def heads(self) -> dict[str, str | None]:
        """Those that take part, each to its owner if that has rows of its own."""
        return {route.last: self.topology.row_owner(route.last) for route in self.topology.present_routes.values()}

    @property
    def rows_by_owner(self) -> dict[str, int]:
        return {owner: self.ready[head].train_rows for head, owner in self.heads.items() if owner}

    @property
    def train_rows(self) -> int:
        """Of the owner that has the most."""
        return max(self.ready[head].train_rows for head in self.heads)

    @property
    def evaluates(self) -> bool:
        return any(self.ready[head].eval_rows for head in self.heads)

    def gather(self, one_of: Collection[str] = ()) -> dict[str, pb.Join]:
        """Opens a quorum. Its id is random, so a restarted scheduler needs no memory of the last."""
        self._mailbox.go_without(absent := self.attendance.await_owners(one_of))
        self.wants_checkpoint = False
        self._mailbox.quorum_id, self.leaving = 1 + secrets.randbits(63), set()
        return self._ask(0, "join", invite=pb.Invite(absent=sorted(absent), shape=self._shape))

    def admit(
        self, joins: dict[str, pb.Join], check: Callable[[dict[str, pb.Join]], object], holders: Collection[str]
    ) -> None:
        """Turns away the owners that fail `check`, if the run can go on without them. `holders` are heard first."""
        if not self._min_owners:
            return
        check(accepted := {name: join for name, join in joins.items() if not owner_of(name)})
        refused: dict[str, InputError] = {}
        for owner in sorted(filter(None, self.heads.values()), key=lambda owner: owner not in holders):
            try:
                check(more := accepted | {name: joins[name] for name in self.topology.at_site(owner)})
                accepted = more
            except InputError as error:
                refused[owner] = error
        self.turn_away(refused)

    def turn_away(self, refused: Mapping[str, InputError]) -> None:
        """Ends the quorum without those owners, unless too few would be left, counting those that may still come."""
        left = len(self.topology.row_owners) - len(refused)
        if not (refused and self._min_owners and left >= self._min_owners):
            return
        for owner, why in refused.items():
            self._dismiss(owner, abort=pb.Abort(status=why.status, reason=str(why)))
        raise Interrupted("; ".join(f"{owner} was turned away, because {why}" for owner, why in refused.items()))

    def begin(
        self,
        run_id: str,
        commit: Commit | None,
        rows: Mapping[str, int] | None = None,
        last_step_of: Callable[[str], int] = lambda _: 0,
    ) -> None:
        """`rows` are the owners' training rows, by which those who hold the checkpoint are weighted."""
        owners = list(filter(None, self.heads.values()))
        behind = [owner for owner in owners if commit and owner not in commit.owners]
        last_steps = {owner: last_step_of(owner) for owner in behind}
        weights = shares({owner: (rows or {}).get(owner, 1) for owner in owners if owner not in behind})

        def question(name: str) -> pb.Begin:
            begin = pb.Begin(
                run_id=run_id, restore=commit is not None, behind=behind, share=weights.get(owner_of(name) or "")
            )
            if commit and owners:
                begin.updates, begin.evaluated = commit.updates, commit.evaluated
                begin.last_step = last_steps.get(owner_of(name) or "", 0)
            if commit and name in commit.earlier:
                begin.own_step = commit.earlier[name].step
            return begin

        self.ready = self._ask_each(
            commit.step if commit else 0, "ready", "begin", {name: question(name) for name in self.topology.present}
        )

    def restore(self, run_id: str, commit: Commit, joins: dict[str, pb.Join]) -> None:
        """Brings parties that only read their checkpoints to `commit`."""
        if absent := lacking(commit, joins) or sorted(joins.keys() - commit.parts.keys()):
            raise InputError(f"the {absent[0]} does not hold this run's checkpoint of step {commit.step}")
        agree({name: join.terms for name, join in joins.items()})
        self.begin(run_id, commit)

    def train(self, step: int, batch: int, total_steps: int, trace: bool) -> dict[str, pb.Vote]:
        votes: dict[str, pb.Vote] = self._ask(
            step, "vote", train=pb.Train(batch=batch, trace=trace, total_steps=min(total_steps, 2**63))
        )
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
            (own := pb.Decision(rescale=rescales.get(name))).MergeFrom(decision)
            if name in self._untrained:  # A clip factor follows from the labels.
                own.clip_factors.update(dict.fromkeys(decision.clip_factors, 1.0))
            self._mailbox.send(name, step=step, decision=own)

    def average(self, step: int) -> None:
        weights = shares(self.rows_by_owner)
        self._ask_each(
            step,
            "averaged",
            "average",
            {
                name: weights[str(owner_of(name))]
                for name, ready in self.ready.items()
                if ready.averages and owner_of(name)
            },
        )

    def evaluate(self, step: int, size: int) -> dict[str, pb.Score] | None:
        """By head. In micro-batches of `size` rows, a few at a time, so that a stop need not wait. None if one came."""
        routes = self.topology.present_routes
        lengths = {number: batches_in(self.ready[route.last].eval_rows, size) for number, route in routes.items()}
        totals = {route.last: pb.Score() for number, route in routes.items() if lengths[number]}
        for first in range(0, max(lengths.values()), MAX_EVAL_BATCHES):
            if self._stop.is_set():
                return None
            counts = {
                number: min(MAX_EVAL_BATCHES, length - first) for number, length in lengths.items() if length > first
            }
            self._heed(scores := self._ask(step, "score", evaluate=pb.Evaluate(first=first, counts=counts)))
            for head, total in totals.items():
                total.quality.update(scores[head].quality)
                total.loss_sum += scores[head].loss_sum
                total.tokens = min(total.tokens + scores[head].tokens, 2**63)
        return totals

    def compare(self, step: int) -> pb.Comparison:
        """By columns, straight after an evaluation."""
        (found,) = self._ask_each(step, "comparison", "compare", dict.fromkeys(self.heads, pb.Empty())).values()
        return found

    def save(self, step: int, stored: Mapping[str, str]) -> dict[str, str]:
        """The digests of that step's checkpoint. The parties in `stored` have written theirs."""
        questions = {name: pb.Empty() for name in self.topology.present if name not in stored}
        digests: dict[str, str] = {
            name: s.digest for name, s in self._ask_each(step, "saved", "save", questions).items()
        }
        for name, digest in digests.items():
            if not re.fullmatch("[0-9a-f]{64}", digest):
                raise ProtocolError(name, "a checkpoint digest that is none")
        return dict(stored) | digests

    def release(self, step: int, branch: str, steps_of: Callable[[str], list[int]], last: bool) -> list[pb.Released]:
        questions = {name: pb.Release(keep=steps_of(name), branch=branch, last=last) for name in self.topology.present}
        return list(self._ask_each(step, "released", "release", questions).values())

    def inform(self, step: int, update_for: Callable[[str], pb.OwnerUpdate]) -> None:
        """Gives each owner its own view of the run."""
        for head, owner in self.heads.items():
            if owner:
                self._mailbox.send(head, step=step, owner_update=update_for(owner))

    def generate(self, step: int, request: pb.Generate) -> Iterator[str]:
        (head,) = self.heads
        for name in self.topology.present:
            self._mailbox.send(name, step=step, generate=request if name == head else pb.Generate())
        while True:
            piece = self._mailbox.receive(head, "text", step)
            if piece.refusal:
                raise InputError(piece.refusal[:1000])
            yield piece.text
            if piece.last:
                return

    def ask_head(self, step: int, request: pb.Generate) -> None:
        """Of a generation that `stays`. Any thread may call it."""
        self._mailbox.send(*self.heads, step=step, generate=request)

    def next_piece(self, step: int) -> pb.Text | None:
        """Likewise. None if none comes soon."""
        (head,) = self.heads
        if not self._mailbox.has_frame(head):
            self._mailbox.poll()
        return self._mailbox.receive(head, "text", step) if self._mailbox.has_frame(head) else None

    def dismiss_leaving(self, step: int) -> None:
        for owner in self.leaving:
            self._dismiss(owner, step=step, finish=pb.Finish(early=True))

    def dismiss(self, names: Collection[str], step: int) -> None:
        """Ends those parties, and leaves the others without a word."""
        self._mailbox.announce_end(_GOODBYE_SECONDS, True, names, step=step, finish=pb.Finish())

    def finish(self, step: int, early: bool, patience: float) -> None:
        """A party that died at the last moment has `patience` seconds to come back and hear that the run is over."""
        self._mailbox.announce_end(patience, until_answered=True, step=step, finish=pb.Finish(early=early))

    def _dismiss(self, owner: str, **fields: Any) -> None:
        self.attendance.dismiss(owner)
        for name in self.topology.at_site(owner):
            self._mailbox.send(name, **fields)

    def _heed(self, scores: Mapping[str, pb.Score]) -> None:
        self.wants_checkpoint = any(score.wants_checkpoint for score in scores.values())
        for owner in (owner_of(name) for name, score in scores.items() if score.stop):
            if owner and self._min_owners and len(self.heads) - len(self.leaving | {owner}) >= self._min_owners:
                self.leaving.add(owner)
            else:
                self._stop.set()

    def _ask(self, step: int, answer: str, **question: Any) -> dict[str, Any]:
        ((command, body),) = question.items()
        return self._ask_each(step, answer, command, dict.fromkeys(self.topology.present, body))

    def _ask_each(self, step: int, answer: str, command: str, questions: Mapping[str, Any]) -> dict[str, Any]:
        """Before the owners' copies of a module answer, they may have shares to be added up."""
        mailbox = self._mailbox
        mailbox.status.activity = ACTIVITIES[command]
        for name, body in questions.items():
            mailbox.send(name, step=step, **{command: body})
        if command == "begin" and self.topology.by_columns:
            pass_on(mailbox, self.topology.routes[0].last, self.topology.partners)
        groups = [group for group in self.topology.replica_groups if all(name in questions for name in group)]
        while groups:
            group = groups.pop(mailbox.first_ready(*groups))
            if mailbox.next_body(group[0]) == "share":
                relay.add_up(mailbox, group)
                groups.append(group)
        return {name: mailbox.receive(name, answer, step) for name in questions}
