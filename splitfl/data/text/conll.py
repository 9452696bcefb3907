"""Tagged text that has a line or a row for each word, as records that each hold a sentence."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from splitfl.core.errors import InputError
from splitfl.data.files import unpacking
from splitfl.data.files.record import Record, column_name, lines_of
from splitfl.data.files.unpacking import TextEncoding

SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".txt")
SENTENCE_COLUMNS = ("sentence_id", "sentence #", "sentence", "sent_id", "sentence_idx")
_NEW_DOCUMENT = "-DOCSTART-"
_REMARK = re.compile(r"# [^\t]*=|# new(doc|par)\b|#begin |#end |# id |#\t[^\t]*\t\[[\d-]+\]")
_CONLLU_COLUMNS = 10
_TAG = re.compile(r"O|[BIESLU]-\S+")


def records(path: Path, encoding: TextEncoding, names: tuple[str, str], has_tags: bool) -> Iterator[Record]:
    """Of a file without a header. An empty line ends a sentence. `names` are those of the words and of the tags."""
    is_numbered, is_tag_first = _layout(rows for _, rows in _sentences(path, encoding, has_tags))
    for number, rows in _sentences(path, encoding, has_tags):
        word, tag = (-1, 0) if is_tag_first else (0, -1)
        if is_numbered:  # CoNLL-U's tag is the part of speech, and a line such as 1-2 repeats two words.
            word, tag = 1, 3 if len(rows[0]) == _CONLLU_COLUMNS else 2
            rows = [cells for cells in rows if cells[0].isdecimal()]
        columns = [cells[word] for cells in rows], [cells[tag] for cells in rows]
        yield Record(dict(zip(names, columns, strict=True)), "line", number)


def begins_with_a_tagged_word(path: Path, encoding: TextEncoding) -> bool:
    """A table begins with its header."""
    with unpacking.open_text(path, encoding) as file:
        first = next((line for line in lines_of(file, path) if line.strip() and not _is_remark(line)), "")
    cells = first.strip().split("\t")
    return len(cells) > 1 and any(_TAG.fullmatch(cell) for cell in (cells[0], cells[-1]))


def by_sentence(rows: Sequence[Record], words: str, tags: str | None, path: Path) -> list[Record]:
    """Of a table with a row for each word. An empty row ends a sentence, unless a column numbers the sentences."""
    cells = [{column_name(name): cell for name, cell in row.value.items()} for row in rows]
    numbered = next((name for name in SENTENCE_COLUMNS if name in cells[0]), None)
    starts = _changes(one.get(numbered) for one in cells) if numbered else [row.follows_empty_row for row in rows]
    edges = [0, *(place for place in range(1, len(rows)) if starts[place]), len(rows)]
    if len(edges) - 1 == len(rows) > 2 or (len(edges) == 2 and not numbered):
        raise InputError(
            f"{path} has one word in each row, and does not show where its sentences end; put an empty row after each"
            " sentence and nowhere else, or number the sentences in a column sentence_id"
        )
    found = []
    for start, stop in itertools.pairwise(edges):
        joined = {name: [one.get(name) for one in cells[start:stop]] for name in (words, tags) if name}
        others = {name: cell for name, cell in cells[start].items() if name != numbered}
        found.append(rows[start]._replace(value=others | joined))
    return found


def _changes(numbers: Iterable[Any]) -> list[bool]:
    """A sentence's number may stand beside its first word alone."""
    found, last = [], None
    for number in numbers:
        found.append(number not in (None, "", last))
        last = number if found[-1] else last
    return found


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip().split("\t")] if "\t" in line.strip() else line.split()


def _is_remark(line: str) -> bool:
    """A hash sign may also be a word."""
    return line.startswith(_NEW_DOCUMENT) or bool(_REMARK.match(line))


def _sentences(path: Path, encoding: TextEncoding, has_tags: bool) -> Iterator[tuple[int, list[list[str]]]]:
    """Each one's first line, and the cells of its lines."""
    with unpacking.open_text(path, encoding) as file:
        lines = enumerate(lines_of(file, path), 1)
        for is_empty, run in itertools.groupby(lines, lambda line: not line[1].strip()):
            rows = [(number, _cells(line)) for number, line in run if not (is_empty or _is_remark(line))]
            for number, cells in rows:
                if len(cells) != len(rows[0][1]) or (has_tags and len(cells) < 2):
                    raise InputError(
                        f"{path}, line {number} should have a word and its tag, in as many columns as its neighbours"
                    )
            if rows:
                yield rows[0][0], [cells for _, cells in rows]


def _layout(sentences: Iterable[list[list[str]]]) -> tuple[bool, bool]:
    """Whether the words are numbered, and whether the tags come first. One sentence may be all numbers or all tags."""
    is_numbered, is_tag_first, is_tag_last = True, True, True
    for rows in sentences:
        is_numbered = is_numbered and _is_numbered(rows)
        is_tag_first = is_tag_first and all(_TAG.fullmatch(cells[0]) for cells in rows)
        is_tag_last = is_tag_last and all(_TAG.fullmatch(cells[-1]) for cells in rows)
        if not (is_numbered or is_tag_first):
            break
    return is_numbered, is_tag_first and not is_tag_last


def _is_numbered(rows: list[list[str]]) -> bool:
    are_numbers = all(re.fullmatch(r"\d+([-.]\d+)?", cells[0]) for cells in rows)
    return len(rows[0]) > 2 and are_numbers and re.split("[-.]", rows[0][0])[0] in ("0", "1")
