"""The data of a model of the user's own. The embedding reads the inputs alone, and the head the labels alone."""

import functools
import itertools
import zipfile
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import LABEL_PREFIX, WEIGHTS, Tensors
from splitfl.data import ids
from splitfl.data.dataset import RowDataset, digest
from splitfl.data.files.discovery import File, FileKind, Listing, others_in
from splitfl.data.files.unpacking import NUMPY_HEADER
from splitfl.data.labels import Labels
from splitfl.data.vision.images import Images, list_images
from splitfl.job.fingerprint import Fingerprint
from splitfl.job.resolved import ResolvedJob
from splitfl.runs.checkpoints.data_state import ROW_IDS, DataState, values_id

IDS, IMAGES = "ids", "images"
MAX_ARCHIVE_BYTES = 16 << 30


@dataclass(frozen=True)
class ExampleBatch:
    arrays: Tensors
    counted: np.ndarray

    def read(self, rows: range) -> Tensors:
        return {name: array[rows.start : rows.stop] for name, array in self.arrays.items()}

    def targets(self, rows: range, share: float) -> Tensors:
        labels = {LABEL_PREFIX + name: array for name, array in self.read(rows).items()}
        return labels | {WEIGHTS: self.counted[rows.start : rows.stop] * np.float32(share)}


class _Piece(NamedTuple):
    """What one file or folder holds for this party."""

    arrays: dict[str, Any]
    ids: list[str]
    classes: tuple[str, ...] = ()
    # The file gives the ids, as opposed to their being the rows' numbers.
    named: bool = False
    is_folder: bool = False


@dataclass(frozen=True)
class _Pieces:
    pieces: list[_Piece]

    def __len__(self) -> int:
        return sum(len(piece.ids) for piece in self.pieces)

    @property
    def ids(self) -> list[str]:
        return [id_ for piece in self.pieces for id_ in piece.ids]


class Examples(RowDataset[_Pieces, ExampleBatch]):
    def __init__(self, job: ResolvedJob, run: Path, data_state: DataState | None = None) -> None:
        self._what, self._stored_state = job.party.reads, data_state or {}
        self._needs_no_labels = job.predicts and self._what == "labels"
        super().__init__(job, run, data_state)
        pieces = [piece for contents in self.contents.values() for piece in contents.pieces]
        forms = [{name: (a.dtype.kind, a.shape[1:]) for name, a in piece.arrays.items()} for piece in pieces]
        if odd := [form for form in forms if form != forms[0]]:
            raise InputError(f"the {self._what} differ in their names, types or shapes: {forms[0]} and {odd[0]}")
        if len({piece.classes for piece in pieces} - {()}) > 1:
            raise InputError("the folders of images differ in their classes; give each the same subfolders")
        self._classes = max((piece.classes for piece in pieces), default=())

    def keep(self, shared: dict[str, np.ndarray] | None = None) -> None:
        super().keep(shared)
        self._data_state = {ROW_IDS["data.eval"]: "none", "data.eval_fraction": str(self.job.data.eval_fraction or 0)}
        for key, rows in self.before_hold_out.items():
            contents = self.contents[key]
            written = contents.ids
            names = self.normalised_ids(key, rows) if shared else [written[row] for row in rows]
            arrays = (array for piece in contents.pieces for array in piece.arrays.values())
            self._data_state[ROW_IDS[key]] = digest([repr(names)])
            self._data_state[values_id(key, self._what)] = digest(map(_bytes, arrays))

    @functools.cached_property
    def labels(self) -> Labels:
        """Of the head. Numbers that are not all whole, and are no classes' probabilities, are a regression's."""
        pieces = next((contents.pieces for contents in self.contents.values()), [])
        if self._needs_no_labels or not pieces:
            return Labels.kept_in(self._stored_state) or Labels(
                layout=dict.fromkeys(self.job.data.labels, ("int64", ()))
            )
        first = np.concatenate([piece.arrays.get(self.job.data.labels[0], np.zeros(1)) for piece in pieces])
        first = first.reshape(len(first), -1)
        are_probabilities = first.shape[1] > 1 and np.allclose(first.sum(1), 1, atol=1e-3)
        return Labels(
            is_regression=first.dtype.kind == "f" and bool((first % 1).any()) and not are_probabilities,
            are_many=len(np.unique(first)) > 2,
            classes=self._classes,
            layout={name: (array.dtype.name, array.shape[1:]) for name, array in pieces[0].arrays.items()},
        )

    def data_state(self) -> DataState:
        return super().data_state() | self._data_state

    def kept_data_state(self) -> DataState:
        return self.labels.stored() if self._what == "labels" else {}

    def common_fingerprint(self) -> Fingerprint:
        return {"image_classes": digest([repr(self._classes)])} if self._classes else {}

    def file_kind(self) -> FileKind:
        return FileKind(".npz files, or a folder of images", listing=_archives_or_images)

    def read(self, files: list[File], key: str) -> _Pieces:
        job = self.job
        pieces = [self._folder(path) if path.is_dir() else self._archive(path) for path, _ in files]
        found = _Pieces([piece for piece in pieces if piece.ids and (piece.arrays or self._needs_no_labels)])
        if not found.pieces:
            raise InputError(
                f"{job.key(key)} holds no {self._what} for the {job.party.name};"
                f" the labels are {', '.join(job.data.labels)} ({job.key('data.labels')})"
            )
        counts = Counter(id_ for piece in found.pieces if piece.named for id_ in piece.ids)
        repeated = [id_ for id_, count in counts.items() if count > 1]
        # A run that has checkpoints could not mend its ids without changing its data.
        if repeated and self._stored_state.get(ROW_IDS[key]) != digest([repr(found.ids)]):
            raise InputError(
                f"{job.key(key)}: {len(repeated):,} ids name more than one row, such as {repeated[0]!r:.80};"
                f' give each row an id of its own in "{IDS}"'
            )
        return found

    def encode(self, key: str, places: np.ndarray, step: int | None) -> ExampleBatch:
        counted = np.ones(len(places), bool)
        if self._needs_no_labels:
            layout = self.labels.layout.items()
            return ExampleBatch(
                {name: np.zeros((len(places), *shape), dtype) for name, (dtype, shape) in layout}, counted
            )
        pieces, rows = self.contents[key].pieces, self.kept[key][places]
        firsts = np.cumsum([0, *(len(piece.ids) for piece in pieces)])
        homes = np.searchsorted(firsts, rows, "right") - 1
        found = list(zip(homes, rows - firsts[homes], strict=True))
        arrays = {name: np.stack([pieces[home].arrays[name][row] for home, row in found]) for name in pieces[0].arrays}
        return ExampleBatch(arrays, counted)

    def usable_rows(self, key: str) -> np.ndarray:
        """By columns they are in the order of their ids, and otherwise in their files'."""
        rows = super().usable_rows(key)
        if not self.job.config.by_columns:
            return rows
        if not self.written_ids(key):
            raise InputError(f'{self.job.key(key)} needs an array "{IDS}", by which the owners\' rows are matched')
        return ids.in_order(self.normalised_ids(key, rows), self.job.key(key), lambda row: f"row {row + 1}")

    def written_ids(self, key: str) -> list[str]:
        contents = self.contents[key]
        return contents.ids if all(piece.named or piece.is_folder for piece in contents.pieces) else []

    def show(self, key: str, places: range) -> list[str]:
        def line(name: str, array: np.ndarray) -> str:
            return f"{name} {list(array.shape[1:])}: {np.array2string(array.ravel(), threshold=8)}"

        batches = (self.encode(key, np.array([place]), None) for place in places)
        return ["\n".join(itertools.starmap(line, batch.arrays.items())) for batch in batches]

    def _folder(self, folder: Path) -> _Piece:
        """An image's id is its file's name, and its class is the subfolder that it is in."""
        if not (paths := list_images(folder)):
            raise InputError(f"{folder} holds no .npz file and no image")
        names, places = [path.name for path in paths], [path.relative_to(folder).parts for path in paths]
        if self.job.predicts:  # Two subfolders may hold files of one name.
            names = names if self.job.config.by_columns else list(map("/".join, places))
        if self._what == "inputs":
            return _Piece({IMAGES: Images(paths, self.job.data.image_size)}, names, is_folder=True)
        if self._needs_no_labels or any(len(place) == 1 for place in places):
            return _Piece({}, names, is_folder=True)
        classes = tuple(sorted(path.name for path in folder.glob("[!.]*") if path.is_dir()))
        numbers = {name: number for number, name in enumerate(classes)}
        return _Piece(
            {self.job.data.labels[0]: np.array([numbers.get(place[0], 0) for place in places])},
            names,
            classes,
            is_folder=True,
        )

    def _archive(self, path: Path) -> _Piece:
        try:
            with NUMPY_HEADER, np.lib.npyio.NpzFile(cast(Any, path)) as archive:
                if sum(entry.file_size for entry in archive.zip.infolist()) > MAX_ARCHIVE_BYTES:
                    raise InputError(f"{path} unpacks to more than the limit of {MAX_ARCHIVE_BYTES >> 30} GiB")
                names = sorted(set(archive) - {IDS})
                ours = [name for name in names if (name in self.job.data.labels) == (self._what == "labels")]
                ours = [] if self._needs_no_labels else ours
                arrays = {name: np.atleast_1d(archive[name]) for name in ours}
                count = len(arrays[ours[0]]) if ours else 0
                if self._needs_no_labels and names:
                    count = len(np.atleast_1d(archive[names[0]]))
                given = [str(id_) for id_ in archive[IDS].reshape(-1)] if IDS in archive else None
        except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{path} is not a .npz file of plain arrays: {error}") from None
        if given is None and ours and ours == names and not self.job.predicts:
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


def _archives_or_images(folder: Path, key: str) -> Listing:
    """A folder of images is read as one."""
    archives = sorted(folder.glob("*.[nN][pP][zZ]"))
    return archives or [folder], others_in(folder, archives or list_images(folder))


def _bytes(array: Any) -> Any:
    return np.ascontiguousarray(array).data if isinstance(array, np.ndarray) else array.tobytes()
