"""An e-mail address is masked whole, however it was typed or escaped."""

import json
import re

import pytest

from splitfl.job.load import build
from splitfl.privacy.masking.masker import Masker
from tests.support.jobs import ROOT

LINES = (ROOT / "tests/fixtures/field-inputs/text/addresses.jsonl").read_text(encoding="utf-8").splitlines()
OTHERS = [
    "jo.king&#x40;example&#46;com",
    "jo.king&commat;example&period;com",
    "law&amp;finance@example.com",
    "cy.o&#39;dell@example.com",
    "jo%2Bnews%40example%2Ecom",
    "jo.king%2540example.com",
    "jo.king\\@example\\.com",
    "jo.king\\u0040example.com",
    "jo.king\uff20example\uff0ecom",
    "jo\u200b.king@exam\u00adple.com",
    '"jo king"@example.com',
    "jo*king@example.com",
    "jo .king@example .com",
    "jo.king@mail. example.com",
    "jo.king@example,com",
    "jo.king@\nexample.com",
    "cy.o\u2019dell [at] example [dot] com",
]
TEXTS = [json.loads(line)["prompt"] for line in LINES] + [f"Write to {address} today" for address in OTHERS]


@pytest.fixture(scope="module")
def masker(tmp_path_factory):
    settings = build({"privacy.mask": {"model": None, "detect": ["email"]}}).privacy.mask
    return Masker(settings, tmp_path_factory.mktemp("head"))


@pytest.mark.parametrize("text", TEXTS)
def test_no_word_of_an_address_is_left_and_it_is_restored(masker, text):
    before, address, after = re.fullmatch(r"(Write to |.*who=)(.*)( today)", text, re.DOTALL).groups()
    masked = masker.mask(text)
    assert masked.startswith(before) and masked.endswith(after)
    telling = set(re.findall(r"[a-z]{2,}", address)) - {"com", "at", "dot"}
    assert telling.isdisjoint(re.findall(r"[a-z]+", masked[len(before) : -len(after)]))
    assert masker.restore(masked) == text


@pytest.mark.parametrize(
    ("before", "after"),
    [("Ask the team. ", " knows"), ("Thanks. ", ". It is mine"), ("mail ", ". in the morning"), ("to ", ",de la Cruz")],
)
def test_the_sentences_around_an_address_stay(masker, before, after):
    assert masker.mask(f"{before}bob@example.com{after}") == before + masker.mask("bob@example.com") + after


@pytest.mark.parametrize("text", ["logo%402x.png", "50%40% off", "ping @ann.lee now", "R&amp;D at 10%25"])
def test_what_only_looks_like_an_escaped_address_stays(masker, text):
    assert masker.mask(text) == text
