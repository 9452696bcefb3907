"""Real jobs through the service."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import splitfl
from tests.support.hub import on
from tests.support.jobs import Run, assert_identical, train
from tests.support.owners import federation, only
from tests.support.processes import has_ended, until
from tests.support.scraping import scrape
from tests.support.service import Provider

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def lora(pretrained):
    return pretrained("gpt2") | on("torch") | {"lora.rank": 2, "data.tokenizer": "bytes", "train.checkpoint_every": 5}


def test_two_tenants_get_their_solo_results_through_the_kill_of_a_job_and_of_the_service(lora, tmp_path, ports, shell):
    provider = Provider(tmp_path, ports, models=[lora["model.pretrained"]])
    jobs = {tenant: lora | {"seed": seed, "train.steps": 60} for seed, tenant in enumerate(("acme", "globex"))}
    runs = {tenant: Run(tmp_path / tenant) for tenant in jobs}
    service = shell.start(*provider.arguments, "--metrics", metrics := ports.take())
    with ThreadPoolExecutor(2) as pool:
        owners = [pool.submit(provider.train, tenant, job, runs[tenant].path) for tenant, job in jobs.items()]
        until(lambda: all(len(run.losses) > 7 for run in runs.values()))
        workers = {
            tenant: one for one in service.popen.children() for tenant in jobs if f"/{tenant}/" in str(one.cmdline())
        }
        mapped = [
            {one.path for one in worker.memory_maps() if "shared-weights" in one.path} for worker in workers.values()
        ]
        assert mapped[0] == mapped[1] and len(mapped[0]) == 36
        assert scrape(metrics)["splitfl_provider_jobs running acme"] == 1
        workers["acme"].kill()
        reached = len(runs["globex"].losses)
        until(lambda: len(runs["globex"].losses) > reached + 5)
        orphans = service.popen.children()
        service.popen.kill()
        until(lambda: all(map(has_ended, orphans)))
        assert not any(owner.done() for owner in owners)
        shell.start(*provider.arguments)
        for owner in owners:
            owner.result(200)
    for tenant, job in jobs.items():
        solo = train(job, tmp_path / f"{tenant} alone")
        assert runs[tenant].losses == solo.losses and (runs[tenant].path / "recoveries.jsonl").exists()
        assert_identical(splitfl.Run(runs[tenant].path).weights(), splitfl.Run(solo.path).weights())


def test_an_owner_generates_through_the_provider_and_exports_only_what_its_manifest_names(lora, tmp_path, ports):
    with Provider(tmp_path, ports, models={"gpt2": lora["model.pretrained"]}).running() as provider:
        shutil.copytree(lora["model.pretrained"], tmp_path / "gpt2")
        job = lora | {
            "model.pretrained": str(tmp_path / "gpt2"),
            "model.backbones": 2,
            "parties.backbone-2.engine": "mindspore",
        }
        run, solo = (
            splitfl.Run(one.path)
            for one in (provider.train("acme", job, tmp_path / "run"), train(job, tmp_path / "solo"))
        )
        assert run.generate("AB", max_tokens=8) == solo.generate("AB", max_tokens=8)
        (weights,) = provider.out.glob("jobs/acme/job/backbone-2/step-00000006/weights.safetensors")
        sound = weights.read_bytes()
        weights.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
        with pytest.raises(splitfl.RunError, match="is not the one that this run committed"):
            run.export(tmp_path / "model")
        weights.write_bytes(sound)
        shutil.rmtree(tmp_path / "gpt2")
        assert_identical(run.weights(), solo.weights())
    assert run.evaluate() == solo.evaluate()


def test_owners_who_are_tenants_of_their_own_share_a_job_under_torchrun(tmp_path, ports):
    job = only(federation(tmp_path), "north", "south") | {"train.steps": 3}
    provider, shared = (
        Provider(tmp_path, ports, ("north", "south"), runner={"kind": "torchrun", "ranks": 2}),
        {"parties.scheduler.address": ports.take()},
    )
    with provider.running(), ThreadPoolExecutor(1) as pool:
        guest = pool.submit(provider.train, "south", job, tmp_path / "south", "north/clinics", ["south"], shared)
        run = provider.train("north", job, tmp_path / "north", "clinics", ["north", "coordinator"], shared)
        guest.result(60)
    assert run.losses == pytest.approx(train(job, tmp_path / "solo").losses, abs=1e-5)


def test_neither_a_copy_nor_a_reused_name_takes_a_runs_job(job, tmp_path, ports):
    settings = job | on("torch") | {"train.steps": 2, "train.keep_checkpoints": 1, "data.eval": None}
    with Provider(tmp_path, ports).running() as provider:
        run = provider.train("acme", settings, tmp_path / "run")
        with pytest.raises(splitfl.InputError, match="acme/job holds another run's checkpoints"):
            provider.train("acme", settings | {"model.backbones": 2}, tmp_path / "other")
        with pytest.raises(splitfl.InputError, match=r"was started with model\.backbones = 1"):
            provider.train("acme", settings | {"model.backbones": 2}, run.path)
        with pytest.raises(splitfl.InputError, match="belong to another copy"):
            provider.train("acme", settings | {"train.steps": 4}, shutil.copytree(run.path, tmp_path / "copy"))
        assert_identical(splitfl.Run(run.path).weights(), train(settings, tmp_path / "solo").weights())
