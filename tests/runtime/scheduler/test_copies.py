"""Copies and old backups of any site's folder. None of them costs the run a checkpoint or a step unasked."""

import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from splitfl.core.control import Control
from splitfl.core.errors import InputError, SplitflError
from splitfl.job.load import build
from splitfl.job.topology import topology_of
from splitfl.launch.threads import Threads
from splitfl.launch.training import main_of
from splitfl.runs.checkpoints.lineage import Place
from splitfl.transport.memory import MemoryNetwork
from tests.support.commands import command
from tests.support.hub import on
from tests.support.jobs import Run, assert_close, assert_identical, snapshot, train
from tests.support.owners import federation

SMALL = {"train.checkpoint_every": 2, "train.keep_checkpoints": 2, "timeouts.liveness": 1}


@pytest.fixture(scope="module")
def settings(job):
    return job | on("torch") | SMALL | {"data.eval": None}


@pytest.fixture(scope="module")
def owners(tmp_path_factory):
    settings = federation(tmp_path_factory.mktemp("owners")) | SMALL
    return {key: value for key, value in settings.items() if not key.endswith(".eval")}


def folders_in(folder, settings):
    return {site: folder / site for site in topology_of(build(settings)).sites}


def start(settings, folders, steps, mirrors=None):
    """Runs each site in its own folder. Returns, by site, the error with which it ended."""
    network = MemoryNetwork()

    def run(site):
        config = build(settings, {"train.steps": steps, "mirror": (mirrors or {}).get(site)})
        mains = {name: main_of(name, config, folders[site], Control()) for name in topology_of(config).at_site(site)}
        try:
            Threads(config, Control(), network).run(mains, folders[site])
        except SplitflError as error:
            return error

    with ThreadPoolExecutor(len(folders)) as pool:
        return {site: error for site, error in zip(folders, pool.map(run, folders), strict=True) if error}


def put_back(backup, folder):
    """The old folder is set aside, so that no later copy gets its inodes."""
    folder.rename(folder.with_name(f".replaced-{len(list(folder.parent.iterdir()))}"))
    shutil.copytree(backup, folder)


def backed_up(settings, tmp_path, site):
    """A run at step 6, and a backup of one site's folder from step 4."""
    folders = folders_in(tmp_path, settings)
    assert not start(settings, folders, 4)
    backup = shutil.copytree(folders[site], tmp_path / "backup")
    assert not start(settings, folders, 6)
    return folders, backup


def steps_in(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-*"))


def test_a_folder_in_a_snapshot_is_a_copy_although_it_has_the_same_inode(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    original = Place.of(tmp_path / "run")
    renamed = (tmp_path / "run").rename(tmp_path / "clone")
    assert original.is_same(Place.of(renamed))
    another_file_system = SimpleNamespace(f_fsid=os.statvfs(renamed).f_fsid + 1)
    monkeypatch.setattr(os, "statvfs", lambda _: another_file_system)
    assert not original.is_same(Place.of(renamed))


def test_a_copy_of_the_owners_folder_is_refused_until_it_is_asked_to_take_over(settings, tmp_path):
    folders = folders_in(tmp_path, settings)
    start(settings, folders, 4)
    copy, before = (
        folders | {"owner": shutil.copytree(folders["owner"], tmp_path / "copy")},
        snapshot(folders["provider"]),
    )
    error = start(settings, copy, 10)["owner"]
    assert error.status == 2 and "belong to another copy of this run's folder" in str(error)
    assert snapshot(folders["provider"]) == before

    assert "goes on from step 4" in command("restore", copy["owner"])
    assert not start(settings, copy, 6)
    assert "another copy" in str(start(settings, folders, 8)["owner"])
    assert Run(copy["owner"]).committed == steps_in(folders["provider"] / "backbone") == [4, 6]


def test_a_copy_that_cannot_be_told_from_its_original_leaves_it_a_way_to_go_on(settings, tmp_path):
    folders = folders_in(tmp_path, settings)
    start(settings, folders, 4)
    for record in tmp_path.glob("*/*/lineage.json"):  # Earlier releases wrote neither these nor the branch.
        record.unlink()
    path = folders["owner"] / "manifest.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"branch": {"id": stored["run_id"]}}))
    copy = folders | {"owner": shutil.copytree(folders["owner"], tmp_path / "copy")}
    assert not start(settings, copy, 10)
    assert steps_in(folders["provider"] / "backbone") == [4, 8, 10]
    assert steps_in(copy["owner"] / "head") == [8, 10]

    assert "splitfl restore RUN" in str(start(settings, folders, 6)["owner"])
    command("restore", folders["owner"])
    assert not start(settings, folders, 6)
    assert Run(folders["owner"]).losses == Run(copy["owner"]).losses[:6]


def test_a_renamed_folder_goes_on_and_a_copy_of_every_site_is_a_run_of_its_own(settings, tmp_path):
    folders = folders_in(tmp_path, settings)
    start(settings, folders, 2)
    fork = {site: shutil.copytree(folder, tmp_path / "fork" / site) for site, folder in folders.items()}
    folders["owner"] = folders["owner"].rename(tmp_path / "renamed")
    assert not start(settings, fork, 6) and not start(settings, folders, 6)
    assert Run(fork["owner"]).losses == Run(folders["owner"]).losses


@pytest.mark.parametrize(
    ("site", "message", "request_"),
    [
        ("owner", "it ends at step 4, and the backbone has committed step 6", []),
        ("provider", "the backbone lacks the checkpoint of step 6, .* splitfl restore RUN --step 4", ["--step", 4]),
    ],
)
def test_an_old_backup_changes_nothing_until_the_run_is_asked_to_go_back(settings, tmp_path, site, message, request_):
    folders, backup = backed_up(settings, tmp_path, site)
    losses = Run(folders["owner"]).losses
    put_back(backup, folders[site])
    before = [snapshot(folder) for folder in folders.values()]
    with pytest.raises(InputError, match=message):
        raise start(settings, folders, 4)["owner"]
    assert [snapshot(folder) for folder in folders.values()] == before

    command("restore", folders["owner"], *request_)
    assert not start(settings, folders, 6)
    assert Run(folders["owner"]).losses == losses


@pytest.mark.parametrize("ends", ["shared", "averaged"])
def test_an_owners_old_backup_is_behind_and_nobody_else_loses_a_step(owners, tmp_path, ends):
    settings = owners | {"federation.ends": ends, "federation.average_every": 2}
    folders, backup = backed_up(settings, tmp_path, "east")
    times = Run(folders["coordinator"]).column("time")
    put_back(backup, folders["east"])
    assert not start(settings, folders, 8)
    assert Run(folders["coordinator"]).column("time")[:6] == times
    east, north = (Run(folders[owner]).weights(8, [f"{owner}-head"]) for owner in ("east", "north"))
    assert_close(east, north, 1e-6)


@pytest.mark.slow
def test_a_run_does_not_wait_to_mirror_the_checkpoints_that_an_old_backup_lacks(owners, tmp_path, caplog):
    settings, mirror = owners | {"train.keep_checkpoints": 3, "timeouts.wait": 20}, tmp_path / "mirror"
    folders = folders_in(tmp_path, settings)
    assert not start(settings, folders, 2)
    backup = shutil.copytree(folders["east"], tmp_path / "backup")
    assert not start(settings, folders, 6)
    put_back(backup, folders["east"])
    assert not start(settings, folders, 7, {"east": str(mirror)})
    assert "mirror still lacks" not in caplog.text
    assert steps_in(mirror / "east-head")[-2:] == [6, 7]


@pytest.mark.parametrize("is_lost", [False, True], ids=["old", "lost"])
def test_an_owner_without_its_private_ends_is_turned_away_until_it_asks_to_go_on(owners, tmp_path, is_lost):
    settings = owners | {"federation.ends": "private", "federation.min_owners": 2}
    folders, backup = backed_up(settings, tmp_path, "east")
    run, own = Run(folders["coordinator"]), Run(backup).weights(4, ["east-head"])
    times = run.column("time")
    shutil.rmtree(folders["east"])
    if not is_lost:
        shutil.copytree(backup, folders["east"])
    errors = start(settings, folders, 8)
    assert list(errors) == ["east"] and "lacks its last checkpoint" in str(errors["east"])
    assert run.column("time")[:6] == times
    assert list(run.column("owners")[7]) == ["north", "south"]

    command("restore", folders["east"])
    assert not start(settings, folders, 9)
    assert list(run.column("owners")[8]) == ["east", "north", "south"]
    if not is_lost:
        assert_identical(Run(folders["east"]).weights(8, ["east-head"]), own)


def test_a_copy_or_a_backup_leaves_the_originals_mirror_alone(settings, tmp_path):
    mirrored, run = settings | {"mirror": str(tmp_path / "mirror"), "train.steps": 8}, tmp_path / "run"
    train(mirrored | {"train.steps": 2}, run)
    copy = shutil.copytree(run, tmp_path / "copy")
    train(mirrored | {"train.steps": 6}, run)
    before = snapshot(tmp_path / "mirror")
    with pytest.raises(InputError, match=r"the mirror .* belongs to another copy"):
        train(mirrored, copy)
    put_back(copy, run)
    with pytest.raises(InputError, match=r"it ends at step 2, and the mirror .* has step 6"):
        train(mirrored, run)
    assert snapshot(tmp_path / "mirror") == before
    command("restore", run)
    assert train(mirrored, run).committed[-1] == Run(tmp_path / "mirror").committed[-1] == 8


def test_a_copy_of_every_site_leaves_alone_a_mirror_that_only_the_provider_has(settings, tmp_path):
    folders, mirrors = folders_in(tmp_path, settings), {"provider": str(tmp_path / "mirror")}
    assert not start(settings, folders, 2, mirrors)
    before = snapshot(tmp_path / "mirror")
    fork = {site: shutil.copytree(folder, tmp_path / "fork" / site) for site, folder in folders.items()}
    assert "belongs to another copy" in str(start(settings | {"timeouts.wait": 1}, fork, 8, mirrors).get("provider"))
    assert not start(settings, fork, 8, {"provider": str(tmp_path / "its-own")})
    assert snapshot(tmp_path / "mirror") == before

    moved = folders | {"provider": shutil.copytree(folders["provider"], tmp_path / "moved")}
    command("restore", moved["provider"])
    assert not start(settings, moved, 4, mirrors)
    assert steps_in(tmp_path / "mirror" / "backbone") == [2, 4]


def named_by(scheduler):
    """The checkpoints in that folder's manifest, as (party, step)."""
    commits = json.loads((scheduler / "manifest.json").read_text())["checkpoints"]
    parts = {(name, commit["step"]) for commit in commits for name in commit["digests"]}
    return parts | {(name, part["step"]) for commit in commits for name, part in commit.get("earlier", {}).items()}


def held_in(folder):
    return {(party.name, step) for party in folder.iterdir() for step in steps_in(party)}


@pytest.mark.parametrize(
    ("shape", "seed"),
    [
        (None, 0),
        pytest.param({"federation.min_owners": 2}, 1, marks=pytest.mark.slow),
        pytest.param({"federation.min_owners": 2, "federation.ends": "private"}, 2, marks=pytest.mark.extended),
    ],
)
def test_no_copy_restore_or_restart_deletes_a_newest_checkpoint_or_goes_back(settings, owners, tmp_path, shape, seed):
    settings, rng = (owners | shape if shape else settings), random.Random(seed)
    current, home = folders_in(tmp_path, settings), "coordinator" if shape else "owner"
    start(settings, current, 2)
    copies, was_refused = {site: [] for site in current}, set()
    # By folder: the scheduler's folder that it last trained with.
    partner = dict.fromkeys(current.values(), current[home])
    for number in range(14):
        for site, folder in current.items():
            copies[site].append(shutil.copytree(folder, tmp_path / f"{site}-{number}"))
        changed, action = rng.choice(sorted(current)), rng.choice(["restart", "start a copy", "put back a backup"])
        chosen, other = dict(current), rng.choice(copies[changed][-3:])
        if action == "start a copy":
            chosen[changed] = other
        elif action == "put back a backup" and other != current[changed]:
            put_back(other, current[changed])
        held = {site: held_in(folder) for site, folder in chosen.items()}
        times = Run(chosen[home]).column("time")

        errors = start(settings, chosen, max(step for parts in held.values() for _, step in parts) + 2)
        was_refused.add(bool(errors))
        assert Run(chosen[home]).column("time")[: len(times)] == times, (number, "a step was run again")
        for site, folder in chosen.items():
            needed = held[site] if site in errors else held[site] & named_by(partner.get(folder, chosen[home]))
            assert needed <= held_in(folder), (number, site, "a checkpoint was deleted")
            if site not in errors:
                assert all(step <= len(times) for _, step in held[site]), (number, site, "the run went back")
                current[site], partner[folder] = folder, chosen[home]
        if changed in errors and action == "put back a backup":
            put_back(copies[changed][-1], current[changed])
    assert was_refused == {True, False}


def test_a_mirror_holds_a_table_of_stand_ins_that_is_outside_the_run(tmp_path):
    (tmp_path / "notes.txt").write_text("Write to ada@example.org today.\n" * 20)
    table = tmp_path / "private" / "table.jsonl"
    settings = on("torch") | SMALL | {"data.train": str(tmp_path / "notes.txt"), "train.batch_size": 2}
    settings |= {"privacy.mask": {"detect": "email", "table": str(table)}, "mirror": str(tmp_path / "mirror")}
    train(settings | {"train.steps": 2}, tmp_path / "run")
    written = table.read_bytes()
    shutil.rmtree(table.parent)
    shutil.rmtree(tmp_path / "run")
    assert train(settings | {"train.steps": 3}, tmp_path / "run").committed == [2, 3]
    assert table.read_bytes() == written and table.stat().st_mode & 0o777 == 0o600
