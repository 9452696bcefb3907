"""A program that was written against the last release finds its commands, flags, keys and Python names."""

import json

import pytest

from tests.release import record
from tests.support.releases import RELEASE_2

PINNED = json.loads((RELEASE_2 / "surface.json").read_text())


@pytest.fixture(scope="module")
def today():
    return record.surface()


def test_every_flag_keeps_its_default_and_no_new_one_is_required(today):
    for command, flags in PINNED["commands"].items():
        for flag, default in flags.items():
            assert today["commands"][command][flag] == default or default == "required", (command, flag)
        required = {flag for flag, default in today["commands"][command].items() if default == "required"}
        assert required <= {flag for flag, default in flags.items() if default == "required"}, command


def test_every_key_is_there_with_its_default(today):
    assert set(PINNED["keys"]) <= set(today["keys"])
    assert {key: today["defaults"][key] for key in PINNED["defaults"]} == PINNED["defaults"]


def test_every_python_name_takes_its_arguments_and_any_new_one_has_a_default(today):
    for name, arguments in PINNED["python"].items():
        assert today["python"][name][: len(arguments)] == arguments, name
        assert not [added for added in today["python"][name][len(arguments) :] if added.endswith("=")], name
