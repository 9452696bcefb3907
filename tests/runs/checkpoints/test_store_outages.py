"""A store that is down is never taken for one that holds no run."""

import errno
import shutil
from pathlib import Path
from typing import ClassVar

import fsspec
import pytest

from splitfl.core.errors import InputError, RunError
from splitfl.runs.checkpoints import manifest, mirror
from splitfl.runs.checkpoints.mirror import ManifestMirror, StoreMirror, peeking
from splitfl.runs.checkpoints.store import Store
from tests.support.hub import on
from tests.support.jobs import train
from tests.support.processes import until


class AuthenticationException(Exception):
    """As paramiko names it."""


class Session(fsspec.AbstractFileSystem):
    """A disk, reached as fsspec reaches SFTP: over one connection, which it opens at once and never again.

    Like that client it has only the basic calls, so `exists`, `find` and `glob` are fsspec's own.
    """

    protocol, root_marker = "session", "/"
    # What the next connections raise, and after how many more calls the open ones break.
    refusals: ClassVar[list] = []
    calls_left: ClassVar[list] = []

    def __init__(self, **options):
        super().__init__(**options)
        if self.refusals:
            raise self.refusals.pop(0)
        self._left = self.calls_left.pop(0) if self.calls_left else float("inf")

    def info(self, path, **_):
        found = self._reach(path)
        return {"name": str(found), "size": found.stat().st_size, "type": "directory" if found.is_dir() else "file"}

    def ls(self, path, detail=True, **_):
        return [self.info(str(inner)) for inner in self._reach(path).iterdir()]

    def makedirs(self, path, exist_ok=False):
        self._reach(path).mkdir(parents=True, exist_ok=exist_ok)

    def _open(self, path, mode="rb", **_):
        return self._reach(path).open(mode)

    def cat_file(self, path, **_):
        return self._reach(path).read_bytes()

    def _reach(self, path):
        self._left -= 1
        if self._left < 0:
            raise OSError("Socket is closed")
        return Path(self._strip_protocol(path))


@pytest.fixture(autouse=True)
def session(monkeypatch):
    fsspec.register_implementation("session", Session, clobber=True)
    monkeypatch.setattr(Session, "refusals", [])
    monkeypatch.setattr(Session, "calls_left", [])
    monkeypatch.setattr(mirror, "_RETRY_SECONDS", 0.001)


@pytest.fixture(scope="module")
def stored(job, tmp_path_factory):
    """A run's folder, and its mirror."""
    folder = tmp_path_factory.mktemp("stored")
    train(job | on("torch") | {"train.steps": 2, "mirror": str(folder / "mirror")}, folder / "run")
    return folder


@pytest.fixture
def url(stored):
    return f"session://{stored / 'mirror'}"


def fetch_manifest(url, folder, patience):
    ManifestMirror(url, folder, [], patience)
    return (folder / manifest.FILE).exists()


def fetch_party(url, folder, patience):
    StoreMirror(url, Store(folder / "head"), (), patience)
    return 2 in Store(folder / "head").steps()


def peek_at_scheduler(url, _, patience):
    with peeking(url, None, "config.yaml", patience) as found:
        return found is not None


def peek_at_party(url, _, patience):
    with peeking(url, "head", "config.yaml", patience) as found:
        return found is not None


every_reader = pytest.mark.parametrize("finds", [fetch_manifest, fetch_party, peek_at_scheduler, peek_at_party])


@every_reader
def test_the_run_is_found_wherever_the_connection_breaks(url, tmp_path, finds):
    for calls in range(25):
        Session.calls_left[:] = [calls]
        assert finds(url, tmp_path / str(calls), patience=30), f"after {calls} calls"


@every_reader
def test_a_server_that_is_down_at_the_start_is_waited_for(url, tmp_path, finds):
    Session.refusals += [ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")] * 3
    assert finds(url, tmp_path, patience=30)


@every_reader
def test_a_lasting_outage_is_an_error(url, tmp_path, finds):
    Session.calls_left += [0] * 1000
    with pytest.raises(RunError, match=r"cannot read the mirror .*Socket is closed"):
        finds(url, tmp_path, patience=0.01)


@every_reader
def test_a_wrong_login_is_the_users_to_mend(url, tmp_path, finds):
    Session.refusals += [AuthenticationException("Authentication failed.")] * 2
    with pytest.raises(InputError, match=r"Authentication failed.*check its URL and the credentials"):
        finds(url, tmp_path, patience=30)


@every_reader
def test_a_folder_that_is_not_there_holds_no_run(tmp_path, finds):
    assert not finds(f"session://{tmp_path / 'absent'}", tmp_path, patience=0)


def test_another_runs_manifest_is_not_overwritten_after_a_failed_look(stored, tmp_path):
    shutil.copytree(stored / "mirror", tmp_path / "mirror")
    other = manifest.read(stored / "run").model_copy(update={"run_id": "another"})
    Session.calls_left.append(0)
    copier = ManifestMirror(f"session://{tmp_path / 'mirror'}", stored / "run", [], 30)
    with pytest.raises(InputError, match="holds another run"):
        copier.claim(other, 2, must_know=True)


def test_copies_go_on_over_a_new_connection(stored, tmp_path):
    Session.calls_left.append(3)
    store = Store(stored / "run" / "head")
    copier = StoreMirror(f"session://{tmp_path}", store, (), 30)
    copier.update({2}, store.progress(2).run_id)
    until(lambda: copier.copied == {2}, 30)
    copier.close()
    assert Store(tmp_path / "head").steps() == [2]
