"""Finds any of a large number of phrases in a text, whatever their letter case and the spaces within them."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

# These scripts put no spaces between words, so each of their characters counts as one.
UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_LETTER = rf"[^\W\d_{UNSPACED}][\u0300-\u036f]*"
# A run of letters, a run of digits, or one other character.
WORD = re.compile(rf"(?:{_LETTER})+|\d+|\S")
# A typographer's apostrophe, and Turkish's dotless i, whose capital is I.
_ALIKE = str.maketrans("\u2019\u0131", "'i")


def key_of(phrase: str) -> str:
    """The same for all spellings of a phrase."""
    return "".join(map(_folded, WORD.findall(phrase)))


def bare(text: str) -> str:
    """Its letters and digits alone, in lower case and with the digits of ASCII."""
    return "".join(str(int(one)) if one.isdecimal() else one for one in text.casefold() if one.isalnum())


def _folded(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold().replace("i\u0307", "i").translate(_ALIKE) + " "


class Match(NamedTuple):
    start: int
    stop: int
    # None: the text ends in what may be the start of a phrase.
    key: str | None


class Phrases:
    def __init__(self) -> None:
        # The keys of the phrases and of their beginnings, and whether each is a whole phrase.
        self._is_whole: dict[str, bool] = {}
        self._continued: set[str] = set()

    def add(self, phrase: str) -> str:
        """Returns its key."""
        key = ""
        for word in WORD.findall(phrase):
            self._continued.add(key)
            key += _folded(word)
            self._is_whole.setdefault(key, False)
        self._is_whole[key] = True
        return key

    def __contains__(self, phrase: str) -> bool:
        return self._is_whole.get(key_of(phrase), False)

    def find(self, text: str, goes_on: bool = False) -> Iterator[Match]:
        """From the left, the longest at each place. If the text `goes_on`, it stops at one that is not decided yet."""
        words, first = list(WORD.finditer(text)), 0
        is_cut = goes_on and text[-1:].isalnum()
        while first < len(words):
            key, found = "", None
            for last in range(first, len(words)):
                is_end = goes_on and last == len(words) - 1
                key += _folded(words[last][0])
                if is_end and (is_cut or key in self._continued):
                    yield Match(words[first].start(), len(text), None)
                    return
                found = (last, key) if self._is_whole.get(key) else found
                if key not in self._continued:
                    break
            if found:
                yield Match(words[first].start(), words[found[0]].end(), found[1])
            first = (found[0] if found else first) + 1
