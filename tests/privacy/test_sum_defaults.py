"""Three owners' default job keeps most words out of its sums. One whose own settings do not is told so."""

import pytest

from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.launch import consent
from splitfl.planning.settling import settle
from splitfl.privacy import exposure
from splitfl.tasks.registry import load_task
from tests.support.audits import job_on
from tests.support.jobs import train
from tests.support.owners import OWNERS
from tests.support.tasks import make_job

SAFE = {"model.pretrained": "any", "lora.rank": 16, "data.seq_length": 512, "train.batch_size": 8}
CLASSIFIER = {"model.task": "text-classification", "train.batch_size": 4, "model.embedding_blocks": 3}


def among_three(job):
    files = {f"owners.{owner}.train": job.get("data.train", "own.txt") for owner in OWNERS}
    return {key: value for key, value in job.items() if key != "data.train"} | files | {"model.backbones": 0}


def bare(job):
    return among_three({key: job[key] for key in ("model.pretrained", "data.train", "data.tokenizer") if key in job})


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"lora.rank": 0}, "lora.rank: 16"),
        ({"lora.parties": ["embedding"]}, "no lora.parties"),
        ({"train.batch_size": 7}, "raise train.batch_size to 8"),
        ({"federation.ends": "averaged", "data.seq_length": 8}, "raise train.batch_size to 52"),
        (CLASSIFIER, "train.frozen: [embedding]"),
        (CLASSIFIER | {"train.frozen": ["embedding"], "model.embedding_blocks": 2}, "3 or more model.embedding_blocks"),
    ],
)
def test_sums_that_give_words_away_are_named_with_their_remedy(changes, remedy):
    job = among_three(SAFE | changes)
    assert remedy in exposure.words_in_sums(build(job))
    for cure in ({"privacy.dp.epsilon": 8}, {"federation.ends": "private"}):
        assert not exposure.words_in_sums(build(job | cure))


def test_each_owner_is_told_of_them_before_it_starts(caplog):
    config = build(among_three(SAFE | {"train.batch_size": 1}))
    consent.forewarn(config, ["scheduler"])
    assert not caplog.messages
    consent.forewarn(config, ["north-embedding", "north-head"])
    assert "each owner could list many of the others' words" in caplog.text


def test_an_owner_whose_rows_fit_in_one_batch_is_told_so(tmp_path):
    job = among_three(job_on("llama", tmp_path)) | {"train.batch_size": 10_000}
    head = load_task(resolve(build(job), "north-head"), tmp_path)
    assert "all of owners.north.train fits in one batch" in head.data_warnings()[-1]


def test_a_language_models_default_job_has_adapters_and_large_sums(tmp_path):
    job = bare(job_on("llama", tmp_path)) | {"data.seq_length": 32}
    config, coordinators = settle([job], None), settle([job], None, ["scheduler"])
    assert (config.lora.rank, config.train.batch_size) == (16, 8192 // (2 * 32))
    assert (coordinators.lora.rank, coordinators.optimizer.lr) == (16, config.optimizer.lr)
    assert not (exposure.untrusted(config) or exposure.words_in_sums(config))


@pytest.mark.slow
def test_a_classifiers_default_job_freezes_its_first_blocks(tmp_path):
    config = settle([bare(make_job(tmp_path, "text-classification"))], None)
    assert config.train.frozen == ["embedding"] and not (exposure.untrusted(config) or exposure.words_in_sums(config))


@pytest.mark.slow
def test_a_run_that_began_without_adapters_keeps_its_settings(tmp_path):
    job = bare(job_on("llama", tmp_path))
    run = train(
        job | {"train.steps": 1, "train.batch_size": 2, "data.seq_length": 16, "origins.given": []}, tmp_path / "run"
    )
    config = settle([job], run.path)
    assert (config.lora.rank, config.train.batch_size) == (0, 2)
