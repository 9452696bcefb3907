"""Which words are ordinary English, by pyspellchecker's dictionary, and which are names, by Faker's lists."""

import functools
import importlib
import pkgutil
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from spellchecker import SpellChecker

# The dictionary is from films' subtitles, and lacks these.
_CHAT = frozenset(
    """app apps wifi pls plz thx thanx tks ty lol omg btw fyi asap idk tbh imo atm rn ur im ive dont cant wont didnt
    doesnt isnt wasnt havent hasnt couldnt wouldnt thats whats youre theres hes shes ya yea yep nah okay ok hey hiya
    dob ssn acct acc addr pwd pw url api id ip tel mob ref info admin bot faq sms otp cvv iban bic etc min max
    nan nana gran upi dr mr mrs ms mx prof
    jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thur thurs fri sat sun
    january february march april may june july august september october november december
    monday tuesday wednesday thursday friday saturday sunday easter christmas english german french spanish
    google amazon apple android iphone ipad paypal visa amex gmail outlook chrome safari firefox linux python java""".split()  # noqa: SIM905, E501
)
# Counts in the dictionary: of a word that it has hardly seen, of one in everyday use, of one that is too common for a
# name unless it is called one, and of one such as "and" or "please".
_RARE, _EVERYDAY, _COMMON, _VERY_COMMON = 50, 2000, 15_000, 150_000


class Names(NamedTuple):
    given: frozenset[str]
    family: frozenset[str]
    # Those in an English-speaking country's list, or in several countries'.
    usual: frozenset[str]
    places: frozenset[str]


def folded(word: str) -> str:
    """In lower case and without accents."""
    if word.isascii():
        return word.lower()
    return "".join(one for one in unicodedata.normalize("NFKD", word.casefold()) if not unicodedata.combining(one))


@functools.cache
def _speller() -> "SpellChecker":
    from spellchecker import SpellChecker

    return SpellChecker()


def _counts() -> dict[str, int]:
    return _speller().word_frequency.dictionary


@functools.cache
def names() -> Names:
    from faker.providers import address, date_time, person

    given, family, weights = set[str](), set[str](), Counter[str]()
    for locale in pkgutil.iter_modules(person.__path__):
        provider = importlib.import_module(f"{person.__name__}.{locale.name}").Provider
        own_given, own_family = _listed_by(provider, "first_"), _listed_by(provider, "last_")
        given |= own_given
        family |= own_family
        weights.update(dict.fromkeys(own_given | own_family, 2 if locale.name.startswith("en_") else 1))
    places = [name for one in date_time.Provider.countries for name in (one.name, one.capital, one.continent)]
    return Names(
        frozenset(given),
        frozenset(family),
        frozenset(name for name, weight in weights.items() if weight > 1),
        frozenset(map(folded, [*places, *address.Provider.countries])),
    )


def _listed_by(provider: type, prefix: str) -> set[str]:
    lists = [one for key, one in vars(provider).items() if key.startswith(prefix) and isinstance(one, Iterable)]
    return {folded(name) for one in lists for name in one if isinstance(name, str)}


def is_listed(word: str) -> bool:
    """Whether it is somebody's name, if perhaps an ordinary word too. All of these take a `folded` word."""
    return word in names().given or word in names().family


def is_known(word: str) -> bool:
    return word in _counts() or word in _CHAT or is_listed(word)


def is_common(word: str) -> bool:
    return word in _CHAT or _counts().get(word, 0) > _COMMON


def is_adjective(word: str) -> bool:
    stem = re.sub(r"y$", "i", word)
    return any(form in _counts() for form in (stem + "ly", stem + "ness", word + "ally"))


def is_very_common(word: str) -> bool:
    return _counts().get(word, 0) > _VERY_COMMON


@functools.lru_cache(maxsize=65_536)
def is_mistyped(word: str) -> bool:
    """Whether one slip of a finger away there is a word in everyday use, or it is two such words run together."""
    counts = _counts()
    if any(counts.get(other, 0) > _EVERYDAY for other in _speller().edit_distance_1(word)):
        return True
    return any(min(counts.get(word[:at], 0), counts.get(word[at:], 0)) > _EVERYDAY for at in range(3, len(word) - 2))


@functools.lru_cache(maxsize=65_536)
def is_ordinary(word: str) -> bool:
    """The dictionary has names too. Those are told from words such as "bill" and "rose" by their lack of endings."""
    counts = _counts()
    if word in _CHAT or (count := counts.get(word, 0)) > _COMMON:
        return True
    if not count:
        return False
    if word not in names().usual and count > _EVERYDAY:
        return True
    if not is_listed(word):
        return count > _RARE or _has_endings(word, 0) or word.endswith(("s", "ed", "ing", "ly", "able", "ion"))
    return _has_endings(word, max(_RARE, count // 25))


def is_proper(word: str) -> bool:
    """Whether it may be the name of a street or a town: it is no common word, and neither takes nor has an ending."""
    if not is_ordinary(word):
        return word in _counts() or is_listed(word) or len(word) < 5 or not is_mistyped(word)
    if is_common(word) or word.endswith(("s", "ed", "ing", "ly", "able", "ion")):
        return False
    return not _has_endings(word, _RARE)


def _has_endings(word: str, least: int) -> bool:
    stem = word.removesuffix("e")
    forms = [word + "s", word + "ly", word + "es", word.removesuffix("y") + "ies"]
    if len(word) > 3:
        forms += [stem + "ed", stem + "ing"]
    return any(_counts().get(form, 0) > least and not is_listed(form) for form in forms)
