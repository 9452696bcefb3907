"""Dates in their usual spellings, as days since 1970. All cells of a column have one order of day and month."""

import re
from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any, Literal, NamedTuple

import numpy as np
from dateutil import parser

Order = Literal["dmy", "mdy"]

_EPOCH = date(1970, 1, 1)
_DAYS_A_YEAR, _SECONDS_A_DAY = 365.2425, 86_400
# Years of two digits are put in the century that brings their median into the hundred years from this one.
_FIRST_MEDIAN_YEAR = 1940
# Hours ahead of UTC. Other zones' names are passed over.
_ZONES = {"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7, "cet": 1, "cest": 2}

# The commonest form, which is quicker to read.
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d[ t][012]\d:\d\d:\d\d(?:\.\d+)?z?")
_BASIC_ISO_TIME = re.compile(r"^(\d{4})(\d\d)(\d\d)t(\d\d)(\d\d)(\d\d)")
_TIME = re.compile(
    r"(?<=\w)(?:,? +(?:at )?|(?<=\d)[t:_-])"
    r"(?P<hour>\d\d?)(?=:\d\d|\.\d\d\.\d\d\b| ?[ap]\.?m\b)"
    r"(?:[:.](?P<minute>[0-5]\d))?(?:[:.](?P<second>[0-6]\d)(?:[.,:]\d+)?)?(?!\d)"
    r" ?(?:(?P<half>[ap])\.?m\b\.?)? ?(?P<zone>z|[a-z]{3,4})? ?(?:(?P<sign>[-+])(?P<ahead>\d\d?):?(?P<past>\d\d)?)?"
)
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +")
_YEAR_FIRST = re.compile(r"(\d{4})(?:[-/.]|\. |年)(\d\d?)(?:[-/.]|\. |月)(\d\d?)[.日]?|([12]\d{3})(\d\d)(\d\d)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]|\. )(\d\d?)\2(\d{4}|\d\d)")
_MONTH_ALONE = re.compile(r"(?P<year>(?:19|20)\d\d)[-/](?P<month>\d\d)|(?P<month_first>\d\d?)/(?P<year_last>\d{4})")
_DAY, _MONTH, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|er)?", r"(?P<month>[^\W\d_]{3,10})", r"(?P<year>\d{4}|\d\d)"
_GAP = r"(?:[-/., ]{0,3}| de | of )"
_WITH_NAMES = [
    re.compile(_GAP.join(parts))
    for parts in (
        (_DAY, _MONTH, _YEAR),
        (_MONTH, _DAY + r"(?!\d)", _YEAR),
        (r"(?P<year>\d{4})", _MONTH, _DAY),
        (_MONTH + r"(?!\d\d$)", _YEAR),
    )
]


class _Names(parser.parserinfo):
    """Adds German, French, Spanish, Italian, Portuguese and Dutch to the English names of the months."""

    _OTHERS = (
        "januar jän jänner janv janvier ene enero gen gennaio janeiro januari",
        "februar févr février febrero febbraio fev fevereiro februari",
        "mär mrz märz mars marzo março mrt maart",
        "avr avril abr abril aprile",
        "mai mayo mag maggio maio mei",
        "juni juin junio giu giugno junho",
        "juli juil juillet julio lug luglio julho",
        "août ago agosto augustus",
        "septembre septiembre set settembre setembro",
        "okt oktober octobre octubre ott ottobre out outubro",
        "novembre noviembre novembro",
        "dez dezember déc décembre dic diciembre dicembre dezembro",
    )
    MONTHS: Any = tuple((*own, *more.split()) for own, more in zip(parser.parserinfo.MONTHS, _OTHERS, strict=True))


_NAMES = _Names()


class _Written(NamedTuple):
    year: int
    # The month and the day, if it `is_ordered`. Otherwise they are as they were written.
    first: int
    second: int
    is_ordered: bool = True
    has_dots: bool = False
    has_century: bool = True

    def fits(self, order: Order) -> bool:
        return not np.isnan(self.days(order, 2000))

    def days(self, order: Order, first_year: int) -> float:
        month, day = self.first, self.second
        if order == "dmy" and not self.is_ordered:
            month, day = day, month
        year = self.year if self.has_century else first_year + (self.year - first_year) % 100
        try:
            return (date(year, month, day) - _EPOCH).days
        except ValueError:
            return np.nan


class Dates:
    """Texts as dates. Each day is read once, however many times of day it has."""

    def __init__(self, texts: Sequence[str]) -> None:
        days: dict[str, int] = {}
        self._day_of, self._time_of = np.empty(len(texts), np.int32), np.empty(len(texts))
        for at, text in enumerate(texts):
            day, self._time_of[at] = _without_time(text.lower())
            self._day_of[at] = days.setdefault(day, len(days))
        self._written = {at: written for at, written in enumerate(map(_written, days)) if written}
        self._count = len(days)

    @property
    def are_dates(self) -> np.ndarray:
        return np.isin(self._day_of, list(self._written))

    def showing(self, order: Order) -> int | None:
        """A text that is a date in this order alone."""
        other: Order = "mdy" if order == "dmy" else "dmy"
        return self._first([at for at, one in self._unordered.items() if not one.fits(other)])

    @property
    def doubtful(self) -> int | None:
        """A text that is another date in each order. With dots, the day comes first."""
        return self._first([at for at, one in self._unordered.items() if one.first != one.second and not one.has_dots])

    @property
    def year_may_be_first(self) -> int | None:
        """A text such as 24-01-15, if the dates lie closer together with their first number as the year."""
        written = self._unordered.values()
        if not written or any(one.has_century or one.has_dots or not 1 <= one.year <= 31 for one in written):
            return None
        is_closer = 2 * np.ptp([one.first for one in written]) < np.ptp([one.year for one in written])
        return self._first(list(self._unordered)) if is_closer else None

    @property
    def first_year(self) -> int:
        """Of the hundred years that suit these dates: those with two digits lie as close together as they can."""
        short = np.unique([one.year for one in self._written.values() if not one.has_century])
        if not len(short):
            return int(np.median([one.year for one in self._written.values()] or [2000])) - 50
        gaps = np.diff(short, append=short[0] + 100)
        start = int(short[gaps.argmax()] + (gaps.max() + 1) // 2)
        median = start + int(np.median((short - start) % 100))
        return start - (median - _FIRST_MEDIAN_YEAR) // 100 * 100

    def days(self, order: Order, first_year: int) -> np.ndarray:
        """NaN for a text that is no date."""
        days = np.full(self._count, np.nan)
        days[list(self._written)] = [one.days(order, first_year) for one in self._written.values()]
        return days[self._day_of] + self._time_of

    @property
    def _unordered(self) -> dict[int, _Written]:
        return {at: one for at, one in self._written.items() if not one.is_ordered}

    def _first(self, days: list[int]) -> int | None:
        return int(np.argmax(self._day_of == days[0])) if days else None


def as_text(days: float) -> str:
    last = (date.max - _EPOCH).days
    return (_EPOCH + timedelta(min(max(days // 1, (date.min - _EPOCH).days), last))).isoformat()


def years(count: float) -> float:
    return count * _DAYS_A_YEAR


def _without_time(text: str) -> tuple[str, float]:
    """The rest of the text, and its time in UTC as a share of a day."""
    if _ISO_TIME.fullmatch(text):
        return text[:10], (int(text[11:13]) * 3600 + int(text[14:16]) * 60 + int(text[17:19])) / _SECONDS_A_DAY
    text = _BASIC_ISO_TIME.sub(r"\1-\2-\3t\4:\5:\6", text)
    text = _WEEKDAY.sub("", text.replace("\u202f", " ").replace("\xa0", " "))
    found = _TIME.search(text)
    if not found or int(found["hour"]) > 24:
        return text, 0.0
    hour = int(found["hour"])
    if found["half"]:
        hour = hour % 12 + (12 if found["half"] == "p" else 0)
    ahead = _ZONES.get(found["zone"], 0) * 60
    if found["sign"]:
        ahead = (int(found["ahead"]) * 60 + int(found["past"] or 0)) * (1 if found["sign"] == "+" else -1)
    seconds = (hour * 60 + int(found["minute"] or 0) - ahead) * 60 + int(found["second"] or 0)
    return f"{text[: found.start()]} {text[found.end() :].strip()}".strip(), seconds / _SECONDS_A_DAY


def _written(text: str) -> _Written | None:
    found = _in_figures(text) or _with_name(text)
    return found if found and (found.fits("dmy") or found.fits("mdy")) else None


def _in_figures(text: str) -> _Written | None:
    if found := _YEAR_FIRST.fullmatch(text):
        year, month, day = (int(part) for part in found.groups() if part)
        return _Written(year, month, day)
    if found := _MONTH_ALONE.fullmatch(text):
        return _Written(int(found["year"] or found["year_last"]), int(found["month"] or found["month_first"]), 1)
    found = _YEAR_LAST.fullmatch(text)
    if not found:
        return None
    first, mark, second, last = found.groups()
    has_dots, has_century = "." in mark, len(last) == 4
    if has_dots and not has_century and len(first + second) < 4:  # 1.2.10 is a version.
        return None
    if not has_century and int(first) > 31:
        return _Written(int(first), int(second), int(last), has_century=False)
    return _Written(int(last), int(first), int(second), False, has_dots, has_century)


def _with_name(text: str) -> _Written | None:
    for pattern in _WITH_NAMES:
        found = pattern.fullmatch(text)
        month = found and _NAMES.month(found["month"])
        if found and month:
            year = found["year"]
            return _Written(int(year), month, int(found.groupdict().get("day", 1)), has_century=len(year) == 4)
    return None
