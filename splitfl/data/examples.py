"""The data of a model of the user's own. The embedding reads the inputs alone, and the head the labels alone."""

import bisect
import functools
import hashlib
import itertools
import zipfile
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from splitfl.core.errors import InputError, NoFiles
from splitfl.core.tensors import LABEL_PREFIX, WEIGHTS, Tensors
from splitfl.data import holdout, ids
from splitfl.data.batches import rows_of_step, rows_of_whole_batch
from splitfl.data.files import discovery
from splitfl.data.images import Images, list_images
from splitfl.data.labels import Labels
from splitfl.job.resolved import ResolvedJob
from splitfl.job.terms import Terms

IDS, IMAGES = "ids", "images"
MAX_ARCHIVE_BYTES = 16 << 30


@dataclass(frozen=True)
class ExampleBatch:
    arrays: Tensors
    counted: np.ndarray

    def inputs(self, rows: range) -> Tensors:
        return {name: array[rows.start : rows.stop] for name, array in self.arrays.items()}

    def add(self, rows: range, gradients: Tensors) -> None:
        """Inputs have no gradients to keep."""

    def row_gradients(self) -> Tensors:
        return {}

    def targets(self, rows: range, share: float) -> Tensors:
        labels = {LABEL_PREFIX + name: array for name, array in self.inputs(rows).items()}
        return labels | {WEIGHTS: self.counted[rows.start : rows.stop] * np.float32(share)}


class _Piece(NamedTuple):
    """What one file or folder holds for this party."""

    arrays: dict[str, Any]
    ids: list[str]
    classes: tuple[str, ...] = ()
    # The file gives the ids, as opposed to their being the rows' numbers.
    named: bool = False
    is_folder: bool = False


class Examples:
    def __init__(self, job: ResolvedJob, run: Path, history: Terms | None = None) -> None:
        """It is ready once `keep` has been called."""
        self._job, self._config, self._name, self._what = job, job.config, job.party.name, job.party.reads
        keys, predicts = discovery.keys_to_read(job, has_demo=False), job.predicts
        if job.trains and not job.data.train:
            raise InputError("a model of your own needs data.train: .npz files, or a folder of images")
        self.warnings: list[str] = []
        self._predicts = predicts
        self._kept, self._needs_no_labels = Labels.kept_in(history), predicts and self._what == "labels"
        self._history = history or {}
        self._pieces = {key: self._read(discovery.patterns(job, run, key), key) for key in keys}
        # Each key's rows, as their places among those of its files.
        self._usable = {key: self._ordered_rows(key) for key in keys}
        pieces = [piece for group in self._pieces.values() for piece in group]
        forms = [{name: (a.dtype.kind, a.shape[1:]) for name, a in piece.arrays.items()} for piece in pieces]
        if odd := [form for form in forms if form != forms[0]]:
            raise InputError(f"the {self._what} differ in their names, types or shapes: {forms[0]} and {odd[0]}")
        if len({piece.classes for piece in pieces} - {()}) > 1:
            raise InputError("the folders of images differ in their classes; give each the same subfolders")
        self._classes = max((piece.classes for piece in pieces), default=())

    @functools.cached_property
    def ids(self) -> dict[str, list[str]]:
        return {key: [ids.normalised([id_]) for id_ in self._ids(key, rows)] for key, rows in self._usable.items()}

    def keep(self, shared: dict[str, np.ndarray] | None = None) -> None:
        """`shared` says which of `ids` all owners have. Without it, every row is kept."""
        config = self._config
        self._rows = {key: rows[shared[key]] if shared else rows for key, rows in self._usable.items()}
        whole = dict(self._rows)
        if "data.train" in whole and (fraction := config.data.eval_fraction):
            self._rows["data.train"], self._rows["data.eval"] = holdout.split(whole["data.train"], fraction)
            self._pieces["data.eval"], whole["data.eval"] = self._pieces["data.train"], whole["data.train"]
        if "data.train" in whole and not self.rows("data.train"):
            raise InputError(
                f"{self._job.key('data.train')} has fewer rows than train.batch_size ({config.train.batch_size})"
            )
        self._terms = {"data.eval (row ids)": "none", "data.eval_fraction": str(config.data.eval_fraction or 0)}
        for key, rows in whole.items():
            names = [ids.normalised([id_]) if shared else id_ for id_ in self._ids(key, rows)]
            self._terms[f"{key} (row ids)"] = _digest(repr(names).encode())
            self._terms[f"{key} ({self._what})"] = _digest(
                *(_bytes(a) for piece in self._pieces[key] for a in piece.arrays.values())
            )

    @functools.cached_property
    def labels(self) -> Labels:
        """Of the head. Numbers that are not all whole, and are no classes' probabilities, are a regression's."""
        pieces = next(iter(self._pieces.values()), [])
        if self._needs_no_labels or not pieces:
            return self._kept or Labels(layout=dict.fromkeys(self._job.data.labels, ("int64", ())))
        first = np.concatenate([piece.arrays.get(self._job.data.labels[0], np.zeros(1)) for piece in pieces])
        first = first.reshape(len(first), -1)
        are_probabilities = first.shape[1] > 1 and np.allclose(first.sum(1), 1, atol=1e-3)
        return Labels(
            is_regression=first.dtype.kind == "f" and bool((first % 1).any()) and not are_probabilities,
            are_many=len(np.unique(first)) > 2,
            classes=self._classes,
            layout={name: (array.dtype.name, array.shape[1:]) for name, array in pieces[0].arrays.items()},
        )

    def terms(self) -> Terms:
        return self._terms

    def fitted(self) -> Terms:
        return self.labels.stored() if self._what == "labels" else {}

    def examples(self) -> tuple[np.ndarray, list[str] | None]:
        """The held-out rows' places in their files, and their ids if they have any."""
        rows, pieces = self._rows["data.eval"], self._pieces["data.eval"]
        return rows, self._ids("data.eval", rows) if all(piece.named or piece.is_folder for piece in pieces) else None

    def common_terms(self) -> Terms:
        key = "the classes of their images; give each the same subfolders"
        return {key: _digest(repr(self._classes).encode())} if self._classes else {}

    def describe(self, examples: int) -> dict[str, dict[str, Any]]:
        def example(key: str, index: int) -> str:
            arrays = self._batch(key, [index]).arrays.items()
            return "\n".join(
                f"{name} {list(a.shape[1:])}: {np.array2string(a[0].ravel(), threshold=8)}" for name, a in arrays
            )

        return {
            key: {"rows": len(rows), "examples": [example(key, index) for index in range(min(examples, len(rows)))]}
            for key, rows in self._rows.items()
        }

    def rows(self, key: str) -> int:
        """Training takes whole batches only: padding would show in a batch norm."""
        count = self._count(key)
        return count - count % self._config.train.batch_size if key == "data.train" else count

    def training_batch(self, step: int) -> ExampleBatch:
        size, count = self._config.train.batch_size, self._count("data.train")
        seed = self._config.seed if self._job.data.shuffle else None
        return self._batch("data.train", rows_of_whole_batch(step, count, size, seed))

    def evaluation_batch(self, index: int, size: int) -> ExampleBatch:
        return self._batch("data.eval", rows_of_step(index + 1, self._count("data.eval"), size, None))

    def _count(self, key: str) -> int:
        return len(self._rows.get(key, ()))

    def _ids(self, key: str, rows: np.ndarray) -> list[str]:
        written = [id_ for piece in self._pieces[key] for id_ in piece.ids]
        return [written[row] for row in rows]

    def _ordered_rows(self, key: str) -> np.ndarray:
        """By columns they are in the order of their ids, and otherwise in their files'."""
        rows = np.arange(sum(len(piece.ids) for piece in self._pieces[key]))
        if not self._config.by_columns:
            return rows
        if not all(piece.named or piece.is_folder for piece in self._pieces[key]):
            raise InputError(f'{self._job.key(key)} needs an array "{IDS}", by which the owners\' rows are matched')
        return ids.in_order(
            [ids.normalised([id_]) for id_ in self._ids(key, rows)], self._job.key(key), lambda row: f"row {row + 1}"
        )

    def _batch(self, key: str, indices: list[int]) -> ExampleBatch:
        if self._needs_no_labels:
            zeros = {
                name: np.zeros((len(indices), *shape), dtype) for name, (dtype, shape) in self.labels.layout.items()
            }
            return ExampleBatch(zeros, np.ones(len(indices), bool))
        pieces = self._pieces[key]
        firsts = list(itertools.accumulate((len(piece.ids) for piece in pieces), initial=0))
        places = [(at := bisect.bisect(firsts, index) - 1, index - firsts[at]) for index in self._rows[key][indices]]
        arrays = {name: np.stack([pieces[at].arrays[name][row] for at, row in places]) for name in pieces[0].arrays}
        return ExampleBatch(arrays, np.ones(len(indices), bool))

    def _read(self, patterns: list[str], key: str) -> list[_Piece]:
        paths, folders = [], []
        for pattern in patterns:
            if not (found := discovery.matches(pattern)):
                raise NoFiles(f"{self._job.key(key)}: no data file matches {pattern}")
            paths += [inner for path in found for inner in sorted(path.glob("*.[nN][pP][zZ]")) or [path]]
            folders += [path for path in found if path.is_dir()]
        read = {inner for path in paths for inner in (list_images(path) if path.is_dir() else [path])}
        unread = [path for folder in folders for path in discovery.every_file(folder) if path not in read]
        self.warnings += discovery.describe_unread(f"{self._job.key(key)} at the {self._name}", unread)
        pieces = [self._folder(path) if path.is_dir() else self._archive(path) for path in paths]
        if not (pieces := [piece for piece in pieces if piece.ids and (piece.arrays or self._needs_no_labels)]):
            named = ", ".join(self._job.data.labels)
            raise InputError(
                f"{self._job.key(key)} holds no {self._what} for the {self._name};"
                f" the labels are {named} ({self._job.key('data.labels')})"
            )
        counts = Counter(id_ for piece in pieces if piece.named for id_ in piece.ids)
        repeated = [id_ for id_, count in counts.items() if count > 1]
        if repeated and not self._has_begun_with(key, pieces):
            raise InputError(
                f"{self._job.key(key)}: {len(repeated):,} ids name more than one row, such as {repeated[0]!r:.80};"
                f' give each row an id of its own in "{IDS}"'
            )
        return pieces

    def _has_begun_with(self, key: str, pieces: list[_Piece]) -> bool:
        """A run that has checkpoints could not mend its ids without changing its data."""
        names = [id_ for piece in pieces for id_ in piece.ids]
        return self._history.get(f"{key} (row ids)") == _digest(repr(names).encode())

    def _folder(self, folder: Path) -> _Piece:
        """An image's id is its file's name, and its class is the subfolder that it is in."""
        if not (paths := list_images(folder)):
            raise InputError(f"{folder} holds no .npz file and no image")
        names, places = [path.name for path in paths], [path.relative_to(folder).parts for path in paths]
        if self._predicts:  # Two subfolders may hold files of one name.
            names = names if self._config.by_columns else list(map("/".join, places))
        if self._what == "inputs":
            return _Piece({IMAGES: Images(paths, self._job.data.image_size)}, names, is_folder=True)
        if self._needs_no_labels or any(len(place) == 1 for place in places):
            return _Piece({}, names, is_folder=True)
        classes = tuple(sorted(path.name for path in folder.glob("[!.]*") if path.is_dir()))
        numbers = {name: number for number, name in enumerate(classes)}
        return _Piece(
            {self._job.data.labels[0]: np.array([numbers.get(place[0], 0) for place in places])},
            names,
            classes,
            is_folder=True,
        )

    def _archive(self, path: Path) -> _Piece:
        try:
            with np.lib.npyio.NpzFile(cast(Any, path)) as archive:
                if sum(entry.file_size for entry in archive.zip.infolist()) > MAX_ARCHIVE_BYTES:
                    raise InputError(f"{path} unpacks to more than the limit of {MAX_ARCHIVE_BYTES >> 30} GiB")
                names = sorted(set(archive) - {IDS})
                ours = [name for name in names if (name in self._job.data.labels) == (self._what == "labels")]
                ours = [] if self._needs_no_labels else ours
                arrays = {name: np.atleast_1d(archive[name]) for name in ours}
                counted = (ours or names * self._needs_no_labels)[:1]
                count = sum(len(np.atleast_1d(arrays[name] if ours else archive[name])) for name in counted)
                given = [str(id_) for id_ in archive[IDS].reshape(-1)] if IDS in archive else None
        except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{path} is not a .npz file of plain arrays: {error}") from None
        if given is None and ours and ours == names and not self._predicts:
            raise InputError(f'{path} holds {self._what} alone, so it needs an array "{IDS}" that names each row')
        rows = [str(row) for row in range(count)] if given is None else given
        for name, array in arrays.items():
            if not name.isidentifier() or array.dtype.kind not in "fiub" or len(array) != len(rows):
                raise InputError(f"{path}: {name} should be numbers under a Python name, with {len(rows)} rows")
            if not np.isfinite(array).all():
                raise InputError(f"{path}: {name} holds a value that is not finite")
        return _Piece(
            {name: a.astype(np.float32, copy=False) if a.dtype.kind == "f" else a for name, a in arrays.items()},
            rows,
            named=given is not None,
        )


def _bytes(array: Any) -> Any:
    return np.ascontiguousarray(array).data if isinstance(array, np.ndarray) else array.tobytes()


def _digest(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
