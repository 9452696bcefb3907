"""Labels that are no classes: marks for a row without a label, and stray spellings. Both go by each label's count."""

import re
import statistics
import unicodedata
from collections.abc import Collection, Mapping

from splitfl.data.tabular import numbers

_NO_LABEL = numbers.EMPTY | numbers.ERRORS | {"?", "unlabeled", "unlabelled"}
# Among words, the others of these may be classes.
_NO_NUMBER = _NO_LABEL | numbers.NO_NUMBER
_NUMBERS_FOR_NONE = ("-1", "-100")
_DASHES = ("-", "--", "\u2013", "\u2014")
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_SYNONYMS = (
    {"yes", "y", "true", "t", "1", "positive", "pos"},
    {"no", "n", "false", "f", "0", "negative", "neg"},
    {"male", "m"},
    {"female", "f"},
)
# A stray spelling is at least this many times rarer than the usual class, and than the class that it misspells.
_RARER = 3
# Among more classes than this, one that is short, or that begins another, may well be a class of its own.
_FEW_CLASSES = 4
_LONGEST_COMPARED = 60
# A label that may well be another word, as neu is beside neg, is a stray one only in this many rows.
_FEW_ROWS = 2
_SHORT_WORD = 4


def is_blank(label: str) -> bool:
    """Whether it means no label, where a number is expected."""
    return label.strip().casefold() in _NO_NUMBER


def may_mean_none(label: str) -> bool:
    return is_blank(label) or label in _NUMBERS_FOR_NONE


def unlabelled(counts: Mapping[str, int]) -> set[str]:
    """Those that stand for no label. -1 is a class beside 1 alone, and beside 0 and 1 unless it is rare."""
    filled = {label: count for label, count in counts.items() if not is_blank(label)}
    if not all(map(_NUMBER.fullmatch, filled)):
        words = {label for label in counts if label.strip().casefold() in _NO_LABEL}
        others = [label for label in counts if label not in words and label not in _NUMBERS_FOR_NONE]
        if any(map(_NUMBER.fullmatch, others)):
            return words
        rare = _rare_marks({label: counts[label] for label in others})
        return words | rare | (counts.keys() & set(_NUMBERS_FOR_NONE))
    found = counts.keys() - filled.keys()
    others = [label for label in filled if label not in _NUMBERS_FOR_NONE]
    if len(others) < 2 or not all(map(str.isdecimal, others)):
        return found
    found |= filled.keys() & set(_NUMBERS_FOR_NONE)
    if set(others) == {"0", "1"} and 2 * filled.get("-1", 0) >= min(filled["0"], filled["1"]):
        found.discard("-1")
    return found


def stray(counts: Mapping[str, int]) -> tuple[str, str] | None:
    """A rare label, and the common one that it misspells. Letter case makes no difference."""
    totals: dict[str, int] = {}
    spelled: dict[str, str] = {}
    for label, count in sorted(counts.items(), key=lambda item: -item[1]):
        first = spelled.setdefault(label.casefold(), label)
        totals[first] = totals.get(first, 0) + count
    if len(totals) < 3:
        return None
    by_words: dict[str, str] = {}
    for label in totals:
        other = by_words.setdefault("".join(_words(label)), label)
        if other != label:
            return label, other
    are_few = len(totals) <= _FEW_CLASSES
    usual = statistics.median_high(totals.values())
    common = [label for label, count in totals.items() if count * _RARER > usual]
    by_form = {form: label for label in reversed(common) for form in _forms(label, are_few)}
    for label, count in totals.items():
        if count * _RARER > usual:
            continue
        alike = [by_form[form] for form in sorted(_forms(label, are_few)) if form in by_form]
        if are_few:
            alike += _with_its_meaning(label, common)
        if count > _FEW_ROWS:
            alike = [other for other in alike if not _may_be_another_word(label, other)]
        for other in alike:
            if count * _RARER <= totals[other]:
                return label, other
    return None


def _rare_marks(counts: Mapping[str, int]) -> set[str]:
    """Among words: a dash, as SNLI has it, and R's NA. A common one is a class, and so is NA among codes such as EU."""
    words = {label: count for label, count in counts.items() if label not in (*_DASHES, "NA")}
    if len(words) < 2 or not all(any(map(str.isalpha, word)) for word in words):
        return set()
    marks = counts.keys() - words.keys()
    if any(word.isupper() for word in words):
        marks.discard("NA")
    usual = statistics.median_high(words.values())
    return {mark for mark in marks if counts[mark] * _RARER <= usual}


def _may_be_another_word(rare: str, common: str) -> bool:
    """As scam is beside spam, or JavaScript beside Java."""
    rare, common = rare.casefold(), common.casefold()
    if any({rare, common} <= synonyms for synonyms in _SYNONYMS):
        return False
    if len(rare) == len(common):
        return len(rare) <= _SHORT_WORD and sorted(rare) != sorted(common)
    is_slip = len(common) > 2 and len(rare) == len(common) + 1
    return rare.startswith(common) and not is_slip


def _words(label: str) -> list[str]:
    plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".").strip(" '\"")
    return re.split(r"(?<=[^\W\d])[ _-]+(?=\w)", plain)


def _forms(label: str, are_few: bool) -> set[str]:
    """Two labels share one if they differ by a slip in one letter of a word."""
    words = _words(label)
    found = {"".join(words)}
    if len(label) > _LONGEST_COMPARED:
        return found
    for place, word in enumerate(words):
        if word.isalpha() and len(word) >= (3 if are_few else 6) and len(set(word)) > 2:
            before, after = "".join(words[:place]), "".join(words[place + 1 :])
            found |= {before + word[:at] + word[at + 1 :] + after for at in range(1, len(word))}
    return found


def _with_its_meaning(label: str, common: Collection[str]) -> list[str]:
    """As Y or 1 means yes, and pos means positive."""
    label, found = label.casefold(), []
    for other in common:
        word = other.casefold()
        short, long = sorted((label, word), key=len)
        is_short_for_it = long.isalpha() and len(set(long)) > 1 and short and long.startswith(short)
        is_synonym = len(common) == 2 and any({label, word} <= synonyms for synonyms in _SYNONYMS)
        if is_short_for_it or is_synonym:
            found.append(other)
    return found
