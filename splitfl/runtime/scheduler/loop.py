"""The scheduler: gathers the parties, then runs steps, evaluations and checkpoints. It sees scalars only."""

import logging
import time

from splitfl.reporting.records import StepRecord, Summary
from splitfl.runtime.scheduler.decisions import decide, weigh
from splitfl.runtime.scheduler.manager import Manager
from splitfl.transport.mailbox import Interrupted
from splitfl.transport.wire import splitfl_pb2 as pb

log = logging.getLogger(__name__)


def run(manager: Manager) -> Summary:
    if manager.resumes_finishing():
        return manager.finish()
    while True:
        try:
            manager.begin()
            with manager.control.training():
                change = _train(manager)
                for extension in manager.extensions:
                    extension.after_training(manager, regroups=bool(change))
                if not change:
                    manager.await_mirrors()
                    return manager.finish()
            manager.reporter.interruption = change
            log.info("At step %d, %s.", manager.step, change)
        except Interrupted as why:
            manager.interrupted(str(why))


def _train(manager: Manager) -> str:
    """To the end of the run, or until the quorum is to change, which it then describes."""
    while True:
        manager.publish()
        evaluation = manager.evaluate_if_due()
        manager.stop_early_if_due()
        ends = manager.control.stop.is_set() or manager.step >= manager.total
        change = "" if ends else manager.change()
        manager.checkpoint_if_due(evaluation, is_last=ends or bool(change))
        if ends or change:
            return change
        _take_step(manager, manager.step + 1)


def _take_step(manager: Manager, step: int) -> None:
    began, quorum, topology = time.perf_counter(), manager.quorum, manager.quorum.topology
    command = pb.Train(batch=step, total_steps=min(manager.total, 2**63), trace=manager.reporter.tracing)
    for extension in manager.extensions:
        extension.before_step(manager, step, command)
    if not all(extension.allows_step(manager, command) for extension in manager.extensions):
        manager.total = manager.step
        return
    votes = quorum.train(step, command)
    weighed, rescales = weigh(topology, votes)
    decision, norm = decide(weighed, topology.clip_groups, manager.config.optimizer, manager.updates)
    quorum.decide(step, decision, rescales)
    for extension in manager.extensions:
        extension.after_decision(manager, step)
    manager.step, manager.updates = step, manager.updates + decision.apply
    seconds = time.perf_counter() - began
    record = StepRecord.of(step, topology, votes, decision, norm, seconds, manager.reporter.spent)
    for extension in manager.extensions:
        record = extension.before_record(manager, record)
    manager.record(record)
    manager.reporter.trace(step, votes)
    manager.watch_overflows(votes, decision)
