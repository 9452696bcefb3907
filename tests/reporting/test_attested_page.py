"""What the report says of a job with `privacy.attestation`."""

import html
import shutil

import pytest

from splitfl.core.control import Control
from splitfl.job.load import build
from splitfl.launch import training
from splitfl.reporting import page
from splitfl.transport import protection
from tests.support.attested import AttestedProvider
from tests.support.confidential import Machine, Root
from tests.support.hub import on
from tests.support.jobs import train
from tests.support.processes import Ports

pytestmark = pytest.mark.slow

SAFE = "No other site was sent the text"
DOUBTFUL = "Unless its proof was genuine, the provider could read the text."


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return Machine(Root.create(tmp_path_factory.mktemp("root")))


@pytest.fixture(scope="module")
def trained(machine, job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("attested")
    with Ports() as ports, pytest.MonkeyPatch.context() as patch:
        provider = AttestedProvider(machine, folder, ports)
        config = build(job, on("torch"), provider.job, {"train.steps": 1, "provider": provider.settings("acme")})
        with provider.running(patch):
            training.simulate(config, folder / "run", Control())
    return folder / "run"


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def text_of(run):
    return html.unescape(page.render([run], False, None))


def test_a_proof_under_a_vendors_root_clears_the_provider(run, machine):
    (record,) = (run / protection.ATTESTATIONS).iterdir()
    record.write_text(record.read_text().replace('"vendor_root": false', '"vendor_root": true'))
    text = text_of(run)
    assert "The provider proved that it ran the listed software" in text and SAFE in text
    assert f"the measurement {machine.measurement} on AMD SEV-SNP." in text
    assert "a key that its confidential machine had proved to hold" in text


def test_a_proof_under_the_jobs_own_root_does_not(run):
    text = text_of(run)
    assert "rests on a root that this job named" in text and "remove privacy.attestation.root" in text
    assert DOUBTFUL in text and SAFE not in text


def test_a_run_without_a_record_of_the_proof_does_not(run):
    shutil.rmtree(run / protection.ATTESTATIONS)
    text = text_of(run)
    assert "Assume that it can read the text." in text
    assert DOUBTFUL in text and SAFE not in text


def test_a_simulation_claims_neither_a_proof_nor_a_leak(machine, job, tmp_path):
    train(job | on("torch") | {"privacy.attestation": machine.settings(), "train.steps": 1}, tmp_path)
    text = text_of(tmp_path)
    assert "The provider was simulated on this machine" in text
    assert "Assume that it can read" not in text and "encrypted under this job's key" not in text
