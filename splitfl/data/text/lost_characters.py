"""Finds what a tokenizer turns into its unknown token, or drops."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from splitfl.data.text.tokenizer import Piece, SubwordTokenizer, Tokenizer

_MAX_NAMED = 20


@dataclass
class Loss:
    count: int = 0
    # The first few characters or words.
    names: list[str] = field(default_factory=list)
    first_place: str = ""

    def name(self, text: str) -> None:
        if text not in self.names and len(self.names) < _MAX_NAMED:
            self.names.append(text)


class LostCharacters:
    """Unknown tokens are counted in the ids. Dropping leaves no trace there, so each new character is tried once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.unknown, self.dropped = Loss(), Loss()
        self._seen, self._dropped = set[str](), set[str]()
        # Most text is made of these, and they are skipped at the speed of a copy.
        self._kept_ascii = b""
        longest_first = sorted(tokenizer.added_tokens.values(), key=len, reverse=True)
        self._added_tokens = re.compile("|".join(map(re.escape, longest_first)))

    def add(self, text: str, ids: Sequence[int], place: str, first_line: int | None = None) -> None:
        """`first_line` is that of the text in its file, if the file has no records."""
        tokenizer = self._tokenizer
        if not isinstance(tokenizer, SubwordTokenizer):
            return

        doubtful = set(text.encode().translate(None, self._kept_ascii).decode())
        fresh = doubtful - self._seen
        if fresh:
            self._try(sorted(fresh), tokenizer)
        if doubtful & self._dropped:
            # An added token is matched whole, whatever its characters.
            rest = self._added_tokens.sub("", text)
            for character in sorted(self._dropped.intersection(rest), key=rest.index):
                self.dropped.count += rest.count(character)
                self.dropped.name(character)
                if not self.dropped.first_place:
                    self.dropped.first_place = _place(place, first_line, rest[: rest.index(character)])

        if tokenizer.unknown_id is None or tokenizer.unknown_id not in ids:
            return
        # Some corpora hold the unknown token itself.
        token = str(tokenizer.token(tokenizer.unknown_id))
        count = max(0, list(ids).count(tokenizer.unknown_id) - text.count(token))
        self.unknown.count += count
        if count and (fresh or not self.unknown.names) and len(self.unknown.names) < _MAX_NAMED:
            ((own_ids, offsets),) = tokenizer.encode_with_offsets([text])
            for start, stop in offsets[own_ids == tokenizer.unknown_id].tolist():
                if text[start:stop].strip() != token:
                    self.unknown.first_place = self.unknown.first_place or _place(place, first_line, text[:start])
                    self.unknown.name(text[start:stop][:_MAX_NAMED])

    def notes(self) -> list[str]:
        unknown, dropped = self.unknown, self.dropped
        notes = []
        if unknown.count:
            notes.append(f"the tokenizer gives its unknown token {unknown.count:,} times, for {_listed(unknown)}")
        if dropped.count:
            notes.append(f"the tokenizer drops {dropped.count:,} characters: {_listed(dropped)}")
        return [f"{note}; the model cannot learn them, so replace them or use another tokenizer" for note in notes]

    def _try(self, characters: list[str], tokenizer: SubwordTokenizer) -> None:
        """Between two letters, since a tokenizer may treat the ends of a text differently."""
        texts = ["aa", *(f"a{character}a" for character in characters)]
        without, *each = tokenizer.encode([Piece("", text, "") for text in texts])
        for character, ids in zip(characters, each, strict=True):
            if tokenizer.unknown_id in ids:
                continue
            # A byte-level tokenizer may lack only some of a character's bytes.
            is_broken = character != "\ufffd" and "\ufffd" in tokenizer.decode(ids)
            is_blank = not character.isspace() and tokenizer.decode(ids, special=True).split() == ["a", "a"]
            if ids == without or is_broken or is_blank:
                self._dropped.add(character)
        self._seen.update(characters)
        self._kept_ascii += "".join(one for one in characters if one.isascii() and one not in self._dropped).encode()


def _place(place: str, first_line: int | None, before: str) -> str:
    if first_line is None:
        return place
    line = first_line + before.count("\n")
    return f"{place}, line {line}"


def _listed(loss: Loss) -> str:
    more = " and perhaps more" if len(loss.names) == _MAX_NAMED else ""
    return f"{', '.join(map(repr, loss.names))}{more} (first: {loss.first_place})"
