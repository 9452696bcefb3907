"""Every kind as people type it, what only looks like one, and what the model did not mean as a stand-in."""

import json
import sys

import pytest

from benchmarks import identifiers
from splitfl.job.load import build
from splitfl.job.schema import Mask
from splitfl.privacy.masking import KINDS, LEFT, TABLE
from splitfl.privacy.masking.detectors import Detector
from splitfl.privacy.masking.masker import Masker


def masker_in(folder, **mask):
    return Masker(build({"privacy.mask": {"model": None} | mask}).privacy.mask, folder)


def test_true_means_every_kind():
    assert {*build({"privacy.mask": True}).privacy.mask.detect, "term"} == KINDS.keys()


def test_nine_in_ten_generated_identifiers_are_masked_and_nine_in_ten_look_alikes_stay():
    score = identifiers.score(identifiers.generated(33, seed=3), Mask(model=None))
    assert score.total.total() - score.total[identifiers.LOOK_ALIKE] > 300
    assert score.share_missed() <= 0.1 and score.share_changed() <= 0.1, score.mistakes


def test_messy_chats_are_masked_as_well():
    score = identifiers.score(identifiers.written("tuning"), Mask(model=None))
    assert score.share_missed() <= 0.05 and score.share_changed() <= 0.05, score.mistakes


@pytest.mark.parametrize(
    "text",
    [
        "react@18.2.0 and @types/node@20.1.4 break logo@2x.png",
        "error 0x80070057, code 4031234567, ERR_CONN_RESET",
        "i will pay the bill in may, and my password is incorrect",
        "order 112-4839201-5573842 of 12/03/2024 cost $1,249.99",
        "name on card is wrong, and the name on my account is misspelled",
        "my password is wrong again today. password: required field missing",
    ],
)
def test_harmless_text_stays(tmp_path, text):
    assert masker_in(tmp_path).mask(text) == text


def found_in(text):
    return [text[one.start : one.stop] for one in Detector(Mask(model=None)).find(text)]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("my passphrase is {} and it fails", "correct horse battery staple"),
        ("password: {}, can u check", "purple monkey dishwasher"),
        ("the wifi password is {}", "green lamp 77"),
    ],
)
def test_a_password_of_several_words_is_masked_whole_and_comes_back(tmp_path, text, phrase):
    text, masker = text.format(phrase), masker_in(tmp_path)
    assert found_in(text) == [phrase]
    assert masker.restore(masker.mask(text)) == text


@pytest.mark.parametrize(
    ("text", "surname"),
    [("name on card: t. okafor", "okafor"), ("name on acct is o. adeyemi", "adeyemi"), ("im femke de wit", "wit")],
)
def test_a_surname_is_found_after_an_initial_and_after_a_particle(text, surname):
    assert surname in found_in(text)


@pytest.mark.parametrize(
    "address",
    [
        "12 high street, 2nd floor, london ec1a 1bb",
        "calle mayor 23, 3º izq, 28013 madrid",
        "8 rue victor hugo, 4ème étage, 69002 lyon",
        "lindenallee 14, 3. og, 50968 köln",
    ],
)
def test_an_address_is_masked_with_its_floor_and_comes_back(tmp_path, address):
    masker = masker_in(tmp_path)
    assert found_in(address) == address.split(", ")
    assert masker.restore(masker.mask(address)) == address


def test_every_kind_comes_back(tmp_path):
    masker = masker_in(tmp_path)
    values = ["priya raman", "3/4/88", "512-44-9087", "88213345", "42 wallaby way", "203.0.113.42", "hunter2"]
    values += ["sk-Ab3dE5fG7hI9jK1lM3nO", "priya at gmail dot com", "oh seven seven double oh 900 461"]
    text = "im {}, dob {}, ssn {}, acct {}. i live at {}; ip {}; password {}\nkey {}\n{}\nor {}".format(*values)
    masked = masker.mask(text)
    assert [value for value in values if value in masked] == [] and masker.restore(masked) == text


def test_a_question_says_what_the_next_message_holds(tmp_path):
    chat = [{"role": "assistant", "content": "Your date of birth?"}, {"role": "user", "content": "2 jan 21"}]
    masker = masker_in(tmp_path)
    assert masker.mask_json(chat)[1] != chat[1] and masker.mask("2 jan 21") == "2 jan 21"


def test_values_and_patterns_are_kept(tmp_path):
    masker = masker_in(tmp_path, keep=["+44 20 7946 0958", r".*@corp\.com", "Priya Raman", r"10\.0\..*"])
    kept = "Ask priya raman on 020 7946 0958 or help@corp.com, host 10.0.3.17"
    masked = masker.mask(f"ann@home.org and 81.2.69.142. {kept}")
    assert masked.endswith(kept) and "ann@" not in masked and "81.2" not in masked
    assert LEFT not in masker.take_tally()


def test_kinds_that_are_not_masked_are_counted(tmp_path):
    masker = masker_in(tmp_path, detect="email")
    masker.mask("ann@home.org paid with 4111 1111 1111 1111, ssn 512-44-9087")
    assert masker.take_tally()[LEFT]["examples"] == ["4111 1111 1111 1111", "512-44-9087"]


def test_no_new_stand_in_is_an_ordinary_number(tmp_path):
    masker = masker_in(tmp_path, patterns=r"MRN-(?P<secret>\d+)")
    masker.mask(" ".join(f"MRN-{number}" for number in range(1000, 1300)))
    numbers = " ".join(map(str, range(10_000)))
    assert masker.restore(numbers) == numbers


def test_a_stored_stand_in_that_is_an_ordinary_word_or_number_comes_back_only_where_it_is_meant(tmp_path):
    masker_in(tmp_path)
    rows = [["pattern", "4512 ", "4512", "2005"], ["name", "okoro ", "Okoro", "Peloton"]]
    with (tmp_path / TABLE).open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in [*rows, ["name", "ines ", "Ines", "Bramelwick"]])
    masker = masker_in(tmp_path, patterns=r"MRN-(?P<secret>\d+)")
    text = "In 2005 the peloton met {} {}, MRN-{}. Peloton sells bikes."
    written, shown, held = text.format("Bramelwick", "Peloton", 2005), "", ""
    assert masker.restore(written) == text.format("Ines", "Okoro", 4512)
    for place, character in enumerate(written, 1):
        before = written[: place - 1].removesuffix(held)
        piece, held = masker.restore_so_far(held + character, place < len(written), before)
        shown += piece
    assert shown == masker.restore(written)


@pytest.mark.slow
@pytest.mark.parametrize(
    "piece", ["1 ", "1.", "a at ", "a@", "12 Oak ", "pw: x1y2z3 ", "John Smith ", "sw1a 1aa ", "\n"]
)
def test_hostile_text_takes_calls_in_proportion_to_its_length(piece):
    def calls(length):
        count = 0

        def tick(*_):
            nonlocal count
            count += 1

        sys.setprofile(tick)
        try:
            detector.find(piece * (length // len(piece)))
        finally:
            sys.setprofile(None)
        return count

    (detector := Detector(Mask(model=None))).find(piece * 20)
    assert calls(1600) < 5 * calls(400)
