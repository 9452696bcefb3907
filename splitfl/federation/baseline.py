"""Were the others worth it? When a table's run ends, each head compares the model with its owner's own."""

import logging
import math
from collections.abc import Callable
from pathlib import Path

from splitfl.core.errors import InputError
from splitfl.job.names import SCHEDULER
from splitfl.reporting import comparison
from splitfl.reporting.comparison import Comparison, Gain
from splitfl.reporting.records import EvalRecord
from splitfl.runs.checkpoints.store import Store, writing
from splitfl.runtime import own_model
from splitfl.runtime.own_model import OwnModel
from splitfl.runtime.party.extension import PartyExtension
from splitfl.runtime.party.worker import Worker
from splitfl.runtime.scheduler.explanation import Explanation
from splitfl.runtime.scheduler.extension import SchedulerExtension
from splitfl.runtime.scheduler.manager import Manager
from splitfl.runtime.unsplit import Shared
from splitfl.tasks.table_metrics import TableMetrics
from splitfl.tasks.tabular import TabularTask
from splitfl.transport.wire import splitfl_pb2 as pb

# Of a normal distribution, 95% lies within this many standard deviations.
_95_PER_CENT = 1.96

log = logging.getLogger(__name__)


class BaselineRequest(SchedulerExtension):
    def after_training(self, manager: Manager, regroups: bool) -> None:
        quorum, step, config = manager.quorum, manager.step, manager.config
        is_due = quorum.evaluates and not comparison.read(manager.commits.run, step)
        if not 0 < manager.total <= step or not (is_due or any(one.lacks_own_model for one in quorum.ready.values())):
            return
        size = config.train.evaluation_size
        if quorum.evaluates and config.by_columns and config.is_explainable:
            Explanation.of(quorum).evaluate(quorum, step, size, is_sample=True)
        scores = quorum.evaluate(step, size)
        if scores is not None:
            found = quorum.ask_each(step, "comparison", "compare", dict.fromkeys(quorum.heads, pb.Empty()))
            manager.reporter.compared(step, quorum.topology, scores, found)


class Baseline(PartyExtension):
    def __init__(self, worker: Worker, run: Path, shared: Callable[[], Shared | None]) -> None:
        """`shared` gives the rows that all owners have, by columns."""
        self._worker, self._task, self._run, self._shared = worker, worker.task, run, shared
        topology = self._task.topology
        self._keeps_model = bool(topology.partners and topology.routes[0].tie)
        self._compares = self._keeps_model or bool(topology.row_owners[1:])
        self.commands = {"compare": self._answer}

    def after_load(self, begin: pb.Begin, ready: pb.Ready) -> None:
        state = self._worker.state
        ready.lacks_own_model = self._keeps_model and own_model.stored_step(state.folder) != state.step

    def _answer(self, frame: pb.Frame) -> None:
        self._worker.answer(comparison=self._compare(frame.step))

    def _compare(self, step: int) -> pb.Comparison:
        """Straight after an evaluation of the joint model. The result is empty if a stop came first."""
        worker, joint = self._worker, self._worker.metrics
        assert isinstance(joint, TableMetrics)
        model = self._trained_alone() if self._keeps_model or (self._compares and joint.count) else None
        if worker.control.stop.is_set():
            return pb.Comparison()
        if model and self._keeps_model:
            model.save(worker.state.folder, step)
        if not joint.count:
            return pb.Comparison()
        alone = model.evaluate() if model else None
        review = self._review(step, joint, alone)
        if self._task.party.site == self._task.topology.scheduler_site:
            return pb.Comparison(review=review.model_dump_json())
        with writing(worker.state.folder / comparison.FILE):
            comparison.write(worker.state.folder, review)
        worker.log.compared(review)
        return pb.Comparison(alone=_score(alone) if alone else None)

    def _trained_alone(self) -> OwnModel | None:
        worker, task = self._worker, self._task
        assert isinstance(task, TabularTask)
        own = [name for name in task.topology.at_site(task.party.site) if name != SCHEDULER and not task.is_pooled]
        states = {name: Store(self._run / name).data_state() for name in own}
        try:
            model = OwnModel(task.config, task.party.name, self._run, states, self._shared())
        except InputError as error:  # Its own rows may have one class only.
            log.warning("%s can train no model alone to compare with: %s", task.party.owner, error)
            return None
        model.train(worker.state.updates, worker.control.stop)
        return model

    def _review(self, step: int, joint: TableMetrics, alone: TableMetrics | None) -> Comparison:
        review = Comparison(
            step=step,
            owner=self._task.party.site,
            joint=EvalRecord.of_score(step, _score(joint), "rows"),
            joint_roc=joint.roc(),
            calibration=joint.calibration(),
            importance=joint.importance,
        )
        if joint.has_two_classes:
            review.positive, review.threshold = joint.positive_class, round(joint.threshold, 6)
        if alone:
            review.alone, review.alone_roc = EvalRecord.of_score(step, _score(alone), "rows"), alone.roc()
            review.gain = _gain(joint, alone)
        return review


def _score(metrics: TableMetrics) -> pb.Score:
    return pb.Score(loss_sum=metrics.loss_sum, tokens=metrics.count, metrics=metrics.figures())


def _gain(joint: TableMetrics, alone: TableMetrics) -> Gain | None:
    """Both were scored on the same rows, so their errors are compared row by row."""
    if joint.labels.is_regression != alone.labels.is_regression:
        return None
    ours, theirs = joint.influences(), alone.influences()
    if ours is None or theirs is None:
        return None
    if joint.labels.is_regression:
        gain = alone.figures()["rmse"] - joint.figures()["rmse"]
    else:
        gain = joint.figures()["auc"] - alone.figures()["auc"]
    margin = _95_PER_CENT * math.sqrt(((ours - theirs) ** 2).sum())
    return Gain(value=gain, low=gain - margin, high=gain + margin) if math.isfinite(gain + margin) else None
