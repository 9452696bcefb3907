"""Data and models from S3, web and hub servers on loopback that change, refuse or are down."""

import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from splitfl.core import hub
from splitfl.core.downloads import localise
from splitfl.core.errors import InputError, RunError

COMMIT = "c" * 40


class Site(BaseHTTPRequestHandler):
    """Serves `server.pages`, which maps a path to its content and headers, or answers all with `server.failure`."""

    def do_HEAD(self):
        content, headers = self.server.pages.get(self.path.partition("?")[0], (None, {}))
        self.send_response(status := self.server.failure or (404 if content is None else 200))
        for name, value in (headers | {"Content-Length": len(content)} if status == 200 else {}).items():
            self.send_header(name, value)
        self.end_headers()
        return content if status == 200 else b""

    def do_GET(self):
        self.server.fetched.append(self.path)
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.pages, server.failure, server.fetched = {}, None, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def texts(url, cache):
    return [Path(path).read_text() for path in localise([url], cache, "data.train")]


@pytest.fixture
def corpus(bucket):
    store, url = bucket
    for name in ("en/a.txt", "en/deep/b.txt", "fr/c.txt", "fr/c.md", "d.txt"):
        store.pipe_file(f"{url}/{name}", Path(name).stem.encode())
    return url


@pytest.mark.parametrize(
    ("pattern", "found"), [("*.txt", "d"), ("*/*.txt", "ac"), ("**/*.txt", "dabc"), ("e?/**", "ab"), ("d.txt", "d")]
)
def test_a_glob_matches_as_on_a_disk(corpus, tmp_path, pattern, found):
    assert texts(f"{corpus}/{pattern}", tmp_path) == list(found)


@pytest.mark.parametrize("hidden", ["fr/", "fr/c.txt"])
def test_a_glob_never_drops_what_the_store_forbids(corpus, server, tmp_path, hidden):
    server.forbids = lambda request: request.path.endswith(hidden) or request.args.get("prefix") == hidden
    with pytest.raises(InputError, match=r"cannot read s3://.*Forbidden"):
        texts(f"{corpus}/*/*.txt", tmp_path)
    assert texts(f"{corpus}/e*/*.txt", tmp_path) == ["a"]


def test_through_an_outage_the_cache_is_used_or_else_the_status_is_1(corpus, server, tmp_path, caplog):
    assert texts(f"{corpus}/*/*.txt", tmp_path) == ["a", "c"]
    server.down = True
    assert texts(f"{corpus}/*/*.txt", tmp_path) == ["a", "c"] and "the copy in the cache is used" in caplog.text
    with pytest.raises(RunError, match="cannot reach"):
        texts(f"{corpus}/d.txt", tmp_path)


def test_credentials_for_what_is_in_a_folder_are_enough(corpus, server, tmp_path):
    server.forbids = lambda request: "/en/" not in request.path and not request.args.get("prefix", "").startswith("en/")
    (folder,) = localise([f"{corpus}/en"], tmp_path, "data.train")
    assert sorted(path.read_text() for path in Path(folder).rglob("*.txt")) == ["a", "b"]


def test_a_mindrecords_index_is_never_dropped_in_silence(bucket, server, tmp_path):
    for name in ("shard0", "shard0.db"):
        bucket[0].pipe_file(f"{bucket[1]}/{name}", b"rows")
    (copy,) = localise([f"{bucket[1]}/shard0"], tmp_path, "data.train")
    server.forbids = lambda request: request.path.endswith(".db")
    with pytest.raises(InputError, match="Forbidden"):
        localise([f"{bucket[1]}/shard0"], tmp_path, "data.train")
    assert Path(f"{copy}.db").exists()


def test_a_glob_reads_an_archive_and_a_wrong_one_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("a.txt", "a"), archive.writestr("more/b.txt", "b")
    assert sorted(texts(f"zip://**/*.txt::file://{tmp_path}/all.zip", tmp_path)) == ["a", "b"]
    with pytest.raises(InputError, match="must stand alone"):
        texts(f"file://{tmp_path}/**.txt", tmp_path)


def test_a_file_that_is_fetched_again_unchanged_keeps_its_date(web, tmp_path):
    web.pages["/a.txt"] = b"same", {}
    first, second = (Path(*localise([f"{web.url}/a.txt"], tmp_path, "data.train")).stat() for _ in range(2))
    assert first.st_ctime_ns == second.st_ctime_ns


@pytest.mark.parametrize("header", ["ETag", "Last-Modified", None])
def test_a_file_on_the_web_is_fetched_again_when_it_changes(web, tmp_path, header):
    for text in ("old", "old", "new"):
        web.pages["/a.txt"] = text.encode(), {header: text} if header else {}
        assert texts(f"{web.url}/a.txt?token=1", tmp_path) == [text]
    assert web.fetched.count("/a.txt?token=1") == (2 if header else 3)


@pytest.mark.parametrize(("status", "error"), [(404, InputError), (403, InputError), (429, RunError), (503, RunError)])
def test_a_web_servers_refusal_is_told_from_its_outage(web, tmp_path, status, error):
    web.pages["/a.txt"] = b"kept", {"ETag": "1"}
    texts(f"{web.url}/a.txt", tmp_path / "warm")
    web.failure = status
    with pytest.raises(error, match=str(status)):
        texts(f"{web.url}/a.txt", tmp_path / "cold")
    if error is RunError:
        assert texts(f"{web.url}/a.txt", tmp_path / "warm") == ["kept"]


@pytest.mark.parametrize(("status", "error"), [(401, InputError), (403, InputError), (500, RunError)])
def test_the_hubs_refusal_is_told_from_its_outage(web, tmp_path, monkeypatch, status, error):
    import huggingface_hub

    download = huggingface_hub.snapshot_download
    options = {"endpoint": web.url, "cache_dir": tmp_path, "token": False}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *one, **more: download(*one, **more | options))
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    tree = [{"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}]
    web.pages = {
        "/api/models/acme/model/revision/main": (json.dumps({"id": "acme/model", "sha": COMMIT}).encode(), {}),
        f"/api/models/acme/model/tree/{COMMIT}": (json.dumps(tree).encode(), {}),
        f"/acme/model/resolve/{COMMIT}/config.json": (b"{}", {"ETag": "b" * 40, "X-Repo-Commit": COMMIT}),
    }
    folder = hub.folder("acme/model", ["config.json"], "model.pretrained")
    web.failure = status
    assert hub.folder("acme/model", ["config.json"], "model.pretrained") == folder
    with pytest.raises(error, match=str(status)):
        hub.folder("acme/other", ["config.json"], "model.pretrained")
