"""How the overview words its lists and its sentences."""

from collections.abc import Iterable

from splitfl.privacy.masking import KINDS


def kind_name(kind: str) -> str:
    """Of a kind of identifier."""
    return KINDS.get(kind, kind.replace("_", " "))


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def listed(items: Iterable[str]) -> str:
    *others, last = list(dict.fromkeys(items)) or [""]
    return f"{', '.join(others)} and {last}" if others else last
