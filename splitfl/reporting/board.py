"""TensorBoard events."""

import secrets
import time
from pathlib import Path

from splitfl.core.imports import hiding
from splitfl.reporting import metrics
from splitfl.reporting.records import EvalRecord, StepRecord

# tensorboardX imports PyTorch wherever it is installed, for the sake of a type annotation.
with hiding("torch"):
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.record_writer import RecordWriter

FOLDER = "tensorboard"
# Some of these are drawn under other names.
_NOT_DRAWN = ("ppl", "tokens", "rows", "seconds", "loss_scale", "bytes", "time", "owners", "delta")


class Board:
    """Writes on the caller's thread. `SummaryWriter` has a thread of its own, whose death on a full disk blocks it."""

    def __init__(self, run: Path, first_step: int) -> None:
        (run / FOLDER).mkdir(exist_ok=True)
        self._file = RecordWriter(str(run / FOLDER / f"events.out.tfevents.{time.time_ns()}.{secrets.token_hex(2)}"))
        self._write(file_version="brain.Event:2")
        # Makes TensorBoard drop what earlier files hold from this step on.
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, record: StepRecord | EvalRecord) -> None:
        line = {name: value for name, value in metrics.fields(record).items() if name not in _NOT_DRAWN}
        scalars: dict[str, float | None] = {**metrics.numbers(line)}
        if isinstance(record, EvalRecord):
            scalars["eval/perplexity"] = record.ppl
        else:
            scalars["train/tokens_per_second"] = record.tokens / max(record.seconds, 1e-6)
            scalars |= {f"loss_scale/{name}": scale for name, scale in record.loss_scale.items()}
        scalars |= {f"{record.kind}_loss/{owner}": own.get("loss") for owner, own in (record.owners or {}).items()}
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items() if value is not None]
        self._write(step=record.step, summary=Summary(value=values))

    def close(self) -> None:
        self._file.close()

    def _write(self, **fields: object) -> None:
        self._file.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.flush()
