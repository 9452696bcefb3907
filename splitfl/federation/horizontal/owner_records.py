"""An owner's view of a federation's run, which its head keeps: the manifest and metrics, without the others' parts."""

import json

from pydantic import ValidationError

from splitfl.core.errors import ProtocolError
from splitfl.job.names import SCHEDULER
from splitfl.reporting import metrics
from splitfl.reporting.records import EvalRecord, StepRecord
from splitfl.runs.checkpoints import manifest
from splitfl.runs.checkpoints.manifest import Commit
from splitfl.runs.checkpoints.store import writing
from splitfl.runtime.party.extension import PartyExtension
from splitfl.runtime.party.worker import Worker
from splitfl.runtime.scheduler.extension import SchedulerExtension
from splitfl.runtime.scheduler.manager import Manager
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb


class OwnerUpdates(SchedulerExtension):
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox

    def before_begin(self, manager: Manager, start: Commit | None, begins: dict[str, pb.Begin]) -> None:
        for head, owner in self._mailbox.topology.remote_heads.items():
            begins[head].evaluated = bool(start and start.evaluated)
            if start and owner not in start.owners:
                begins[head].last_step = metrics.last_step_of(manager.commits.run, start.step, owner)

    def after_record(self, manager: Manager, record: StepRecord | EvalRecord) -> None:
        for head, owner in self._mailbox.topology.remote_heads.items():
            update = pb.OwnerUpdate(line=metrics.line(record.seen_by(owner)))
            self._mailbox.send(head, step=manager.step, owner_update=update)

    def before_release(self, manager: Manager) -> None:
        for head, owner in self._mailbox.topology.remote_heads.items():
            update = pb.OwnerUpdate(manifest=manager.commits.manifest.seen_by(owner).model_dump_json())
            self._mailbox.send(head, step=manager.step, owner_update=update)


class OwnerRecords(PartyExtension):
    def __init__(self, worker: Worker) -> None:
        self._worker, self._folder = worker, worker.state.folder
        self.commands = {"owner_update": self._keep}

    def after_load(self, begin: pb.Begin, ready: pb.Ready) -> None:
        with writing(self._folder / metrics.FILE):
            if self._worker.task.party.owner in begin.behind:
                metrics.rewind(self._folder, begin.last_step, evaluated=True)
            else:
                metrics.rewind(self._folder, self._worker.state.step, begin.evaluated)

    def _keep(self, frame: pb.Frame) -> None:
        update = frame.owner_update
        try:
            if update.manifest:
                manifest.write(self._folder, manifest.Manifest.model_validate_json(update.manifest))
            if update.line:
                record = metrics.record_of(json.loads(update.line))
                with writing(self._folder / metrics.FILE):
                    metrics.append(self._folder, record)
                self._worker.log.recorded(record)
        except (ValidationError, ValueError, KeyError, TypeError, RecursionError):
            raise ProtocolError(SCHEDULER, "a manifest or a line of metrics that is none") from None
