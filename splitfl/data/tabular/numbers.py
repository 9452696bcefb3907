"""Numbers as spreadsheets and ledgers write them: with either decimal mark, separators, currencies and per cents."""

import math
import re
from collections.abc import Callable, Iterable

# These mean an empty cell in any column, and the others in a column of numbers or dates.
EMPTY = frozenset({"", "n/a", "#n/a", "nan", "null", "(null)", "<null>", "<na>", "\\n"})
ERRORS = {"#nv", "#div/0!", "#value!", "#num!", "#ref!", "#null!", "#name?"}
_NO_DATE = {"nat", "0000-00-00", "0000-00-00 00:00:00"}
NO_NUMBER = EMPTY | ERRORS | _NO_DATE | {"na", "n.a.", "none", "-", "--", "\u2013", "\u2014", ".", "?"}

_SIGNS = str.maketrans({"\u2212": "-", "\xa0": " ", "\u202f": " ", "\u2019": "'"} | dict.fromkeys("$€£¥₹"))
# As East Asian keyboards type them.
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~"))}
_STYLES = {
    mark: re.compile(
        rf"(?P<sign>[-+]?) *(?P<whole>[1-9]\d{{0,2}}(?:[{other}' ]\d{{2,3}})*[{other}' ]\d{{3}}|\d*)"
        rf"(?:[{mark}](?P<fraction>\d*))?(?P<exponent>e[-+]?\d+)? *(?P<percent>%?)",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_CURRENCY_CODES = (
    "aed ars aud bdt bgn brl cad chf clp cny cop czk dkk egp eur gbp ghs hkd huf idr ils inr isk jpy kes krw kwd lkr"
    " mad mxn myr ngn nok nzd pen php pkr pln qar rmb ron rsd rub sar sek sgd thb try twd uah usd vnd zar"
    " fr ft kč kr rm rp rs zł"
)
_CURRENCY = re.compile(
    rf"(?:us|au?|ca?|hk|mx|nt|nz|r|s)?\$|[€£¥₹₩₽₺₪₦₱฿₫₴￥]|(?<![a-z])(?:{'|'.join(_CURRENCY_CODES.split())})(?![a-z])\.?"
)
# After an amount. A plus needs a fraction before it, since 65+ is a category.
_TRAILING_SIGN = re.compile(r"(?<=[\d ])(?:(?P<minus>-|cr\.?)|dr\.?)$|(?<=[.,]\d\d)\+$")
_SIDE = re.compile(r"[\d\s](cr|dr)\.?$")
# Words, times and dates are quickly passed over.
_NO_AMOUNT = re.compile(r"[a-z]{4}|[:/@_]|\d-\d")


def parse(text: str, mark: str) -> float:
    """Of text in lower case, whose decimal `mark` is "." or ",". NaN if it is no number. A credit is negative."""
    if not text.isascii():
        text = text.translate(_FULL_WIDTH)
    if _NO_AMOUNT.search(text):
        return math.nan
    value = plain(text, mark)
    return _amount(text, mark) if math.isnan(value) else value


def plain(text: str, mark: str) -> float:
    """With its sign in front, or in brackets."""
    if text.isascii() and text.removeprefix("-").replace(mark, "", 1).isdigit():
        value = float(text.replace(mark, "."))
    else:
        value = _formatted(text.translate(_SIGNS).strip(), mark)
    return value if abs(value) < 1e300 else math.nan


def side(text: str) -> str | None:
    """Of an amount in lower case: "cr" or "dr", if it is marked as a credit or a debit."""
    found = _SIDE.search(text)
    return found[1] if found else None


def decimal_mark(texts: Iterable[str], read: Callable[[str, str], float]) -> tuple[str | None, str | None]:
    """The mark, if a number shows it. If none does, also one whose value depends on the mark, such as 1.234."""
    doubtful = None
    for text in texts:
        if "." in text or "," in text:
            values = {mark: read(text, mark) for mark in _STYLES}
            marks = [mark for mark, value in values.items() if not math.isnan(value)]
            if len(marks) == 1:
                return marks[0], None
            if marks and not doubtful and values["."] != values[","]:
                doubtful = text
    return None, doubtful


def _formatted(text: str, mark: str) -> float:
    in_brackets = text.startswith("(") and text.endswith(")")
    found = _STYLES[mark].fullmatch("-" + text[1:-1] if in_brackets else text)
    if not (found and (found["whole"] or found["fraction"])):
        return math.nan
    whole = re.sub(r"\D", "", found["whole"])
    value = float(f"{found['sign']}{whole}.{found['fraction'] or 0}{found['exponent'] or ''}")
    return float(f"{value / 100:.15g}") if found["percent"] else value


def _amount(text: str, mark: str) -> float:
    bare, currencies = _CURRENCY.subn("", text)
    bare = re.sub("[\u2013\u2014]", "-", bare.translate(_SIGNS)).strip()
    if bare == "-":  # The accounting format shows 0 as a currency and a dash.
        return 0.0 if currencies else math.nan
    sign = _TRAILING_SIGN.search(bare)
    if not sign:
        return plain(bare, mark)
    value = plain(bare[: sign.start()].strip(), mark)
    if value < 0:
        return math.nan
    return -value if sign["minus"] else value
