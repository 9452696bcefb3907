"""A mirror on a real SFTP server, on loopback."""

import asyncio
import shutil
import threading

import fsspec
import pytest

from splitfl.core.errors import InputError, RunError
from splitfl.runs.checkpoints.mirror import peeking
from tests.support.hub import on
from tests.support.jobs import train

asyncssh = pytest.importorskip("asyncssh")
pytest.importorskip("paramiko")


class Server:
    def __init__(self):
        self.logins, self._loop = [], asyncio.new_event_loop()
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
        logins = self.logins

        class Passwords(asyncssh.SSHServer):
            def password_auth_supported(self):
                return True

            def validate_password(self, _, password):
                logins.append(password)
                return password == "right"

        options = {"server_factory": Passwords, "server_host_keys": [key], "sftp_factory": True}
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
