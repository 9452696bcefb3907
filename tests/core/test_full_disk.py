"""Whichever write finds the disk full, the command says so, and gives its usual result once there is room."""

import itertools
import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

import splitfl
from splitfl.core.control import Control
from splitfl.core.errors import RunError, full_disk_as_error
from splitfl.privacy.masking import TABLE
from splitfl.runs.checkpoints import manifest
from splitfl.runs.checkpoints.mirror import ManifestMirror
from splitfl.transport.authority import Authority
from tests.support.columns import by_columns
from tests.support.commands import command
from tests.support.full_disk import FullDisk
from tests.support.hub import on
from tests.support.jobs import Run, assert_same_run, snapshot, train, write_job
from tests.support.processes import until


@pytest.fixture(autouse=True)
def quick_failures(monkeypatch):
    monkeypatch.setattr("splitfl.launch.threads._LINGER_SECONDS", 0.0)
    monkeypatch.setattr("splitfl.cli.training.stoppable", Control)


def each_failure(start, tmp_path, monkeypatch, act):
    """Yields a copy of `start` in which `act` went well, and then one for each place at which it can fail to write.

    There it has failed, and has been done again with room.
    """
    folders = (shutil.copytree(start, tmp_path / str(number)) for number in itertools.count())
    monkeypatch.chdir(folder := next(folders))
    with FullDisk(folder, lambda *_: False).mounted() as roomy:
        act()
    yield folder
    refused = 0
    for place in dict.fromkeys(roomy.places):
        monkeypatch.chdir(folder := next(folders))
        with FullDisk(folder, lambda _, here, place=place: here == place).mounted():
            try:
                with full_disk_as_error():  # As in the entry point, which `command` leaves out.
                    act()
                continue  # What it could not write was only a cache, or timing took it another way.
            except RunError as error:
                assert "No space left on device" in str(error), place
                refused += 1
        assert not [path for path in folder.rglob("*draft*") if path.is_file()], place
        act()
        yield folder
    assert refused


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train(by_columns(folder) | {"train.steps": 2, "train.checkpoint_every": 1}, folder / "run")
    command("export", folder / "run", folder / "earlier", "--step", "1")
    command("request", "provider", "--kits", folder / "requests")
    return folder


@pytest.mark.parametrize(
    "arguments",
    [
        ("report", "run"),
        ("export", "run", "model"),
        ("export", "run", "earlier"),
        pytest.param(("audit", "run"), marks=pytest.mark.slow),
        pytest.param(
            ("predict", "run", "--data", "bank=bank.csv", "--data", "insurer=insurer.csv", "--to", "new/out.csv"),
            marks=pytest.mark.slow,
        ),
    ],
    ids=" ".join,
)
def test_a_result_is_the_same_after_a_full_disk(arguments, trained, tmp_path, monkeypatch):
    found = [
        {path: data for path, data in snapshot(Path()).items() if "cache" not in path.parts}
        for _ in each_failure(trained, tmp_path, monkeypatch, lambda: command(*arguments))
    ]
    assert all(files == found[0] for files in found)


@pytest.mark.parametrize(
    "arguments",
    [
        ("provision",),
        ("request", "owner"),
        ("sign", "requests/provider.csr"),
        ("provider", "sign", "tenant/acme.csr"),
    ],
    ids=" ".join,
)
def test_kits_are_whole_after_a_full_disk(arguments, tmp_path, monkeypatch):
    command("request", "provider", "--kits", tmp_path / "start" / "requests")
    command("request", "acme", "--kits", tmp_path / "start" / "tenant")
    found = []
    for folder in each_failure(tmp_path / "start", tmp_path, monkeypatch, lambda: command(*arguments)):
        files = snapshot(Path())
        assert all(data.endswith(b"-----\n") for path, data in files.items() if path.suffix != ".yaml")
        found.append({path: path.suffix == ".yaml" and data for path, data in files.items()})
        for authority in folder.rglob("ca"):
            Authority.read(authority)
    assert all(files == found[0] for files in found)


def masked_text(folder):
    (folder / "terms.txt").write_text("Ines Okoro")
    (folder / "notes.txt").write_text("Ines Okoro has card 4111111111111111, and mails ines@example.org.\n" * 3)
    (folder / "run" / "head" / TABLE).parent.mkdir(parents=True)
    (folder / "run" / "head" / TABLE).write_text(json.dumps({"format_version": 1, "secret": "5e" * 32}) + "\n")
    job = on("torch") | {"data.train": str(folder / "notes.txt"), "privacy.mask.terms": str(folder / "terms.txt")}
    job |= {"privacy.mask.model": None}
    return job | {"model.num_layers": 2, "model.hidden_size": 16, "data.seq_length": 16, "train.batch_size": 2}


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("make_job", [masked_text, by_columns])
def test_a_run_is_the_same_after_a_full_disk(make_job, tmp_path, monkeypatch):
    (start := tmp_path / "start").mkdir()
    write_job(start / "job.yaml", make_job(start) | {"train.steps": 2, "train.checkpoint_every": 1})
    arguments = "simulate", "-c", "job.yaml", "--out", "run", "--trace"
    whole, *mended = each_failure(start, tmp_path, monkeypatch, lambda: command(*arguments))
    for folder in mended:
        assert_same_run(Run(folder / "run"), Run(whole / "run"))
        assert splitfl.Run(folder / "run").weights()


def test_a_download_that_finds_no_room_is_not_taken_for_an_outage(tmp_path, monkeypatch):
    """The copy in the cache is out of date, and must not be trained on."""
    (start := tmp_path / "start").mkdir()
    (source := tmp_path / "notes.txt").write_text("old text\n" * 20)
    write_job(start / "job.yaml", {"data.train": f"file://{source}", "data.seq_length": 16})
    command("data", "-c", start / "job.yaml", "--out", start / "run")
    source.write_text("the new text\n" * 20)

    def show():
        assert "new text" in command("data", "-c", "job.yaml", "--out", "run")

    assert len(list(each_failure(start, tmp_path, monkeypatch, show))) > 1


def test_a_mirror_on_a_full_disk_keeps_the_run_that_it_had(job, tmp_path):
    settings = job | on("torch") | {"mirror": f"file://{tmp_path}/mirror", "train.steps": 1}
    train(settings, tmp_path / "run")
    before = snapshot(tmp_path / "mirror")
    disk = FullDisk(tmp_path / "mirror", lambda _, place: place[0] == "write")
    with disk.mounted(), closing(ManifestMirror(settings["mirror"], tmp_path / "run", ["metrics.jsonl"], 1)) as mirror:
        mirror.update(manifest.read(tmp_path / "run"), 1)
        until(lambda: disk.is_cut, 20)
    assert snapshot(tmp_path / "mirror") == before
