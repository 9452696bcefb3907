"""Stand-ins of the same form as a value. All spellings of one value take the same draws, and so get the same one."""

import re
from random import Random

import phonenumbers
from stdnum import iban, luhn

from splitfl.privacy.masking import words
from splitfl.privacy.masking.passage import Found
from splitfl.privacy.masking.phrases import WORD, bare, key_of

# Words are made up, so that a stand-in is never taken for an ordinary word, or for a name that was left as it is.
_STARTS = "alb arl bal bram brel cal corv dar dorm elv farr fenn garl hald jor kel lanv lorm marv nol orm pel rand selv"
_MIDDLES = "a e i o u an en in on al el il ol ar er or"
_ENDS = "by dale den ford gard holm ley lin mere mont rick sen stad ton vik wall well wick win worth"
# What those parts can spell that is a word or a place in some language, and that the dictionary lacks.
_REAL = ("alberton", "balansen", "calenton", "elveden", "elvestad", "haldorsen", "nolervik", "ormestad")
_REAL_WORDS = frozenset((*_REAL, "peleton", "peloton"))
_MONTHS = "January February March April May June July August September October November December"
_CODES = ("pattern", "national_id", "account", "password", "token")
_DATE = re.compile(r"(?:19|20)\d\d[01]\d[0-3]\d|[0-3]\d[0-3]\d(?:19|20)\d\d")
_DIGITS, _LETTERS = range(ord("0"), ord("9") + 1), range(ord("a"), ord("z") + 1)
# Thai and Lao, kana, Chinese characters and Hangul: where each lies, and what is drawn for it.
_UNSPACED_SCRIPTS = (
    (0x0E00, 0x0EFF, range(0x0E01, 0x0E2F)),
    (0x3040, 0x30FF, range(0x30A2, 0x30F4)),
    (0x3400, 0x9FFF, range(0x4E00, 0x9FA6)),
    (0xAC00, 0xD7AF, range(0xAC00, 0xD7A4)),
)
# The fewest digits of a new stand-in that is one plain number, and of one that is in groups.
_PLAIN_DIGITS, _GROUPED_DIGITS = 10, 8
_PHONE_TRIES = 100
# Stand-ins get longer after this many attempts, since the short ones may all be taken.
_ATTEMPTS_A_LENGTH = 8


def identity(value: str, found: Found) -> str:
    """What all spellings of a value have in common."""
    if found.kind == "phone":
        return f"+{found.country} {bare(value)[found.prefix :]}"
    return bare(value) if found.kind in ("card", "iban") else key_of(value)


def make(value: str, found: Found, draws: Random, attempt: int) -> str:
    """It grows until nobody could mean it as an ordinary word or number."""
    extra = attempt // _ATTEMPTS_A_LENGTH
    stand_in = _of_its_form(value, found, draws, extra)
    if found.kind in _CODES or bare(value).isdecimal():
        for _ in range(extra):
            stand_in = _longer(stand_in, draws)
    while not is_distinct(stand_in) or _is_short_number(stand_in):
        stand_in = _longer(stand_in, draws)
    return stand_in


def is_distinct(stand_in: str) -> bool:
    """Whether a text that holds it can only mean the stand-in."""
    characters = bare(stand_in)
    if characters.isdecimal():
        fewest = 8 if stand_in.isdecimal() else 7
        return len(characters) >= fewest and not _DATE.fullmatch(characters) and not characters.endswith("0000")
    if sum(1 for one in characters if _script(one)) >= 4:
        return True
    if not characters.isalpha():
        return len(characters) >= 6
    parts = [words.folded(word) for word in WORD.findall(stand_in) if word[0].isalpha()]
    unknown = [part for part in parts if part not in _REAL_WORDS and not words.is_known(part)]
    return sum(map(len, unknown)) >= 6


def _is_short_number(stand_in: str) -> bool:
    fewest = _PLAIN_DIGITS if stand_in.isdecimal() else _GROUPED_DIGITS
    return bare(stand_in).isdecimal() and len(bare(stand_in)) < fewest


def _longer(stand_in: str, draws: Random) -> str:
    last = max(at for at, one in enumerate(stand_in) if one.isalnum())
    return stand_in[: last + 1] + _code(stand_in[last], draws) + stand_in[last + 1 :]


def _of_its_form(value: str, found: Found, draws: Random, extra: int) -> str:
    is_in_words = found.kind == "phone" and not bare(value).isdecimal()
    if found.kind in ("card", "iban", "phone") and not is_in_words:
        number = {"card": _card, "iban": _iban, "phone": _phone}[found.kind](bare(value), found, draws)
        return _in_layout(number, value)
    if found.kind == "ip":
        return _ip(value, draws)
    if found.kind == "birth_date" and not value.isdecimal():
        return _birth_date(value, draws)

    def replaced(match: re.Match[str]) -> str:
        word = match[0]
        is_spelled = found.kind == "email" and word.lower() in ("at", "dot") and "@" not in value
        is_domain = found.kind == "email" and match.end() == len(value) and value[match.start() - 1] in ". "
        if not word[0].isalnum() or is_spelled or is_domain:
            return word
        touches_digit = re.search(r"\d", value[max(0, match.start() - 1) : match.end() + 1])
        is_postcode = found.kind == "address" and touches_digit and len(word) < 4
        if word.isdecimal() or found.kind in _CODES or is_postcode or _script(word[0]):
            return _code(word, draws)
        return in_case_of(word + "a" if len(word) == 1 else word, _word(draws, extra))  # An initial is not shouted.

    return WORD.sub(replaced, value)


def in_case_of(model: str, text: str) -> str:
    if model.isupper() or model.islower():
        return text.upper() if model.isupper() else text.lower()
    return text[:1].upper() + text[1:] if model[:1].isupper() else text


def _word(draws: Random, extra: int) -> str:
    return "".join(draws.choice(parts.split()) for parts in (_STARTS, *[_MIDDLES] * (1 + extra), _ENDS))


def _scrambled(text: str, draws: Random) -> str:
    return "".join(chr(draws.choice(_DIGITS if one.isdecimal() else _script(one) or _LETTERS)) for one in text)


def _code(word: str, draws: Random) -> str:
    """Each letter keeps its case. A number starts with no zero, which a number in JSON would lose."""
    characters = [one for one in word if one.isalnum()]
    if word.isdecimal():
        return draws.choice("123456789") + _scrambled(word[1:], draws)
    return "".join(_scrambled(one, draws).upper() if one.isupper() else _scrambled(one, draws) for one in characters)


def _ip(value: str, draws: Random) -> str:
    """From a range that is not in use, with parts that are too large for a version."""
    if ":" in value:
        return "3fff:" + ":".join(f"{draws.randrange(0x1000):x}" for _ in range(7))
    parts = iter([draws.randrange(240, 255), *(draws.randrange(100, 255) for _ in range(3))])
    return re.sub(r"\d+", lambda _: str(next(parts)), value)


def _birth_date(value: str, draws: Random) -> str:
    """In a year from 3000 on, so that it is no date that anyone means."""
    year, day, month = str(draws.randrange(3000, 10_000)), draws.randrange(1, 13), draws.randrange(12)
    if any(map(str.isalpha, value)):
        name = in_case_of("".join(filter(str.isalpha, value)), _MONTHS.split()[month])
        return f"{day} {name} {year}" if value[0].isdecimal() else f"{name} {day}, {year}"
    parts = [f"{day:02}", f"{month + 1:02}"]
    rest = iter([year, *parts] if value[:4].isdecimal() else [*parts, year])
    return re.sub(r"\d+", lambda _: next(rest), value)


def _script(character: str) -> range | None:
    """Latin letters in its place would run together with the words on either side."""
    return next((own for start, stop, own in _UNSPACED_SCRIPTS if start <= ord(character) <= stop), None)


def _card(number: str, _: Found, draws: Random) -> str:
    """The first digit, which tells the card's network, stays."""
    body = number[0] + _scrambled(number[1:-1], draws)
    return body + luhn.calc_check_digit(body)


def _iban(number: str, _: Found, draws: Random) -> str:
    country, account = number[:2], _scrambled(number[4:], draws)
    return country + iban.calc_check_digits(f"{country}00{account}") + account


def _phone(number: str, found: Found, draws: Random) -> str:
    """One that is valid in the same country, if a few tries find it."""
    for _ in range(_PHONE_TRIES):
        national = draws.choice("123456789") + _scrambled(number[found.prefix + 1 :], draws)
        if not found.country or phonenumbers.is_valid_number(phonenumbers.PhoneNumber(found.country, int(national))):
            break
    return number[: found.prefix] + national


def _in_layout(characters: str, value: str) -> str:
    """With the spaces, the punctuation and the letter case of `value`."""
    rest = iter(characters.upper() if any(map(str.isupper, value)) else characters)
    return "".join(next(rest) if one.isalnum() else one for one in value)
