"""Is the partner worth it? The head trains the same model on its own owner's columns alone, on the same rows."""

from pathlib import Path

from splitfl.federation.vertical.aligner import Aligner
from splitfl.job.load import build, settings_of, with_owners
from splitfl.job.names import SCHEDULER
from splitfl.job.topology import topology_of
from splitfl.reporting import comparison
from splitfl.runs.checkpoints.store import Store
from splitfl.runtime import unsplit
from splitfl.runtime.party.extension import PartyExtension
from splitfl.runtime.party.worker import Worker
from splitfl.runtime.scheduler.extension import SchedulerExtension
from splitfl.runtime.scheduler.manager import Manager
from splitfl.transport.wire import splitfl_pb2 as pb


class BaselineRequest(SchedulerExtension):
    def after_training(self, manager: Manager, regroups: bool) -> None:
        """Once a tabular run has reached its last step, if the labels' owner has columns and so does a partner."""
        quorum, step, topology = manager.quorum, manager.step, manager.quorum.topology
        has_both = topology.partners and topology.routes[0].tie and manager.config.model.is_tabular and quorum.evaluates
        if not (has_both and 0 < manager.total <= step) or comparison.read(manager.commits.run, step):
            return
        if scores := quorum.evaluate(step, manager.config.train.evaluation_size):
            (found,) = quorum.ask_each(step, "comparison", "compare", dict.fromkeys(quorum.heads, pb.Empty())).values()
            manager.reporter.compared(step, topology, scores, found)


class Baseline(PartyExtension):
    def __init__(self, worker: Worker, aligner: Aligner, run: Path) -> None:
        self._worker, self._aligner, self._run = worker, aligner, run
        self.commands = {"compare": self._answer}

    def _answer(self, frame: pb.Frame) -> None:
        self._worker.mailbox.send(SCHEDULER, step=frame.step, comparison=self._compare())

    def _compare(self) -> pb.Comparison:
        """Straight after an evaluation of the joint model. The result is empty if a stop came first."""
        worker, task = self._worker, self._worker.task
        name, plain = task.party.name, {"privacy.labels": False, "privacy.secret_init": False, "privacy.narrow": None}
        config = unsplit.in_fp32(build(with_owners(settings_of(task.config), [str(task.party.owner)]), plain), name)
        states = {party: Store(self._run / party).data_state() for party in topology_of(config).parties}
        model = unsplit.Unsplit(unsplit.load_tasks(config, self._run, states, self._aligner.shared), name)
        for step in range(1, worker.state.updates + 1):
            if worker.control.stop.is_set():
                return pb.Comparison()
            model.train(step)
        alone = task.metrics()
        loss, rows = model.evaluate(alone)
        score = pb.Score(loss_sum=loss * rows, tokens=rows, metrics=alone.figures())
        return pb.Comparison(alone=score, alone_roc=alone.roc(), joint_roc=worker.metrics.roc())
