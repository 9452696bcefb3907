"""A mirror on a real SFTP server, on loopback."""

import asyncio
import shutil
import stat
import threading

import fsspec
import pytest

from splitfl.core.errors import InputError, RunError
from splitfl.core.object_store import open_store
from splitfl.runs.checkpoints import manifest
from splitfl.runs.checkpoints.mirror import ManifestMirror, StoreMirror, peeking
from splitfl.runs.checkpoints.store import Store
from tests.support.hub import on
from tests.support.jobs import train
from tests.support.processes import until

asyncssh = pytest.importorskip("asyncssh")
pytest.importorskip("paramiko")


class Server:
    def __init__(self):
        self.logins, self._loop = [], asyncio.new_event_loop()
        self.drops_writes = self.is_silent = False
        self.has_posix_rename, self.dropped = True, 0
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        key = asyncssh.generate_private_key("ssh-ed25519")
        self._listener = asyncio.run_coroutine_threadsafe(self._listen(key), self._loop).result()
        port = self._listener.get_port()
        self.url = f"sftp://me:right@127.0.0.1:{port}"
        self.known_host = f"[127.0.0.1]:{port} {key.export_public_key().decode()}"

    def close(self):
        async def close():
            self._listener.close()

        asyncio.run_coroutine_threadsafe(close(), self._loop).result()

    async def _listen(self, key):
        server, logins = self, self.logins

        class Files(asyncssh.SFTPServer):
            def write(self, file, offset, data):
                if server.drops_writes:
                    server.dropped += 1
                    self.connection.abort()
                    return 0
                return super().write(file, offset, data)

            async def stat(self, path):
                if server.is_silent:
                    await asyncio.Event().wait()
                return super().stat(path)

            def posix_rename(self, old, new):
                if not server.has_posix_rename:
                    raise asyncssh.SFTPOpUnsupported("unsupported")
                return super().posix_rename(old, new)

        class Passwords(asyncssh.SSHServer):
            def password_auth_supported(self):
                return True

            def validate_password(self, _, password):
                logins.append(password)
                return password == "right"

        options = {"server_factory": Passwords, "server_host_keys": [key], "sftp_factory": Files}
        return await asyncssh.listen("127.0.0.1", 0, **options)


@pytest.fixture
def sftp(tmp_path, monkeypatch):
    server = Server()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setitem(fsspec.config.conf, "sftp", {"look_for_keys": False, "allow_agent": False})
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh" / "known_hosts").write_text(server.known_host)
    yield server
    server.close()


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored") / "run"
    train(job | on("torch") | {"train.steps": 2}, folder)
    return folder


def copy_manifest(url, run, is_done=lambda copier: copier.copied):
    copier = ManifestMirror(url, run, [], 0)
    copier.update(manifest.read(run), 2)
    until(lambda: is_done(copier), 20)
    copier.close()


def has_run(url):
    with peeking(url, None, "config.yaml", 0) as found:
        return found is not None


@pytest.mark.slow
def test_a_run_resumes_from_it_on_a_wiped_disk(job, sftp, tmp_path):
    settings = job | on("torch") | {"mirror": f"{sftp.url}{tmp_path}/mirror", "train.checkpoint_every": 1}
    before = train(settings | {"train.steps": 4, "train.keep_checkpoints": 1}, tmp_path / "run").column("seconds")
    assert not list(tmp_path.glob("mirror/head/step-00000001/*"))
    shutil.rmtree(tmp_path / "run")
    assert train(settings, tmp_path / "run").column("seconds")[:4] == before, "those steps were not run again"


def test_only_a_server_that_answers_holds_no_run(sftp, tmp_path):
    assert not has_run(f"{sftp.url}{tmp_path}/absent")
    sftp.close()
    with pytest.raises(RunError, match="cannot read the mirror"):
        has_run(f"{sftp.url}{tmp_path}/absent")


def test_a_wrong_password_is_the_users_to_mend(sftp, tmp_path):
    with pytest.raises(InputError, match="check its URL and the credentials") as refused:
        has_run(f"{sftp.url}{tmp_path}".replace("right", "mistyped"))
    assert "mistyped" not in str(refused.value)


def test_an_unknown_server_is_not_given_the_password(sftp, tmp_path):
    (tmp_path / ".ssh" / "known_hosts").unlink()
    with pytest.raises(InputError, match="known_hosts does not have the key"):
        has_run(f"{sftp.url}{tmp_path}")
    assert sftp.logins == []


def test_an_outage_in_the_middle_of_a_write_leaves_the_old_file_whole(sftp, run, tmp_path):
    url = f"{sftp.url}{tmp_path}/mirror"
    copy_manifest(url, run)
    sftp.drops_writes = True
    copy_manifest(url, run, lambda _: sftp.dropped)
    assert manifest.read(tmp_path / "mirror") == manifest.read(run)


def test_a_server_without_an_atomic_rename_gets_its_files_too(sftp, run, tmp_path):
    sftp.has_posix_rename = False
    for _ in range(2):
        copy_manifest(f"{sftp.url}{tmp_path}/mirror", run)
    assert [path.name for path in (tmp_path / "mirror").iterdir()] == [manifest.FILE]


def test_a_secret_stays_private_on_the_server(sftp, run, tmp_path):
    store = Store(shutil.copytree(run / "head", tmp_path / "head"))
    (store.folder / "private").touch(0o600)
    copier = StoreMirror(f"{sftp.url}{tmp_path}/mirror", store, (), 0)
    copier.update({2}, store.progress(2).run_id)
    until(lambda: copier.copied, 20)
    copier.close()
    assert stat.S_IMODE((tmp_path / "mirror/head/private").stat().st_mode) == 0o600


def test_a_server_that_falls_silent_is_an_outage(sftp, tmp_path, monkeypatch):
    monkeypatch.setattr("splitfl.core.sftp._ANSWER_SECONDS", 1.0)
    sftp.is_silent = True
    with pytest.raises(RunError, match="cannot read the mirror"):
        has_run(f"{sftp.url}{tmp_path}")


def test_a_server_behind_another_protocol_is_refused_since_its_key_would_go_unchecked():
    with pytest.raises(InputError, match="mirror: an SFTP URL cannot follow another protocol"):
        open_store("simplecache::sftp://127.0.0.1:1/runs", "mirror")
