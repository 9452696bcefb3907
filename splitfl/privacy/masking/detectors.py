"""Where a text holds identifiers. What is found follows from its document and the settings alone."""

import bisect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import phonenumbers

from splitfl.core import seeds
from splitfl.core.errors import InputError, reason
from splitfl.job.schema import Mask
from splitfl.privacy.masking import LEFT, addresses, contacts, credentials, dates, emails, names, numbers, tagger, words
from splitfl.privacy.masking.keep import Keep
from splitfl.privacy.masking.passage import Found, Passage
from splitfl.privacy.masking.phrases import WORD, Phrases, bare

# Where two finds overlap, the one whose kind comes first stays whole.
_ORDER = (
    *("email", "iban", "card", "term", "pattern", "token", "birth_date", "national_id", "ip", "account", "phone"),
    *("password", "address", "name", LEFT),
)
# A shorter value may turn up elsewhere in its document with another meaning.
_SHORTEST_REPEATED = 6


class Document:
    """What the texts of one chat or example have said so far."""

    def __init__(self) -> None:
        self.previous = ""
        # The values that were found, which then need no label where they are repeated.
        self.values, self.kinds = Phrases(), dict[str, str]()
        # Whether more than a value's form has decided what is masked.
        self.is_judged = False


class Detector:
    def __init__(self, settings: Mask) -> None:
        if unknown := sorted(set(settings.regions) - phonenumbers.SUPPORTED_REGIONS):
            raise InputError(f"privacy.mask.regions: {unknown[0]:.40} is no country's code, such as US, GB or DE")
        self._model = settings.model if "name" in settings.detect else None
        if self._model:
            tagger.require()
        self._settings, self.terms, self._keep = settings, read_terms(settings.terms), Keep(settings.keep)
        self._wanted = {*settings.detect, "term", "pattern"}
        self.phrases, self._patterns = Phrases(), [re.compile(one, re.IGNORECASE) for one in settings.patterns]
        keys = sorted(set(map(self.phrases.add, self.terms)))
        model = Path(self._model).name if self._model else False
        kept = sorted(set(settings.keep))
        self.identity = seeds.digest(settings.detect, keys, settings.patterns, settings.regions, model, *kept).hex()

    def find(self, text: str, document: Document | None = None) -> list[Found]:
        """In order. What looks like an identifier, and is of no kind that is to be masked, has the kind `LEFT`."""
        document = document or Document()
        passage = Passage(text, document.previous)
        document.previous = text
        by_form = self._by_form(text)
        candidates = [one for one in by_form if not _is_look_alike(passage, one)]
        candidates += [*_by_context(passage, self._model), *numbers.labelled(passage, candidates)]
        candidates += _repeated(text, candidates, document)
        if not (candidates or by_form):
            return []
        found = self._chosen(text, candidates)
        masked, plain = ([one for one in group if one.kind != LEFT] for group in (found, self._chosen(text, by_form)))
        document.is_judged |= masked != plain or "name" in self._wanted
        return found

    def is_in_pattern(self, text: str, start: int, stop: int) -> bool:
        """Whether one of the owner's patterns finds the value there, and does so by what stands around it."""
        return any(
            _secret(match) == (start, stop) and not pattern.fullmatch(text[start:stop])
            for pattern in self._patterns
            for match in pattern.finditer(text)
        )

    def _by_form(self, text: str) -> list[Found]:
        accounts = [*numbers.ibans(text), *numbers.cards(text)]
        # Or the end of a card's number would make a phone number with the date after it.
        rest = list(text)
        for start, stop, kind, *_ in accounts:
            if kind in self._wanted:
                rest[start:stop] = "\n" * (stop - start)
        phones = contacts.phones("".join(rest), self._settings.regions)
        return [*contacts.emails(text), *accounts, *self._own(text), *phones]

    def _own(self, text: str) -> Iterator[Found]:
        if self.terms:
            yield from (Found(one.start, one.stop, "term") for one in self.phrases.find(text))
        for pattern in self._patterns:
            for start, stop in map(_secret, pattern.finditer(text)):
                if start < stop:
                    yield Found(start, stop, "pattern")

    def _chosen(self, text: str, candidates: list[Found]) -> list[Found]:
        """Without overlaps. What is left of a find that another one overlaps is a "pattern"."""
        kept = self._keep.among(text, candidates)
        spans = [word.span() for word in WORD.finditer(text)]
        starts, covered, found = [start for start, _ in spans], bytearray(len(spans)), []
        for one in sorted(candidates, key=self._precedence):
            # Whole words, or a stand-in could not be told from what it touches.
            first = bisect.bisect_right(starts, one.start)
            if first > 0 and spans[first - 1][1] > one.start:
                first -= 1
            places = range(first, bisect.bisect_left(starts, one.stop))
            for is_covered, run in itertools.groupby(places, covered.__getitem__):
                free = list(run)
                start, stop = spans[free[0]][0], spans[free[-1]][1]
                if is_covered or one in kept or not any(map(str.isalnum, text[start:stop])):
                    continue
                if one.kind not in self._wanted:
                    if len(free) == len(places):
                        found.append(Found(start, stop, LEFT))
                elif (start, stop) == (one.start, one.stop):
                    found.append(one)
                elif one.kind not in ("national_id", "account") or any(map(str.isdecimal, text[start:stop])):
                    found.append(Found(start, stop, one.kind if one.kind in ("name", "address") else "pattern"))
            covered[places.start : places.stop] = b"\1" * len(places)
        return sorted(found)

    def _precedence(self, found: Found) -> tuple[bool, int, int]:
        """Of two readings of an e-mail address, the longer is the whole one."""
        length = found.stop - found.start if found.kind == "email" else 0
        return found.kind not in self._wanted, _ORDER.index(found.kind), -length


def _secret(match: re.Match[str]) -> tuple[int, int]:
    """Of a pattern with a group named `secret`, that group alone."""
    return match.span(match.re.groupindex.get("secret", 0))


def _is_look_alike(passage: Passage, found: Found) -> bool:
    if found.kind == "email":
        return contacts.is_no_email(passage.text[found.start : found.stop])
    return found.kind in ("card", "phone") and numbers.is_look_alike(passage, found.start, found.stop)


def _by_context(passage: Passage, model: str | None) -> Iterator[Found]:
    yield from emails.disguised(passage.text)
    yield from contacts.spelled_emails(passage)
    yield from contacts.spelled_phones(passage)
    yield from credentials.tokens(passage)
    yield from credentials.passwords(passage)
    yield from dates.birth_dates(passage)
    if re.search(r"\d", passage.text):
        yield from numbers.national_ids(passage)
        yield from contacts.ip_addresses(passage)
    yield from addresses.addresses(passage)
    yield from names.find(passage, model)


def _repeated(text: str, found: list[Found], document: Document) -> list[Found]:
    for start, stop, kind, *_ in found:
        value = text[start:stop]
        if kind == "name":
            is_telling = len(value) > 2 and not words.is_very_common(words.folded(value))
        else:
            has_digit = any(map(str.isdecimal, value))
            is_labelled = kind not in ("email", "iban", "term", "pattern", LEFT)
            is_telling = is_labelled and has_digit and len(bare(value)) >= _SHORTEST_REPEATED
        if is_telling:
            document.kinds.setdefault(document.values.add(value), kind)
    if not document.kinds:
        return []
    repeated = [Found(start, stop, document.kinds[str(key)]) for start, stop, key in document.values.find(text)]
    return [one for one in repeated if one.kind != "name" or not _is_plain_word(text[one.start : one.stop])]


def _is_plain_word(word: str) -> bool:
    """Such as "bill", in a chat with Bill."""
    return word.islower() and words.is_ordinary(words.folded(word))


def read_terms(name: str | None) -> list[str]:
    if not name:
        return []
    try:
        text = Path(name).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"privacy.mask.terms: cannot read {name:.200}: {reason(error)}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"privacy.mask.terms: {name} is not UTF-8 text; save it as UTF-8")
    if not (terms := [line.strip() for line in text.splitlines() if any(map(str.isalnum, line))]):
        raise InputError(f"privacy.mask.terms: {name} holds no term; write one on each line")
    return terms
