"""How the overview words its lists and its sentences."""

from collections.abc import Iterable

_KINDS = {
    "account": "account numbers",
    "address": "addresses",
    "birth_date": "dates of birth",
    "card": "card numbers",
    "email": "e-mail addresses",
    "iban": "IBANs",
    "ip": "IP addresses",
    "name": "people's names",
    "national_id": "national ids",
    "password": "passwords",
    "phone": "phone numbers",
    "term": "listed terms",
    "token": "access tokens",
}


def kind_name(kind: str) -> str:
    """Of a kind of identifier."""
    return _KINDS.get(kind, kind.replace("_", " "))


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def listed(items: Iterable[str]) -> str:
    *others, last = list(dict.fromkeys(items)) or [""]
    return f"{', '.join(others)} and {last}" if others else last
