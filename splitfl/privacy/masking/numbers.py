"""Cards, bank accounts and national ids, by python-stdnum's checks or by their labels, and what only looks like one."""

import importlib
import re
from collections.abc import Iterator, Sequence

from stdnum import iban, isbn, luhn

from splitfl.privacy.masking import LEFT
from splitfl.privacy.masking.passage import Found, Passage
from splitfl.privacy.masking.phrases import WORD, bare

_IBAN = re.compile(r"(?<![a-z])(?=([a-z]{2} ?\d\d(?:[\s-]{0,2}[a-z0-9]){11,30}))", re.IGNORECASE)
# In groups of four, a card of 13 or 14 digits ends in a short one.
_DIGIT_GROUPS = re.compile(r"\d{3,}(?:[\s./\u2010-\u2015-]{1,3}\d{3,})*(?:[ -]\d\d?(?!\d))?")
_CARD_LENGTHS = (16, 15, 14, 13, 19, 18, 17, 12)

# Groups that each hold a digit, perhaps with a few letters before and after them.
_GROUP = r"[A-Za-z]{0,8}\d[A-Za-z\d]{0,34}+"
_CODE = re.compile(
    r"(?<![A-Za-z\d])(?:\+|\((?=\d{2,5}\))|[A-Z]{1,4}-|(?!(?:NI|ID|NO|IS|DL|PO|CC|SS|RG|CF)\b)[A-Z]{1,2} )?"
    rf"{_GROUP}(?:(?:[ ./\u2010-\u2015-]|\) ?| \(| - ){_GROUP}){{0,9}}(?:-[A-Za-z]\b| [B-HJ-Z]\b)?"
)
# A national id in the layout that is its own, with the module of python-stdnum that checks it, if there is one.
_LAYOUTS = [
    (r"\d{3}([- ])\d\d\1\d{4}", None),
    (r"(?!is|no|on|at|in|to|of)[a-z]{2} ?\d\d ?\d\d ?\d\d ?[a-dfmpt]", None),
    (r"[stfgm]\d{7}[a-z]", None),
    (r"\d{3}\.\d{3}\.\d{3}-\d\d", None),
    (r"[a-z]{6}\d\d[a-z]\d\d[a-z]\d{3}[a-z]", None),
    (r"[a-z]{4}\d{6}[hm][a-z]{5}\w\d", None),
    (r"[a-z]{5}\d{4}[a-z]", None),
    (r"\d\d\.?\d{3}\.?\d{3}[- ]?[a-z]", "es.dni"),
    (r"[xyz][- ]?\d{7}[- ]?[a-z]", "es.nie"),
    (r"\d{4} ?\d{4} ?\d{4}", "in_.aadhaar"),
    (r"\d{3}[ -]\d{3}[ -]\d{3}", "ca.sin"),
    (r"\d{3} \d{3} \d{3}", "au.tfn"),
    (r"[12] ?\d\d ?\d\d ?\d[\dab] ?\d{3} ?\d{3} ?\d\d", "fr.nir"),
    (r"\d\d ?\d{3} ?\d{3} ?\d{3}", "de.idnr"),
    (r"(?:\d\d)?\d{6}[-+]\d{4}", "se.personnummer"),
    (r"\d{6}-\d{4}", "dk.cpr"),
    (r"\d{6}[-+a]\d{3}\w", "fi.hetu"),
    (r"\d{6} ?\d{5}", "no.fodselsnummer"),
    (r"\d{11}", "pl.pesel"),
    (r"\d{11}", "br.cpf"),
    (r"\d{11}", "tr.tckimlik"),
    (r"\d{6} ?\d{4} ?\d{3}", "za.idnr"),
    (r"\d{13}", "ro.cnp"),
    (r"\d{17}[\dx]", "cn.ric"),
    (r"\d{6}-\d{7}", "kr.rrn"),
    (r"\d{5}-\d{7}-\d", "pk.cnic"),
    (r"\d{6}-\d\d-\d{4}", "my.nric"),
    (r"756[\d.]{10,13}", "ch.ssn"),
    (r"\d\d\.\d\d\.\d\d-\d{3}\.\d\d", "be.nn"),
    (r"\d{7}[a-w][a-w]?", "ie.pps"),
    (r"\d\d?\.\d{3}\.\d{3}-[\dk]", "cl.rut"),
    (r"\d{6}/\d{4}", "cz.rc"),
]
_NATIONAL_IDS = [
    (
        re.compile(rf"(?<![a-z\d])(?<!\d[ ./-])(?:{layout})(?![a-z\d]|[./-]\d|(?<=\d) \d{{3}})", re.I),
        module and importlib.import_module(f"stdnum.{module}"),
    )
    for layout, module in _LAYOUTS
]
_SORT_CODE_AND_ACCOUNT = re.compile(r"\d\d-\d\d-\d\d[ ,/]{1,3}\d{8}(?!\d)")
_BANK_CODE = re.compile(
    r"\b(?:swift|bic)(?: ?/ ?(?:swift|bic))?(?: code)?(?: is)?[ :]{1,3}([a-z]{6}\w\w(?:\w{3})?)\b", re.I
)
_CARD_LAYOUT = re.compile(r"[3-6]\d{3}([ -])\d{4}\1\d{4}\1\d{3,4}")
_IBAN_LAYOUT = re.compile(r"[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){3,7}(?: ?[A-Z\d]{1,3})?", re.I)
_MISTYPED_IBAN = re.compile(r"\b[a-z]{2}\d\d([ -])[a-z\d]{4}(?:\1\d{4}){2,6}(?:\1\d{1,3})?\b", re.I)
_NATIONAL_PHONE = re.compile(r"\(?0[1-9]\d{0,4}\)?(?:[ ./-]{1,3}\d{2,8}){1,4}|\+[\d ()./-]{8,20}")

_DATE = re.compile(
    r"(?<!\d)(?:(?:19|20)\d\d([./-])[01]?\d\1[0-3]?\d|[0-3]?\d([./-])[0-3]?\d\2(?:19|20)\d\d|[0-3]?\d/[0-3]?\d/\d\d"
    r"|(?:1[5-9]|20)\d\d ?[\u2013-] ?(?:1[5-9]|20)\d\d)(?![\d-]\d\d\d|\d)"
)
_QUANTITY = re.compile(
    r"\d+[.,]\d{1,2}|\d{1,3}\.\d+|\d{1,3}(?:,\d{3})+(?:\.\d+)?|[1-9]\d{0,2}(?:[ .]?\d{3})?[ .]?000[ .0]*"
)
_MONEY_BEFORE = re.compile(r"(?:[$€£¥₹]|\b(?:usd|eur|gbp|inr|rs\.?)) ?$", re.I)
_UNIT_AFTER = re.compile(
    r"(?:[.,]\d\d)? ?(?:[$€£%]|(?:usd|eur|gbp|euros?|dollars|pounds|kr|bytes|[kmg]b|ms|km|miles|points|rows)\b)", re.I
)
# What a number is the end of: a code such as ORD-123 or #123, or a decimal number.
_STEM = re.compile(r"(?:(?<![a-z])[a-z]{1,6}[-_]?|#|\d[.,])$", re.I)
_VERSION = re.compile(r"\d+(?:\.\d+)*\.\d(?:\.\d+)+|\d\d?\.\d\d?\.\d{4,5}")
_UUID = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}", re.I)
_TIMESTAMP = re.compile(r"1[4-9]\d{8}(?:\d{3})?|20[0-3]\d[01]\d[0-3]\d(?:\d{4}|\d{6})?")
_FEWEST_DIGITS = {"national_id": 4, "account": 5, "card": 12, "phone": 7}
# A number of this length is somebody's unless its label says otherwise. A shorter one may be.
_LONG_DIGITS, _SUSPECT_DIGITS = range(8, 21), 7
# Of passports and identity cards.
_ID_LAYOUT = re.compile(r"[a-z]\d{7,12}|[a-z]{2}\d{7}|\d{7,9}[a-z]|\d\d[a-z]{2}\d{5}", re.I)


def ibans(text: str) -> Iterator[Found]:
    for match in _IBAN.finditer(text):
        for word in WORD.finditer(match[1]):
            if iban.is_valid(bare(match[1][: word.end()]), check_country=False):
                yield Found(match.start(), match.start() + word.end(), "iban")
                break


def cards(text: str) -> Iterator[Found]:
    """Any groups of digits in a row that pass the Luhn check, since other numbers may stand next to a card's."""
    for run in _DIGIT_GROUPS.finditer(text):
        groups, found = list(re.finditer(r"\d+", run[0])), []
        for first in range(len(groups)):
            for last in range(first, min(len(groups), first + 5)):
                digits = bare("".join(group[0] for group in groups[first : last + 1]))
                if len(digits) in _CARD_LENGTHS and luhn.is_valid(digits):
                    place = run.start() + groups[first].start(), run.start() + groups[last].end()
                    found.append((_CARD_LENGTHS.index(len(digits)), Found(*place, "card")))
        yield from (one for _, one in sorted(found))


def is_look_alike(passage: Passage, start: int, stop: int) -> bool:
    """Whether the number there is a date, a quantity, or the number of something other than a person."""
    text, value, labels = passage.text, passage.text[start:stop], passage.labels(start, stop)
    if value.startswith("+"):
        return False
    if (
        passage.is_harmless(start, stop)
        or _MONEY_BEFORE.search(passage.lead(start, 5))
        or _UNIT_AFTER.match(text, stop)
    ):
        return True
    around = max(0, start - 36), stop + 36
    if any(one.start() <= start and stop <= one.end() for one in _UUID.finditer(text, *around)):
        return True
    if _VERSION.fullmatch(value) and "phone" not in labels and "national_id" not in labels:
        return True
    if "phone" in labels and len(bare(value)) >= 7 and "," not in value and not _DATE.match(value):
        return False
    dates = [one for one in _DATE.finditer(text, *around) if one.start() < stop and start < one.end()]
    if dates and len(bare(value)) - sum(len(bare(one[0])) for one in dates) < 7:
        return True
    if _QUANTITY.fullmatch(value) and len(bare(value)) not in _CARD_LENGTHS[:2] and not value.startswith("0"):
        return not value.isdecimal() or not labels
    if not labels.isdisjoint(_FEWEST_DIGITS):
        return False
    is_book = value.startswith(("978", "979")) and len(bare(value)) == 13 and isbn.is_valid(value)
    return bool(is_book or _TIMESTAMP.fullmatch(value) or _STEM.search(text, max(0, start - 8), start))


def labelled(passage: Passage, checked: Sequence[Found]) -> Iterator[Found]:
    """Numbers that their labels or their layouts give away. What may be an identifier and has neither is `LEFT`.

    One without a label that overlaps a `checked` one is that number with its neighbour, as in "555-0123 24 hours".
    """
    text, is_checked = passage.text, bytearray(len(passage.text))
    for start, stop, kind, *_ in checked:
        if kind in ("card", "iban", "phone"):
            is_checked[start:stop] = b"\1" * (stop - start)
    for match in _CODE.finditer(text):
        value, digits = match[0], sum(map(str.isdecimal, match[0]))
        if digits < 3:
            continue
        labels = passage.labels(*match.span())
        if not labels and " " in value and any(is_checked[match.start() : match.end()]):
            continue
        if "pin" in labels and value.replace(" ", "").isdecimal() and digits <= 8:
            yield Found(*match.span(), "password")
            continue
        labelled = _kind(value, digits, labels, passage.lead(match.start(), 40)) if digits >= 4 else None
        if labelled and not is_look_alike(passage, *match.span()):
            yield Found(*match.span(), labelled)
    for match in _SORT_CODE_AND_ACCOUNT.finditer(text):
        yield Found(match.start(), match.start() + 8, "account")
        yield Found(match.end() - 8, match.end(), "account")
    for match in _MISTYPED_IBAN.finditer(text):
        if not passage.is_harmless(*match.span()):
            yield Found(*match.span(), "account")
    for match in _BANK_CODE.finditer(text):
        if match[1].isupper() or not match[1].isalpha() or match[1].endswith("xxx"):
            yield Found(*match.span(1), "account")


def _kind(value: str, digits: int, labels: frozenset[str], lead: str) -> str | None:
    is_number = len(bare(value)) == digits
    if "national_id" in labels and (len(bare(value)) >= 6 or re.search(r"last (?:4|four)|end(?:s|ing)", lead, re.I)):
        return "national_id"
    if is_number and digits <= 19 and (("card" in labels and digits >= 12) or _CARD_LAYOUT.fullmatch(value)):
        return "card"
    if ("account" in labels and digits >= 5) or (digits >= 12 and _IBAN_LAYOUT.fullmatch(value)):
        return "account"
    if is_number and 7 <= digits <= 15 and ("phone" in labels or (digits >= 9 and _NATIONAL_PHONE.fullmatch(value))):
        return "phone"
    if is_number and digits in _LONG_DIGITS and re.fullmatch(r"\d+|(?:\d{2,}[ -])+\d+", value):
        return "account"
    if _ID_LAYOUT.fullmatch(value):
        return "national_id"
    return LEFT if digits >= _SUSPECT_DIGITS and re.fullmatch(r"[A-Za-z]{0,4}\d+[A-Za-z]?", value) else None


def national_ids(passage: Passage) -> Iterator[Found]:
    """Those that need no label."""
    text = passage.text
    for run in re.finditer(r"\d(?:[ ./-]?[a-zA-Z]?\d){3,40}", text):
        around = max(0, run.start() - 8), run.end() + 12
        for layout, module in _NATIONAL_IDS:
            for match in layout.finditer(text, *around):
                if (not module or module.is_valid(match[0])) and not is_look_alike(passage, *match.span()):
                    yield Found(*match.span(), "national_id")
