"""Dates of birth. Other dates are left as they are."""

import re
from collections.abc import Iterator

from splitfl.privacy.masking.passage import HARMLESS, Found, Passage

# In English, German, French, Spanish, Italian, Portuguese and Dutch.
_MONTH = (
    r"(?:jan(?:uary|uar|vier|eiro|uari)?|feb(?:ruary|ruar|rero|braio|ruari)?|f[eé]v(?:rier|ereiro)?|mar(?:ch|s|zo|ço)?"
    r"|m[aä]rz|maart|apr(?:il|ile)?|a[vb]ril|ma[yi]o?|maggio|mei|jun(?:e|i|io|ho)?|juin|giugno|jul(?:y|i|io|ho)?"
    r"|juillet"
    r"|luglio|aug(?:ust|ustus)?|ao[uû]t|agosto|sep(?:t|tember|tembre|tiembre)?|sett?embr[eo]|o[ck]t(?:ober|obre|ubre)?"
    r"|ottobre|outubro|nov(?:ember|embre|iembre|embro)?|de[cz](?:ember|embro)?|d[eéi]ci?embre|enero|gennaio)"
)
_ORDINAL = (
    r"(?:(?:twenty|thirty)[ -]?)?(?:first|second|third|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf"
    r"|(?:thir|four|fif|six|seven|eigh|nine)teen|twentie|thirtie)th)"
)
_DAY = rf"(?:[0-3]?\d(?:st|nd|rd|th|er|\.)?|{_ORDINAL})"
_YEAR = r"(?:(?:19|20)\d\d|['\u2019]?\d\d)"
_GAP = r"(?: of | de | the |,? |[./-]|,|\. )?"
_DATE = re.compile(
    rf"(?<![^\W_])(?<!\d[./-])(?:(?:{_DAY}{_GAP}{_MONTH}|{_MONTH}{_GAP}{_DAY}(?!\d))(?:{_GAP}(?P<year>{_YEAR}))?"
    r"|(?P<first>(?:19|20)\d\d)(?P<a>[ ./-])[01]?\d(?P=a)[0-3]?\d"
    r"|[0-3]?\d(?P<b>[ ./-]| / |\. | - )[0-3]?\d(?P=b)(?P<last>(?:19|20)?\d\d)"
    r"|(?P<plain>\d{8}|\d{6}))(?![^\W_]|[./-]\d)",
    re.I,
)
# A date without a label counts if it is this old, unless it says when something happened.
_BIRTH_YEARS = range(1920, 2013)
_OTHER_DATE = re.compile(
    r"\b(?:on|of|by|to|date|dated|since|from|until|before|after|between|\w{3,12}ed)(?: the)?\W{0,3}$", re.I
)


def birth_dates(passage: Passage) -> Iterator[Found]:
    for match in _DATE.finditer(passage.text):
        labels, lead = passage.labels(*match.span()), passage.lead(match.start(), 24)
        if "birth_date" in labels:
            if not match["plain"] or len(labels) == 1:
                yield Found(*match.span(), "birth_date")
            continue
        year = match["year"] or match["first"] or match["last"] or ""
        is_old = year.isdecimal() and int(year) in _BIRTH_YEARS
        if match["last"] and match["b"] in "/-" and len(year) == 2:
            is_old = int(year) >= 40
        if is_old and labels != {HARMLESS} and not _OTHER_DATE.search(lead):
            yield Found(*match.span(), "birth_date")
