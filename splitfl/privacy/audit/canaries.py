"""Made-up secrets, planted in pieces of the owner's text. They take the way of that text, and are never trained on."""

import json
from collections.abc import Iterable, Sequence
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from faker import Faker

from splitfl.job.load import Settings
from splitfl.job.schema import Config, Mask
from splitfl.privacy import masking
from splitfl.privacy.masking.detectors import read_terms
from splitfl.privacy.masking.phrases import bare

# By kind: what people write before such a value. Names come last.
_LEADS = {
    "email": ["write to", "its", "my email is"],
    "phone": ["call", "my mobile", "you can reach me on"],
    "card": ["card", "paid with", "cc no."],
    "iban": ["pay into", "iban:", "send the money to"],
    "account": ["acct no", "my account number is", "bank a/c #"],
    "national_id": ["my national id is", "ID number:", "for tax i use"],
    "address": ["i live at", "Ship to:", "we are now at"],
    "birth_date": ["dob", "i was born on", "Date of birth:"],
    "ip": ["logged in from", "my ip is", "it connects to"],
    "password": ["my password is", "pw:", "the password i set was"],
    "token": ["api key", "with the token", "Authorization: Bearer"],
    "term": ["about"],
    "name": ["my name is", "hi this is", "and then", "Regards,"],
}
_COUNTRIES = ["en_US", "en_GB", "de_DE", "fr_FR"]
# Faker has no national id for Germany.
_ID_COUNTRIES = {"de_DE": "it_IT"}
_DATES = ["%d/%m/%Y", "%m-%d-%Y", "%d %B %Y", "%b %d, %Y", "%Y-%m-%d", "%d.%m.%Y"]
_WORDS_BEFORE, _WORDS_AFTER, _ENDINGS = 4, 3, (",", "", ".", " 24 hours a day", ")", " 2019", ";")
# A shorter term would turn up within other words. A labelled text may be this long, so that no canary is cut.
_SHORTEST_TERM, LENGTH = 8, 256


class Canary(NamedTuple):
    kind: str
    value: str
    lead: str


def make(count: int, mask: Mask | None, seed: int = 0) -> list[Canary]:
    """`count` of all kinds but names together, and a quarter as many names, whichever of them the mask looks for."""
    fakers = {country: Faker(country) for country in (*_COUNTRIES, *_ID_COUNTRIES.values())}
    for faker in fakers.values():
        faker.seed_instance(seed)
    terms = [term for term in read_terms(mask.terms if mask else None) if len(bare(term)) >= _SHORTEST_TERM]
    kinds = [kind for kind in _LEADS if kind != "name" and (terms or kind != "term")]
    found = []
    for number in range(count + -(-count // 4)):
        kind = kinds[number % len(kinds)] if number < count else "name"
        country = _COUNTRIES[sum(divmod(number, len(kinds))) % len(_COUNTRIES)]
        faker = fakers[_ID_COUNTRIES.get(country, country) if kind == "national_id" else country]
        value = faker.random_element(terms) if kind == "term" else _value(kind, faker)
        if kind not in ("password", "token"):
            value = faker.random_element([value, value, value.lower()])
        found.append(Canary(kind, value, faker.random_element(_LEADS[kind])))
    return found


def _value(kind: str, faker: Faker) -> str:
    """Long enough not to turn up in a text by chance."""
    match kind:
        case "name":
            return f"{faker.first_name()} {faker.last_name()}"
        case "phone":  # An extension identifies nobody.
            return faker.phone_number().partition("x")[0]
        case "email":
            address = faker.email(safe=False)
            return faker.random_element([address, address, address.replace("@", " at ").replace(".", " dot ")])
        case "account":
            return faker.numerify(faker.random_element(["%#######", "%### #### ##", "%#-##-## %#######"]))
        case "national_id":
            return faker.ssn()
        case "address":
            return " ".join(faker.street_address().split())
        case "birth_date":
            day = faker.date_between_dates(date(1940, 1, 1), date(2006, 1, 1))
            return day.strftime(faker.random_element(_DATES))
        case "ip":
            return faker.random_element([faker.ipv4_public, faker.ipv4_public, faker.ipv6])()
        case "password":
            return faker.random_element([faker.password(12), faker.lexify("??????") + faker.numerify("###!")])
        case "token":
            return faker.random_element(["", "sk-", "ghp_"]) + faker.password(24, special_chars=False)
    number, gap = faker.credit_card_number() if kind == "card" else faker.iban(), faker.random_element(["", " ", "-"])
    return gap.join(number[at : at + 4] for at in range(0, len(number), 4))


def as_data(canaries: Sequence[Canary], text: str, config: Config, folder: Path) -> Settings:
    """What makes them the only data of a job without owners. Their stand-ins go to a table of their own."""
    words, size = text.split() or ["and"], _WORDS_BEFORE + _WORDS_AFTER
    path = folder / "canaries.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for number, (_, value, lead) in enumerate(canaries):
            sentence = [words[at % len(words)] for at in range(number * size, (number + 1) * size)]
            sentence.insert(_WORDS_BEFORE, f"{lead} {value}{_ENDINGS[number % len(_ENDINGS)]}")
            print(json.dumps({"text": " ".join(sentence)}), file=file)
    settings: Settings = dict.fromkeys(f"data.{key}" for key in ("eval_fraction", "columns", "id"))
    settings |= {"data.eval": str(path), "data.cache_dir": str(folder)}
    if config.privacy.mask:
        settings["privacy.mask.table"] = str(folder / "stand-ins.jsonl")
    return settings


def count(
    canaries: Sequence[Canary], ids: np.ndarray, guesses: Iterable[np.ndarray], dataset: Any, mask: Mask | None
) -> dict[str, Any]:
    """One is recovered if any guess has all its letters and digits in a row. `ids` are what the model read."""
    read, *texts = (bare(dataset.tokenizer.decode(one.tolist())) for one in (ids, *guesses))
    kinds: dict[str, dict[str, Any]] = {}
    for kind, value, _ in canaries:
        is_masked = bool(mask and (kind in mask.detect or kind == "term"))
        own = kinds.setdefault(kind, {"planted": 0, "read": 0, "recovered": 0, "masked": is_masked})
        own["planted"] += 1
        own["read"] += bare(value) in read
        own["recovered"] += any(bare(value) in text for text in texts)

    def share(key: str) -> float:
        return sum(own[key] for own in kinds.values()) / len(canaries)

    return {
        "secrets_recovered": share("recovered"),
        "secrets_read": share("read"),
        "names_recovered": kinds["name"]["recovered"] / kinds["name"]["planted"],
        "secrets": kinds,
        **_in_own_text(dataset),
    }


def _in_own_text(dataset: Any) -> dict[str, Any]:
    """How many identifiers were masked, and how many that look like one were not."""
    tallies = [own["masked"] for own in dataset.describe(0).values() if "masked" in own]
    if not tallies:
        return {}
    counts = [(kind, own["count"]) for tally in tallies for kind, own in tally.items()]
    left = sum(count for kind, count in counts if kind == masking.LEFT)
    return {"own_text": {"masked": sum(count for _, count in counts) - left, "unmasked": left}}
