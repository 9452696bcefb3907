"""Why two owners share fewer ids than they expect. They compare the form of their ids, and never an id."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence

from splitfl.data.ids import SEPARATOR
from splitfl.transport.wire import splitfl_pb2 as pb

# Of the owner that has the fewest ids.
_SUSPICIOUS_SHARE = 0.05
_SAMPLE, _MAX_SHAPE, _MIN_ALIKE = 10_000, 40, 10
_PUNCTUATION = " -_.,:/@+()"
# What a spreadsheet does to an id that it takes for a number, or fails to keep.
_TRAITS = {
    "leading zeros": re.compile(r"(^|\x1f)0\d+($|\x1f)"),
    "a decimal mark": re.compile(r"^\d+[.,]0+$"),
    "thousands separators": re.compile(r"^\d{1,3}([.,' ]\d{3})+$"),
    "an exponent, as in 1.2E+11": re.compile(r"\de\+\d+$"),
}


def form_of(ids: Sequence[str]) -> pb.IdForm:
    """The shape is empty unless most of the ids have it, and more than a few, so that it is nobody's in particular."""
    sample = ids[:: len(ids) // _SAMPLE + 1]
    shapes = Counter("".join(map(_symbol, id_[:_MAX_SHAPE])) for id_ in sample)
    usual = [shape for shape, count in shapes.items() if count >= _MIN_ALIKE and 2 * count > len(sample)]
    return pb.IdForm(
        columns=1 + "".join(ids[:1]).count(SEPARATOR),
        shape=usual[0] if usual else "",
        traits=[name for name, pattern in _TRAITS.items() if any(map(pattern.search, sample))],
    )


def _symbol(character: str) -> str:
    """# for a digit, nothing for a combining mark, and x for all else but the usual punctuation."""
    if character.isdecimal():
        return "#"
    if character == SEPARATOR:
        return "|"
    if character in _PUNCTUATION:
        return character
    return "" if unicodedata.category(character).startswith("M") else "x"


def _looks(form: pb.IdForm) -> str:
    return f"like {form.shape:.40}" if form.shape else "different from one another"


def diagnose(shared: int, lists: Mapping[str, pb.IdList]) -> str | None:
    """What is suspicious about that many shared ids, with its likely cause. `lists` are by owner, the leader first."""
    fewest, (leader, *partners) = min(one.count for one in lists.values()), lists
    is_small, ours = shared <= _SUSPICIOUS_SHARE * fewest, lists[leader].form
    for partner in partners if shared < fewest else ():
        theirs = lists[partner].form
        if ours.columns != theirs.columns:
            return f"{leader}'s ids have {ours.columns} columns, and {partner}'s {theirs.columns}"
        causes = []
        if is_small and ours.shape != theirs.shape:
            shapes = f"{leader}'s ids look {_looks(ours)}, and {partner}'s {_looks(theirs)}"
            causes.append(f"{shapes} (# is a digit, x a letter), so check each owner's id")
        for trait in (trait for trait in _TRAITS if (trait in ours.traits) != (trait in theirs.traits)):
            has, lacks = (leader, partner) if trait in ours.traits else (partner, leader)
            causes.append(f"some of {has}'s ids have {trait}, and none of {lacks}'s, as a spreadsheet may leave them")
        if causes:
            return "; ".join(causes)
    return "the ids look alike, so check that the files hold the same people, and each owner's id" if is_small else None
