"""A party's part in validating and in explaining the model of a table."""

from splitfl.core.errors import ProtocolError
from splitfl.data.tabular.cells import MAX_COLUMNS
from splitfl.data.tabular.dataset import Tabular
from splitfl.data.tabular.view import Variants
from splitfl.job.names import SCHEDULER
from splitfl.runtime.party.extension import PartyExtension
from splitfl.runtime.party.worker import Worker
from splitfl.tasks.calibration import Total
from splitfl.tasks.table_metrics import TableMetrics
from splitfl.tasks.tabular import TabularTask
from splitfl.transport.wire import splitfl_pb2 as pb


class EvaluatedRows(PartyExtension):
    """Gives an evaluation the rows that the scheduler asks for."""

    def __init__(self, worker: Worker, dataset: Tabular) -> None:
        self._dataset, task = dataset, worker.task
        self._names_blocks = task.party.reads == "inputs" and (worker.state.read_only or task.config.by_columns)
        self._max_variants, self._may_explain = MAX_COLUMNS * len(task.topology.parties), task.config.is_explainable

    def before_load(self) -> None:
        self._dataset.is_validating, self._dataset.variants = False, Variants()

    def after_load(self, begin: pb.Begin, ready: pb.Ready) -> None:
        ready.validation_rows = self._dataset.validation_rows
        if self._names_blocks:
            ready.blocks.extend(f"{name:.120}" for name in self._dataset.blocks().names)

    def before_evaluation(self, command: pb.Evaluate) -> None:
        asked = command.variants
        if asked.count and not self._may_explain:
            raise ProtocolError(SCHEDULER, "variants of rows, whose noise could be averaged away")
        if asked.count > self._max_variants or len(asked.names) not in (0, asked.count):
            raise ProtocolError(SCHEDULER, "an impossible number of variants")
        self._dataset.is_validating = command.validation
        self._dataset.variants = Variants(asked.count, asked.first, tuple(asked.names))


class Validator(PartyExtension):
    def __init__(self, worker: Worker, total: Total) -> None:
        """`total` adds up over the heads that are one model's."""
        task = worker.task
        assert isinstance(task, TabularTask)
        self._worker, self._task, self._total = worker, task, total
        of_a_head = {"calibrate": self._calibrate} if task.party.reads == "labels" else {}
        self.commands = {"keep_best": self._keep_best, **of_a_head}

    def _calibrate(self, _: pb.Frame) -> None:
        validated = self._worker.metrics
        assert isinstance(validated, TableMetrics)
        loss_sum = self._task.calibrate(validated, self._total)
        self._worker.answer(score=pb.Score(loss_sum=loss_sum, tokens=validated.count))

    def _keep_best(self, _: pb.Frame) -> None:
        self._task.keep_best(self._worker.stage, self._worker.metrics, self._total)
        self._worker.answer(score=pb.Score())
