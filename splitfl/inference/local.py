"""Evaluates a checkpoint, or generates text from it, with the parties that this site has."""

from collections.abc import Callable, Sequence
from pathlib import Path

from splitfl.core.errors import InputError
from splitfl.data.text import prompts
from splitfl.inference import prediction
from splitfl.inference.prediction import Predictions
from splitfl.inference.session import with_parties
from splitfl.job.resolved import Mode, resolve
from splitfl.job.schema import CAUSAL_LM, Config
from splitfl.job.topology import topology_of
from splitfl.reporting.records import EvalRecord
from splitfl.runs.stored import StoredRun
from splitfl.runtime.party import texts
from splitfl.runtime.scheduler.quorum import Quorum
from splitfl.tasks.registry import task_of
from splitfl.transport.wire import splitfl_pb2 as pb


def evaluate(stored: StoredRun, config: Config) -> EvalRecord:
    sources = [config.as_read_by(owner).data for owner in config.owners or [""]]
    is_demo = task_of(config).name == CAUSAL_LM and not (config.owners or config.data.train)
    if not (is_demo or any(data.eval or data.eval_fraction for data in sources)):
        raise InputError("this run has no held-out data; add --set data.eval=FILE")

    def ask(quorum: Quorum) -> EvalRecord:
        scores = quorum.evaluate(stored.commit.step, config.train.evaluation_size)
        assert scores, "nobody asks for a stop"
        return EvalRecord.of(stored.commit.step, quorum.topology, scores, task_of(config).unit)

    record = with_parties(stored, config, stored.run, ask)
    assert record, "nobody asks for a stop"
    return record


def generate(stored: StoredRun, config: Config, request: pb.Generate, show: Callable[[str], object]) -> None:
    with_parties(stored, config, None, lambda quorum: list(map(show, quorum.generate(stored.commit.step, request))))


def predict(stored: StoredRun, given: Sequence[str], files: Sequence[Path], pairs: Sequence[str], path: Path) -> int:
    """Returns the number of rows that it has written to `path`."""
    settings, named = prediction.data_settings(stored.as_one_model().job(), given)
    if prediction.continues_texts(stored.job()):
        return _continue(stored, stored.config(files, pairs, settings), path)
    if absent := [owner for owner in stored.topology.owners if owner not in named]:
        raise InputError(f"add --data {absent[0]}=FILE; if that owner keeps its file at its own site, use --live")
    config, predictions = stored.config(files, pairs, settings), Predictions()
    size = config.train.evaluation_size
    with_parties(stored, config, stored.run, lambda quorum: quorum.evaluate(stored.commit.step, size), predictions)
    return predictions.write(path)


def _continue(stored: StoredRun, config: Config, path: Path) -> int:
    """Each prompt's likeliest continuation, of at most `data.seq_length` tokens."""
    found = prompts.read(resolve(config, topology_of(config).routes[0].last, Mode.PREDICT), stored.run)
    requests = [texts.request(prompt.text, False, config.data.seq_length, 0, 0, 1, 0) for prompt in found]
    for request, prompt in zip(requests, found, strict=True):
        request.messages.extend(pb.Message(role=role, content=content) for role, content in prompt.messages)
    step = stored.commit.step
    written = with_parties(stored, config, None, lambda quorum: ["".join(quorum.generate(step, r)) for r in requests])
    ids = {"id": [prompt.id for prompt in found]} if any(prompt.id for prompt in found) else {}
    prediction.write_csv(path, ids | {"prediction": written or []}, range(len(found)))
    return len(found)
