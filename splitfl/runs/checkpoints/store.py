"""One party's checkpoints: a folder for each step, which appears whole or not at all."""

import logging
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from splitfl.core import files
from splitfl.core.errors import RunError, reason
from splitfl.core.tensor_file import read_tensors, write_tensors
from splitfl.core.tensors import AVERAGE, BEST, REFERENCE, Lazy
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.data_state import DataState
from splitfl.runs.checkpoints.record import Damaged, Digest, Record, Step, Versioned, read_record

INDEX = "state.json"
_WEIGHTS = "weights.safetensors"
_OPTIMIZER = "optimizer.safetensors"
# Beside the checkpoints, which all share it.
_FROZEN = "frozen.safetensors"
_WASTE = ".released"

log = logging.getLogger(__name__)


class Progress(Record):
    """A party's state, apart from its tensors."""

    run_id: str
    step: Step
    updates: Step
    loss_scale: Annotated[float, Field(ge=1)] | None
    good_steps: Step
    data_terms: DataState
    frozen: Digest | None
    # It identifies the party's secret, and does not give it away.
    secret: Digest | None


class _Index(Versioned):
    progress: Progress
    weights: Digest
    optimizer: Digest


class Held(NamedTuple):
    run_id: str
    step: int
    # Of the index, which holds the digests of the other files.
    digest: str


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Those that have a folder, sound or not."""
        matches = (re.fullmatch(r"step-(\d{8,18})", path.name, re.ASCII) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def held(self) -> list[Held]:
        """The checkpoints with a sound index. Their tensors are verified when they are loaded."""
        found = []
        for step in self.steps():
            try:
                found.append(Held(self.progress(step).run_id, step, self.digest(step)))
            except Damaged as damage:
                if self.path(step).exists():  # Otherwise a process that trains here has just released it.
                    log.warning("%s", damage)
        return found

    def data_state(self) -> DataState | None:
        """How the run reads its data, as its newest checkpoint says. None if it has none."""
        for step in reversed(self.steps()):
            with suppress(Damaged):
                return self.progress(step).data_terms
        return None

    def pin(self, step: int) -> files.Pin:
        """Keeps `release` from deleting that checkpoint, in any process. A later release deletes it."""
        with _reading(self.path(step) / INDEX) as index:
            return files.Pin(index)

    def digest(self, step: int) -> str:
        with _reading(self.path(step) / INDEX) as index:
            return files.sha256(index)

    def progress(self, step: int) -> Progress:
        stored = self._index(step).progress
        return stored.model_copy(update={"data_terms": migrations.with_stable_ids(stored.data_terms)})

    def weights(self, step: int) -> Lazy:
        """Those that training changes."""
        return self._tensors(self.path(step) / _WEIGHTS, self._index(step).weights)

    def optimizer(self, step: int) -> Lazy:
        return self._tensors(self.path(step) / _OPTIMIZER, self._index(step).optimizer)

    def listing(self, step: int) -> list[tuple[Path, str]]:
        """Those of the weights, the optimizer's state and the frozen weights, with their digests or else ""."""
        index, path = self._index(step), self.path(step)
        frozen = self.folder / _FROZEN, index.progress.frozen or ""
        return [(path / _WEIGHTS, index.weights), (path / _OPTIMIZER, index.optimizer), frozen]

    def verify(self, step: int) -> None:
        self.weights(step)
        self.optimizer(step)

    def averages(self, step: int) -> Lazy:
        """The best weights in the optimizer's state, or else the moving averages, under their weights' names."""
        state = self.optimizer(step)
        prefix = f"{BEST}." if any(key.startswith(f"{BEST}.") for key in state) else f"{AVERAGE}."
        layout = {key.removeprefix(prefix): kind for key, kind in state.layout.items() if key.startswith(prefix)}
        return Lazy(layout, lambda name: state[prefix + name])

    def reference(self, step: int) -> Lazy:
        """The part of the optimizer's state that holds an objective's reference model."""
        state = self.optimizer(step)
        return state.only(key for key in state if key.startswith(f"{REFERENCE}."))

    def frozen(self, step: int) -> Lazy:
        digest = self.progress(step).frozen
        return self._tensors(self.folder / _FROZEN, digest) if digest else Lazy.of({})

    def save_frozen(self, weights: Lazy, expected: str | None = None) -> str:
        """Returns their digest. Unless that is the `expected` one, nothing is changed."""
        path = self.folder / _FROZEN
        with writing(path), files.replacing(path) as draft:
            digest = write_tensors(draft, weights)
            if expected not in (None, digest):
                raise Damaged(f"{path} is missing or corrupt, and model.pretrained no longer has the same weights")
        return digest

    def save(self, progress: Progress, weights: Lazy, optimizer: Lazy) -> str:
        """Returns the checkpoint's digest. A folder that is already at that step stays until the new one is whole."""
        draft, final = self.folder / ".draft", self.path(progress.step)

        def write(name: str, tensors: Lazy) -> str:
            digest = write_tensors(draft / name, tensors)
            files.sync(draft / name)
            return digest

        try:
            with writing(final):
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir(parents=True)
                index = _Index(
                    progress=progress,
                    weights=write(_WEIGHTS, weights),
                    optimizer=write(_OPTIMIZER, optimizer),
                )
                files.replace_text(draft / INDEX, index.model_dump_json(indent=2))
                self._move_to_waste(final)
                draft.rename(final)
                files.sync(self.folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return self.digest(progress.step)

    def release(self, keep: Collection[int]) -> None:
        """A checkpoint that is newer than all of `keep` stays until the run has passed it."""
        for step in self.steps():
            if step not in keep and step < max(keep, default=0):
                with files.excluding_pins(self.path(step) / INDEX) as free, suppress(OSError):
                    if free:
                        self._move_to_waste(self.path(step))
        shutil.rmtree(self.folder / _WASTE, ignore_errors=True)

    def _move_to_waste(self, folder: Path) -> None:
        """In one move, so that no reader finds a part of it. The next release deletes it."""
        shutil.rmtree(self.folder / _WASTE, ignore_errors=True)
        with suppress(FileNotFoundError):
            folder.rename(self.folder / _WASTE)

    def _index(self, step: int) -> _Index:
        return read_record(_Index, self.path(step) / INDEX)

    def _tensors(self, path: Path, digest: str) -> Lazy:
        with _reading(path):
            if files.sha256(path) != digest:
                raise Damaged(f"{path} is corrupt: it does not match its hash")
            return read_tensors(path)


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except OSError as error:
        raise Damaged(f"cannot read {path}: {reason(error)}") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {reason(error)}; the earlier checkpoints are intact,"
            " so make room and start the same command again"
        ) from None
