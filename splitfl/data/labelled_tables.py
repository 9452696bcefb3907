"""The tables of a labelled task. The first ones settle how the later ones are read, and what they must have."""

from collections.abc import Callable, Sequence
from pathlib import Path

from splitfl.core.errors import InputError
from splitfl.data.classes import covers, names_beside
from splitfl.data.fields import LABEL, LABEL_NAME, Columns, Fields, schema_of
from splitfl.data.files import tables
from splitfl.data.files.record import Record
from splitfl.data.labels import Fitted
from splitfl.job.resolved import ResolvedJob
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.data_state import DataState

# A model has come to expect a field that one of its training files has in this share of its rows.
_EXPECTED_SHARE = 0.9


class TrainingFiles(Fitted, frozen=True):
    # Of the task's further fields: those that they have, and those that every file must have.
    further: tuple[str, ...] = ()
    expected: tuple[str, ...] = ()
    # By its number, and in that order: each class's name.
    class_names: dict[str, str] = {}
    # See `Fields`.
    misnamed: tuple[str, ...] = ()


class LabelledTables:
    def __init__(
        self,
        job: ResolvedJob,
        fields: Fields,
        data_state: DataState | None,
        known: Sequence[str] | None,
        on_note: Callable[[str], None],
    ) -> None:
        """`known` are the classes of the pretrained head, or None for a task without classes."""
        self._job, self._all_fields, self._known, self._on_note = job, fields, known, on_note
        self._began_earlier = migrations.began_earlier(data_state)
        stored = None if job.trains else TrainingFiles.kept_in(data_state)
        if self._began_earlier:
            self._all_fields = fields._replace(pairs=())
            stored = TrainingFiles(further=migrations.EARLIER_FURTHER_FIELDS)
        # The first files stand for the training files, in a job that has none.
        self.are_first = stored is None and not job.predicts
        self.training = stored or TrainingFiles(further=fields.further if job.predicts else ())
        # By key and file: its columns, by field.
        self._read: dict[str, dict[Path, dict[str, list[str]]]] = {}

    def records(self, path: Path) -> list[Record]:
        return list(schema_of(self._job, self._fields).records(path, self._on_note))

    def first_name(self, field: str) -> str:
        """The likeliest one of its column."""
        return schema_of(self._job, self._fields).fields[field].names[0]

    def columns(self, path: Path, records: Sequence[Record]) -> Columns:
        return Columns(self._job, self._fields, path, records)

    def open(self, path: Path, records: Sequence[Record], key: str) -> tuple[Columns, dict[str, str]]:
        """With the names that the file gives to the numbers of its classes."""
        columns = self.columns(path, records)
        if not records:
            return columns, {}
        columns.require(self._job.predicts)
        while self.are_first and (name := columns.misnamed_source()):
            self.training = self.training.model_copy(update={"misnamed": (*self.training.misnamed, name)})
            columns = self.columns(path, records)
        names = self._names_in(columns, path)
        if not (names or self._job.predicts):
            columns.read.pop(LABEL_NAME, None)
        if self.are_first:
            self._learn_from(columns, names)
        columns.note_unused(self._on_note)
        self._read.setdefault(key, {})[path] = columns.read
        return columns, names

    def finish(self, key: str) -> None:
        """Once all of that key's files have been opened."""
        self.are_first = False
        for path, read in self._read.get(key, {}).items():
            if absent := [field for field in self.training.expected if field not in read]:
                raise InputError(
                    f"{path} has no column for {absent[0]}, which the training data has; add it, or name it in"
                    f" {self._job.key('data.columns')}"
                )

    def data_state(self) -> DataState:
        return {} if self._began_earlier else self.training.stored()

    def describe(self, key: str) -> list[str]:
        """Which column is read as each field."""
        files = self._read.get(key, {}).values()
        lines = (f"{', '.join(names)}: read as {field}" for read in files for field, names in read.items())
        return list(dict.fromkeys(lines))

    @property
    def _fields(self) -> Fields:
        fields = self._all_fields._replace(misnamed=self.training.misnamed)
        if self.are_first:
            return fields
        further = tuple(field for field in fields.further if field in self.training.further)
        unread = set(fields.further) - set(further)
        usual = {field: () if field in unread else names for field, names in fields.usual.items()}
        return fields._replace(usual=usual, pairs=fields.pairs if further else ())

    def _learn_from(self, columns: Columns, names: dict[str, str]) -> None:
        if self._job.data.labels[1:]:
            raise InputError(f"{self._job.key('data.labels')} names several columns; list a row's labels in one column")
        columns.refuse_telling_ones()
        before, fields = self.training, self._all_fields.further
        expected = [field for field in fields if columns.filled_share(field) >= _EXPECTED_SHARE]
        self.training = TrainingFiles(
            further=tuple(field for field in fields if field in columns.read or field in before.further),
            expected=tuple(field for field in fields if field in expected or field in before.expected),
            class_names=before.class_names | names,
            misnamed=before.misnamed,
        )

    def _names_in(self, columns: Columns, path: Path) -> dict[str, str]:
        """None are taken from a file whose names are not those of the model's classes, once these are settled."""
        if self._began_earlier or self._known is None or self._job.predicts:
            return {}
        listed = tables.class_names(path).get(columns.read[LABEL][0], ())
        names = {str(number): name for number, name in enumerate(listed)}
        names = names or names_beside(columns.cells(LABEL), columns.cells(LABEL_NAME))
        stated = self._job.config.model.classes
        if stated or not (self.are_first or self.training.class_names):
            return names if covers(stated or self._known, names.values()) else {}
        return names
