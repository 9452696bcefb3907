"""A data state that was stored under English keys is opened under stable ids, and the digests of it stay."""

import json
import re

import pytest

from splitfl.core import seeds
from splitfl.data.text.dataset import TextDataset
from splitfl.job.fingerprint import job_fingerprint
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.launch.preflight import pretraining_key
from splitfl.privacy.masking.masker import Masker
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.store import INDEX, Store
from tests.support.releases import RELEASE_1, RELEASE_2
from tests.support.text import write_records


@pytest.mark.parametrize("fixtures", [RELEASE_1, RELEASE_2], ids=lambda path: path.name)
def test_every_stored_key_is_opened_as_an_id_with_its_value(fixtures):
    paths = list(fixtures.rglob(f"step-*/{INDEX}"))
    assert paths
    for path in paths:
        stored = json.loads(path.read_text())["progress"]
        opened = Store(path.parent.parent).progress(stored["step"]).data_terms
        assert all(re.fullmatch(r"[a-z_.]+", key) for key in opened), path
        assert list(opened.values()) == list(stored["data_terms"].values())


def test_the_keys_that_no_release_wrote_keep_their_meaning():
    stored = {"the first weights": "secret", "rows for added tokens": "true", "the way of masking": "2"}
    assert migrations.with_stable_ids(stored) == migrations.SECRET_START | migrations.ADDED_TOKENS | migrations.MASKING


def test_corrections_that_were_kept_under_the_earlier_keys_still_hold(tmp_path):
    kept = {"data.train": "today's rows", "the way of reading": "2", "the way of masking": "2"}
    (tmp_path / migrations.ROWS_FILE).write_text(json.dumps({"format_version": 3, "terms": kept}))
    state = migrations.data_state({"data.eod_id": "1", "data.train": "earlier rows", "privacy.mask": "a"}, tmp_path)
    assert state["data.train"] == "today's rows" and not migrations.has_first_rows(state)


def test_a_masker_names_the_cached_rows_as_before(tmp_path):
    masker = Masker(build({"privacy.mask": {"model": None}}).privacy.mask, tmp_path)
    earlier = {
        "table of stand-ins (privacy.mask.table)": masker.table.fingerprint,
        "privacy.mask": masker.detector.identity,
        "the way of masking": "2",
    }
    assert masker.identity == seeds.digest(earlier).hex()


def test_a_pretraining_is_found_under_its_earlier_key(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": "Plain text."}])
    config = build({"data.train": str(path), "privacy.warmup_steps": 2})
    dataset = TextDataset(resolve(config, "head"), tmp_path)
    earlier = {
        "data.eod_id": str(dataset.eod_id),
        "data.eval": "none",
        "data.train": dataset.corpora["data.train"].contents.digest,
        "the way of reading": "2",
    }
    expected = seeds.digest(job_fingerprint(config), None, 2, earlier).hex()[:16]
    assert pretraining_key(config, dataset.data_state()) == expected
