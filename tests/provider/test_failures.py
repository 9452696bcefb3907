"""What the service does when a job's backbone fails, and what the tenant is told."""

import errno
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from splitfl.core import hub
from splitfl.core.errors import InputError, PeerError, RunError
from splitfl.job.schema import Service
from splitfl.provider import admission, failures
from splitfl.transport.provider_client import ProviderClient
from splitfl.transport.wire import splitfl_pb2 as pb
from tests.support.hub import on
from tests.support.hub_server import serving_hub
from tests.support.jobs import train
from tests.support.own import own_job
from tests.support.processes import until
from tests.support.service import OUT_OF_MEMORY, Provider, state, submit


def fail(start, *errors):
    """As its backbones would, each with one of the errors."""
    for command, error in zip(start.task.commands, errors, strict=True):
        failures.write_report(Path(command[2]), error)
    start.ended = errors[0].status


def failure_of(tenant):
    until(lambda: tenant.jobs()[0].state == "failed")
    return tenant.jobs()[0].reason


def test_the_error_of_one_backbone_of_a_chain_ends_the_job_once_with_its_public_text(provider, started):
    tenant = submit(provider, settings={"model.backbones": 2})
    tenant.await_start()
    fail(started[0], PeerError("its peer has failed", 1), RunError("/private/place is full", public=OUT_OF_MEMORY))
    assert failure_of(tenant) == OUT_OF_MEMORY and len(started) == 1
    with pytest.raises(InputError, match=f"has failed: {OUT_OF_MEMORY}"):
        state(tenant)


def test_a_private_error_stays_with_the_provider_and_the_tenant_gets_a_next_step(provider, started):
    tenant = submit(provider)
    tenant.await_start()
    fail(started[0], InputError("cannot read /private/place"))
    reason = failure_of(tenant)
    assert "check the job with splitfl simulate" in reason and "give the provider the job's name" in reason
    assert "private" not in reason


@pytest.mark.parametrize("provider", [{"max_restarts": 1}], indirect=True)
def test_a_start_that_fails_does_not_show_the_providers_folders(provider, monkeypatch):
    def refuse(folder, _):
        raise InputError(f"cannot write {folder}: Permission denied")

    monkeypatch.setattr("splitfl.provider.worker.write_private", refuse)
    state(tenant := submit(provider))
    assert "could not be started" in failure_of(tenant) and str(provider.out) not in failure_of(tenant)


@pytest.mark.parametrize("provider", [{"max_restarts": 1}], indirect=True)
def test_a_hub_outage_costs_no_restart(provider, started, monkeypatch):
    tenant = submit(provider)
    for number, pause in enumerate((0.0, 0.0, 600.0)):
        until(lambda number=number: state(tenant) and started[number:])
        monkeypatch.setattr("splitfl.provider.dispatcher._RETRY_SECONDS", pause)
        fail(started[number], hub.Outage("hub.private does not answer"))
    until(lambda: state(tenant).reason == failures.HUB_OUTAGE)
    assert state(tenant).state == "waiting"


@pytest.mark.parametrize("provider", [{"idle_seconds": 0.5}], indirect=True)
def test_a_job_that_nobody_wants_is_not_tried_for_as_long_as_the_hub_is_out(provider, started, monkeypatch):
    monkeypatch.setattr("splitfl.provider.dispatcher._RETRY_SECONDS", 0.0)
    tenant = submit(provider)
    tenant.await_start()

    def is_idle():
        if started[-1].ended is None and started[-1].task.folder.exists():
            fail(started[-1], hub.Outage("hub.private does not answer"))
        return tenant.jobs()[0].state == "idle"

    assert until(is_idle, 20)


def test_a_hub_outage_at_submission_does_not_name_the_providers_hub(provider, monkeypatch):
    def admit(*_):
        raise hub.Outage("hub.private does not answer")

    monkeypatch.setattr("splitfl.provider.admission.admit", admit)
    provider.client("acme").jobs()
    with pytest.raises(RunError, match=f"^cannot ask the provider: {failures.HUB_OUTAGE}$"):
        ProviderClient(Service(**provider.settings("acme", "one")))._ask("Submit", pb.Submission(job="one"), pb.Job)


def test_a_full_cache_is_no_hub_outage(monkeypatch):
    def download(*_, local_files_only=False, **__):
        raise FileNotFoundError if local_files_only else OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(RunError, match="cannot write org/model into the hub's cache: No space") as raised:
        hub.folder("org/model", ["*"], "model.pretrained")
    assert not isinstance(raised.value, hub.Outage)


@pytest.mark.slow
@pytest.mark.parametrize(
    "runner",
    [{}, pytest.param({"kind": "torchrun", "ranks": 2}, marks=pytest.mark.extended)],
    ids=["local", "torchrun"],
)
def test_a_full_gpu_ends_a_real_job_once_and_reaches_the_tenant(tmp_path, ports, runner):
    job = own_job(tmp_path, on("torch")) | {"model.family": "tests.support.service:out_of_memory"}
    with Provider(tmp_path, ports, runner=runner, code={job["model.family"]: "1GiB"}).running() as provider:
        with pytest.raises(PeerError, match=f"^{OUT_OF_MEMORY}$"):
            provider.train("acme", job, tmp_path / "run")
        assert failure_of(provider.client("acme")) == OUT_OF_MEMORY
    assert (provider.out / "jobs/acme/job/output.log").read_text().count("/private/place is full") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "runner",
    [{}, pytest.param({"kind": "torchrun", "ranks": 2}, marks=pytest.mark.extended)],
    ids=["local", "torchrun"],
)
def test_a_real_job_waits_out_a_hub_outage_that_begins_after_its_admission(
    pretrained, tmp_path, ports, monkeypatch, runner
):
    job = pretrained("gpt2") | on("torch") | {"data.tokenizer": "bytes"}
    folder = Path(job["model.pretrained"])
    provider = Provider(tmp_path, ports, models=[f"org/{folder.name}"], runner=runner, max_restarts=1)
    log, admit = provider.out / "jobs/acme/job/output.log", admission.admit
    with serving_hub(folder) as server, ThreadPoolExecutor(1) as pool, provider.running():

        def admit_before_the_outage(*arguments):
            admitted = admit(*arguments)
            server.is_down = True
            return admitted

        monkeypatch.setattr(admission, "admit", admit_before_the_outage)
        monkeypatch.setattr("splitfl.provider.dispatcher._RETRY_SECONDS", 0.0)
        for key, value in {"ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "cache")}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{key}", value)
            monkeypatch.setenv(f"HF_{key.removeprefix('HF_')}", value)
        template = f"{server.url}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        owner = pool.submit(provider.train, "acme", job, tmp_path / "run")
        until(lambda: owner.done() or (log.exists() and log.read_text().count("the hub cannot be reached") > 1))
        server.is_down = False
        run = owner.result(120)
    assert run.losses == pytest.approx(train(job, tmp_path / "solo").losses, abs=1e-5)


@pytest.mark.slow
def test_an_owner_is_not_sent_to_an_output_that_only_the_provider_sees(tmp_path, ports):
    job = own_job(tmp_path, on("torch")) | {"parties.backbone.engine": "mindspore"}
    with (
        Provider(tmp_path, ports, code={job["model.family"]: "1GiB"}).running() as provider,
        pytest.raises(PeerError, match="the backbone failed at the provider; check the job with splitfl simulate"),
    ):
        provider.train("acme", job, tmp_path / "run")
