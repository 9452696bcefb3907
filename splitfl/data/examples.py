"""The data of a model of the user's own. The embedding is given the inputs alone, and the head the labels alone."""

import functools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import LABEL_PREFIX, WEIGHTS, Tensors
from splitfl.data import archives, ids
from splitfl.data.archives import IDS
from splitfl.data.array_ranges import ArrayRanges
from splitfl.data.dataset import RowDataset, digest
from splitfl.data.files.discovery import EVAL, TRAIN, File, FileKind, Listing
from splitfl.data.files.schema import unused_note
from splitfl.data.labels import Labels
from splitfl.data.pieces import Piece, Pieces, rows_by_content, shown_row
from splitfl.data.vision import folders, images
from splitfl.job.fingerprint import Fingerprint
from splitfl.job.resolved import ResolvedJob
from splitfl.runs.checkpoints.data_state import ROW_IDS, DataState, values_id

IMAGES = "images"
# In the data state: the digest of the rows that are trained on.
_TRAINED_ROWS = "data.train.kept_rows"


@dataclass(frozen=True)
class ExampleBatch:
    arrays: Tensors
    counted: np.ndarray

    def read(self, rows: range) -> Tensors:
        return {name: array[rows.start : rows.stop] for name, array in self.arrays.items()}

    def targets(self, rows: range, share: float) -> Tensors:
        labels = {LABEL_PREFIX + name: array for name, array in self.read(rows).items()}
        return labels | {WEIGHTS: self.counted[rows.start : rows.stop] * np.float32(share)}


class Examples(RowDataset[Pieces, ExampleBatch]):
    def __init__(self, job: ResolvedJob, run: Path, data_state: DataState | None = None) -> None:
        self._what, self._stored_state = job.party.reads, data_state or {}
        self._needs_no_labels = job.predicts and self._what == "labels"
        # By their roots.
        self._layouts: dict[Path, folders.Layout] = {}
        super().__init__(job, run, data_state)
        pieces = [piece for contents in self.contents.values() for piece in contents.pieces]
        forms = [{name: (a.dtype.kind, a.shape[1:]) for name, a in piece.arrays.items()} for piece in pieces]
        if job.predicts and self._what == "inputs" and (trained := ArrayRanges.kept_in(data_state)):
            for piece in pieces:
                trained.check(piece.arrays, str(piece.path), self.note, self.job.data.unchecked or ())
        if odd := [piece for piece, form in zip(pieces, forms, strict=True) if form != forms[0]]:
            raise InputError(
                f"the {self._what} differ in their names, types or shapes: {pieces[0].path} has"
                f" {_forms(pieces[0].arrays)}, and {odd[0].path} has {_forms(odd[0].arrays)}; make them alike"
            )
        if len({piece.classes for piece in pieces} - {()}) > 1:
            raise InputError("the folders of images differ in their classes; give each the same subfolders")
        # What the party's module is given, in words.
        self.forms = _forms(pieces[0].arrays) if pieces else ""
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
        if TRAIN in self.kept and not self.began_earlier:
            self._data_state[_TRAINED_ROWS] = digest([repr(self._places_of_trained_rows())])
            is_alone = self._what == "inputs" and not self.job.config.by_columns and EVAL in self.kept
            if is_alone and not self._are_whole:
                self._refuse_hidden_repeats()

    def identities(self, key: str, rows: np.ndarray) -> Sequence[Hashable]:
        """A row is its inputs and its id. Both ends must agree, so the inputs count only if the head has them too."""
        if self.job.config.by_columns:
            return self.normalised_ids(key, rows)
        if not self._are_whole:
            if self.job.config.privacy.dp and self.job.data.eval_fraction and not self.job.data.eval:
                raise InputError(
                    "privacy.dp holds records out by their content, and the head does not have the inputs; give"
                    f" {self.job.key(EVAL)} in place of data.eval_fraction"
                )
            return super().identities(key, rows)
        found = self._rows_by_content[key]
        return [found[row] for row in rows.tolist()]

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
        if self._what == "labels":
            return self.labels.stored()
        if TRAIN not in self.contents:
            return {}
        return ArrayRanges.of([piece.arrays for piece in self.contents[TRAIN].pieces]).stored()

    def common_fingerprint(self) -> Fingerprint:
        return {"image_classes": digest([repr(self._classes)])} if self._classes else {}

    def file_kind(self) -> FileKind:
        return FileKind(".npz files, or a folder of images", listing=self._listing)

    def read(self, files: list[File], key: str) -> Pieces:
        job = self.job
        pieces = [self._folder(path, key) if path.is_dir() else self._archive(path) for path, _ in files]
        found = Pieces([piece for piece in pieces if piece.ids and (piece.arrays or self._needs_no_labels)], pieces)
        if not found.pieces:
            held = ", ".join(dict.fromkeys(name for piece in pieces for name in (*piece.inputs, *piece.labels)))
            raise InputError(
                f"{job.key(key)} holds no {self._what} for the {job.party.name}; the labels are"
                f" {', '.join(job.data.labels)} ({job.key('data.labels')}), and its arrays are {held or 'none':.200}"
            )
        self._account_for(pieces)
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
        return contents.ids if all(piece.named or piece.images for piece in contents.pieces) else []

    def describe(self, examples: int) -> dict[str, dict[str, Any]]:
        return {key: figures | {"columns": self.arrays(key)} for key, figures in super().describe(examples).items()}

    def arrays(self, key: str) -> list[str]:
        """A line for each array of the files, which says where it goes."""
        pieces = self.contents[key].everything
        uses = {name: "an input" for piece in pieces for name in piece.inputs}
        uses |= {name: "a label" if self._has_head else "not used" for piece in pieces for name in piece.labels}
        if self._classes:
            uses[self.job.data.labels[0]] = f"a label, which numbers the classes {', '.join(self._classes):.300}"
        if any(piece.named for piece in pieces):
            uses[IDS] = "the rows' ids"
        return [f"{name:.60}: {use}" for name, use in uses.items()]

    def show(self, key: str, places: range) -> list[str]:
        rows = self.kept[key][places.start : places.stop]
        inputs, shown = self.contents[key].shown_inputs(rows), []
        for place, row in zip(places, rows.tolist(), strict=True):
            labels = self.encode(key, np.array([place]), None).arrays if self._what == "labels" else {}
            shown.append("\n".join([*inputs.get(row, ()), *shown_row(labels, 0)]))
        return shown

    @property
    def _has_head(self) -> bool:
        """Whether this party's owner does."""
        return self.job.party.name not in self.job.topology.partners

    @functools.cached_property
    def _are_whole(self) -> bool:
        return all(contents.has_inputs and contents.has_labels for contents in self.contents.values())

    @functools.cached_property
    def _rows_by_content(self) -> dict[str, list[Hashable]]:
        whole = bool(self.job.config.privacy.dp)
        if self.job.data.eval:
            return rows_by_content(self.contents, whole)
        return dict.fromkeys((TRAIN, EVAL), rows_by_content({TRAIN: self.contents[TRAIN]}, whole)[TRAIN])

    def _places_of_trained_rows(self) -> list[int]:
        """Among those before the hold-out, which the two ends have in the same order."""
        return np.flatnonzero(np.isin(self.before_hold_out[TRAIN], self.kept[TRAIN])).tolist()

    def _refuse_hidden_repeats(self) -> None:
        """The embedding sees them, but cannot leave them out by itself."""
        if self._paths[TRAIN] == self._paths.get(EVAL):
            return
        held = {self._rows_by_content[EVAL][row] for row in self.kept[EVAL].tolist()}
        if repeats := [row for row in self.kept[TRAIN].tolist() if self._rows_by_content[TRAIN][row] in held]:
            raise InputError(
                f"{self.job.key(TRAIN)}: {len(repeats):,} rows are also held out, such as"
                f" {self.contents[TRAIN].ids[repeats[0]]!r:.80}, and the head has no inputs to tell them by;"
                " remove the copies from the files of both parties"
            )

    def _account_for(self, pieces: list[Piece]) -> None:
        wanted, key = self.job.data.labels, self.job.key("data.labels")
        for piece in pieces:
            if piece.labels and not (self._has_head or piece.images):
                self.note(unused_note(piece.path, piece.labels))
            if piece.arrays and not piece.ids:
                self.note(f"{piece.path} has no row")
            missing = [name for name in wanted if name not in piece.labels]
            if missing and self._what == "labels" and piece.arrays and not self.began_earlier:
                raise InputError(f"{piece.path} has no array {missing[0]:.80}; add it, or remove it from {key}")

    def _listing(self, folder: Path, key: str) -> Listing:
        """A folder of images is read as one."""
        layout = folders.layout_of(folder, self.job, key, archives.is_archive, self.began_earlier)
        found = [path for path in layout.others if path.parent == layout.root and archives.is_archive(path)]
        if not found:
            self._layouts[layout.root] = layout
            return [layout.root], layout.others
        splits = {folders.split_in(path.name) for path in found} - {None}
        if len(splits) > 1 and not (self.began_earlier or self.job.predicts):
            found = folders.of_split(found, self.job, key)
        return found, sorted({*layout.others, *layout.images} - set(found))

    def _folder(self, folder: Path, key: str) -> Piece:
        """An image's id is its file's name, and its class is the subfolder that it is in."""
        layout, label = self._layouts[folder], self.job.data.labels[0]
        if not (paths := sorted(layout.images, key=lambda path: (path.name, path))):
            raise InputError(f"{folder} holds no .npz file and no image")
        names, places = [path.name for path in paths], [path.relative_to(folder).parts for path in paths]
        if self.job.predicts and not self.job.config.by_columns:  # Two subfolders may hold files of one name.
            names = list(map("/".join, places))
        has_classes = all(len(place) > 1 for place in places)
        piece = Piece(folder, {}, names, [IMAGES], [label] if has_classes else [], images=paths)
        if self._what == "inputs":
            self._check_images(paths, key)
            return piece._replace(arrays={IMAGES: images.Images(paths, self.job.data.image_size)})
        if self._needs_no_labels:
            return piece
        if not has_classes:
            if any(len(place) > 1 for place in places):
                loose = next(path for path in paths if path.parent == folder)
                self.note(
                    f"{self.job.key(key)}: {loose} is in no subfolder, so the subfolders are not taken as classes"
                )
            return piece
        numbers = {name: number for number, name in enumerate(layout.classes)}
        labels = np.array([numbers.get(place[0], 0) for place in places])
        return piece._replace(arrays={label: labels}, classes=layout.classes)

    def _check_images(self, paths: list[Path], key: str) -> None:
        headers = list(map(images.header_of, paths))
        if animated := [path for path, header in zip(paths, headers, strict=True) if header.is_animated]:
            self.note(f"{self.job.key(key)}: {images.animations_note(animated)}")
        if self.job.data.image_size:
            return
        sizes = [[header.width, header.height] for header in headers]
        if self.began_earlier:  # It cropped a picture that lies the other way.
            sizes = list(map(sorted, sizes))
        if odd := [path for path, size in zip(paths, sizes, strict=True) if size != sizes[0]]:
            raise InputError(f"{odd[0]} and {paths[0].name} differ in size; set data.image_size")

    def _archive(self, path: Path) -> Piece:
        def choose(names: list[str]) -> list[str]:
            if self._needs_no_labels:  # Any array tells how many rows there are.
                return names[:1]
            return [name for name in names if (name in self.job.data.labels) == (self._what == "labels")]

        names, arrays, given = archives.read(path, choose)
        if given is None and arrays and list(arrays) == names and not self.job.predicts:
            raise InputError(
                f'{path} holds {self._what} alone, so it needs an array "{IDS}" that names each row; its arrays are'
                f" {', '.join(names):.200}, and the labels are {', '.join(self.job.data.labels)}"
                f" ({self.job.key('data.labels')})"
            )
        count = len(next(iter(arrays.values()), ()))
        rows = [str(row) for row in range(count)] if given is None else given
        labels = [name for name in names if name in self.job.data.labels]
        inputs = [name for name in names if name not in labels]
        arrays = {} if self._needs_no_labels else archives.checked(path, arrays, len(rows))
        return Piece(path, arrays, rows, inputs, labels, named=given is not None)


def _forms(arrays: dict[str, Any]) -> str:
    return ", ".join(f"{name} as {archives.form_of(array)}" for name, array in arrays.items())


def _bytes(array: Any) -> Any:
    return np.ascontiguousarray(array).data if isinstance(array, np.ndarray) else array.tobytes()
