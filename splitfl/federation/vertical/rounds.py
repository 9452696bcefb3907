"""A scorecard's training step, which takes the place of the flow's. The backbone leads, and holds the keys."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from splitfl.core.errors import ProtocolError
from splitfl.core.tensors import BINS, HIDDEN, LABELS, Tensors
from splitfl.data.tabular.scorecard import ColumnPoints, Leakage, Points
from splitfl.engines.scorecard import INTERCEPT, POINTS, Layout, share_name, unit_name
from splitfl.engines.scorecard.additive import TARGET_UNIT, Design, Smoother
from splitfl.engines.scorecard.encrypted import MODULUS, EncryptedVector, PublicKey, signed
from splitfl.engines.scorecard.owner import PointsStage, logits, outcomes_in
from splitfl.engines.scorecard.partner import PartnerStage
from splitfl.engines.scorecard.rehearsal import rebuilt_shares
from splitfl.engines.scorecard.stage import as_tensor, ciphertexts_in
from splitfl.job.schema import SCORECARD_ROUNDS
from splitfl.privacy.exposure import Exposure, through_scores
from splitfl.runtime.party.extension import PartyExtension
from splitfl.runtime.party.worker import Gradients, Worker
from splitfl.tasks.calibration import Scored
from splitfl.tasks.scorecard import MAX_PARTNER_BINS, ScorecardTask
from splitfl.transport.wire import splitfl_pb2 as pb

_DATA = "data"
# A request has few rows, so the points are laid out for those.
_ROWS_OF_A_REQUEST = 8

log = logging.getLogger(__name__)


class _Offer(BaseModel):
    """What an embedding tells the backbone in each quorum."""

    size: Annotated[int, Field(ge=0)]
    # Only the labels' owner's own.
    layout: Layout = Layout()
    # A partner's: how many rounds it answers, and whether it waits for requests.
    rounds: Annotated[int, Field(ge=0, le=SCORECARD_ROUNDS)] = 0
    scores_requests: bool = False
    # The degrees of freedom of its ridge regression.
    freedom: Annotated[int, Field(ge=0, le=MAX_PARTNER_BINS)] = 0
    shown: dict[Annotated[int, Field(ge=0)], ColumnPoints] = {}


class _Participant(PartyExtension, ABC):
    def __init__(self, worker: Worker) -> None:
        task = worker.task
        assert isinstance(task, ScorecardTask)
        self._worker, self._task, self._mailbox = worker, task, worker.mailbox
        (self._route,) = task.topology.routes
        self._backbone = self._route.names[-2]
        self.commands = {"train": self._train}

    @abstractmethod
    def _step(self, step: int) -> pb.Score:
        """The head's has the training loss."""

    def _train(self, frame: pb.Frame) -> None:
        worker = self._worker
        vote = pb.Vote(score=self._step(frame.step), loss_scale=1.0, scale_is_fixed=True)
        vote.score.stop = worker.control.stop.is_set()
        worker.vote_and_update(frame.step, frame.train, vote, Gradients({}, 1.0))

    def _send(self, peer: str, tensors: Tensors) -> None:
        self._mailbox.send_tensors(peer, "scorecard", self._stamp, 0, tensors)

    def _receive(self, peer: str) -> Tensors:
        limit = self._task.config.party(self._task.party.name).max_cut_bytes
        return self._mailbox.receive_tensors(peer, "scorecard", self._stamp, 0, limit).tensors

    def _send_bytes(self, peer: str, data: bytes) -> None:
        self._send(peer, {_DATA: as_tensor(data)})

    def _receive_bytes(self, peer: str) -> bytes:
        return self._receive(peer).get(_DATA, np.empty(0)).tobytes()

    def _send_ciphertexts(self, peer: str, ciphertexts: pb.Ciphertexts) -> None:
        self._send_bytes(peer, ciphertexts.SerializeToString())

    def _receive_ciphertexts(self, peer: str) -> pb.Ciphertexts:
        return ciphertexts_in(self._receive(peer), _DATA, peer)

    def before_load(self) -> None:
        # The step that the frames belong to. Those that open a quorum have none.
        self._stamp = 0


class OwnEnd(_Participant):
    """The embedding or the head of the labels' owner. It gives the backbone its training rows."""

    def before_load(self) -> None:
        super().before_load()
        if self._task.party.reads == "inputs":
            layout = self._task.spec.layout
            offer = _Offer(size=layout.size, layout=layout, shown=self._task.shown_columns())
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


class Partner(_Participant):
    def __init__(self, worker: Worker, permit: Callable[[Exposure], None]) -> None:
        """`permit` refuses an exposure to another site, unless the job trusts that site."""
        super().__init__(worker)
        self._permit, self._measured, self._rounds = permit, dict[str, str](), 0
        leakage = self._task.leakage
        if worker.state.read_only and leakage and not leakage.safe_rounds:
            permit(self._exposure(leakage.shares[0]))

    @property
    def _stage(self) -> PartnerStage:
        assert isinstance(self._worker.stage, PartnerStage)
        return self._worker.stage

    def before_load(self) -> None:
        super().before_load()
        task = self._task
        offer = _Offer(size=task.spec.layout.size, scores_requests=task.job.scores_requests)
        if self._worker.state.read_only:
            self._check_shown()
        else:
            self._measure()
            offer.freedom = round(self._smoother.freedom)
            offer.rounds, offer.shown = self._rounds, task.shown_columns()
        self._send_bytes(self._backbone, offer.model_dump_json().encode())

    def after_load(self, begin: pb.Begin, ready: pb.Ready) -> None:
        self._stage.secret = self._task.own_secret(self._worker.state.secret)
        self._key = PublicKey(self._receive_bytes(self._backbone), self._backbone)
        self._stage.points = self._receive_vector(self._task.spec.layout.size)

    def _check_shown(self) -> None:
        """To show more columns than were shown in training is to show more of the rest, by an unknown share."""
        task, hidden = self._task, self._task.spec.hidden
        measured = task.leakage.hidden if task.leakage else hidden
        if any(hidden) and any(was and not is_now for was, is_now in zip(measured, hidden, strict=True)):
            how = f"that it hides, now that {task.job.key('data.explain')} shows more of the others"
            remedy = "show the columns that were shown in training, or run the training command with the new list"
            self._permit(self._exposure(1.0)._replace(how=how, remedies=(remedy,)))

    def _measure(self) -> None:
        """Decides how many rounds to answer, before any is."""
        task = self._task
        assert task.dataset
        if self._measured != task.dataset.data_state():
            self._measured, self._rows, spec = task.dataset.data_state(), task.dataset.sample(), task.spec
            self._smoother = Smoother(Design(spec.layout, self._rows[BINS]))
            shares = rebuilt_shares(spec.layout, self._rows[BINS], spec.hidden)
            measured = Leakage(shares=tuple(round(share, 3) for share in shares), hidden=spec.hidden)
            self._rounds = self._allowed_rounds(measured)
            answered_before = task.leakage.rounds if task.leakage else 0
            task.leakage = measured.model_copy(update={"rounds": max(self._rounds, answered_before)})
        assert task.leakage
        task.data_state |= task.leakage.stored()

    def _allowed_rounds(self, leakage: Leakage) -> int:
        exposure = self._exposure(leakage.shares[-1])
        rounds = SCORECARD_ROUNDS if exposure.is_trusted_in(self._task.config) else leakage.safe_rounds
        if not rounds:
            self._permit(exposure)
            return SCORECARD_ROUNDS
        log.info(
            "%s answers %d of %d rounds. From them, %s could rebuild about %.0f%% of its hidden columns.",
            *(exposure.owner, rounds, SCORECARD_ROUNDS, exposure.reader, 100 * leakage.shares[rounds - 1]),
        )
        return rounds

    def _exposure(self, share: float) -> Exposure:
        return through_scores(self._task.topology, self._task.party.site, share)

    def _step(self, step: int) -> pb.Score:
        self._stamp, stage, backbone, size = step, self._stage, self._backbone, self._task.spec.layout.size
        if stage.rounds < self._rounds:
            self._answer(lambda targets: stage.smooth(targets, self._smoother), len(self._rows[BINS]))
            self._answer(lambda points: stage.numbers(points, self._rows), size)
        self._answer(lambda amounts: stage.combine(amounts, step), stage.rounds)
        stage.points = self._receive_vector(size)
        is_shown = np.repeat(np.logical_not(self._task.spec.hidden), self._task.spec.layout.counts)
        self._send(backbone, {_DATA: stage.mask * is_shown})
        return pb.Score()

    def _answer(self, multiply: Callable[[EncryptedVector], pb.Ciphertexts], length: int) -> None:
        vector = self._receive_vector(length)
        with self._mailbox.stopwatch.span("compute", "encrypted product"):
            product = multiply(vector)
        self._send_ciphertexts(self._backbone, product)

    def _receive_vector(self, length: int) -> EncryptedVector:
        return EncryptedVector(self._key, self._receive_ciphertexts(self._backbone), length, self._backbone)


class Leader(_Participant):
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
        self._own_offer = self._receive_offer(self._own) if self._own else _Offer(size=0)
        self._offers = {partner: self._receive_offer(name) for partner, name in self._partners.items()}
        self._task.fit_to(self._own_offer.layout, {partner: offer.size for partner, offer in self._offers.items()})
        self._worker.build()

    def after_load(self, begin: pb.Begin, ready: pb.Ready) -> None:
        for name in self._partners.values():
            self._send_bytes(name, self._stage.keys.public_key)
        self._deliver_points()

    def _receive_offer(self, peer: str) -> _Offer:
        try:
            offer = _Offer.model_validate_json(self._receive_bytes(peer))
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
            offer, masks = self._offers[partner], self._receive(name).get(_DATA, np.empty(0))
            if (masks.shape, masks.dtype) != ((offer.size,), np.int64):
                raise ProtocolError(name, "masks that are not those of its bins")
            known += _with_points(offer, signed(values[share_name(partner)] - masks) * values[unit_name(partner)])
            if sum(len(column.bins) for column in offer.shown.values()) < offer.size:
                hidden.append(partner)
        return Points(intercept=float(values[INTERCEPT][0]), columns=tuple(known), hidden=tuple(hidden))


def _with_points(offer: _Offer, points: np.ndarray) -> list[ColumnPoints]:
    return [
        column.model_copy(update={"points": tuple(points[first : first + len(column.bins)].round(6).tolist())})
        for first, column in offer.shown.items()
    ]


def extension_for(worker: Worker, permit: Callable[[Exposure], None]) -> PartyExtension:
    party = worker.task.party
    if party.name in worker.task.topology.partners:
        return Partner(worker, permit)
    return OwnEnd(worker) if party.reads else Leader(worker)
