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
_CONLLU_COLUMNS = 10


def records(path: Path, encoding: TextEncoding, names: tuple[str, str], has_tags: bool) -> Iterator[Record]:
    """Of a file without a header. An empty line ends a sentence. `names` are those of the words and of the tags."""
    with unpacking.open_text(path, encoding) as file:
        lines = enumerate(lines_of(file, path), 1)
        for is_empty, run in itertools.groupby(lines, lambda line: not line[1].strip()):
            rows = [(number, _cells(line)) for number, line in run if not (is_empty or _is_remark(line))]
            if not rows:
                continue
            for number, cells in rows:
                if len(cells) != len(rows[0][1]) or (has_tags and len(cells) < 2):
                    raise InputError(
                        f"{path}, line {number} should have a word and its tag, in as many columns as its neighbours"
                    )
            words, tags = _words_and_tags([cells for _, cells in rows])
            yield Record(dict(zip(names, (words, tags), strict=True)), "line", rows[0][0])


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
    return line.startswith(_NEW_DOCUMENT) or bool(re.match(r"# [^\t]*=|# new(doc|par)\b|#begin |#end |# id ", line))


def _words_and_tags(rows: list[list[str]]) -> tuple[list[str], list[str]]:
    """The word is first and the tag last, unless the words are numbered. CoNLL-U's tag is the part of speech."""
    is_numbered = len(rows[0]) > 2 and all(re.fullmatch(r"\d+([-.]\d+)?", cells[0]) for cells in rows)
    if not is_numbered or rows[0][0].partition("-")[0] not in ("0", "1") or (len(rows) == 1 and len(rows[0]) == 4):
        return [cells[0] for cells in rows], [cells[-1] for cells in rows]
    rows = [cells for cells in rows if cells[0].isdecimal()]
    tag = 3 if len(rows[0]) == _CONLLU_COLUMNS else 2
    return [cells[1] for cells in rows], [cells[tag] for cells in rows]
