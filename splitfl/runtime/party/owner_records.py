"""An owner's view of a federation's run, which its head keeps: the manifest and metrics, without the others' parts."""

import json
from pathlib import Path

from pydantic import ValidationError

from splitfl.core.errors import ProtocolError
from splitfl.job.names import SCHEDULER
from splitfl.reporting import metrics
from splitfl.reporting.site_log import SiteLog
from splitfl.runs.checkpoints import manifest
from splitfl.runs.checkpoints.store import writing
from splitfl.transport.wire import splitfl_pb2 as pb

FILES = (manifest.FILE, metrics.FILE)


def rewind(folder: Path, step: int, evaluated: bool) -> None:
    with writing(folder / metrics.FILE):
        metrics.rewind(folder, step, evaluated)


def keep(folder: Path, update: pb.OwnerUpdate, log: SiteLog) -> None:
    try:
        if update.manifest:
            manifest.write(folder, manifest.Manifest.model_validate_json(update.manifest))
        if update.line:
            with writing(folder / metrics.FILE):
                metrics.append(folder, record := metrics.record_of(json.loads(update.line)))
            log.recorded(record)
    except (ValidationError, ValueError, KeyError, TypeError, RecursionError):
        raise ProtocolError(SCHEDULER, "a manifest or a line of metrics that is none") from None
