"""A process of the last release, which speaks another version of the protocol, is refused at once."""

import pytest

from tests.support.hub import on
from tests.support.jobs import write_job
from tests.support.releases import check_out

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return {"env": check_out(tmp_path_factory.mktemp("old"), "0570638")["env"]}


@pytest.fixture
def path(job, ports, tmp_path):
    return write_job(tmp_path / "job.yaml", job | on("torch") | ports.addresses())


@pytest.mark.parametrize("is_old", ["caller", "listener"])
def test_a_link_is_refused_with_both_versions(shell, old, path, is_old):
    shell.start_role("backbone", "-c", path, **(old if is_old == "listener" else {}))
    output = shell.start_role("scheduler", "-c", path, **(old if is_old == "caller" else {})).wait(status=2)
    assert "speaks protocol version 1" in output and "version 2; install the same release" in output


@pytest.mark.parametrize("is_old", ["tenant", "service"])
def test_a_job_is_refused_with_both_versions_before_it_is_taken(shell, old, path, ports, tmp_path, is_old):
    address, out = ports.take(), tmp_path / "provider"
    shell.start("provider", "--listen", address, "--out", out, **(old if is_old == "service" else {}))
    output = shell.start("launch", "-c", path, "--provider", address, **(old if is_old == "tenant" else {})).wait(2)
    assert "speaks protocol version 1" in output and "version 2; install the same release" in output
    assert not (out / "jobs").exists()
