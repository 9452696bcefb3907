"""Replaces a text's identifiers with their stand-ins, and puts the real ones back."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from splitfl.core import seeds
from splitfl.core.errors import InputError
from splitfl.job.schema import Mask
from splitfl.privacy.masking import CONTEXT, JUDGED, LEFT, TABLE, forms
from splitfl.privacy.masking.detectors import Detector, Document
from splitfl.privacy.masking.passage import Found
from splitfl.privacy.masking.phrases import Phrases
from splitfl.privacy.masking.table import Table
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.data_state import MASK_TABLE, DataState

# Of a long text, this many characters wait for the next part, so that no identifier is cut in two.
_OVERLAP = 2048
_STRUCTURE = frozenset(
    {
        "prompt",
        "completion",
        "messages",
        "keywords",
        "tools",
        "documents",
        "role",
        "content",
        "type",
        "text",
        "name",
        "id",
    }
    | {"system", "user", "assistant", "tool", "tool_calls", "tool_call_id", "function", "arguments", "parameters"}
    | {"description", "thinking", "reasoning_content"}
)
_EXAMPLES, _SUSPECTS = 3, 10
# By kind: how many were masked, with some stand-ins. Under "left": what looks like an identifier and was not.
Tally = dict[str, dict[str, Any]]


class Masker:
    def __init__(
        self, settings: Mask, head: Path, data_state: DataState | None = None, may_create: bool = True
    ) -> None:
        """`head` is the head's folder, and `data_state` is what `data_state()` gave for the run's checkpoints."""
        self.detector, known = Detector(settings), (data_state or {}).get(MASK_TABLE)
        path = Path(settings.table).expanduser() if settings.table else head / TABLE
        self.table = Table(path, may_create and not known, self.detector.phrases)
        if known not in (None, self.table.fingerprint):
            raise InputError(f"{path} is not this run's table of stand-ins; restore that from a backup")
        self.identity = seeds.digest(migrations.as_hashed(self.data_state())).hex()
        self._tally: Tally = {}
        # The table's first stand-ins, as far as `restore` has needed them, and one spelling of each.
        self._phrases, self._spellings, self._indexed = Phrases(), dict[str, str](), 0

    def data_state(self) -> DataState:
        return {MASK_TABLE: self.table.fingerprint, "privacy.mask": self.detector.identity} | migrations.MASKING

    def mask(self, text: str, document: Document | None = None) -> str:
        """`document` is the chat or the example that the text is the next part of."""
        return self._replaced(text, self._find(text, document or Document()))

    def mask_parts(self, parts: Iterable[str]) -> Iterator[str]:
        """Of the one text that they make up."""
        text, document = "", Document()
        for part in parts:
            text += part
            if len(text) > 2 * _OVERLAP:
                found, limit = self._find(text, document), len(text) - _OVERLAP
                cut = max(text.rfind("\n", limit - _OVERLAP, limit), 0) or max(text.rfind(" ", 0, limit), 0) or limit
                cut = min([cut, *(one.start for one in found if one.start < cut < one.stop)])
                yield self._replaced(text[:cut], [one for one in found if one.stop <= cut])
                document.previous, text = text[:cut], text[cut:]
        yield self.mask(text, document)

    def mask_words(self, words: Sequence[str]) -> list[str]:
        """As one text, of which each word keeps its place."""
        pieces = iter(self.mask(" ".join(words)).split(" "))
        return [" ".join(itertools.islice(pieces, word.count(" ") + 1)) for word in words]

    def mask_json(self, value: Any, document: Document | None = None) -> Any:
        """Every text, key and whole number in it, but for the words that give a chat its structure."""
        document = document or Document()
        if isinstance(value, Mapping):
            return dict(self._mask_item(key, one, document) for key, one in value.items())
        if isinstance(value, list):
            return [self.mask_json(one, document) for one in value]
        if is_whole_number(value):
            return type(value)(self.mask(f"{int(value)}", document))
        if not isinstance(value, str):
            return value
        # A tool's arguments may be JSON within a text, where escapes would hide a name.
        if "\\" in value and value.lstrip().startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                # An escape may stand for half of a surrogate pair, which no tokenizer takes.
                inner = json.loads(json.dumps(json.loads(value), ensure_ascii=False).encode(errors="replace"))
                masked = self.mask_json(inner, document)
                return value if masked == inner else json.dumps(masked, ensure_ascii=False)
        return self.mask(value, document)

    def _mask_item(self, key: Any, value: Any, document: Document) -> tuple[Any, Any]:
        """A key such as "date_of_birth" is its value's label, and is itself the answer to no question."""
        if key in ("role", "type") and str(value) in _STRUCTURE:
            return key, value
        if key not in _STRUCTURE:
            key = self._mask_alone(key, document)
        if key in ("type", "required", "enum"):
            return key, self._mask_alone(value, document)
        if key == "function" and isinstance(value, Mapping):
            return key, self._mask_function(value, document)
        return key, self.mask_json(value, document)

    def _mask_function(self, function: Mapping[str, Any], document: Document) -> dict[str, Any]:
        """A tool has the same name in its definition and in each call, whatever the chat has said before."""
        return dict(
            (key, self._mask_alone(one, document)) if key == "name" else self._mask_item(key, one, document)
            for key, one in function.items()
        )

    def _mask_alone(self, value: Any, document: Document) -> Any:
        """The text before it is not its label, and no item of a list is the next one's."""
        if isinstance(value, list):
            return [self._mask_alone(one, document) for one in value]
        document.previous = ""
        return self.mask_json(value, document)

    def take_tally(self) -> Tally:
        """Of what was masked since the last call. Those stand-ins are then safe on disk."""
        self.table.sync()
        tally, self._tally = self._tally, {}
        return tally

    def with_values(self, tally: Tally) -> Tally:
        """With each example as its value and its stand-in."""
        self.table.refresh()
        return {
            kind: own
            if kind == LEFT
            else own | {"examples": [[self.table.values.get(one), one] for one in own["examples"]]}
            for kind, own in tally.items()
            if kind != JUDGED
        }

    def restore(self, text: str) -> str:
        return self.restore_so_far(text, goes_on=False)[0]

    def restore_so_far(self, text: str, goes_on: bool = True, before: str = "") -> tuple[str, str]:
        """Returns what can be shown, and the rest, which may be the start of a stand-in.

        `before` is the end of what the model wrote before `text`.
        """
        values, pieces, done = self.table.values, [], 0
        for stand_in in itertools.islice(values, self._indexed, None) if len(values) > self._indexed else ():
            self._spellings.setdefault(self._phrases.add(stand_in), stand_in)
        self._indexed = len(values)
        for start, stop, key in self._phrases.find(text, goes_on):
            pieces.append(text[done:start])
            is_doubtful = key is not None and not forms.is_distinct(self._spellings[key])
            if key is None or (is_doubtful and goes_on and len(text) < stop + CONTEXT):
                return "".join(pieces), text[start:]
            written, done = text[start:stop], stop
            lead = (before + text[max(0, start - CONTEXT) : start])[-CONTEXT:]
            if is_doubtful and not self._is_meant(lead, written, text[stop : stop + CONTEXT]):
                pieces.append(written)
            else:
                pieces.append(values.get(written) or forms.in_case_of(written, values[self._spellings[key]]))
        return "".join(pieces) + text[done:], ""

    def _is_meant(self, before: str, written: str, after: str) -> bool:
        """A stored table may have a stand-in such as 2005. It counts within a pattern, or as a part of a full name."""
        text, start, stop = before + written + after, len(before), len(before) + len(written)
        if self.detector.is_in_pattern(text, start, stop):
            return True
        if not written.isalpha():
            return False
        neighbours = [one for one in self._phrases.find(text) if one.stop == start - 1 or one.start == stop + 1]
        names = [text[one.start : one.stop] for one in neighbours]
        return written.istitle() and any(name.istitle() and forms.is_distinct(name) for name in names)

    def _find(self, text: str, document: Document) -> list[Found]:
        found = self.detector.find(text, document)
        if document.is_judged:
            self._count(JUDGED, "", 0)
        return found

    def _replaced(self, text: str, found: list[Found]) -> str:
        self.table.add({text[one.start : one.stop]: one for one in found if one.kind != LEFT})
        pieces, done = [], 0
        for one in found:
            value = text[one.start : one.stop]
            if one.kind == LEFT:
                self._count(LEFT, value, _SUSPECTS)
                continue
            pieces += [text[done : one.start], self.table.stand_ins[value]]
            self._count(one.kind, pieces[-1], _EXAMPLES)
            done = one.stop
        return "".join(pieces) + text[done:]

    def _count(self, kind: str, example: str, most: int) -> None:
        own = self._tally.setdefault(kind, {"count": 0, "examples": []})
        own["count"] += 1
        if len(own["examples"]) < most and example not in own["examples"]:
            own["examples"].append(example)


def is_whole_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())
