"""The records that an objective learns from: prompts, with the answers that it compares or without any."""

import functools
import itertools
import json
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.dataset import RowDataset, digest
from splitfl.data.files import tables
from splitfl.data.files.discovery import File
from splitfl.data.files.schema import unused_note
from splitfl.data.sampler import LastBatch
from splitfl.data.text import feedback
from splitfl.data.text.columns import KNOWN, Columns
from splitfl.data.text.lost_characters import LostCharacters
from splitfl.data.text.preview import CLOSE, OPEN
from splitfl.data.text.records import Chat, Fields, Pair
from splitfl.data.text.sequences import Example, Tokens, sequences_of
from splitfl.data.text.tokenised import Base, Tokenised
from splitfl.data.text.writer import Contents
from splitfl.job.resolved import ResolvedJob
from splitfl.runs.checkpoints.data_state import DataState

if TYPE_CHECKING:
    from splitfl.privacy.masking.masker import Masker

_TOKENISED_AT_ONCE = 256


class Written(NamedTuple):
    """An example before it is tokenised."""

    texts: Sequence[Pair | Chat]
    values: Mapping[str, Any] = {}


class Reader(NamedTuple):
    """How an objective reads a record. It is given the record under splitfl's names, and as the file has it."""

    read: Callable[[Fields, Mapping[str, Any]], list[Written]]
    # Its texts are prompts, which the model is to answer.
    has_prompts_only: bool = False
    # It hands every column to a function of the user's, so none is unused.
    keeps_columns: bool = False


class Answers(RowDataset[list[Example], list[Example]], Tokenised):
    last_batch = LastBatch.SHORT

    def __init__(
        self,
        job: ResolvedJob,
        run: Path,
        reader: Reader,
        base: Base | None,
        data_state: DataState | None,
        masker: "Masker | None",
    ) -> None:
        Tokenised.__init__(self, job, base, data_state, masker, has_text=True)
        self._reader, self._columns = reader, Columns.of(job, began_earlier=False)
        self._tallies: dict[str, Contents] = {}
        RowDataset.__init__(self, job, run, data_state)
        self.warnings += self.tokenizer_warnings()
        self.keep()

    @property
    def tallies(self) -> list[Contents]:
        return list(self._tallies.values())

    def read(self, files: list[File], key: str) -> list[Example]:
        tally = self._tallies[key] = Contents()
        lost, found = LostCharacters(self.tokenizer), list[Example]()
        written = itertools.chain.from_iterable(self._written(file.path) for file in files)
        while batch := list(itertools.islice(written, _TOKENISED_AT_ONCE)):
            found += self._tokenised(batch, tally, lost)
        tally.masked = self.masker.take_tally() if self.masker else {}
        for note, (count, place) in tally.example_notes.items():
            self.note(f"{self.job.key(key)}: {count:,} of {tally.documents:,} examples {note} (first: {place})")
        for note in lost.notes():
            self.note(f"{self.job.key(key)}: {note}")
        if tally.dropped and not found:
            raise InputError(f"no example of {self.job.key(key)} has room for its answer; raise data.seq_length")
        return found

    def encode(self, key: str, places: np.ndarray, step: int | None) -> list[Example]:
        return [self.contents[key][row] for row in self.kept[key][places].tolist()]

    def identities(self, key: str, rows: np.ndarray) -> Sequence[Hashable]:
        return [tuple(one.ids.tobytes() for one in self.contents[key][row].sequences) for row in rows.tolist()]

    def data_state(self) -> DataState:
        return self.state_with(self._digests) | self._functions()

    def describe(self, examples: int) -> dict[str, dict[str, Any]]:
        found = super().describe(examples)
        for key, figures in found.items():
            sequences = sequences_of(self._kept_examples(key))
            tokens, counted = sum(len(one.ids) for one in sequences), sum(int(one.counted.sum()) for one in sequences)
            figures["tokens"] = tokens
            if counted:
                figures |= {"counted": counted, "counted_share": counted / tokens}
            if tally := self._tallies.get(key):
                figures |= {"truncated": tally.truncated, "dropped": tally.dropped}
                figures |= {"masked": self.masker.with_values(tally.masked)} if self.masker else {}
        return found

    def show(self, key: str, places: range) -> list[str]:
        examples = self.encode(key, np.array(places, int), None)
        return ["\n--\n".join([*map(self._shown, one.sequences), *_shown_values(one)]) for one in examples]

    def _written(self, path: Path) -> Iterator[Written]:
        columns, unused = self._columns, set[str]()
        tables.check(path)
        for record in columns.schema.table(path, self.note).records():
            place = record.place(path)
            cells = columns.cells(record.value, place)
            if all(cell in ("", [], {}) for cell in cells.values()):
                continue
            fields = columns.fields(cells, place)
            found = self._reader.read(fields, record.value if isinstance(record.value, dict) else cells)
            left = {key: cell for key, cell in cells.items() if key not in fields.used}
            filled = {key: cell for key, cell in left.items() if cell not in ("", [], {})}
            columns.check(filled, found[0].texts[0], place, has_answer=not self._reader.keeps_columns)
            unused.update(left.keys() - KNOWN - {""}, map(columns.spelling, filled))
            yield from found
        if unused and not self._reader.keeps_columns:
            self.note(unused_note(path, unused))

    def _tokenised(self, batch: list[Written], tally: Contents, lost: LostCharacters) -> Iterator[Example]:
        texts = [self.encoder.masked(_weighted(text)) for written in batch for text in written.texts]
        tally.chats += sum(isinstance(text, Chat) for text in texts)
        if self._reader.has_prompts_only:
            encoded = iter(self.encoder.prompts(texts, lost.add))
        else:
            notes: dict[tuple[str, str], None] = {}  # Each counts once for an example's answers.
            encoded = iter(self.encoder.examples(texts, lambda note, place: notes.setdefault((note, place)), lost.add))
            for note, place in notes:
                tally.note_example(note, place)
        for written in batch:
            place, sequences = written.texts[0].place, [next(encoded) for _ in written.texts]
            tally.documents += 1
            tally.longest_example = max(tally.longest_example, *(len(ids) for ids, _ in sequences))
            if (largest := max(int(ids.max(initial=0)) for ids, _ in sequences)) > tally.max_id:
                tally.max_id, tally.max_id_source = largest, place
            if fitted := self._fitted(sequences, place, tally):
                yield Example(fitted, written.values)

    def _fitted(self, sequences: list[tuple[np.ndarray, np.ndarray]], place: str, tally: Contents) -> list[Tokens]:
        """Cut to `data.seq_length`, and after the answer's last token. Empty if that leaves one without an answer."""
        width, found = self.job.data.seq_length + 1, []
        for ids, counted in sequences:
            counted = counted & (np.arange(len(ids)) > 0)
            if self._reader.has_prompts_only:
                stop = len(ids) if len(ids) < width else 0
            else:
                stop = np.flatnonzero(counted[:width]).max(initial=-1) + 1
            if not stop:
                tally.dropped += 1
                tally.note_example("have no answer within data.seq_length, or no prompt, and are dropped", place)
                return []
            found.append(Tokens(ids[:stop].astype(np.int32), counted[:stop]))
        if self._reader.has_prompts_only and len(found[0].ids) + self.job.config.train.max_new_tokens > width:
            tally.truncated += 1
            tally.note_example("have less room than train.max_new_tokens within data.seq_length", place)
        if found[1:] and np.array_equal(found[0].ids, found[1].ids):
            tally.note_example("have the same two answers within data.seq_length, and teach nothing", place)
        if any(counted[width:].any() for _, counted in sequences):
            tally.truncated += 1
            tally.note_example("are longer than data.seq_length, and lose their ends", place)
        return found

    @functools.cached_property
    def _digests(self) -> DataState:
        return {key: digest(self._parts(key)) for key in self.kept}

    def _functions(self) -> DataState:
        """The names of the user's, since losses under other ones could not be compared with the run's best."""
        train = self.job.config.train
        if not (self.job.trains and self.job.party.reads == "labels"):
            return {}
        paths = {"train.rewards": train.rewards, "train.objective": [str(train.objective)]}
        return {key: " ".join(path.rpartition(":")[2] for path in own) for key, own in paths.items()}

    def _kept_examples(self, key: str) -> list[Example]:
        return self.encode(key, np.arange(len(self.kept[key])), None)

    def _parts(self, key: str) -> Iterator[Any]:
        for example in self._kept_examples(key):
            yield json.dumps(example.values, sort_keys=True, default=str)
            for one in example.sequences:
                yield from (f"{len(one.ids)}", one.ids, one.counted)

    def _shown(self, tokens: Tokens) -> str:
        edges = np.flatnonzero(np.diff(tokens.counted)) + 1
        pieces = [self.tokenizer.decode(ids.tolist(), special=True) for ids in np.split(tokens.ids, edges)]
        return "".join(f"{OPEN}{piece}{CLOSE}" if index % 2 else piece for index, piece in enumerate(pieces))


def _weighted(text: Pair | Chat) -> Pair | Chat:
    if isinstance(text, Pair):
        return text
    feedback.check_flags(text)
    return feedback.with_weights(text)


def _shown_values(example: Example) -> list[str]:
    return [f"{json.dumps(example.values, ensure_ascii=False, default=str):.1000}"] if example.values else []
