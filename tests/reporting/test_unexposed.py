"""What the exposures, the refusal, the plan and the report say of a job whose data no provider can read."""

import json

import pytest

from splitfl.core.errors import InputError
from splitfl.job.load import build
from splitfl.launch import consent
from splitfl.privacy.exposure import exposures
from splitfl.reporting import page
from tests.privacy.dp.support import OWNERS, fixed_noise, table_job
from tests.support.commands import command
from tests.support.jobs import train, write_job
from tests.support.owners import federation, only

ALONE = {"model.backbones": 0}
LARGE_SUMS = {"lora.rank": 2, "train.batch_size": 256}
ATTESTED = {"privacy.attestation.measurements": "ab" * 48, "provider.address": "provider.example:7401"}


@pytest.fixture(scope="module")
def owners(tmp_path_factory):
    return federation(tmp_path_factory.mktemp("owners")) | {"train.steps": 1}


def readers(settings):
    return {(one.owner, one.reader) for one in exposures(build(settings))}


@pytest.mark.parametrize("way", [ALONE, ATTESTED], ids=["no provider", "attested"])
def test_three_owners_need_no_trust_and_two_need_each_others(owners, way):
    assert readers(owners | way) == set()
    assert readers(only(owners, "east", "north") | way) == {("east", "north"), ("north", "east")}


def test_differential_privacy_hides_a_sum_of_two_but_no_activations(owners):
    two = only(owners, "east", "north") | {"privacy.dp": 8}
    assert readers(two | ALONE) == set()
    assert readers(two) == {("east", "provider"), ("north", "provider")}


def test_the_refusal_advises_both_ways_to_do_without_trust(job):
    with pytest.raises(InputError, match=r"(?s)model\.backbones: 0.*privacy\.attestation\.measurements") as refusal:
        consent.require(build(job | {"provider.address": "provider.example:7401"}), ["embedding", "head"])
    assert "max_recovered" not in str(refusal.value)


@pytest.mark.parametrize("value", [True, []])
def test_attestation_without_a_measurement_is_told_where_to_get_one(value):
    with pytest.raises(InputError, match="should list a measurement; splitfl attest HOST:PORT"):
        build({"privacy.attestation": value})


def test_the_plan_gives_the_bytes_of_a_sum(owners, tmp_path):
    job = owners | ALONE | {"model.hidden_size": 128}
    path = write_job(tmp_path / "job.yaml", job)
    plan = json.loads(command("plan", "-c", path, "--json"))
    sent = train(job, tmp_path / "run").lines("train")[0]["bytes"]
    assert plan["bytes_per_step"] == 0
    assert plan["bytes_per_sum"] == pytest.approx(
        sent["east-head>scheduler"] + sent["east-embedding>scheduler"], rel=0.1
    )


def test_an_owners_page_says_that_there_was_no_provider(owners, tmp_path):
    train(owners | ALONE | LARGE_SUMS, tmp_path)
    html = page.render([tmp_path], False, "east")
    assert "There was no provider" in html and "The other owners got only sums over all owners." in html
    assert "the provider can read" not in html.lower()


@pytest.mark.slow
def test_under_dp_the_audit_and_the_pages_tell_of_nothing_that_a_step_lacks(tmp_path, monkeypatch):
    fixed_noise(monkeypatch, 1)
    run = train(table_job(tmp_path, owners=OWNERS) | ALONE | {"train.steps": 1}, tmp_path / "run").path
    assert "privacy.dp bounds what they show" in command("audit", run, "--owner", "east")
    for folder, owner in ((run / "east-head", "east"), (run, None)):
        html = page.render([folder], False, owner)
        assert "held-out losses" in html and "records a second" in html
        assert not any(words in html for words in ("not finite", "Bytes sent", "Without privacy.dp", "rows is"))
