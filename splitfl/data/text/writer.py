"""Writes a corpus's rows from its sources, and keeps count of all that it reads, cuts and drops."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.files import tables
from splitfl.data.text import held_out, progress
from splitfl.data.text.columns import Columns
from splitfl.data.text.demo import DemoText
from splitfl.data.text.encoding import Encoder
from splitfl.data.text.held_out import Digests, Split
from splitfl.data.text.lost_characters import LostCharacters
from splitfl.data.text.reader import Document
from splitfl.data.text.records import Chat, Pair
from splitfl.data.text.rows import ID, START, Packer, counted, padding
from splitfl.data.text.sources import CorpusFile, Source, text_parts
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
    # Records whose label says that they are not to be learnt.
    unwanted: int = 0
    # What is left out of training because it is held out too: records or whole files, and rows.
    repeated: int = 0
    repeated_rows: int = 0
    # Whether the second release read some record differently.
    is_corrected: bool = False
    # Texts of white space alone.
    empty: int = 0
    # Texts that open or end with the tokenizer's mark for that, and so get no second one.
    marked: int = 0
    # What the user should know about some examples, to how many they are and the first one's place.
    example_notes: dict[str, list[Any]] = field(default_factory=dict)
    file_notes: list[str] = field(default_factory=list)
    # Of columns that are missing or unused, and of what the tokenizer loses.
    column_notes: list[str] = field(default_factory=list)
    tokenizer_notes: list[str] = field(default_factory=list)
    # Where the first unwanted record and the first repeated one are.
    first_unwanted: str = ""
    first_repeated: str = ""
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


class _Queued(NamedTuple):
    # The part that it goes to.
    side: int
    item: Any
    place: str
    # Of a piece of a .txt file: the line that it starts on.
    line: int | None = None


class CorpusWriter:
    def __init__(
        self,
        files: Sequence[BinaryIO],
        encoder: Encoder,
        data: Data,
        columns: Columns,
        fraction: float = 0.0,
        excluded: Digests | None = None,
        by_record: bool = False,
    ) -> None:
        """The second file gets the `fraction` that is held out: whole records, or rows of what has no records.

        The documents and the rows that are `excluded` are left out. `by_record` is for DP-SGD: each record then has
        one row to itself, and its copies are not trained on.
        """
        self._by_record, self._trained = by_record, Digests()
        self._encoder, self._data, self._columns = encoder, data, columns
        self._fraction, self._excluded = fraction, excluded
        self._parts = [_Part(file) for file in files]
        # What concerns all the sources is counted in the first part.
        self._tally = self._parts[0].contents
        outputs = [self._write_unless_excluded, *(part.write for part in self._parts[1:])]
        self._packers = [Packer(data.seq_length, encoder.eod_id, output, not by_record) for output in outputs]
        self._by_rows = Packer(data.seq_length, encoder.eod_id, self._share_out) if fraction else self._packers[0]
        self._record_split, self._row_split = Split(fraction, by_content=by_record), Split(fraction)
        self._whole_files = Digests()
        self._lost = LostCharacters(encoder.tokenizer)
        # Not yet tokenised: all pieces of text, or all examples.
        self._batch: list[_Queued] = []
        self._batch_characters = 0

    def write(self, sources: list[Source]) -> list[Contents]:
        for source in sources:
            if isinstance(source, CorpusFile):  # Quickly, rather than after much tokenising.
                tables.check(source.path)
            if self._by_record and not source.has_records:
                raise InputError(
                    f"privacy.dp protects each record, and {source.name} is one long run of text or of ids; give the"
                    ' data as JSON lines, with one {"text": ...} for each record'
                )
        with progress.showing(sum(source.size for source in sources)) as advance:
            before = 0
            for source in sources:
                self._source = source
                if isinstance(source, CorpusFile) and self._is_repeated_file(source):
                    self._count_repeated(source.name)
                elif isinstance(source, CorpusFile) and not source.is_text:
                    self._add_id_file(source)
                else:  # Text files run on from one another.
                    self._add_documents(lambda done, before=before: advance(before + done))  # type: ignore[misc]
                before += source.size
                advance(before)
        self._flush()
        self._tally.tokenizer_notes = self._lost.notes()
        self._tally.masked = self._encoder.masker.take_tally() if self._encoder.masker else {}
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

    def _is_repeated_file(self, file: CorpusFile) -> bool:
        """Text files run on from one another, so a copy of one is cut into other rows, which no digest would tell."""
        if not file.is_text or file.has_records or self._columns.began_earlier:
            return False
        if not (self._fraction or self._excluded):
            return False
        digest = held_out.digest_of_text(text_parts(file.path, self._columns.schema.encoding))
        if not digest:
            return False
        if self._excluded:
            return digest in self._excluded
        is_repeated = digest in self._whole_files
        self._whole_files.add(digest)
        return is_repeated

    def _add_documents(self, on_progress: Callable[[int], None]) -> None:
        source, tally = self._source, self._tally
        if isinstance(source, DemoText):
            documents: Iterator[Document] = (Document(text, source.name) for text in source.documents())
        else:
            documents = source.documents(self._columns, tally.note_file, tally.column_notes.append, on_progress)
        for document in documents:
            tally.is_corrected |= document.is_corrected
            side = self._side(document)
            if side == 0 and self._by_record and self._is_copy(document):
                self._tally.note_example("repeat an earlier one, and under privacy.dp are dropped", document.place)
            elif side is not None:
                self._add_document(document, side)
        self._encode_batch()

    def _side(self, document: Document) -> int | None:
        """The part that it goes to, if any."""
        if not self._source.has_records:
            return 0
        if document.is_unwanted:
            self._tally.unwanted += 1
            self._tally.first_unwanted = self._tally.first_unwanted or document.place
        if self._columns.began_earlier:  # Every record has its place in the count, and a copy is like any other.
            is_held = bool(self._fraction) and self._record_split.holds_out(None)
            return None if document.is_unwanted else int(is_held)
        if document.is_unwanted:
            return None
        if not (self._fraction or self._excluded):
            return 0
        assert isinstance(document.content, str | Pair | Chat)
        digest = held_out.digest_of(document.content)
        if not self._excluded:
            return int(self._record_split.holds_out(digest))
        if digest and digest in self._excluded:
            self._count_repeated(document.place)
            return None
        return 0

    def _is_copy(self, document: Document) -> bool:
        assert isinstance(document.content, str | Pair | Chat)
        digest = held_out.digest_of(document.content)
        if not digest:
            return False
        is_copy = digest in self._trained
        self._trained.add(digest)
        return is_copy

    def _count_repeated(self, place: str) -> None:
        self._tally.repeated += 1
        self._tally.first_repeated = self._tally.first_repeated or place

    def _add_document(self, document: Document, side: int) -> None:
        contents, content = self._parts[side].contents, self._encoder.masked(document.content)
        if isinstance(content, Chat):
            contents.chats += 1
            self._tally.is_corrected |= (
                self._columns.began_earlier and self._encoder.template.fitted(content) != content
            )
        if isinstance(content, Pair | Chat):
            contents.documents += 1
            contents.examples += 1
            self._queue(_Queued(side, content, document.place), len(repr(content)))
            return
        pieces = _pieces(content)
        first = next(pieces, None)
        if not first:
            contents.empty += 1
            return
        contents.documents += 1
        line = None if self._source.has_records else 1
        for piece in itertools.chain([first], () if self._by_record else pieces):
            self._queue(_Queued(side, piece, document.place, line), len(piece.body))
            if line:
                line += piece.body.count("\n")

    def _queue(self, queued: _Queued, characters: int) -> None:
        if self._batch and (type(queued.item) is Piece) != (type(self._batch[0].item) is Piece):
            self._encode_batch()
        self._batch.append(queued)
        self._batch_characters += characters
        if self._batch_characters >= _BATCH_CHARACTERS or len(self._batch) >= _BATCH_DOCUMENTS:
            self._encode_batch()

    def _encode_batch(self) -> None:
        batch, self._batch, self._batch_characters = self._batch, [], 0
        for side, (packer, part) in enumerate(zip(self._packers, self._parts, strict=True)):
            own = [queued for queued in batch if queued.side == side]
            if not own:
                continue
            if type(own[0].item) is Piece:
                self._add_pieces(own, packer if self._source.has_records else self._by_rows, part.contents)
            else:
                self._add_examples([queued.item for queued in own], packer, part.contents)

    def _add_pieces(self, batch: list[_Queued], packer: Packer, contents: Contents) -> None:
        texts, marked = self._encoder.texts([queued.item for queued in batch])
        contents.marked += marked
        for queued, ids in zip(batch, texts, strict=True):
            self._lost.add(queued.item.body, ids, queued.place, queued.line)
        if not self._by_record:
            packer.add_ids(self._checked(np.fromiter(itertools.chain.from_iterable(texts), ID)))
            return
        contents.examples += len(batch)
        for queued, ids in zip(batch, texts, strict=True):
            self._add_example(self._checked(np.array(ids, ID)), np.ones(len(ids), bool), queued.place, packer, contents)

    def _add_examples(self, examples: list[Any], packer: Packer, contents: Contents) -> None:
        encoded = self._encoder.examples(examples, contents.note_example, self._lost.add)
        self._checked(np.concatenate([ids for ids, _ in encoded]))
        for example, (ids, answers) in zip(examples, encoded, strict=True):
            self._add_example(ids, answers, example.place, packer, contents)

    def _add_example(
        self, ids: np.ndarray, answers: np.ndarray, place: str, packer: Packer, contents: Contents
    ) -> None:
        contents.longest_example = max(contents.longest_example, len(ids))
        if not packer.add_example(ids, answers):
            contents.dropped += 1
            why = "left within data.seq_length" if answers[1:].any() else "to learn from"
            contents.note_example(f"have no answer {why}, and are dropped", place)
        elif answers[self._data.seq_length + 1 :].any():
            contents.truncated += 1
            contents.note_example("are longer than data.seq_length, and lose their ends", place)

    def _write_unless_excluded(self, rows: np.ndarray) -> None:
        if self._excluded:
            is_kept = [digest not in self._excluded for digest in held_out.digests_of_rows(rows)]
            self._tally.repeated_rows += is_kept.count(False)
            rows = rows[np.array(is_kept, bool)]
        self._parts[0].write(rows)

    def _share_out(self, rows: np.ndarray) -> None:
        digests = [None] * len(rows) if self._columns.began_earlier else held_out.digests_of_rows(rows)
        is_held = np.array([self._row_split.holds_out(digest) for digest in digests], bool)
        self._parts[0].write(rows[~is_held])
        self._parts[1].write(rows[is_held])

    def _flush(self) -> None:
        for packer in (*self._packers, self._by_rows):
            packer.flush()

    def _checked(self, ids: np.ndarray) -> np.ndarray:
        name, length, contents = self._source.name, self._data.seq_length, self._tally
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
