"""A training step under DP-SGD. The usual flow runs on a few records at a time, and each is clipped before the next."""

import logging
from collections.abc import Mapping

import numpy as np

from splitfl.core.errors import InputError, ProtocolError
from splitfl.core.tensors import Tensors, TensorType
from splitfl.engines.clipping import record_gradients
from splitfl.engines.stage import MicroBatch, Replicable, Stage
from splitfl.privacy.dp import mechanism, refusals
from splitfl.privacy.secret import Secret
from splitfl.runtime.party.flow import Flow
from splitfl.runtime.party.neighbours import Neighbours
from splitfl.runtime.party.scaled import UnscaledStage
from splitfl.tasks.task import Task
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb

_VALUES = "values"

log = logging.getLogger(__name__)


class DpFlow:
    def __init__(self, task: Task, mailbox: Mailbox, flow: Flow, stage: Stage) -> None:
        config, name = task.config, task.party.name
        if not isinstance(stage, Replicable):
            raise InputError(f"under privacy.dp, the {name} runs on one rank; start it without --ranks", public=True)
        assert config.privacy.dp
        self._task, self._mailbox, self._flow, self._stage = task, mailbox, flow, stage
        self._clip, self._records = config.privacy.dp.clip, record_gradients(stage)
        self._buffers = [name for name, parameter in task.spec.parameters.items() if parameter.buffer]
        refusals.check_buffers(self._buffers)
        self._has_warned = False

    @property
    def takes_many_rows(self) -> bool:
        """A codec, or a defence of a cut, treats a row according to the others in its tensor."""
        wire, privacy = self._task.config.wire, self._task.config.privacy
        is_defended = privacy.activations or privacy.gradients or privacy.embedding_dp
        return self._records.takes_many_rows and wire.activations == wire.gradients == "raw" and not is_defended

    def train(self, step: int, draws: Mapping[int, pb.Draw]) -> None:
        """Leaves the noisy sum of the clipped gradients in the stage. `draws` are by route, and those take turns."""
        self._records.take_sum()
        buffers = self._buffer_values()
        places = {number: self._places(draw) for number, draw in draws.items()}
        turns = [
            (start // draw.rows_at_once, number, start) for number, draw in draws.items() for start in _starts(draw)
        ]
        for _, number, start in sorted(turns):
            draw = draws[number]
            rows = range(start, min(draw.records, start + draw.rows_at_once))
            self._add_records(step, number, draw, rows, places[number][rows.start : rows.stop])
        for name, values in self._buffer_values().items():
            if values != buffers[name]:
                raise refusals.changing_buffer(name)
        self._stage.replace_gradients(self._with_noise(self._records.take_sum(), draws))

    def _places(self, draw: pb.Draw) -> np.ndarray:
        """Of the batch's records in the dataset, at a party that has one."""
        if not self._task.dataset:
            return np.empty(0, int)
        return mechanism.sample(Secret(draw.sample_key), self._task.dataset.rows("data.train"), draw.rate)

    def _add_records(self, step: int, number: int, draw: pb.Draw, rows: range, places: np.ndarray) -> None:
        task, mailbox = self._task, self._mailbox
        batch = task.dataset.batch_of(places, draw.seed) if task.dataset else None
        # Dropout goes by a row's place, which other records shift. So it follows from a secret, and not from the step.
        micro = MicroBatch(draw.seed, 0, rows, True)
        self._flow.train_records(step, number, batch, micro, UnscaledStage(self._stage))
        neighbours = Neighbours.on(task.topology.routes[number], task.party.name)
        squares = self._records.squared_norms(len(rows))
        if neighbours.report_from:
            squares = squares + self._receive(neighbours.report_from, "record_norms", step, len(rows))
        if neighbours.report_to:
            mailbox.send_tensors(neighbours.report_to, "record_norms", step, 0, {_VALUES: squares.astype(np.float32)})
        if neighbours.answer_from:
            factors = self._receive(neighbours.answer_from, "record_factors", step, len(rows))
            if not ((factors >= 0) & (factors <= 1)).all():
                raise ProtocolError(neighbours.answer_from, "a clip factor that is none")
        else:
            factors = self._factors(squares)
        for peer in neighbours.answer_to:
            mailbox.send_tensors(peer, "record_factors", step, 0, {_VALUES: factors})
        self._records.add(factors.astype(np.float64) / draw.divisor)
        mailbox.stopwatch.take()

    def _factors(self, squares: np.ndarray) -> np.ndarray:
        if not (self._has_warned or np.isfinite(squares).all()):
            self._has_warned = True
            log.warning("A record's gradient is not finite. Under privacy.dp such records are left out of their steps.")
        return mechanism.clip_factors(squares, self._clip).astype(np.float32)

    def _receive(self, peer: str, body: str, step: int, rows: int) -> np.ndarray:
        expected = {_VALUES: TensorType("float32", (rows,))}
        return self._mailbox.receive_tensors(peer, body, step, 0, expected).tensors[_VALUES]

    def _with_noise(self, sums: Tensors, draws: Mapping[int, pb.Draw]) -> Tensors:
        """All that is trained gets noise, whether or not a record has touched it."""
        for name, parameter in self._task.spec.parameters.items():
            if not parameter.trained:
                continue
            total = sums[name] = np.asarray(sums.get(name, np.zeros(parameter.shape, np.float32)))
            rows = list(parameter.rows) or ...
            for draw in draws.values():
                total[rows] += mechanism.noise(Secret(draw.noise_key), name, total[rows].shape, draw.deviation)
        return sums

    def _buffer_values(self) -> dict[str, bytes]:
        state, _ = self._stage.state()
        return {name: state[name].tobytes() for name in self._buffers}


def _starts(draw: pb.Draw) -> range:
    return range(0, draw.records, draw.rows_at_once)
