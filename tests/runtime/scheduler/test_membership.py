"""Owners that are absent, come back, leave, or are added."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import splitfl
from splitfl.core.control import Control
from splitfl.core.errors import RunError
from splitfl.job.load import build
from splitfl.job.topology import topology_of
from splitfl.launch.threads import Threads
from splitfl.launch.training import Options, main_of
from splitfl.runtime.scheduler.extension import SchedulerExtension
from splitfl.transport.memory import MemoryNetwork
from tests.support.faults import Fault, Killed
from tests.support.jobs import Run, assert_close, assert_identical, train
from tests.support.owners import OWNERS, batches, federation, model_of, only
from tests.support.processes import until
from tests.support.unsplit import Unsplit


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return federation(tmp_path_factory.mktemp("owners")) | {"federation.min_owners": 2, "timeouts.liveness": 1}


class Sites:
    """Starts each site by itself, in memory."""

    def __init__(self, settings, run):
        self.config, self.run, self.network = build(settings), run, MemoryNetwork()
        self.pool, self.controls, self.futures = ThreadPoolExecutor(16), {}, []
        self.hook = BeforeStep()

    def start(self, *sites):
        for name in (name for site in sites for name in topology_of(self.config).at_site(site)):
            self.controls[name] = control = Control()
            mains = {name: main_of(name, self.config, self.run, control, Options(extensions=[self.hook]))}
            self.futures.append(self.pool.submit(Threads(self.config, control, self.network).run, mains, self.run))
        return self

    def wait(self):
        for future in self.futures:
            future.result(120)
        return Run(self.run)


class BeforeStep(SchedulerExtension):
    """By step. Each action runs once, on the scheduler's thread, and is given its manager."""

    def __init__(self):
        self.actions = {}

    def before_step(self, manager, step, command):
        if step in self.actions:
            self.actions.pop(step)(manager)


def arrive(sites, owner):
    return lambda manager: (sites.start(owner), until(manager.change))


def assert_pooled(run, settings, first, numbers=None):
    """Each step is the plain model's on the rows of those that took part. `numbers` are the steps' batches."""
    numbers, pooled = numbers or run.column("step"), Unsplit(first)
    own = {owner: batches(settings, owner, max(numbers)) for owner in OWNERS}
    together = [
        [row for owner in present for row in own[owner][number - 1]]
        for number, present in zip(numbers, run.column("owners"), strict=True)
    ]
    assert run.losses == pytest.approx(pooled.train(together, lr=3e-3, warmup=2, decay_steps=30)[0], abs=1e-5)
    for owner in run.column("owners")[-1]:
        assert_close(model_of(run, owner), pooled.weights())


@pytest.fixture(scope="module")
def first(settings, tmp_path_factory):
    return model_of(train(settings | {"train.steps": 0}, tmp_path_factory.mktemp("first")), "east")


def took_part(run):
    return ["".join(owner[0] for owner in owners) for owners in run.column("owners")]


def test_an_owner_comes_late_another_leaves_and_comes_back(settings, first, tmp_path):
    sites = Sites(settings | {"train.steps": 8, "train.keep_checkpoints": 1}, tmp_path)

    def return_of_north(manager):
        until(lambda: sum(future.done() for future in sites.futures) == 2)
        arrive(sites, "north")(manager)

    sites.hook.actions = {
        2: arrive(sites, "east"),
        4: lambda _: sites.controls["north-head"].stop.set(),
        6: return_of_north,
    }
    run = sites.start("provider", "coordinator", "north", "south").wait()
    assert took_part(run) == ["ns", "ns", "ens", "ens", "es", "es", "ens", "ens"]
    assert_pooled(run, settings, first)
    for kind in ("weights", "optimizer"):
        assert_identical(run.tensors(kind, roles=["north-head"]), run.tensors(kind, roles=["east-head"]))


def test_the_others_go_on_from_the_last_checkpoint_when_an_owner_dies_for_good(settings, first, tmp_path, monkeypatch):
    fault = Fault(monkeypatch, "east-head", ("east-head", "backbone", "gradients", 4, 1))
    sites = Sites(settings | {"train.checkpoint_every": 2}, tmp_path).start("provider", "coordinator", *OWNERS)
    with pytest.raises(Killed):
        dict(zip(sites.controls, sites.futures, strict=True))["east-head"].result(120)
    monkeypatch.undo()
    fault._doomed.clear()
    sites.futures = [future for name, future in zip(sites.controls, sites.futures, strict=True) if name != "east-head"]
    run = sites.wait()
    assert took_part(run) == ["ens", "ens", "ns", "ns", "ns", "ns"]
    # The batches 3 and 4 were begun with east. Summed again without it, they would give its share away.
    assert_pooled(run, settings, first, [1, 2, 5, 6, 7, 8])
    with pytest.raises(splitfl.InputError, match="east has no part in the checkpoint of step 6"):
        splitfl.Run(tmp_path, "east").weights()
    assert_identical(model_of(train(settings, tmp_path), "east"), model_of(run, "north"))


def test_an_owner_is_added_when_a_run_is_continued(settings, first, tmp_path):
    settings = settings | {"federation.min_owners": None}
    train(only(settings, "north", "south") | {"train.steps": 3}, tmp_path)
    run = train(settings, tmp_path)
    assert took_part(run) == ["ns"] * 3 + ["ens"] * 3
    assert_pooled(run, settings, first)
    with pytest.raises(splitfl.InputError, match="this run was started with owners"):
        train(only(settings) | {"data.train": settings["owners.east.train"]}, tmp_path)


def test_with_averaged_ends_a_newcomer_gets_the_mean_and_no_owners_own(settings, tmp_path):
    settings = settings | {"federation.ends": "averaged", "train.steps": 3}
    before = train(only(settings, "north", "south"), tmp_path)
    north, south = (model_of(before, owner) for owner in ("north", "south"))
    run = train(settings, tmp_path)
    assert_close(model_of(run, "east"), {name: (9 * north[name] + 13 * south[name]) / 22 for name in north}, 1e-6)
    assert_identical(model_of(run, "north"), north)
    assert not np.allclose(north["word_embedding.weight"], south["word_embedding.weight"])


@pytest.mark.slow
def test_with_private_ends_an_absent_owner_keeps_its_own_and_goes_on_from_them(settings, tmp_path):
    settings = settings | {"federation.ends": "private", "train.keep_checkpoints": 1, "train.checkpoint_every": 1}
    ends = ["east-embedding", "east-head"]
    left = train(settings | {"train.steps": 3}, tmp_path).weights(roles=ends)
    Sites(settings, tmp_path).start("provider", "coordinator", "north", "south").wait()
    while_absent = splitfl.Run(tmp_path, "east").weights()
    assert_identical({name: while_absent[name] for name in left}, left)
    assert np.isfinite(splitfl.Run(tmp_path, "east").evaluate()["loss"])
    assert_identical(train(settings, tmp_path).weights(roles=ends), left)
    assert took_part(train(settings | {"train.steps": 7}, tmp_path)) == ["ens"] * 3 + ["ns"] * 3 + ["ens"]


def test_too_few_owners_are_waited_for_and_named(settings, tmp_path):
    sites = Sites(settings | {"timeouts.wait": 3}, tmp_path).start("coordinator", "provider", "east")
    with pytest.raises(
        RunError, match=r"waited 3 s for 2 owners \(federation\.min_owners\), and north, south did not come"
    ):
        sites.futures[0].result(60)
    sites.pool.shutdown()


def test_an_owner_that_fails_does_not_end_the_run_for_the_others(settings, tmp_path):
    sites = Sites(settings | {"owners.east.train": "absent.npy"}, tmp_path).start(
        "provider", "coordinator", "north", "south"
    )
    others, sites.futures = sites.futures, []
    assert all("owners.east.train" in str(future.exception(60)) for future in sites.start("east").futures)
    sites.futures = others
    assert took_part(sites.wait()) == ["ns"] * 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "reason"),
    [({"parties.head.seed": 5}, "differ on their first weights"), ({"optimizer.lr": 1}, "optimizer.lr is")],
)
def test_a_latecomer_that_does_not_fit_is_turned_away_alone(settings, tmp_path, change, reason):
    sites, late = Sites(settings, tmp_path), Sites(settings | change, tmp_path)
    late.network = sites.network
    sites.hook.actions = {2: arrive(late, "east")}
    assert took_part(sites.start("provider", "coordinator", "north", "south").wait()) == ["ns"] * 6
    assert all(reason in str(future.exception(60)) for future in late.futures)


def test_an_owner_that_has_lost_its_folder_gets_the_shared_ends_from_the_others(settings, first, tmp_path):
    train(settings | {"train.steps": 3}, tmp_path)
    shutil.rmtree(tmp_path / "east-head")
    assert_pooled(train(settings, tmp_path), settings, first)


@pytest.mark.slow
def test_an_owner_that_returns_forgets_the_steps_that_were_rolled_back(settings, tmp_path):
    train(settings | {"train.steps": 2}, tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "lost")
    train(settings | {"train.steps": 3}, tmp_path / "lost")
    shutil.copy(tmp_path / "lost/east-head/metrics.jsonl", tmp_path / "run/east-head")
    train(only(settings, "north", "south") | {"train.steps": 4}, tmp_path / "run")
    train(settings, tmp_path / "run")
    assert Run(tmp_path / "run/east-head").column("step") == [1, 2, 5, 6]
