"""What is found, what takes its place, and how it comes back."""

import json
import re

import phonenumbers
import pytest
from faker import Faker
from hypothesis import given, settings
from hypothesis import strategies as st
from stdnum import iban, luhn

from splitfl.core.errors import InputError
from splitfl.job.load import build
from splitfl.job.schema import Mask
from splitfl.privacy.masking import TABLE
from splitfl.privacy.masking.detectors import Detector
from splitfl.privacy.masking.masker import Masker
from splitfl.privacy.masking.passage import Found
from splitfl.privacy.masking.structured import RequestMask

CARD, IBAN, EMAIL, PHONE = (
    "4111 1111 1111 1111",
    "DE89 3704 0044 0532 0130 00",
    "Ann.Lee7@corp.local",
    "+44 20 7946 0958",
)
TEXT = f"Dear Dr Müller, mail {EMAIL} or call {PHONE}. Card {CARD} 12/27, IBAN {IBAN} and MRN-004512 (Project\nFalcon)."


def masker_in(folder, data_state=None, **mask):
    (folder / "terms.txt").write_bytes("\ufeffproject falcon\r\n\r\n MÜLLER \r\n张伟\r\n".encode())
    mask = {"terms": str(folder / "terms.txt"), "patterns": r"mrn-(?P<secret>\d+)", "model": None} | mask
    return Masker(build({"privacy.mask": mask}).privacy.mask, folder, data_state)


@pytest.fixture(scope="module")
def masker(tmp_path_factory):
    return masker_in(tmp_path_factory.mktemp("mask"))


def test_each_kind_gets_a_stand_in_of_its_form_and_the_rest_stays(masker):
    form = (
        r"Dear Dr ([A-Z][a-z]+), mail (\S+) or call (.+)\. Card (.+) 12/27, IBAN (.+) and MRN-(\d{6,}) \((\w+\n\w+)\)\."
    )
    ours, real = (re.fullmatch(form, text.replace("ü", "u")).groups() for text in (masker.mask(TEXT), TEXT))
    assert not set(ours) & set(real)
    _, email, phone, card, account, *_ = ours
    assert re.fullmatch(r"[A-Z][a-z]+\.[A-Z][a-z]+\d@[a-z]+\.local", email)
    assert re.fullmatch(r"\+44 \d\d \d{4} \d{4}", phone) and phonenumbers.is_possible_number(phonenumbers.parse(phone))
    assert re.fullmatch(r"4\d{3}( \d{4}){3}", card) and luhn.is_valid(card.replace(" ", ""))
    assert re.fullmatch(r"DE\d\d( \d{4}){4} \d\d", account) and iban.is_valid(account, check_country=False)
    assert masker.restore(masker.mask(TEXT)) == TEXT


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (CARD, CARD.replace(" ", "-")),
        (IBAN, IBAN.replace(" ", "").lower()),
        (EMAIL, EMAIL.upper()),
        (PHONE, "020 7946 0958"),
        ("Project Falcon", "PROJECT   falcon"),
        ("Müller", "Mu\u0308ller"),
    ],
)
def test_all_spellings_of_a_value_get_one_stand_in(masker, one, other):
    first, second = ("".join(filter(str.isalnum, masker.mask(text).lower()))[-10:] for text in (one, other))
    assert first == second and masker.mask(other) != other


def test_a_term_is_a_whole_word_also_where_words_have_no_spaces(masker):
    plain = "The Müllers flew a falcon in 1999, at 10:30, for 1,250,000 or 3.14159."
    assert masker.mask(plain) == plain
    masked = masker.mask(text := "张伟张伟来了, 张伟CEO, 请联系john@example.com")
    assert "张伟" not in masked and "请联系" in masked and "john" not in masked and masker.restore(masked) == text


@pytest.mark.parametrize(
    ("value", "after"),
    [
        ("(212) 555-0123", " 7 days a week"),
        ("020 7946 0958", " 24 hours"),
        ("+33 1 42 68 53 00", " 75008 Paris"),
        ("5500\u20130000\u20130000\u20130004", "."),
        ("\uff14" + "\uff11" * 15, " 2019"),
    ],
)
def test_numbers_are_found_as_people_write_them(masker, value, after):
    masked = masker.mask(text := f"See {value}{after}")
    assert masked.endswith(after) and value[-8:] not in masked and masker.restore(masked) == text


def test_a_short_value_gets_no_stand_in_that_is_an_ordinary_word(tmp_path):
    masker = masker_in(tmp_path, patterns=r"\b[b-z]\b")
    masker.mask(" ".join("bcdefghjklmnopqrstuvwxyz"))
    assert masker.restore("I think it is a good day, so do we.") == "I think it is a good day, so do we."


def test_a_chat_hides_nothing_in_escapes_keys_or_floats(masker):
    arguments = json.dumps({"to": "Dear\nMüller", EMAIL: 4111111111111111.0, "type": "Project Falcon"})
    masked = masker.mask_json({"role": "assistant", "arguments": arguments})
    assert masked["role"] == "assistant" and len(json.loads(masked["arguments"])) == 3
    assert not re.search('ller"|Lee7|411111111|Falcon', masked["arguments"])


def test_a_tools_words_are_not_taken_for_the_password_that_comes_before_them(masker):
    properties = {"password": {"type": ["boolean", "null"]}, "user_id": {"enum": ["password", "oauth2"]}}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"description": "Resets a password", "name": "send_link", "parameters": parameters}
    call = {"type": "function", "function": {"name": "send_link", "arguments": {}}}
    messages = [{"role": "user", "content": "I forgot my password"}, {"role": "assistant", "tool_calls": [call]}]
    chat = {"messages": messages, "tools": [{"type": "function", "function": function}]}
    assert masker.mask_json(chat) == chat


def test_a_tool_still_hides_its_identifiers_and_its_calls_password(masker):
    parameters = {"required": [EMAIL], "enum": [PHONE], "type": ["string", CARD]}
    function = {"name": "Müller", "parameters": parameters, "arguments": {"password": "tr0ub4dor"}}
    assert not re.search("Lee7|7946|4111|ller|tr0ub4dor", json.dumps(masker.mask_json({"function": function})))


@pytest.mark.parametrize("number", [4111111111111111, 4111111111111111.0])
def test_a_number_in_a_json_answer_comes_back_as_it_was(masker, number):
    masked = masker.mask_json([number])
    assert masked != [number]
    assert json.dumps(RequestMask(masker).restored(masked)) == json.dumps([number])


def test_identifiers_as_another_library_writes_them_are_found(masker):
    missed = []
    for country in ("en_US", "en_GB", "de_DE", "fr_FR"):
        (faker := Faker(country)).seed_instance(1)
        makers = [faker.email, faker.credit_card_number, faker.iban, *[faker.phone_number] * country.startswith("en")]
        missed += [value for make in makers for _ in range(50) if (value := make()) in masker.mask(f"See {value}.")]
    assert missed == []


def test_overlapping_finds_leave_no_part_of_either(tmp_path):
    masker = masker_in(tmp_path, patterns=r"1111 ref \d+")
    masked = masker.mask(text := f"{CARD} ref 778899001122334")
    assert "778899001122334" not in masked and "1111 1111" not in masked and masker.restore(masked) == text


def test_no_two_values_share_a_stand_in_though_draws_collide_and_processes_take_turns(tmp_path):
    values = [f"MRN-{number:04}" for number in range(400)]
    masker, another = masker_in(tmp_path), masker_in(tmp_path)
    stand_ins = [one.mask(value) for one, value in zip([masker, another] * 200, values, strict=True)]
    assert len(set(stand_ins)) == 400 and all(map(str.__ne__, values, stand_ins))
    assert list(map(masker_in(tmp_path).restore, stand_ins)) == values and list(map(masker.mask, values)) == stand_ins


def test_stand_ins_follow_from_the_secret_whose_loss_is_refused(masker, tmp_path):
    with pytest.raises(InputError, match="is missing"):
        masker_in(tmp_path, masker.data_state())
    assert masker_in(tmp_path).mask(CARD) != masker.mask(CARD)
    assert (tmp_path / TABLE).stat().st_mode & 0o077 == 0
    with pytest.raises(InputError, match="is not this run's table"):
        masker_in(tmp_path, masker.data_state())


def test_a_line_that_a_crash_cut_short_is_written_again(tmp_path):
    masked = masker_in(tmp_path).mask(TEXT)
    whole = (tmp_path / TABLE).read_bytes()
    (tmp_path / TABLE).write_bytes(whole[:-9])
    assert masker_in(tmp_path).mask(TEXT) == masked and (tmp_path / TABLE).read_bytes() == whole


@settings(max_examples=30)
@given(st.lists(st.integers(1, 12), min_size=1))
def test_a_stream_is_restored_however_it_is_cut(masker, sizes):
    masked, shown, held = masker.mask(TEXT), "", ""
    for size in sizes * len(masked):
        if masked:
            piece, held = masker.restore_so_far(held + masked[:size], goes_on=len(masked) > size)
            masked, shown = masked[size:], shown + piece
            assert TEXT.startswith(shown) and len(held) < 60
    assert shown == TEXT


def test_a_long_text_in_parts_is_masked_as_a_whole(masker):
    text = " ".join([TEXT] * 100)
    assert "".join(masker.mask_parts(text[at : at + 777] for at in range(0, len(text), 777))) == masker.mask(text)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"detect": "passport"}, "privacy.mask.detect is 'passport'"),
        ({"patterns": "("}, "is no regular expression"),
        ({"regions": "england"}, "ENGLAND is no country's code"),
        ({"terms": "absent.txt"}, "privacy.mask.terms: cannot read absent.txt"),
    ],
)
def test_mistakes_are_named(tmp_path, mask, message):
    with pytest.raises(InputError, match=message):
        masker_in(tmp_path, **mask)


@pytest.mark.slow
def test_a_model_finds_names(tmp_path):
    masker = masker_in(tmp_path, detect=["name"], model=Mask().model)
    masked = masker.mask(text := "We met Priya Raman in Lisbon. " + "It rained. " * 200 + "Later, Tom Baker left.")
    assert not re.search("Priya|Raman|Tom|Baker", masked) and "Lisbon" in masked and masker.restore(masked) == text


@pytest.mark.parametrize("card", ["4352 5223 4866 4", "3017 5420 3557 49"])
def test_a_card_whose_last_group_is_short_is_found(card):
    assert Detector(Mask(model=None)).find(f"({card} 24 hours a day") == [Found(1, 1 + len(card), "card")]


def test_a_table_with_the_hole_that_a_full_disk_left_opens_with_all_its_whole_lines(tmp_path):
    masked = masker_in(tmp_path).mask(TEXT)
    header, first, *rest = (tmp_path / TABLE).read_bytes().splitlines(keepends=True)
    (tmp_path / TABLE).write_bytes(b"".join([header, first, b'["email", "lo', bytes(40), *rest]))
    assert masker_in(tmp_path).restore(masked) == TEXT


def test_a_table_with_zeros_over_a_part_of_a_line_is_damaged(tmp_path):
    masker_in(tmp_path).mask(TEXT)
    header, first, *rest = (tmp_path / TABLE).read_bytes().splitlines(keepends=True)
    (tmp_path / TABLE).write_bytes(b"".join([header, bytes(10), first[10:], *rest]))
    with pytest.raises(InputError, match="is damaged"):
        masker_in(tmp_path)
