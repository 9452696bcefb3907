"""E-mail addresses, phone numbers and IP addresses."""

import ipaddress
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import phonenumbers

from splitfl.privacy.masking import words
from splitfl.privacy.masking.passage import Found, Passage
from splitfl.privacy.masking.phrases import UNSPACED, bare

# Any address, also one at a domain such as .local, which the validating libraries refuse.
_CHARACTER = rf"[^\W{UNSPACED}]"
_LABEL = rf"(?:{_CHARACTER}|-){{1,63}}"
_EMAIL = re.compile(rf"{_CHARACTER}(?:{_CHARACTER}|[.%+'-]){{0,63}}@{_LABEL}(?:\.{_LABEL}){{1,8}}")
# A package with its version, a file such as logo@2x.png, and the user that all clients of a git server share.
_NO_EMAIL = re.compile(
    r"@v?\d+\.(?:\d|x\b)|\.(?:png|jpe?g|gif|svg|webp|avif|ico|pdf|js|css|json|txt|service)$|^git@", re.I
)
_AT = r"(?: ?[(\[{<] ?(?:at|@) ?[)\]}>] ?| (?:at the rate|at sign|at|arroba|arobase|chiocciola) |[_-]at[_-]| ?@ ?)"
_DOT = r"(?: ?[(\[{<] ?(?:dot|\.|punkt|point|punto) ?[)\]}>] ?| (?:dot|period|punkt|point|punto|ponto) | \. |\.)"
_JOIN = rf"(?:{_DOT}| (?:underscore|dash|hyphen|plus) |[_+-]|(?<=\b[od])['\u2019])"
_PART = rf"[^\W_{UNSPACED}]{{1,32}}+"
_PROVIDERS = r"gmail|googlemail|hotmail|outlook|yahoo|icloud|aol|protonmail|proton|gmx|btinternet|comcast|yandex"
DOMAINS = r"com|org|net|edu|gov|io|co|info|biz|dev|app|me|uk|de|fr|es|it|nl|be|ch|pl|se|dk|fi|pt|br|mx|ca|au|nz|in|ie"
_SPELLED_DOMAIN = re.compile(
    rf"(?P<at>{_AT})(?:(?:{_PART}(?:{_DOT}|-)){{0,3}}{_PART}{_DOT}(?:{DOMAINS}|za|jp|eu|us|ru|no|at|ng|sg)"
    rf"|(?:{_PART}(?:{_DOT}|-)){{0,3}}{_PART}(?: dot | ?[(\[]dot[)\]] ?)[a-z]{{2,6}}"
    rf"|(?:{_PROVIDERS})(?:[ ,.]{{1,2}}(?:com|co[ .]uk|de|fr))?)\b",
    re.I,
)
_SPELLED_USER = re.compile(rf"(?<![^\W_{UNSPACED}])(?:{_PART}{_JOIN}){{0,4}}{_PART}(?: \d{{1,4}})?$", re.I)
# An address whose end is left out, or a payment id such as India's. Not a package's tag or a branch.
_WITHOUT_DOT = re.compile(
    r"(?<![\w./@-])[a-z\d][\w.-]{2,40}+@(?!(?:latest|next|beta|alpha|canary|stable|main|master|dev|localhost)\b)"
    r"[a-z]{3,24}+(?![\w:/-]|\.\w)",
    re.I,
)
_MAIL = re.compile(rf"mail|\b(?:{_PROVIDERS})\b", re.I)

_MANY_DIGITS = re.compile(r"[+(]{0,2}\d(?:[^\w\n]{0,3}\d){6,}")
# A number without a country code that is not in use counts only if it has this many digits.
_LONG_NUMBER = 10
_PHONE_DIGITS, _PHONE_GROUPS = range(7, 18), 8
_DIGIT = r"(?:zero|oh|one|two|three|four|five|six|seven|eight|nine|double|triple|\d{1,4})"
_SPELLED_DIGITS = re.compile(rf"\b{_DIGIT}(?:[ -]{_DIGIT}){{3,16}}\b", re.I)
_IPV4 = re.compile(r"(?<![\w.])\d{1,3}(?:(?:\.|\[\.\]| dot )\d{1,3}){3}(?!\w|\.\d)")
_IPV6 = re.compile(r"(?<![\w:])[0-9a-f]{1,4}(?::[0-9a-f]{0,4}){2,7}(?<!:)(?![\w:])", re.I)
_VERSION = re.compile(r"(?:\b(?:chrome|firefox|edge|safari|windows|app|sdk|client|rev)|[@/]|==) ?$", re.I)


def emails(text: str) -> Iterator[Found]:
    if "@" in text:
        yield from (Found(*match.span(), "email") for match in _EMAIL.finditer(text))


def is_no_email(value: str) -> bool:
    return bool(_NO_EMAIL.search(value))


def spelled_emails(passage: Passage) -> Iterator[Found]:
    """Such as "ann dot lee at corp dot com" and "ann @ gmail", but not "see us at corp.com"."""
    text = passage.text
    for domain in _SPELLED_DOMAIN.finditer(text):
        user = _SPELLED_USER.search(text, max(0, domain.start() - 80), domain.start())
        if not user:
            continue
        value = text[user.start() : domain.end()]
        if _EMAIL.fullmatch(value) or is_no_email(value):
            continue
        if domain["at"].lower() == " at " and user[0].isalpha():
            is_mail = _MAIL.search(passage.lead(user.start(), 40) + domain[0])
            name = words.folded(user[0])
            if words.is_very_common(name) or _MAIL.fullmatch(name) or (words.is_ordinary(name) and not is_mail):
                continue
        yield Found(user.start(), domain.end(), "email")
    yield from (Found(*match.span(), "email") for match in _WITHOUT_DOT.finditer(text))


def phones(text: str, regions: Sequence[str]) -> Iterator[Found]:
    for run in _MANY_DIGITS.finditer(text):
        rest = list(run[0])
        for search, region in itertools.product((_whole_phones, _phones_among_numbers), regions):
            for start, stop, number in search("".join(rest), region):
                digits = len(bare(run[0][start:stop]))
                prefix = max(0, digits - len(phonenumbers.national_significant_number(number)))
                yield Found(run.start() + start, run.start() + stop, "phone", number.country_code or 0, prefix)
                rest[start:stop] = ";" * (stop - start)


def spelled_phones(passage: Passage) -> Iterator[Found]:
    """Such as "oh seven seven double oh 900 461"."""
    for match in _SPELLED_DIGITS.finditer(passage.text):
        spelled = len(re.findall(r"[a-z]+", match[0], re.I))
        if spelled > 2 and spelled + sum(map(str.isdecimal, match[0])) in _PHONE_DIGITS:
            yield Found(*match.span(), "phone")


def _whole_phones(run: str, region: str) -> Iterator[tuple[int, int, phonenumbers.PhoneNumber]]:
    for match in phonenumbers.PhoneNumberMatcher(run, region, phonenumbers.Leniency.POSSIBLE):
        is_marked = len(bare(match.raw_string)) >= _LONG_NUMBER or "+" in match.raw_string
        if is_marked or phonenumbers.is_valid_number(match.number):
            yield match.start, match.end, match.number


def _phones_among_numbers(run: str, region: str) -> Iterator[tuple[int, int, phonenumbers.PhoneNumber]]:
    """The library passes over a phone number that has another number beside it, as in "555-0123 24 hours"."""
    groups, first = list(re.finditer(r"[^\s;]+", run)), 0
    while first < len(groups):
        start, found = groups[first].start(), []
        for last, group in enumerate(groups[first : first + _PHONE_GROUPS], first):
            if ";" in (piece := run[start : group.end()]) or len(bare(piece)) not in _PHONE_DIGITS:
                continue
            with suppress(phonenumbers.NumberParseException):
                number = phonenumbers.parse(piece, region)
                is_valid = phonenumbers.is_valid_number(number)
                is_marked = len(bare(piece)) >= _LONG_NUMBER and re.search(r"^[+(0]|\d-\d{3}", piece)
                if is_valid or (is_marked and phonenumbers.is_possible_number(number)):
                    found.append((is_valid, last, number))
        if found:
            _, first, number = max(found, key=lambda one: one[:2])
            yield start, groups[first].end(), number
        first += 1


def ip_addresses(passage: Passage) -> Iterator[Found]:
    """Not those that every machine has, nor a netmask or a version of four parts."""
    for match in itertools.chain(_IPV4.finditer(passage.text), _IPV6.finditer(passage.text)):
        try:
            address = ipaddress.ip_address(re.sub(r"\[\.\]| dot ", ".", match[0]))
        except ValueError:
            continue
        if address.is_loopback or address.is_unspecified or match[0].startswith("255.") or len(bare(match[0])) < 4:
            continue
        if address.version == 4 and "ip" not in passage.labels(*match.span()):
            first, second, *rest = address.packed
            is_version = passage.is_harmless(*match.span()) or _VERSION.search(passage.lead(match.start(), 12))
            is_in_url = passage.lead(match.start(), 2) == "//"
            is_small = first < 10 and max(second, *rest) < 20
            if not is_in_url and (is_small or (is_version and second < 32)):
                continue
        yield Found(*match.span(), "ip")
