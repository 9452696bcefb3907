"""How many identifiers `privacy.mask: true` finds in generated messages and chats, and how much else it changes.

In a chat, " | " parts the messages, `[[kind::value]]` is an identifier, and `{{value}}` only looks like one.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from pathlib import Path
from typing import NamedTuple

from faker import Faker

from benchmarks import running
from splitfl.job.schema import Mask
from splitfl.privacy.masking import KINDS, LEFT
from splitfl.privacy.masking.detectors import Detector, Document

CHATS, LOOK_ALIKE = Path(__file__).with_name("chats"), "look-alike"
_MARK = re.compile(r"\[\[(?:(?P<kind>[a-z_]+)::)?(?P<identifier>.+?)\]\]|\{\{(?P<other>.+?)\}\}")
_COUNTRIES = ("en_US", "en_GB", "en_CA", "en_IN", "fr_FR", "es_ES", "it_IT", "nl_NL", "pt_BR", "pl_PL", "de_DE")
_DATES = ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y-%m-%d", "%d %b %Y", "%B %d, %Y", "%d-%m-%y", "%d %m %Y")
_SENTENCES = {
    "email": ("send it to @ pls", "@", "my email's @, not the old one", "Which e-mail? | @"),
    "phone": ("@ is best after 5", "ring me on @", "Tel: @", "What number can we call? | @", "i changed it to @"),
    "card": ("@ got declined", "card no @", "i used @ last time", "Which card? | @"),
    "iban": ("pay it into @ thanks", "IBAN: @", "@"),
    "account": ("acct @", "my account number is @", "the money left a/c @", "Account number please | @"),
    "national_id": ("my id number is @", "tax id @", "@ is my national id", "Your social security number? | @", "@"),
    "address": (
        "i live at @",
        "pls deliver to @ before friday",
        "@",
        "Where should it go? | @",
        "it went to @ instead",
    ),
    "birth_date": ("dob @", "i was born @", "Date of birth? | @", "my birthday is @ if you need it", "sure, @"),
    "ip": ("blocked from @ again", "IP @", "cant ping @", "the log shows @ trying to connect"),
    "password": ("my password is @", "pw @ doesnt work", "I tried @ as the password", "Your password? | @", "pass: @"),
    "token": ("my api key is @", "TOKEN=@", "i pasted @ and got a 401", "Authorization: Bearer @"),
    "name": ("hi its @ here", "my name is @", "@ told me to write", "thanks, @", "the booking is for @", "Name? | @"),
}
_LOOK_ALIKES = (
    "order {{##########}} is late",
    "my ticket is {{#######}}",
    "invoice {{INV-202#-#####}} is wrong",
    "tracking says {{1Z###AA###########}}",
    "it shows error {{0x8007####}}",
    "i get {{E-####}} every time",
    "npm i {{react@1#.#.#}} fails",
    "{{icon@%x.png}} is missing",
    "we are on {{v%.#.##}} now",
    "build {{%#.#.####.###}} crashes",
    "it came on {{1#/0%/202#}}",
    "logged at {{202#-0%-1# 1#:3#:0#}}",
    "you took {{$%,###.##}} twice",
    "about {{%## ###}} people saw it",
    "the part is {{SKU-###-??}}",
    "the commit is {{#a#f##c#e##b}}",
    "i waited {{%# minutes}} on {{2# March}}",
    "the year was {{19##}}",
    "i {{will}} pay the {{bill}} in {{May}}",
    "my {{password}} is {{not working}}",
)


class Score(NamedTuple):
    """By kind. A look-alike is wrong if any of it is masked, and an identifier unless all its words and numbers are."""

    total: Counter[str]
    wrong: Counter[str]
    mistakes: list[str]

    def share_missed(self) -> float:
        return (self.wrong.total() - self.wrong[LOOK_ALIKE]) / (self.total.total() - self.total[LOOK_ALIKE])

    def share_changed(self) -> float:
        return self.wrong[LOOK_ALIKE] / self.total[LOOK_ALIKE]


def generated(each: int, seed: int) -> Iterator[str]:
    """`each` of every kind, as Faker writes them for eleven countries, and three times as many chats of look-alikes."""
    fakers = [Faker(country) for country in _COUNTRIES]
    for number, faker in enumerate(fakers):
        faker.seed_instance(seed * len(fakers) + number)
    for number in range(each):
        faker = fakers[number % len(fakers)]
        for kind, sentences in _SENTENCES.items():
            value = _value(kind, faker)
            if kind not in ("password", "token"):
                value = faker.random_element([value, value, value.lower(), value.lower(), value.upper()])
            yield faker.random_element(sentences).replace("@", f"[[{kind}::{value}]]")
    for number in range(3 * each):
        yield fakers[0].bothify(_LOOK_ALIKES[number % len(_LOOK_ALIKES)].replace("@", "\0")).replace("\0", "@")


def _value(kind: str, faker: Faker) -> str:
    def grouped(number: str) -> str:
        return faker.random_element(["", " ", "-"]).join(re.findall(r".{1,4}", number))

    def spelled(address: str) -> str:
        at, dot = faker.random_element([("@", "."), (" at ", " dot "), ("(at)", "."), (" [at] ", " [dot] ")])
        return address.replace(".", dot).replace("@", at)

    def birth_date() -> str:
        return faker.date_between_dates(date(1940, 1, 1), date(2005, 1, 1)).strftime(faker.random_element(_DATES))

    makers: dict[str, list[Callable[[], str]]] = {
        "email": [lambda: spelled(faker.email(safe=False)), lambda: spelled(faker.free_email())],
        "phone": [lambda: faker.phone_number().partition("x")[0]],
        "card": [lambda: grouped(faker.credit_card_number())],
        "iban": [lambda: grouped(faker.iban())],
        "account": [lambda: faker.numerify(faker.random_element(["########", "##########", "####-######-##"]))],
        "national_id": [faker.ssn],
        "address": [lambda: " ".join(faker.street_address().split()), lambda: ", ".join(faker.address().splitlines())],
        "birth_date": [birth_date],
        "ip": [faker.ipv4_public, faker.ipv4_private, faker.ipv6],
        "password": [lambda: faker.password(10), lambda: faker.first_name() + faker.numerify("##!"), faker.user_name],
        "token": [faker.sha1, lambda: faker.random_element(["sk-", "ghp_", ""]) + faker.password(32, False)],
        "name": [lambda: f"{faker.first_name()} {faker.last_name()}"],
    }
    return faker.random_element(makers[kind])()


def written(name: str) -> list[str]:
    return (CHATS / f"{name}.txt").read_text(encoding="utf-8").splitlines()


def score(chats: Iterable[str], mask: Mask) -> Score:
    detector, result = Detector(mask), Score(Counter(), Counter(), [])
    for chat in chats:
        document = Document()
        for message in chat.split(" | "):
            text, marks = _unmarked(message.replace("\\n", "\n"))
            found = [one for one in detector.find(text, document) if one.kind != LEFT]
            masked = {place for one in found for place in range(one.start, one.stop)}
            for kind, start, stop in marks:
                is_masked = [place in masked for place in range(start, stop) if text[place].isalnum()]
                result.total[kind] += 1
                if any(is_masked) if kind == LOOK_ALIKE else not all(is_masked):
                    result.wrong[kind] += 1
                    shown = "".join("*" if place in masked else one for place, one in enumerate(text))
                    result.mistakes.append(f"{kind} {text[start:stop]!r} in {shown!r}")
    return result


def _unmarked(message: str) -> tuple[str, list[tuple[str, int, int]]]:
    text, marks, done = "", [], 0
    for mark in _MARK.finditer(message):
        text += message[done : mark.start()]
        value, done = mark["identifier"] or mark["other"], mark.end()
        marks.append((LOOK_ALIKE if mark["other"] else mark["kind"] or "identifier", len(text), len(text) + len(value)))
        text += value
    return text + message[done:], marks


def measure(_: Path | None) -> str:
    sets = list(generated(33, seed=4)), written("held-out")
    scores = [score(chats, mask) for chats in sets for mask in (Mask(), Mask(model=None))]
    rows = [
        [f"`{kind}`", *(f"{one.total[kind] - one.wrong[kind]} of {one.total[kind]}" for one in scores)]
        for kind in KINDS
        if kind in _SENTENCES
    ]
    rows.append(["**all masked**", *(f"**{1 - one.share_missed():.1%}**" for one in scores)])
    rows.append(["look-alikes changed", *(f"{one.wrong[LOOK_ALIKE]} of {one.total[LOOK_ALIKE]}" for one in scores)])
    return running.table(("kind", "generated", "with `model: null`", "held-out chats", "with `model: null`"), rows)
