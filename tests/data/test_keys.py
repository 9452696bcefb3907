"""A message names the key that the user has set, and leaves the names of files as they are."""

import re

import pytest

from splitfl.core.errors import InputError
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.job.topology import topology_of
from splitfl.tasks.registry import open_dataset


def open_norths(tmp_path, settings):
    (tmp_path / "a.txt").write_text("Some text to train on.")
    config = build({f"owners.{owner}.train": str(tmp_path / "a.txt") for owner in ("north", "south")} | settings)
    head = next(party for party in topology_of(config).parties.values() if party.owner == "north" and party.reads)
    return open_dataset(resolve(config, head.name), tmp_path, None)


@pytest.mark.parametrize("key", ["data.eval", "owners.north.eval"])
def test_an_error_names_the_key_that_was_set(tmp_path, key):
    with pytest.raises(InputError, match=rf"^{re.escape(key)}: no data file matches"):
        open_norths(tmp_path, {key: str(tmp_path / "absent.txt")})


def test_a_file_that_is_named_like_a_key_keeps_its_name(tmp_path):
    path = tmp_path / "data.train.csv"
    with pytest.raises(InputError) as refusal:
        open_norths(tmp_path, {"owners.north.train": str(path)})
    assert str(refusal.value) == f"owners.north.train: no data file matches {path}"
