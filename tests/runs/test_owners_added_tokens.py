"""A model's own tokenizer has a token that its tables lack, and only one owner's data uses it."""

import pytest

import splitfl
from tests.support import chats
from tests.support.jobs import train
from tests.support.text import VOCAB, write_records

TEXTS = {"east": "my parcel? is turquoise", "west": "it is crimson"}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("added")
    base = chats.base_model(folder / "base", "gemma2")
    chats.with_added_token(base, folder / "base")
    settings = chats.JOB | base | {"lora.rank": 2, "train.steps": 1}
    for owner, text in TEXTS.items():
        path = write_records(folder / f"{owner}.jsonl", [{"text": text}] * 30)
        settings |= {f"owners.{owner}.train": str(path), f"owners.{owner}.eval": str(path)}
    return settings


def test_owners_that_share_their_ends_are_told_to_list_the_token(settings, tmp_path):
    with pytest.raises(splitfl.InputError, match=r"list the same ids in model\.added_tokens"):
        train(settings, tmp_path / "refused")
    assert len(train(settings | {"model.added_tokens": [VOCAB]}, tmp_path / "run").losses) == 1


def test_owners_with_private_ends_are_evaluated_one_at_a_time(settings, tmp_path):
    train(settings | {"federation.ends": "private"}, tmp_path)
    with pytest.raises(splitfl.InputError, match="different added tokens; choose one owner with --owner"):
        splitfl.Run(tmp_path).evaluate()
    assert splitfl.Run(tmp_path, "west").evaluate()["loss"] > 0
