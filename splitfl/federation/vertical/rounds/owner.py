"""The labels' owner's side of the rounds. Its backbone leads, and holds the keys."""

import numpy as np
from pydantic import ValidationError

from splitfl.core.errors import ProtocolError
from splitfl.core.tensors import BINS, HIDDEN, LABELS
from splitfl.data.tabular.scorecard import ColumnPoints, Points
from splitfl.engines.scorecard import INTERCEPT, POINTS, share_name, unit_name
from splitfl.engines.scorecard.additive import TARGET_UNIT, Design
from splitfl.engines.scorecard.encrypted import MODULUS, signed
from splitfl.engines.scorecard.owner import PointsStage, logits, outcomes_in
from splitfl.federation.vertical.rounds.participant import DATA, Offer, Participant
from splitfl.runtime.party.worker import Worker
from splitfl.tasks.calibration import Scored
from splitfl.tasks.scorecard import MAX_PARTNER_BINS
from splitfl.transport.wire import splitfl_pb2 as pb

# A request has few rows, so the points are laid out for those.
_ROWS_OF_A_REQUEST = 8


class OwnEnd(Participant):
    """The embedding or the head of the labels' owner. It gives the backbone its training rows."""

    def before_load(self) -> None:
        super().before_load()
        if self._task.party.reads == "inputs":
            layout = self._task.spec.layout
            offer = Offer(size=layout.size, layout=layout, shown=self._task.shown_columns())
            self._send_bytes(self._backbone, offer.model_dump_json().encode())

    def _step(self, step: int) -> pb.Score:
        assert self._task.dataset
        self._stamp, rows = step, self._task.dataset.sample()
        self._send(self._backbone, rows)
        if self._task.party.reads == "inputs":
            return pb.Score()
        scores = logits(self._receive(self._backbone)[HIDDEN], rows[LABELS])
        scored = Scored(scores, *outcomes_in(rows))
        self._task.learn_threshold(scored)
        return pb.Score(loss_sum=float(scored.losses().sum()), tokens=len(scores))


class Leader(Participant):
    """The backbone. Where there are several partners, it asks them all before it waits for any."""

    builds_stage = True

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        topology = worker.task.topology
        self._partners = {topology.site_of(name): name for name in topology.partners}
        self._own = self._route.tie.reader if self._route.tie else None

    @property
    def _stage(self) -> PointsStage:
        assert isinstance(self._worker.stage, PointsStage)
        return self._worker.stage

    def before_load(self) -> None:
        super().before_load()
        self._own_offer = self._receive_offer(self._own) if self._own else Offer(size=0)
        self._offers = {partner: self._receive_offer(name) for partner, name in self._partners.items()}
        self._task.fit_to(self._own_offer.layout, {partner: offer.size for partner, offer in self._offers.items()})
        self._worker.build()

    def after_load(self, begin: pb.Begin, ready: pb.Ready) -> None:
        for name in self._partners.values():
            self._send_bytes(name, self._stage.keys.public_key)
        self._deliver_points()

    def _receive_offer(self, peer: str) -> Offer:
        try:
            offer = Offer.model_validate_json(self._receive_bytes(peer))
        except ValidationError:
            raise ProtocolError(peer, "no description of its bins") from None
        overruns = any(first + len(column.bins) > offer.size for first, column in offer.shown.items())
        if overruns or (peer != self._own and not 0 < offer.size <= MAX_PARTNER_BINS):
            raise ProtocolError(peer, "an impossible description of its bins")
        return offer

    def _step(self, step: int) -> pb.Score:
        self._stamp, stage = step, self._stage
        outcomes = outcomes_in(self._receive(self._route.last))
        rows = len(outcomes.labels)
        design = Design(stage.spec.layout, self._receive(self._own)[BINS] if self._own else np.empty((rows, 0), int))
        freedoms = [offer.freedom for offer in self._offers.values()]
        if step == 1:
            stage.refit(design, outcomes, freedoms)
        scores, parts = stage.training_parts(design)
        asked = [one for one, offer in self._offers.items() if len(stage.rounds_with(one, rows).numbers) < offer.rounds]
        targets = {partner: outcomes.targets(scores, parts[partner]) for partner in asked}
        whole = {partner: np.rint(own / TARGET_UNIT).astype(np.int64) for partner, own in targets.items()}
        masked = self._multiply(whole, stage.spec.partners)
        numbers = self._multiply(masked, dict.fromkeys(asked, rows))
        for partner in asked:
            stage.add_round(partner, targets[partner], masked[partner], numbers[partner])
        with self._mailbox.stopwatch.span("compute", "fit"):
            stage.refit(design, outcomes, freedoms)
        self._combine()
        self._send(self._route.last, {HIDDEN: stage.training_parts(design)[0].astype(np.float32)})
        return pb.Score()

    def _combine(self) -> None:
        """Turns each partner's rounds into one set of points."""
        stage = self._stage
        if silent := [partner for partner in self._partners if f"amounts.{partner}" not in stage.history]:
            raise ProtocolError(self._partners[silent[0]], "an offer of no round")
        amounts = {partner: stage.history[f"amounts.{partner}"] for partner in self._partners}
        for partner, change in self._multiply(amounts, stage.spec.partners).items():
            stage.values[share_name(partner)] = (
                amounts[partner] @ stage.history[f"points.{partner}"] + change
            ) % MODULUS
        self._deliver_points()
        self._task.data_state |= self._known_points().stored()

    def _multiply(self, vectors: dict[str, np.ndarray], rows: dict[str, int]) -> dict[str, np.ndarray]:
        """By partner: its vector times its next matrix, which has that many `rows`."""
        keys, names = self._stage.keys, self._partners
        for partner, vector in vectors.items():
            self._send_ciphertexts(names[partner], keys.encrypt(vector, rows[partner]))
        return {one: keys.decrypt(self._receive_ciphertexts(names[one]), rows[one], names[one]) for one in vectors}

    def _deliver_points(self) -> None:
        for partner, name in self._partners.items():
            rows = (
                _ROWS_OF_A_REQUEST if self._offers[partner].scores_requests else self._task.config.train.evaluation_size
            )
            self._send_ciphertexts(name, self._stage.keys.encrypt(self._stage.values[share_name(partner)], rows))

    def _known_points(self) -> Points:
        """Each partner has just sent the masks of the columns that it shows."""
        values = self._stage.values
        known, hidden = _with_points(self._own_offer, values[POINTS]), []
        for partner, name in self._partners.items():
            offer, masks = self._offers[partner], self._receive(name).get(DATA, np.empty(0))
            if (masks.shape, masks.dtype) != ((offer.size,), np.int64):
                raise ProtocolError(name, "masks that are not those of its bins")
            known += _with_points(offer, signed(values[share_name(partner)] - masks) * values[unit_name(partner)])
            if sum(len(column.bins) for column in offer.shown.values()) < offer.size:
                hidden.append(partner)
        return Points(intercept=float(values[INTERCEPT][0]), columns=tuple(known), hidden=tuple(hidden))


def _with_points(offer: Offer, points: np.ndarray) -> list[ColumnPoints]:
    return [
        column.model_copy(update={"points": tuple(points[first : first + len(column.bins)].round(6).tolist())})
        for first, column in offer.shown.items()
    ]
