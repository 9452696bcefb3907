"""From the labels in the data to a head's classes. A label is a class's name, in any letter case, or its number."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from splitfl.core.errors import InputError

# They are kept in the run's config file, which has limits of its own.
MAX_CLASSES, _MAX_CHARACTERS = 5000, 150_000
_MAX_SHORTENED = 100


def name_of(label: Any, place: str) -> str:
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    if not isinstance(label, str | int) or not str(label).strip():
        raise InputError(f"{place}: a label should be a class's name or number, not {label!r:.60}")
    return re.sub(r"^(\d+)\.0+$", r"\1", str(label).strip())


def is_empty(cell: Any) -> bool:
    return (
        cell is None or (isinstance(cell, str) and not cell.strip()) or (isinstance(cell, float) and math.isnan(cell))
    )


def covers(names: Iterable[str], labels: Iterable[str]) -> bool:
    """Whether each of the labels is one of those names."""
    return set(map(str.casefold, labels)) <= set(map(str.casefold, names))


def names_beside(labels: Sequence[Any], names: Sequence[Any]) -> dict[str, str]:
    """By number, and in that order: the names that a second column has for the numbers in the labels' own."""
    rows = zip(labels, names, strict=True)
    pairs = {(str(label).strip().removesuffix(".0"), name.strip()) for label, name in rows if isinstance(name, str)}
    pairs = {(label, name) for label, name in pairs if label.isdecimal() and name}
    found = dict(sorted(pairs, key=lambda pair: (len(pair[0]), pair[0])))
    return found if len(found) == len(set(found.values())) == len(pairs) else {}


def list_in(cell: Any) -> list[Any] | None:
    """A cell's list, if it has one. In a CSV file, that is as JSON, Python or NumPy writes it."""
    if isinstance(cell, list):
        return cell
    text = cell.strip() if isinstance(cell, str) else ""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    quoted = re.findall(r"""'((?:[^'\\]|\\.)*+)'|"((?:[^"\\]|\\.)*+)\"""", text)
    if quoted:
        return [re.sub(r"""\\(['"\\])""", r"\1", single or double) for single, double in quoted]
    return text[1:-1].split("," if "," in text else None)


class Classes:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        if sum(map(len, names)) > _MAX_CHARACTERS:
            raise InputError(f"the classes' names have more than {_MAX_CHARACTERS:,} characters; check the labels")
        numbered = list(enumerate(names))[::-1]
        self._numbers = {name.casefold(): n for n, name in numbered} | {name: n for n, name in numbered}
        # Where some classes are named by numbers, a number is a name.
        if not any(map(str.isdecimal, names)):
            self._numbers |= {str(number): number for number, _ in numbered}

    @classmethod
    def fitting(cls, labels: Iterable[str], known: Sequence[str], fewest: int = 2) -> "Classes":
        """The pretrained head's, which are `known`, if they cover the labels. Otherwise the labels, in order."""
        names = list({label.casefold(): label for label in sorted(set(labels), reverse=True)}.values())
        are_numbers = all(map(str.isdecimal, names))
        names.sort(key=(lambda name: (len(name), name)) if are_numbers else None)
        is_covered = covers(known, names)
        # Other numbers, such as stars from 1 to 4, may count anything.
        is_covered |= names == [str(number) for number in range(len(known))] and not known[0].startswith("LABEL_")
        if not is_covered and not fewest <= len(names) <= MAX_CLASSES:
            raise InputError(
                f"a head needs {fewest} to {MAX_CLASSES:,} classes, and the data has {len(names):,}, such as"
                f" {names[0]!r:.60}; check the labels, or list the classes in model.classes"
            )
        return cls(known if is_covered else names)

    @classmethod
    def counted(cls, count: int, known: Sequence[str]) -> "Classes":
        """For labels that are vectors, and so name no class. A pretrained head with that many keeps its names."""
        return cls(known if len(known) == count else [f"LABEL_{number}" for number in range(count)])

    def are(self, known: Sequence[str]) -> bool:
        """Whether a head that was trained for `known` predicts these."""
        numbers = [str(number) for number in range(len(known))]
        return [name.casefold() for name in self.names] in ([name.casefold() for name in known], numbers)

    def stand_for(self, known: Sequence[str], are_numbered: bool) -> bool:
        """Whether these are that head's under other names: shorter ones, or real ones for its mere numbers."""
        if len(known) != len(self.names):
            return False
        if all(name == f"LABEL_{number}" for number, name in enumerate(known)):
            return are_numbered
        return all(map(_are_alike, self.names, known))

    def in_order_of(self, known: Sequence[str]) -> "Classes":
        """That of a pretrained head, if these are its classes in short, as pos and neg are."""
        if len(known) != len(self.names) or len(known) > _MAX_SHORTENED or self.are(known):
            return self
        alike = [name for theirs in known for name in self.names if _are_alike(name, theirs)]
        return Classes(alike) if sorted(alike) == sorted(self.names) else self

    def number(self, label: str, place: str) -> int:
        number = self._numbers.get(label, self._numbers.get(label.casefold()))
        if number is None:
            raise InputError(f"{place}: {label!r:.60} is none of the model's classes ({', '.join(self.names):.300})")
        return number


def _are_alike(first: str, second: str) -> bool:
    short, long = sorted((first.casefold(), second.casefold()), key=len)
    return short == long or (len(short) >= 3 and long.isalpha() and long.startswith(short))
