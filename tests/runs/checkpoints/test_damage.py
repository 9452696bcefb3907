"""Checkpoints that are missing, corrupt or cannot be written."""

import errno
import shutil

import pytest

import splitfl
from splitfl.core import files
from splitfl.core.errors import InputError, RunError
from splitfl.runs.checkpoints import store
from tests.support.jobs import PARTIES, Run, assert_same_run, snapshot, train


@pytest.fixture(scope="module")
def settings(job):
    return job | {"train.checkpoint_every": 2, "train.steps": 8, "data.eval": None}


@pytest.fixture(scope="module")
def whole(settings, tmp_path_factory):
    return train(settings, tmp_path_factory.mktemp("whole"))


@pytest.fixture
def run(settings, tmp_path):
    run = train(settings | {"train.steps": 6}, tmp_path / "run")
    assert run.committed == [2, 4, 6]
    return run


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "missing": shutil.rmtree,
    "flipped weight": lambda folder: flip_a_bit(folder / "weights.safetensors"),
    "no moments": lambda folder: (folder / "optimizer.safetensors").unlink(),
    "empty index": lambda folder: (folder / "state.json").write_text(""),
}


@pytest.mark.parametrize(("role", "damage"), list(zip([*PARTIES, "backbone"], DAMAGE, strict=True)))
def test_all_fall_back_from_a_damaged_checkpoint_and_say_so(settings, whole, run, caplog, role, damage):
    DAMAGE[damage](run.checkpoint(role))
    assert_same_run(train(settings, run.path), whole)
    assert f"The {role} has no sound checkpoint of step 6. All fall back to step 4." in caplog.text


@pytest.mark.parametrize("meanwhile", [4, 5])
def test_a_file_that_was_briefly_away_costs_no_party_its_checkpoint(settings, whole, run, tmp_path, caplog, meanwhile):
    weights, timed = run.checkpoint("backbone") / "weights.safetensors", run.column("seconds")
    weights.rename(tmp_path / "away")
    train(settings | {"train.steps": meanwhile}, run.path)
    assert run.column("step")[-1] == meanwhile and all(run.checkpoint(role, 6).exists() for role in PARTIES)
    assert splitfl.Run(run.path).evaluate(settings["data.train"])["step"] == meanwhile
    (tmp_path / "away").rename(weights)
    assert_same_run(train(settings, run.path), whole)
    assert run.column("seconds")[5] == timed[5], "step 6 was not run again"


@pytest.mark.parametrize("role", PARTIES)
def test_a_party_that_has_lost_everything_is_refused_and_can_be_restored(settings, whole, run, tmp_path, role):
    shutil.move(run.path / role, tmp_path / "backup")
    before = snapshot(run.path)
    with pytest.raises(RunError, match=f"the {role} has lost its checkpoints"):
        train(settings, run.path)
    assert snapshot(run.path) == before
    shutil.copytree(tmp_path / "backup", run.path / role, dirs_exist_ok=True)
    assert_same_run(train(settings, run.path), whole)


def test_a_mirror_never_takes_a_damaged_checkpoint_for_whole(settings, run, tmp_path):
    (run.checkpoint("backbone") / "weights.safetensors").unlink()
    train(settings | {"mirror": str(tmp_path / "mirror"), "train.steps": 6}, run.path)
    assert_same_run(Run(tmp_path / "mirror"), run)


def test_a_scheduler_that_has_lost_its_manifest_deletes_nothing(settings, run):
    (run.path / "manifest.json").unlink()
    before = snapshot(run.path)
    with pytest.raises(InputError, match="or that file is lost"):
        train(settings, run.path)
    assert snapshot(run.path) == before


def test_another_runs_checkpoints_are_refused(settings, whole, run):
    shutil.rmtree(run.path / "backbone")
    shutil.copytree(whole.path / "backbone", run.path / "backbone")
    with pytest.raises(InputError, match=r"the backbone holds checkpoints that .* another run's"):
        train(settings, run.path)


@pytest.mark.parametrize("target", ["backbone/.draft/optimizer.safetensors", "head/.draft/.state.json", ".manifest"])
def test_a_full_disk_loses_no_committed_checkpoint(settings, whole, tmp_path, monkeypatch, target):
    sync = files.sync

    def sync_on_a_full_disk(path):
        if str(path).startswith(str(tmp_path / target)) and Run(tmp_path).column("step")[-1:] == [6]:
            path.write_bytes(path.read_bytes()[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(path)

    with monkeypatch.context() as patch:
        patch.setattr(store.files, "sync", sync_on_a_full_disk)
        with pytest.raises(RunError, match="No space left on device"):
            train(settings | {"train.keep_checkpoints": 1}, tmp_path)
    assert Run(tmp_path).committed == [4]
    assert_same_run(train(settings, tmp_path), whole)


def test_two_runs_cannot_use_one_folder(settings, tmp_path):
    with files.claim(tmp_path / "head"), pytest.raises(InputError, match="in use by another splitfl process"):
        train(settings, tmp_path)
