"""What all parties to a scorecard's rounds do: they vote as in any step, and exchange messages with the backbone."""

from abc import ABC, abstractmethod
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from splitfl.core.tensors import Tensors
from splitfl.data.tabular.scorecard import ColumnPoints
from splitfl.engines.scorecard import Layout
from splitfl.engines.scorecard.stage import as_tensor, ciphertexts_in
from splitfl.job.schema import SCORECARD_ROUNDS
from splitfl.runtime.party.extension import PartyExtension
from splitfl.runtime.party.worker import Gradients, Worker
from splitfl.tasks.scorecard import MAX_PARTNER_BINS, ScorecardTask
from splitfl.transport.wire import splitfl_pb2 as pb

DATA = "data"


class Offer(BaseModel):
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


class Participant(PartyExtension, ABC):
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
        self._send(peer, {DATA: as_tensor(data)})

    def _receive_bytes(self, peer: str) -> bytes:
        return self._receive(peer).get(DATA, np.empty(0)).tobytes()

    def _send_ciphertexts(self, peer: str, ciphertexts: pb.Ciphertexts) -> None:
        self._send_bytes(peer, ciphertexts.SerializeToString())

    def _receive_ciphertexts(self, peer: str) -> pb.Ciphertexts:
        return ciphertexts_in(self._receive(peer), DATA, peer)

    def before_load(self) -> None:
        # The step that the frames belong to. Those that open a quorum have none.
        self._stamp = 0
