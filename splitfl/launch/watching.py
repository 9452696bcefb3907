"""Tells whoever started a run of its progress, whether the scheduler is a thread or a child process."""

import json
from collections.abc import Callable
from typing import Any

from splitfl.launch import control_socket
from splitfl.launch.child import Child
from splitfl.launch.control_socket import Event
from splitfl.reporting import metrics
from splitfl.reporting.records import EvalRecord, StepRecord
from splitfl.runtime.scheduler.extension import SchedulerExtension
from splitfl.runtime.scheduler.manager import Manager

# It is given each line of `metrics.jsonl`, and the number of the run's last step.
Watcher = Callable[[dict[str, Any], int], None]


class Watching(SchedulerExtension):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def after_record(self, manager: Manager, record: StepRecord | EvalRecord) -> None:
        # A copy, which the watcher may change.
        self._watcher(json.loads(metrics.line(record)), manager.total)


def for_parent() -> list[SchedulerExtension]:
    """In a child whose parent watches."""
    parent = control_socket.inherited()
    if not (parent and parent.config and parent.config.is_watched):
        return []
    return [Watching(lambda line, total: parent.report(Event.PROGRESS, message=json.dumps([line, total])))]


def pass_on(scheduler: Child, watcher: Watcher) -> None:
    """What that child has reported since the last call."""
    for report in scheduler.take(Event.PROGRESS):
        watcher(*json.loads(report.message))
