"""One command for each organisation."""

import json

import pytest

from tests.support.hub import on
from tests.support.jobs import Run, assert_same_run, train, write_job
from tests.support.processes import advance, child, until


@pytest.mark.slow
@pytest.mark.extended
def test_two_sites_train_a_chain_under_tls_and_each_restarts_its_own(job, shell, ports, tmp_path):
    settings = job | on("torch") | {"model.backbones": 2, "train.checkpoint_every": 5}
    write_job(shell.cwd / "job.yaml", settings | {"train.steps": 10**6, "privacy.trust": "provider"})
    addresses = ["--backbone", ports.take(), "--backbone", ports.take(), "--scheduler", ports.take()]
    shell.run("provision", "-c", "job.yaml", *addresses, "--embedding", ports.take())

    def start(site):
        return shell.start("launch", "--site", site, "-c", "job.yaml", "-c", f"kits/{site}.yaml", "--out", site)

    provider = start("provider")
    until(lambda: "backbone-2: ready, and waiting for: " in provider.output)
    owner, run = start("owner"), Run(shell.cwd / "owner")
    for launcher, name in ((provider, "backbone-2"), (owner, "head")):
        advance(run)
        child(launcher, name).kill()
        until(lambda launcher=launcher, name=name: f"The {name} was killed by signal 9" in launcher.output)
    advance(run)
    status = json.loads(shell.run("status", "provider", "--json"))
    assert (status["joined"], status["total_steps"]) == (["backbone-1", "backbone-2", "scheduler", "embedding"], 10**6)

    provider.popen.terminate()
    assert "Stopped at step" in owner.wait()
    for words in ("backbone-1: the scheduler has joined", "backbone-2: step 1/1000000", "The run was stopped at step"):
        assert words in provider.wait()
    assert sorted(path.name for path in (shell.cwd / "provider").iterdir()) == ["backbone-1", "backbone-2"]
    for name in ("backbone-1", "backbone-2"):
        (shell.cwd / "provider" / name).rename(run.path / name)
    settings["train.steps"] = run.committed[-1]
    assert_same_run(train(settings, run.path), train(settings, tmp_path / "simulated"))


def test_sites_whose_chains_differ_are_told_so_at_once(peers):
    chain = {
        "parties.backbone.address": None,
        "parties.backbone-1.address": peers.addresses["parties.backbone.address"],
    }
    peers.open("backbone-1", **chain, **{"model.backbones": 2})
    with pytest.raises(Exception, match=r"model\.backbones is 2 at the backbone-1 but 1 at the scheduler"):
        peers.open("scheduler").mailbox.await_links()
