"""Token classification. A word's tag goes to its first token."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from splitfl.core.errors import InputError
from splitfl.core.tensors import NO_LABEL
from splitfl.data.classes import Classes, is_empty, list_in, name_of
from splitfl.data.fields import LABEL
from splitfl.data.files import tables, unpacking
from splitfl.data.files.discovery import TABLES, File, FileKind
from splitfl.data.files.record import Record
from splitfl.data.files.schema import Row
from splitfl.data.files.unpacking import TextEncoding
from splitfl.data.labelled import Example
from splitfl.data.text import conll, truncation
from splitfl.data.text.labelled import Encoded, LabelledByToken, text_in
from splitfl.data.text.tokenizer import open_auto_tokenizer

if TYPE_CHECKING:
    from splitfl.privacy.masking.masker import Masker


class Tagged(LabelledByToken):
    fields = {  # noqa: RUF012
        "tokens": ("tokens", "words", "text", "token", "word"),
        "label": ("ner_tags", "tags", "labels", "label", "ner_tag", "tag", "ner"),
    }
    further_fields = ()
    pairs = ()
    telling_columns = ()

    def file_kind(self) -> FileKind:
        description = f"{TABLES.description} or CoNLL files ({', '.join(conll.SUFFIXES)})"
        return FileKind(description, lambda path: tables.is_table(path) or _is_conll(path), yields=_is_conll)

    def read(self, files: list[File], key: str) -> list[Example]:
        examples = super().read(files, key)
        for words, tags, place, _ in examples:
            if tags is not None and len(tags) != len(words):
                raise InputError(f"{place} has {len(words)} words and {len(tags)} tags")
        return examples

    def read_labels(self, cell: Any, place: str) -> list[str] | None:
        return None if is_empty(cell) else [name_of(tag, place) for tag in _listed(cell, place)]

    def numbers(self, example: Example) -> list[int]:
        return [
            NO_LABEL if self._is_no_tag(tag) else self.classes.number(tag, example.place)
            for tag in example.labels or ()
        ]

    def _is_no_tag(self, tag: str) -> bool:
        return tag == str(NO_LABEL) or (tag == "-1" and tag in self._marks_for_none)

    def _records(self, path: Path, key: str) -> list[Record]:
        encoding = TextEncoding.of(self.job)
        has_no_header = tables.is_tab_separated(path) and conll.begins_with_a_tagged_word(path, encoding)
        if not (_is_conll(path) or has_no_header):
            return self._sentences(super()._records(path, key), path, key)
        tables.check(path)
        names = self._tables.first_name("tokens"), self._tables.first_name(LABEL)
        return list(conll.records(path, encoding, names, not self.job.predicts))

    def _sentences(self, records: list[Record], path: Path, key: str) -> list[Record]:
        """A table has a row for each sentence, unless no row has more than one word."""
        columns = self._tables.columns(path, records)
        if len(records) < 2 or "tokens" not in columns.read or any(map(_is_several, columns.cells(LABEL))):
            return records
        has_marks = any(record.follows_empty_row for record in records[1:]) or columns.has_any(conll.SENTENCE_COLUMNS)
        # A word may hold a space, as 10 000 does.
        has_sentences = 2 * sum(map(_is_several, columns.cells("tokens"))) >= len(records)
        if has_sentences or (not has_marks and (self.began_earlier or self.job.predicts)):
            return records
        self.corrected.add(key)
        return conll.by_sentence(
            records, columns.read["tokens"][0], next(iter(columns.read.get(LABEL, ())), None), path
        )

    def _example(self, row: Row, path: Path) -> Example:
        words = [] if is_empty(row["tokens"]) else _listed(row["tokens"], row.place)
        return Example([text_in(word, row.place) for word in words], None, row.place)

    def _masked(self, example: Example, masker: "Masker") -> Example:
        return example._replace(content=masker.mask_words(example.content))

    def _shown(self, example: Example) -> str:
        return " ".join(map("/".join, zip(example.content, example.labels or (), strict=False)))[:1000]

    def _open(self, name: str | None, base: Path) -> Any:
        """A tokenizer of bytes needs to be told that a word follows a space."""
        opened = open_auto_tokenizer(name, base)
        is_joining = getattr(opened, "add_prefix_space", None) is False
        return open_auto_tokenizer(name, base, add_prefix_space=True) if is_joining else opened

    def _encode(self, examples: list[Example]) -> list[Encoded]:
        self.tokenizer.truncation_side = "right"  # A prediction's tags are those of the first words.
        texts = [self._first_words(example.content) for example in examples]
        found = []
        for example, words, encoding in zip(
            examples, texts, self._tokenised(texts, is_split_into_words=True), strict=True
        ):
            # A word of which the tokenizer leaves nothing, such as a soft hyphen, would move all later tags.
            if lost := set(range(len(words))) - set(encoding.word_ids):
                words = [self._visible(word) if at in lost else word for at, word in enumerate(words)]
                (encoding,) = self._tokenised([words], is_split_into_words=True)
            tags, places = self.numbers(example) or [0] * len(words), encoding.word_ids
            labels = [
                NO_LABEL if at in (None, before) else tags[at]
                for before, at in zip([None, *places], places, strict=False)
            ]
            found.append(self._encoded(encoding, words, labels, len(words) < len(example.content)))
        return found

    def _first_words(self, words: list[str]) -> list[str]:
        """Each word takes a token or more, so no others fit."""
        return [truncation.capped(word, self.tokenizer, self._longest) for word in words[: self._longest]]

    def _visible(self, word: str) -> str:
        return word if self.tokenizer.tokenize(word) else self.tokenizer.unk_token or "?"

    def _fit_classes(self, examples: list[Example], known: Sequence[str]) -> Classes:
        tags = {tag for example in examples for tag in example.labels or ()}
        tags = {tag for tag in tags if not self._is_no_tag(tag)}
        if all(map(str.isdecimal, tags)):
            self.note(
                "The tags are numbers. Name them in order, as in model.classes: [O, B-PER, I-PER], for a true F1."
            )
        if not self.began_earlier:
            _refuse_stray_tags(examples, tags)
        return self._named_classes(tags, known)


def _refuse_stray_tags(examples: list[Example], tags: set[str]) -> None:
    """Such as a zero for the letter O, or B_PER beside B-PER."""
    for tag in sorted(tags):
        meant = "O" if tag == "0" else tag[:1] + "-" + tag[2:] if tag[1:2] in ("_", " ", ".") else tag
        if meant != tag and meant in tags:
            place = next(example.place for example in examples if tag in (example.labels or ()))
            raise InputError(
                f"{place}: the tag {tag!r:.60} looks like a spelling of {meant!r:.60}; correct it, or list the tags in"
                " model.classes"
            )


def _is_conll(path: Path) -> bool:
    return unpacking.format_suffix(path) in conll.SUFFIXES


def _is_several(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and len(cell.split(maxsplit=1)) > 1)


def _listed(cell: Any, place: str) -> list[Any]:
    """A CSV file has them with spaces between, or as pandas writes a list."""
    if not isinstance(cell, str | list):
        raise InputError(f"{place} should have a list, or a text with spaces between its words, not {cell!r:.60}")
    if isinstance(cell, list):
        return cell
    is_written_list = re.match(r"""\s*\[(["']|-?\d+[],\s])""", cell)
    return (list_in(cell) if is_written_list else None) or cell.split()
