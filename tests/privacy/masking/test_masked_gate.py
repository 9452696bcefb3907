"""The gate for secrets plants every kind, and counts what is left in the owner's own text."""

import pytest

from splitfl.core.errors import InputError
from tests.support.hub import on
from tests.support.jobs import train

pytestmark = pytest.mark.slow


def job_with(folder, text, **mask):
    (folder / "own.txt").write_text(text * 8)
    job = on("torch") | {"data.train": str(folder / "own.txt"), "model.num_layers": 2}
    return job | {"train.steps": 1, "privacy.mask": {"model": None} | mask, "privacy.max_recovered.secrets": 0.05}


def test_a_mask_of_one_kind_is_refused_for_the_others(tmp_path):
    job = job_with(tmp_path, "Write to ann@example.org about the van. ", detect="email")
    with pytest.raises(InputError, match=r"of the audit's planted secrets.*add .*card.*national_id.*name to"):
        train(job, tmp_path / "run")


def test_what_looks_like_an_identifier_in_the_own_text_counts_until_it_is_kept(tmp_path):
    text = "They gave me 4830192 at the desk. "
    with pytest.raises(InputError, match="leaves 8 strings in your text"):
        train(job_with(tmp_path, text), tmp_path / "refused")
    assert len(train(job_with(tmp_path, text, keep=r"483\d+"), tmp_path / "run").losses) == 1
