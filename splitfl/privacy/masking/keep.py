"""`privacy.mask.keep`: what is never masked."""

import re
from collections.abc import Sequence
from contextlib import suppress

from splitfl.privacy.masking.passage import Found
from splitfl.privacy.masking.phrases import Phrases, bare

# A pattern may take in this many words before a value, as "ticket \d+" does.
_WORDS_BEFORE, _REACH = 2, 80


class Keep:
    def __init__(self, entries: Sequence[str]) -> None:
        """Each is a value, and also a pattern if it is a valid one."""
        self._phrases, self._values = Phrases(), set(map(bare, entries))
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            self._phrases.add(entry)
            with suppress(re.error, RecursionError, OverflowError):
                self._patterns.append(re.compile(entry, re.IGNORECASE))

    def among(self, text: str, found: Sequence[Found]) -> set[Found]:
        if not self._values:
            return set()
        is_kept = bytearray(len(text))
        for start, stop, _ in self._phrases.find(text):
            is_kept[start:stop] = b"\1" * (stop - start)
        return {
            one
            for one in found
            if all(is_kept[one.start : one.stop]) or self._is_value(text, one) or self._is_matched(text, one)
        }

    def _is_value(self, text: str, found: Found) -> bool:
        value = bare(text[found.start : found.stop])
        national = value[found.prefix :]
        spellings = {value, national, f"0{national}", f"{found.country}{national}"} if found.country else {value}
        return not self._values.isdisjoint(spellings)

    def _is_matched(self, text: str, found: Found) -> bool:
        """A match must end with the value or its word. Or `.*@corp.com` would keep all that comes before an address."""
        first = max(0, found.start - _REACH)
        starts = [word.start() for word in re.compile(r"\w\S*").finditer(text, first, found.start + 1)]
        rest = re.compile(r"(?:[^\s@]{0,80}\w)?").match(text, found.stop)
        return any(
            pattern.fullmatch(text, start, stop)
            for pattern in self._patterns
            for start in {found.start, *starts[-1 - _WORDS_BEFORE :]}
            for stop in {found.stop, rest.end() if rest else found.stop}
        )
