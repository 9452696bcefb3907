"""The Python API. All that is public is listed in `splitfl.__all__`, and described in docs/python.md."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from splitfl.core.control import Control
from splitfl.core.errors import InputError, PeerError, RunError, full_disk_as_error
from splitfl.inference import generation
from splitfl.inference.session import Session
from splitfl.job.load import read_file, read_mapping
from splitfl.launch import supervisor, training
from splitfl.planning.settling import settle
from splitfl.reporting import metrics
from splitfl.runs.stored import StoredRun, open_manifest, records_folder

PathLike = str | os.PathLike[str]


def train(*job: PathLike | Mapping[str, Any], out: PathLike, processes: bool = False) -> "Run":
    """Trains, or continues, the run in `out`. Each part of `job` is a file or a dict, and the later wins.

    With `processes` it is `splitfl launch`, and otherwise `splitfl simulate`, which then prints nothing.
    Either way, the backbones of a job with a `provider` run there.
    """
    layers = [read_mapping(part) if isinstance(part, Mapping) else read_file(Path(part)) for part in job]
    with _plain_errors():
        config = settle(layers, Path(out))
        if processes:
            supervisor.launch(config, Path(out), Control())
        else:
            training.simulate(config, Path(out))
    return Run(out)


class Run:
    """A run's folder. `step` is "last", "best" or the number of a step that has a checkpoint.

    In a federation, `owner` chooses whose model is meant.
    """

    def __init__(self, path: PathLike, owner: str | None = None) -> None:
        self.path, self.owner = Path(path), owner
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

    def evaluate(self, data: PathLike | None = None, *, step: int | str = "last") -> dict[str, Any]:
        """On `data`, or on the run's held-out data."""
        stored = self._stored(step)
        with _plain_errors():
            config = stored.config(settings={} if data is None else {"data.eval": os.fspath(data)})
            return metrics.fields(Session.of(stored, config).evaluate())

    def weights(self, *, step: int | str = "last") -> dict[str, np.ndarray]:
        return dict(self._stored(step).weights())

    def export(self, folder: PathLike, *, step: int | str = "last", adapter: bool = False) -> None:
        self._stored(step).export(Path(folder), adapter)

    def generate(
        self,
        prompt: str,
        *,
        step: int | str = "last",
        chat: bool = False,
        max_tokens: int = 100,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> str:
        """The text that the model adds."""
        stored = self._stored(step).as_one_model()
        request = generation.request(prompt, max_tokens, chat, temperature, top_k, top_p, seed)
        with _plain_errors():
            (text,) = Session.of(stored).generate([request])
        return text

    def _stored(self, step: int | str) -> StoredRun:
        return StoredRun(self.path, str(step), owner=self.owner)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        with full_disk_as_error():
            yield
    except PeerError as error:
        raise (InputError if error.status == InputError.status else RunError)(str(error)) from None
