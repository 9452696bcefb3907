"""Corpora and checkpoints in an S3 server on loopback."""

import shutil
from pathlib import Path

import pytest

from splitfl.core.errors import InputError, RunError
from splitfl.launch.training import Options
from splitfl.runs.checkpoints.mirror import StoreMirror
from splitfl.runs.checkpoints.store import Store
from splitfl.runtime.scheduler.extension import SchedulerExtension
from tests.support.hub import on
from tests.support.jobs import PARTIES, Run, assert_same_run, train
from tests.support.processes import until


@pytest.fixture(scope="module")
def settings(job):
    every = {"train.steps": 8, "train.checkpoint_every": 2, "train.eval_every": 4, "train.keep_checkpoints": 1}
    return job | on("torch") | every | {"model.dropout": 0.1, "train.frozen": "embedding"}


@pytest.fixture(scope="module")
def plain(settings, tmp_path_factory):
    return train(settings, tmp_path_factory.mktemp("plain"))


@pytest.mark.slow
def test_a_run_reads_its_corpus_from_the_store_and_resumes_from_it_on_a_wiped_disk(settings, plain, bucket, tmp_path):
    store, url = bucket
    store.put_file(settings["data.train"], f"{url}/corpus/a.npy")
    store.put_file(settings["data.eval"], f"{url}/held-out/b.npy")
    remote = settings | {"mirror": f"{url}/run", "data.train": f"{url}/corpus/*.npy", "data.eval": f"{url}/held-out"}
    before = train(remote | {"train.steps": 4}, tmp_path / "run").column("seconds")
    shutil.rmtree(tmp_path / "run")
    run = train(remote, tmp_path / "run")
    assert run.column("seconds")[:4] == before, "those steps were not run again"
    assert_same_run(run, plain)
    kept = [f"step-{step:08d}" for step in run.committed]
    assert until(lambda: [Path(path).name for path in store.glob(f"{url}/run/head/step-*")] == kept)


@pytest.mark.slow
def test_a_store_that_is_down_costs_no_step_and_catches_up(settings, plain, bucket, server, tmp_path, caplog):
    store, url = bucket

    class Outage(SchedulerExtension):
        def before_step(self, manager, step, command):
            server.down = True

        def after_training(self, manager, regroups):
            until(lambda: "Cannot write to the mirror" in caplog.text)
            server.down = False
            until(lambda: all(store.exists(f"{url}/{role}/step-00000008/state.json") for role in PARTIES))

    assert_same_run(train(settings | {"mirror": url}, tmp_path, options=Options(extensions=[Outage()])), plain)
    assert server.refused and store.exists(f"{url}/manifest.json")


def test_a_mirror_on_a_file_system_keeps_the_secret_private(settings, tmp_path):
    train(settings | {"mirror": str(tmp_path / "copy"), "privacy.secret_init": True}, tmp_path / "run")
    assert (tmp_path / "copy" / "head" / "secret").stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
@pytest.mark.extended
def test_the_store_always_holds_one_whole_checkpoint_though_a_party_lags(
    settings, plain, bucket, tmp_path, monkeypatch
):
    remote, copy = settings | {"mirror": bucket[1]}, StoreMirror._copy
    train(remote | {"train.steps": 4}, tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(
            StoreMirror,
            "_copy",
            lambda self, keep, run: copy(self, keep - {6, 8} if "head" in self._url else keep, run),
        )
        train(remote | {"timeouts.wait": 3}, tmp_path / "run")
    assert_same_run(train(remote, tmp_path / "elsewhere"), plain)


@pytest.mark.slow
def test_a_run_neither_starts_afresh_while_the_store_is_down_nor_overwrites_another(settings, bucket, server, tmp_path):
    remote = settings | {"mirror": bucket[1], "train.steps": 2}
    train(remote, tmp_path / "first")
    train(remote | {"mirror": None}, tmp_path / "other")
    with pytest.raises(InputError, match="holds another run"):
        train(remote, tmp_path / "other")
    server.down = True
    with pytest.raises(RunError, match="cannot read the mirror"):
        train(remote | {"timeouts.wait": 1}, tmp_path / "wiped")
    assert Run(tmp_path / "wiped").committed == []


def test_a_corpus_that_is_not_there_is_named(settings, bucket, tmp_path):
    with pytest.raises(InputError, match="no data file matches s3://"):
        train(settings | {"data.train": f"{bucket[1]}/absent.txt"}, tmp_path)


def test_credentials_for_one_prefix_are_enough(settings, bucket, server, tmp_path):
    (store, url), prefix = bucket, "team/run"

    def is_outside(request):
        _bucket, _, key = request.path.strip("/").partition("/")
        return not (key or request.args.get("prefix", "")).startswith(f"{prefix}/")

    server.forbids = is_outside
    train(settings | {"mirror": f"{url}/{prefix}", "train.steps": 2}, tmp_path)
    assert not server.refused and store.exists(f"{url}/{prefix}/head/step-00000002/state.json")


@pytest.mark.parametrize(("methods", "message"), [(("GET", "HEAD"), "cannot read"), (("PUT",), "cannot write to")])
def test_a_mirror_that_refuses_ends_the_run_with_the_cause(settings, bucket, server, tmp_path, methods, message):
    server.forbids = lambda request: request.method in methods
    with pytest.raises(InputError, match=f"{message} the mirror .*(Forbidden|Denied).*credentials"):
        train(settings | {"mirror": bucket[1], "train.steps": 2}, tmp_path)
    assert Run(tmp_path).committed[-1:] == [2] * ("PUT" in methods)


def test_a_checkpoint_counts_as_mirrored_only_while_all_its_files_are(plain, tmp_path):
    folder, copy = shutil.copytree(plain.path / "head", tmp_path / "head"), tmp_path / "copy"
    mirror, run_id = StoreMirror(str(copy), Store(folder), (), 1), Store(folder).progress(8).run_id
    mirror._copy({8, 9}, run_id)
    assert mirror.copied == {8}
    (weights := copy / "head/step-00000008/weights.safetensors").unlink()
    mirror._copy({8}, run_id)
    assert weights.read_bytes() == (folder / "step-00000008" / weights.name).read_bytes()
    shutil.rmtree(folder / "step-00000008")
    mirror._copy({8}, run_id)
    assert mirror.copied == set()


def test_a_checkpoint_that_is_released_during_its_upload_is_no_refusal(plain, tmp_path, monkeypatch):
    folder, put = shutil.copytree(plain.path / "head", tmp_path / "head"), StoreMirror._put
    mirror, run_id = StoreMirror(str(tmp_path / "copy"), Store(folder), (), 1), Store(folder).progress(8).run_id

    def release_first(self, path):
        if path.parent.name == "step-00000008":
            shutil.rmtree(path.parent)
        put(self, path)

    monkeypatch.setattr(StoreMirror, "_put", release_first)
    mirror._copy({8}, run_id)
    assert mirror.copied == set() and not (folder / "step-00000008").exists()
