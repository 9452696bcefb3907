"""`splitfl.Run`."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from splitfl.api import copying, records
from splitfl.api.errors import plain_errors
from splitfl.core import imports
from splitfl.core.errors import InputError
from splitfl.inference import generation
from splitfl.inference.session import Session
from splitfl.job.load import Settings
from splitfl.job.schema import CAUSAL_LM
from splitfl.models.export import Dtype, Format
from splitfl.reporting import metrics
from splitfl.runs.stored import StoredRun, open_manifest, records_folder
from splitfl.tasks.registry import task_of
from splitfl.transport.wire import splitfl_pb2 as pb

PathLike = str | os.PathLike[str]
# A path, a Dataset, a DataFrame, a list of dicts, or a list of those. In a federation, also a dict of them by owner.
Data = Any
Chat = Sequence[Mapping[str, str]]


class Run:
    """A run's folder. `step` is "last", "best" or the number of a step that has a checkpoint.

    In a federation, `owner` chooses whose model is meant.
    """

    def __init__(self, path: PathLike, owner: str | None = None) -> None:
        self.path, self.owner = Path(path), owner
        self._functions: Mapping[str, Callable[..., Any]] = {}
        open_manifest(self.path)

    def __repr__(self) -> str:
        if self.owner:
            return f"Run({str(self.path)!r}, owner={self.owner!r})"
        return f"Run({str(self.path)!r})"

    @property
    def steps(self) -> list[dict[str, Any]]:
        """The training lines of `metrics.jsonl`."""
        return metrics.read_fields(records_folder(self.path, self.owner), "train")

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        return metrics.read_fields(records_folder(self.path, self.owner), "eval")

    def evaluate(self, data: Data = None, *, step: int | str = "last") -> dict[str, Any]:
        """On `data`, or on the run's held-out data."""
        stored = self._stored(step)
        with self._working() as scratch:
            settings: Settings = {}
            if data is not None:
                for owner, paths in _paths(data, stored, scratch).items():
                    settings |= {"data.eval": None, f"owners.{owner}.eval": paths} if owner else {"data.eval": paths}
            if any(scratch.iterdir()) and task_of(stored.job()).name == CAUSAL_LM:
                settings["data.cache_dir"] = str(scratch)  # Nothing would read these records' tokens again.
            return metrics.fields(Session.of(stored, stored.config(settings=settings)).evaluate())

    def predict(self, data: Data, *, step: int | str = "last", reasons: int = 0) -> list[dict[str, Any]]:
        """For each row, the fields that `splitfl predict` writes."""
        if reasons < 0:
            raise InputError("reasons should be 0 or more")
        stored = self._stored(step).as_one_model()
        with self._working() as scratch:
            by_owner, owners = _paths(data, stored, scratch), stored.topology.owners
            if owners[1:] and by_owner.keys() != set(owners):
                raise InputError(f"give each owner's rows, as in {{{', '.join(f'{one!r}: rows' for one in owners)}}}")
            given = [f"{owner}={path}" if owner else path for owner, paths in by_owner.items() for path in paths]
            found = Session.to_predict(stored, given).predicted(reasons)
        assert found, "a partner's part of a run cannot be opened"
        return found.as_json()

    def weights(self, *, step: int | str = "last") -> dict[str, np.ndarray]:
        return dict(self._stored(step).weights())

    def export(
        self,
        folder: PathLike,
        *,
        step: int | str = "last",
        adapter: bool = False,
        format: Format = "safetensors",
        dtype: Dtype = "fp32",
    ) -> None:
        self._stored(step).export(Path(folder), adapter, format=format, dtype=dtype)

    def generate(
        self,
        prompt: str | Chat | Sequence[str | Chat],
        *,
        step: int | str = "last",
        chat: bool = False,
        max_tokens: int = 100,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> Any:
        """The text that the model adds to a prompt or to a list of messages. For a list of those, a list of texts."""

        def request(one: str | Chat) -> pb.Generate:
            if isinstance(one, str):
                return generation.request(one, max_tokens, chat, temperature, top_k, top_p, seed)
            found = generation.request("", max_tokens, False, temperature, top_k, top_p, seed)
            found.messages.extend(_messages(one))
            return found

        stored, requests = self._stored(step).as_one_model(), list(map(request, records.listed(prompt)))
        with plain_errors(), imports.giving(self._functions):
            texts = Session.of(stored).generate(requests) if requests else []
        return texts[0] if isinstance(prompt, str) or records.are_records(prompt) else texts

    def _stored(self, step: int | str) -> StoredRun:
        return StoredRun(self.path, str(step), owner=self.owner)

    @contextmanager
    def _working(self) -> Iterator[Path]:
        """Yields a private folder for copies of records."""
        with plain_errors(), imports.giving(self._functions), tempfile.TemporaryDirectory(prefix="splitfl-") as scratch:
            yield Path(scratch)


def with_functions(run: Run, functions: Mapping[str, Callable[..., Any]]) -> Run:
    """With those that it was trained with, by the names that its job has for them."""
    run._functions = functions
    return run


def _paths(data: Data, stored: StoredRun, scratch: Path) -> dict[str, list[str]]:
    """By owner, or under "" if `data` does not say whose it is."""
    by_owner = {"": data}
    if isinstance(data, Mapping) and not records.are_records(data):
        if not stored.topology.owners:
            raise InputError("data takes a path, a Dataset, a DataFrame or a list of dicts; put one row in a list")
        by_owner = {stored.topology.owner_named(str(owner)): own for owner, own in data.items()}
    as_arrays = stored.job().model.is_custom
    paths = {
        owner: [copying.as_path(one, "data", scratch, as_arrays) for one in records.listed(own)]
        for owner, own in by_owner.items()
    }
    if not (paths and all(paths.values())):
        raise InputError("the data is empty; give at least one record")
    return paths


def _messages(chat: Any) -> list[pb.Message]:
    def is_plain(message: object) -> bool:
        return (
            isinstance(message, Mapping)
            and message.keys() == {"role", "content"}
            and all(isinstance(text, str) for text in message.values())
        )

    if not (isinstance(chat, list | tuple) and chat and all(map(is_plain, chat))):
        raise InputError('a prompt should be a text, or a list of messages with only a "role" and a "content"')
    return [pb.Message(role=message["role"], content=message["content"]) for message in chat]
