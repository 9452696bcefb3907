"""A partner's side of the rounds. It first decides how many it will answer."""

import logging
from collections.abc import Callable

import numpy as np

from splitfl.core.tensors import BINS
from splitfl.data.tabular.scorecard import Leakage
from splitfl.engines.scorecard.additive import Design, Smoother
from splitfl.engines.scorecard.encrypted import EncryptedVector, PublicKey
from splitfl.engines.scorecard.partner import PartnerStage
from splitfl.engines.scorecard.rehearsal import rebuilt_shares
from splitfl.federation.vertical.rounds.participant import DATA, Offer, Participant
from splitfl.job.schema import SCORECARD_ROUNDS
from splitfl.privacy.exposure import Exposure, through_scores
from splitfl.runtime.party.worker import Worker
from splitfl.transport.wire import splitfl_pb2 as pb

log = logging.getLogger(__name__)


class Partner(Participant):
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
        offer = Offer(size=task.spec.layout.size, scores_requests=task.job.scores_requests)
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
        self._send(backbone, {DATA: stage.mask * is_shown})
        return pb.Score()

    def _answer(self, multiply: Callable[[EncryptedVector], pb.Ciphertexts], length: int) -> None:
        vector = self._receive_vector(length)
        with self._mailbox.stopwatch.span("compute", "encrypted product"):
            product = multiply(vector)
        self._send_ciphertexts(self._backbone, product)

    def _receive_vector(self, length: int) -> EncryptedVector:
        return EncryptedVector(self._key, self._receive_ciphertexts(self._backbone), length, self._backbone)
