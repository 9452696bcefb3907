"""The scheduler's part in validation: it has the best weights kept, and ends a run that has stopped improving."""

import itertools
import logging
import math
from dataclasses import replace

from splitfl.job.tabular import VALIDATE_EVERY
from splitfl.reporting import metrics
from splitfl.reporting.records import StepRecord
from splitfl.runtime.scheduler.decisions import has_converged, is_best, is_due
from splitfl.runtime.scheduler.extension import SchedulerExtension
from splitfl.runtime.scheduler.manager import Manager
from splitfl.transport.wire import splitfl_pb2 as pb

log = logging.getLogger(__name__)


class Validation(SchedulerExtension):
    def after_begin(self, manager: Manager) -> None:
        """Losses are comparable only for as long as the same owners have taken part."""
        owners = set(manager.quorum.topology.remote_heads.values())
        steps = [record for record in metrics.read(manager.commits.run) if isinstance(record, StepRecord)]
        recent = itertools.takewhile(lambda record: set(record.owners or ()) == owners, reversed(steps))
        self._losses = [record.validation_loss for record in recent if record.validation_loss is not None][::-1]
        self._stop_if_converged(manager)

    def before_record(self, manager: Manager, record: StepRecord) -> StepRecord:
        quorum, step = manager.quorum, record.step
        if not (quorum.validates and (is_due(step, VALIDATE_EVERY) or step == manager.total)):
            return record
        loss = self._validate(manager, step)
        if not math.isfinite(loss):
            return record
        if is_best(loss, self._losses):
            quorum.ask_each(step, "score", "keep_best", dict.fromkeys(quorum.topology.present, pb.Empty()))
        self._losses.append(loss)
        self._stop_if_converged(manager)
        return replace(record, validation_loss=loss)

    def _validate(self, manager: Manager, step: int) -> float:
        """A stop waits for it. Otherwise a run that was stopped could end with other weights."""
        quorum, wanted_checkpoint = manager.quorum, manager.quorum.wants_checkpoint
        rows = {head: quorum.ready[head].validation_rows for head in quorum.heads}
        details = dict.fromkeys(quorum.topology.present, pb.Evaluate(validation=True))
        quorum.evaluate(step, manager.config.train.evaluation_size, rows, details, may_stop=False)
        quorum.wants_checkpoint |= wanted_checkpoint
        scores = quorum.ask_each(step, "score", "calibrate", dict.fromkeys(quorum.heads, pb.Empty())).values()
        return sum(score.loss_sum for score in scores) / max(1, sum(score.tokens for score in scores))

    def _stop_if_converged(self, manager: Manager) -> None:
        if manager.step < manager.total and has_converged(self._losses) and not manager.config.train.has_length:
            log.info("Stopping early: the validation loss has stopped falling. The model has the best weights.")
            manager.total = manager.step
