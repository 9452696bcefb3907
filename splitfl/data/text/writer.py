"""Writes a corpus's rows from its sources, and keeps count of all that it reads, cuts and drops."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.files import tables
from splitfl.data.files.schema import Schema
from splitfl.data.sampler import hold_out, is_held_out
from splitfl.data.text import progress
from splitfl.data.text.encoding import Encoder
from splitfl.data.text.records import Chat
from splitfl.data.text.rows import ID, START, Packer, counted, padding
from splitfl.data.text.sources import CorpusFile, Source
from splitfl.data.text.tokenizer import PART_CHARACTERS, Piece, in_parts, pieces_of
from splitfl.job.schema import Data

# What the tokenizer is given at once: enough for every core, and little enough to stay in a few hundred MB.
_BATCH_CHARACTERS, _BATCH_DOCUMENTS = 1 << 21, 1024
_MAX_NOTES = 50


@dataclass
class Contents:
    rows: int = 0
    documents: int = 0
    # Of the documents, those that have prompts and answers, and of those the chats.
    examples: int = 0
    chats: int = 0
    longest_example: int = 0
    # Of the rows' labels: those that the loss counts, and those that are padding.
    tokens: int = 0
    padding: int = 0
    # Examples that lose the end of their answer, and those that have none left.
    truncated: int = 0
    dropped: int = 0
    # Texts of white space alone.
    empty: int = 0
    # Texts that open or end with the tokenizer's mark for that, and so get no second one.
    marked: int = 0
    # What the user should know about some examples, to how many they are and the first one's place.
    example_notes: dict[str, list[Any]] = field(default_factory=dict)
    file_notes: list[str] = field(default_factory=list)
    # What `privacy.mask` did in all the sources, if this is their first part.
    masked: dict[str, dict[str, Any]] = field(default_factory=dict)
    digest: str = ""
    max_id: int = -1
    max_id_source: str = ""

    def note_example(self, note: str, place: str) -> None:
        if note in self.example_notes or len(self.example_notes) < _MAX_NOTES:
            self.example_notes.setdefault(note, [0, place])[0] += 1

    def note_file(self, note: str) -> None:
        if note not in self.file_notes:
            self.file_notes.append(note)


class _Part:
    """The training rows, or the held-out ones."""

    def __init__(self, file: BinaryIO) -> None:
        self.contents, self.digest, self._file = Contents(), hashlib.sha256(), file

    def write(self, rows: np.ndarray) -> None:
        data = rows.tobytes()
        self._file.write(data)
        self.digest.update(data)
        self.contents.rows += len(rows)
        self.contents.tokens += int(counted(rows).sum())
        self.contents.padding += int(padding(rows[~counted(rows)[:, -1]]).sum())


class CorpusWriter:
    def __init__(self, files: Sequence[BinaryIO], encoder: Encoder, data: Data, held_out: float) -> None:
        """With a share to be `held_out`, the second file gets it: whole records, or rows of what has no records."""
        self._encoder, self._data, self._held_out = encoder, data, held_out
        self._parts = [_Part(file) for file in files]
        self._packers = [Packer(data.seq_length, encoder.eod_id, part.write) for part in self._parts]
        self._by_rows = Packer(data.seq_length, encoder.eod_id, self._share_out) if held_out else self._packers[0]
        self._records, self._rows = itertools.count(), 0
        # Not yet tokenised: all pieces of text or all examples, each with the part that it goes to.
        self._batch: list[tuple[int, Any]] = []
        self._batch_characters = 0

    def write(self, sources: list[Source], schema: Schema) -> list[Contents]:
        for source in sources:
            if isinstance(source, CorpusFile):  # Quickly, rather than after much tokenising.
                tables.check(source.path)
        with progress.showing(sum(source.size for source in sources)) as advance:
            before = 0
            for source in sources:
                self._source = source
                if isinstance(source, CorpusFile) and not source.is_text:
                    self._add_id_file(source)
                else:  # Text files run on from one another.
                    self._add_documents(schema, lambda done, before=before: advance(before + done))  # type: ignore[misc]
                before += source.size
                advance(before)
        self._flush()
        self._parts[0].contents.masked = self._encoder.masker.take_tally() if self._encoder.masker else {}
        for part in self._parts:
            part.contents.digest = part.digest.hexdigest()
        return [part.contents for part in self._parts]

    def _add_id_file(self, file: CorpusFile) -> None:
        if self._encoder.masker:
            raise InputError(f"privacy.mask needs text, and {file.name} holds token ids")
        self._flush()
        for block in file.id_blocks():
            self._by_rows.add_ids(self._checked(block))
        self._flush()

    def _add_documents(self, schema: Schema, on_progress: Callable[[int], None]) -> None:
        notes, has_records = self._parts[0].contents.note_file, self._source.has_records
        for document in map(self._encoder.masked, self._source.documents(schema, notes, on_progress)):
            side = int(has_records and self._held_out > 0 and is_held_out(next(self._records), self._held_out))
            contents = self._parts[side].contents
            if isinstance(document, tuple):
                contents.documents += 1
                contents.examples += 1
                contents.chats += isinstance(document, Chat)
                self._queue(side, document, len(repr(document)))
                continue
            pieces = _pieces(document)
            if first := next(pieces, None):
                contents.documents += 1
                for piece in itertools.chain([first], pieces):
                    self._queue(side, piece, len(piece.body))
            else:
                contents.empty += 1
        self._encode_batch()

    def _queue(self, side: int, item: Any, characters: int) -> None:
        if self._batch and (type(item) is Piece) != (type(self._batch[0][1]) is Piece):
            self._encode_batch()
        self._batch.append((side, item))
        self._batch_characters += characters
        if self._batch_characters >= _BATCH_CHARACTERS or len(self._batch) >= _BATCH_DOCUMENTS:
            self._encode_batch()

    def _encode_batch(self) -> None:
        batch, self._batch, self._batch_characters = self._batch, [], 0
        for side, (packer, part) in enumerate(zip(self._packers, self._parts, strict=True)):
            if not (items := [item for own, item in batch if own == side]):
                continue
            if type(items[0]) is Piece:
                texts, marked = self._encoder.texts(items)
                part.contents.marked += marked
                ids = np.fromiter(itertools.chain.from_iterable(texts), ID)
                (packer if self._source.has_records else self._by_rows).add_ids(self._checked(ids))
            else:
                self._add_examples(items, packer, part.contents)

    def _add_examples(self, examples: list[Any], packer: Packer, contents: Contents) -> None:
        encoded, width = self._encoder.examples(examples, contents.note_example), self._data.seq_length + 1
        self._checked(np.concatenate([ids for ids, _ in encoded]))
        for example, (ids, answers) in zip(examples, encoded, strict=True):
            contents.longest_example = max(contents.longest_example, len(ids))
            if not packer.add_example(ids, answers):
                contents.dropped += 1
                why = "left within data.seq_length" if answers[1:].any() else "to learn from"
                contents.note_example(f"have no answer {why}, and are dropped", example.place)
            elif answers[width:].any():
                contents.truncated += 1
                contents.note_example("are longer than data.seq_length, and lose their ends", example.place)

    def _share_out(self, rows: np.ndarray) -> None:
        for part, share in zip(self._parts, hold_out(rows, self._held_out, self._rows), strict=True):
            part.write(share)
        self._rows += len(rows)

    def _flush(self) -> None:
        for packer in (*self._packers, self._by_rows):
            packer.flush()

    def _checked(self, ids: np.ndarray) -> np.ndarray:
        name, length, contents = self._source.name, self._data.seq_length, self._parts[0].contents
        if ids.dtype.kind not in "iu":
            raise InputError(f"{name} holds {ids.dtype} values; ids should be integers")
        if ids.ndim == 2 and ids.shape[1] != length + 1:
            raise InputError(
                f"{name} has rows of {ids.shape[1]} ids, but data.seq_length {length} needs {length + 1};"
                f" set data.seq_length to {ids.shape[1] - 1}"
            )
        for extreme in (int(ids.min()), int(ids.max())) if ids.size else ():
            if not 0 <= extreme < START:
                raise InputError(f"{name} holds the id {extreme}, which is outside the vocabulary")
            if extreme > contents.max_id:
                contents.max_id, contents.max_id_source = extreme, name
        return ids


def _pieces(text: str | Iterator[str]) -> Iterator[Piece]:
    """None for a text of white space alone."""
    if isinstance(text, str):
        if len(text) <= PART_CHARACTERS:
            return iter([Piece("", text, "")] if text and not text.isspace() else [])
        text = in_parts(text)
    leading = []
    for part in text:
        leading.append(part)
        if not part.isspace():
            return pieces_of(itertools.chain(leading, text))
    return iter(())
