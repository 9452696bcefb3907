"""Before each step under DP-SGD: the scorer of a route charges its owner's budget, and draws the batch and the noise.

A draw follows from the owner's secret and from all that the step's gradient depends on, the weights included. So a
true replay draws the same and gives the same sum. Any other step has a batch and noise of its own, and is charged.
"""

import hashlib
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from splitfl.core import seeds
from splitfl.core.errors import InputError, ProtocolError
from splitfl.job.names import SCHEDULER
from splitfl.privacy.dp import accounting, mechanism
from splitfl.privacy.dp.accounting import Plan
from splitfl.privacy.dp.ledger import FILE, Ledger
from splitfl.privacy.secret import Secret
from splitfl.runs.checkpoints.record import Record, Step
from splitfl.runs.checkpoints.store import Store
from splitfl.runtime.party.checkpointer import DP_BUDGET
from splitfl.runtime.party.extension import PartyExtension
from splitfl.runtime.party.neighbours import Neighbours
from splitfl.runtime.party.worker import Worker
from splitfl.transport.wire import splitfl_pb2 as pb

# Gives every owner in a secure sum the notes of all, in one order.
AllGather = Callable[[bytes], list[bytes]]
_KEY_BYTES = 32
_MAX_RECORDS = 2**24
# No value of the noise lies further out, in deviations.
_NOISE_REACH = 9


class _Note(Record):
    """What the owners in a sum tell each other before a step."""

    # Stands for the owner's weights, data and settings, and hides them.
    state: str
    records: Step
    total_steps: Step
    plan: Plan | None


class DpDraws(PartyExtension):
    def __init__(self, worker: Worker, all_gather: AllGather | None = None) -> None:
        """`all_gather` is given where the owners add up their gradients."""
        self._worker, self._task, self._mailbox = worker, worker.task, worker.mailbox
        self._all_gather = all_gather or (lambda note: [note])
        self.commands = {"ask_budget": self._draw_all}
        if self._task.party.reads == "labels":
            accounting.require()
            state = worker.state
            self._ledger = Ledger(state.folder, (Store(state.folder).data_state() or {}).get(DP_BUDGET))
            state.dp_budget = self._ledger.summary

    def _draw_all(self, frame: pb.Frame) -> None:
        mailbox, step, budget = self._mailbox, frame.step, pb.Budget()
        draws, own = {}, self._own_state()
        routes = mailbox.topology.routes_through(mailbox.name)
        sides = {number: Neighbours.on(route, mailbox.name) for number, route in routes.items()}
        # On every route first, since no owner draws until all have heard from their parties.
        states = {number: self._report(neighbours, step, own) for number, neighbours in sides.items()}
        for number, neighbours in sides.items():
            if neighbours.answer_from:
                draw = self._checked(mailbox.receive(neighbours.answer_from, "draw", step), neighbours.answer_from)
            else:
                draw, budget = self._draw(step, frame.ask_budget, states[number])
            for peer in neighbours.answer_to:
                mailbox.send(peer, step=step, draw=self._as_told_to(peer, draw))
            draws[number] = draw
        if not any(draw.is_refused for draw in draws.values()):
            self._worker.draws = draws
        mailbox.send(SCHEDULER, step=step, budget=budget)

    def _own_state(self) -> pb.RouteState:
        task, config, (weights, _) = self._task, self._task.config, self._worker.stage.state()
        local = task.spec.local
        settings = (
            *(local.engine, local.device, local.precision, local.frozen_precision, task.spec.seed),
            *(config.wire.activations, config.wire.gradients, config.train.evaluation_size, config.data.seq_length),
            *(Path(config.model.pretrained or "").name, config.model.revision, config.data.augment),
            *(config.model.dropout, config.lora.scale, config.privacy.shared()),
            # Left out at 0, so that a ledger from before this key still knows its steps.
            *([config.lora.dropout] if config.lora.dropout else []),
        )
        data = sorted(task.dataset.data_state().items()) if task.dataset else []
        digest = hashlib.sha256(seeds.digest(settings, data))
        for name in sorted(weights):
            rows = list(task.spec.parameters[name].rows) or ...
            digest.update(np.ascontiguousarray(weights[name][rows]).data)
        return pb.RouteState(digest=digest.digest(), takes_many_rows=self._worker.dp_flow.takes_many_rows)

    def _report(self, neighbours: Neighbours, step: int, own: pb.RouteState) -> pb.RouteState:
        """Returns the state of this party and of all that report before it."""
        state = own
        if neighbours.report_from:
            theirs = self._mailbox.receive(neighbours.report_from, "route_state", step)
            state = pb.RouteState(
                digest=hashlib.sha256(own.digest + theirs.digest).digest(),
                takes_many_rows=own.takes_many_rows and theirs.takes_many_rows,
            )
        if neighbours.report_to:
            self._mailbox.send(neighbours.report_to, step=step, route_state=state)
        return state

    def _draw(self, step: int, request: pb.Train, state: pb.RouteState) -> tuple[pb.Draw, pb.Budget]:
        task, ledger, secret = self._task, self._ledger, self._worker.state.secret
        assert secret and task.dataset and task.config.privacy.dp
        records, clip = task.dataset.rows("data.train"), task.config.privacy.dp.clip
        if not (records and step < request.total_steps < 2**63):
            raise ProtocolError(SCHEDULER, "a training step for a job that has none")
        own = secret.key_for("state", state.digest.hex()).hex()
        notes = self._gather(_Note(state=own, records=records, total_steps=request.total_steps, plan=ledger.plan))
        plan = self._plan(notes)
        batch = seeds.digest(step, plan, self._mailbox.topology.present_owners, [note.state for note in notes]).hex()
        is_covered = ledger.spend(plan, batch[:32], request.batch)
        self._worker.state.dp_budget = ledger.summary
        budget = pb.Budget(is_spent=not is_covered, epsilon=plan.epsilon_after(ledger.spent), delta=plan.delta)
        if not is_covered:
            return pb.Draw(is_refused=True), budget

        expected, train = plan.rate * records, task.config.train
        # With owners, the scheduler's decision turns this fixed divisor into the sum of their expected batch sizes.
        divisor = train.batch_size * len(task.topology.routes) if task.topology.row_owners else expected
        deviation = plan.noise * clip * mechanism.own_part(len(notes)) / divisor
        sample_key = secret.key_for("sample", batch)
        return pb.Draw(
            records=len(mechanism.sample(Secret(sample_key), records, plan.rate)),
            rows_at_once=train.evaluation_size if state.takes_many_rows else 1,
            divisor=divisor,
            deviation=deviation,
            noise_key=secret.key_for("noise", batch),
            seed=int.from_bytes(secret.key_for("seed", batch)[:7], "little"),
            sample_key=sample_key,
            rate=plan.rate,
            expected_records=expected,
            bound=_unlikely_count(expected) * clip / divisor + _NOISE_REACH * deviation,
        ), budget

    def _gather(self, own: _Note) -> list[_Note]:
        try:
            return [_Note.model_validate_json(note) for note in self._all_gather(own.model_dump_json().encode())]
        except ValidationError:
            raise ProtocolError(SCHEDULER, "another owner's note on its budget that is none") from None

    def _plan(self, notes: list[_Note]) -> Plan:
        """The owners in a sum rely on each other's noise, so they have one plan. A newcomer takes the others'."""
        config, settings = self._task.config, self._task.config.privacy.dp
        assert settings
        plans = {note.plan for note in notes if note.plan}
        if not plans:
            records, steps = max(note.records for note in notes), max(note.total_steps for note in notes)
            return accounting.plan(settings, records, config.train.batch_size, steps)
        plan = plans.pop()
        is_the_jobs = plan.epsilon == settings.epsilon and plan.delta == (settings.delta or plan.delta)
        if plans or not is_the_jobs or (not self._ledger.plan and plan.epsilon_after(plan.steps) > settings.epsilon):
            raise InputError(
                f"an owner's {FILE} holds the plan of another budget; restore privacy.dp, or choose another --out",
                public=True,
            )
        return plan

    def _as_told_to(self, peer: str, draw: pb.Draw) -> pb.Draw:
        """A party that reads no data learns neither which records are drawn, nor the noise of any party before it."""
        if draw.is_refused or self._task.topology.parties[peer].reads:
            return draw
        return pb.Draw(
            records=draw.records,
            rows_at_once=draw.rows_at_once,
            divisor=draw.divisor,
            deviation=draw.deviation,
            noise_key=Secret(draw.noise_key).key_for(peer),
            seed=draw.seed,
        )

    def _checked(self, draw: pb.Draw, peer: str) -> pb.Draw:
        most = self._task.config.train.evaluation_size if self._worker.dp_flow.takes_many_rows else 1
        is_sound = (
            draw.records <= _MAX_RECORDS
            and 1 <= draw.rows_at_once <= most
            and 0 < draw.divisor < math.inf
            and 0 <= draw.deviation < math.inf
            and len(draw.noise_key) == _KEY_BYTES
        )
        if not (draw.is_refused or is_sound):
            raise ProtocolError(peer, "a draw that is none")
        return draw


def _unlikely_count(expected: float) -> float:
    """A batch has more records than this with a chance below 1e-20."""
    return 2 * expected + 100
