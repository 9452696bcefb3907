"""A URL with a query gives its file, and its signature or password shows nowhere."""

import base64
import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import splitfl
from splitfl.core import urls
from splitfl.core.downloads import localise
from splitfl.core.errors import InputError, RunError
from tests.support.chats import CHAT, JOB, base_model
from tests.support.jobs import train

SECRET = "hunter2"
ROWS = b'{"prompt": "Where is it?", "completion": " On the van."}\n' * 4


class Store(BaseHTTPRequestHandler):
    """Like a bucket behind a signed URL, it allows only GET."""

    def do_HEAD(self):
        self.send_error(403)

    def do_GET(self):
        server = self.server
        server.asked.append((self.path, self.headers["Authorization"]))
        self.send_response(server.status)
        for name, value in ({"Content-Length": len(server.content)} | server.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(server.content)

    def log_message(self, *_):
        pass


@pytest.fixture
def store():
    with ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        server.status, server.content, server.headers, server.asked = 200, ROWS, {"ETag": "1"}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def signed(date):
    return f"/a%20b/train.jsonl?X-Amz-Credential=k%2F{date}&X-Amz-Security-Token={'t[*' * 300}&X-Amz-Signature={SECRET}"


def copy_of(url, cache):
    (path,) = localise([url], cache, "data.train")
    return Path(path)


def holders(folder):
    return [p for p in folder.rglob("*") if SECRET in p.name or (p.is_file() and SECRET.encode() in p.read_bytes())]


@pytest.mark.parametrize("target", ["/train.jsonl?download=true", signed(1)], ids=["download", "signed"])
def test_the_url_is_sent_as_it_is_and_the_copy_has_the_files_name(store, tmp_path, target):
    copy = copy_of(store.url + target, tmp_path)
    assert (copy.name, copy.read_bytes()) == ("train.jsonl", ROWS)
    assert store.asked == [(target, None)]
    assert holders(tmp_path) == []


@pytest.mark.parametrize(
    ("target", "headers", "name"),
    [
        ("/get.php?id=1", {"Content-Disposition": 'attachment; filename="../rows.tsv"'}, "rows.tsv"),
        ("/export?format=csv", {"Content-Type": "text/csv; charset=utf-8"}, "export.csv"),
        ("/my rows.csv?a=b.json", {}, "my rows.csv"),
    ],
)
def test_the_server_may_tell_the_format(store, tmp_path, target, headers, name):
    store.headers = headers
    assert copy_of(store.url + target, tmp_path).name == name


def test_a_file_that_is_packed_for_the_way_is_unpacked(store, tmp_path):
    store.content, store.headers = gzip.compress(ROWS), {"Content-Encoding": "gzip"}
    assert copy_of(store.url + signed(1), tmp_path).read_bytes() == ROWS


def test_a_new_signature_finds_the_same_copy_and_another_query_does_not(store, tmp_path):
    assert copy_of(store.url + signed(1), tmp_path) == copy_of(store.url + signed(2), tmp_path)
    assert copy_of(f"{store.url}/a.csv?token=1", tmp_path) != copy_of(f"{store.url}/a.csv?token=2", tmp_path)


def test_an_expired_signature_is_named_unless_the_cache_has_the_file(store, tmp_path, caplog):
    copy = copy_of(store.url + signed(1), tmp_path / "warm")
    store.status = 403
    assert copy_of(store.url + signed(1), tmp_path / "warm") == copy
    with pytest.raises(InputError, match=r"train\.jsonl: .*403.*sign it anew") as refusal:
        copy_of(store.url + signed(1), tmp_path / "cold")
    assert "copy in the cache" in caplog.text and SECRET not in caplog.text + str(refusal.value)


@pytest.mark.parametrize("target", ["/train.jsonl", "/train.jsonl?download=true"])
def test_a_password_is_sent_and_never_kept_or_shown(store, tmp_path, target):
    url = store.url.replace("//", f"//ann:{SECRET}@") + target
    assert copy_of(url, tmp_path).read_bytes() == ROWS
    assert store.asked[-1][1] == "Basic " + base64.b64encode(f"ann:{SECRET}".encode()).decode()
    assert holders(tmp_path) == []
    for store.status in (404, 500):
        with pytest.raises((InputError, RunError), match=str(store.status)) as refusal:
            copy_of(url, tmp_path / "cold")
        assert SECRET not in str(refusal.value)


def test_a_file_that_is_cut_short_is_not_taken(store, tmp_path):
    store.headers = {"Content-Length": len(ROWS) + 9}
    with pytest.raises(RunError, match="stopped 9 bytes before"):
        copy_of(store.url + signed(1), tmp_path)


def test_a_login_page_is_not_taken_for_the_file(store, tmp_path):
    store.content, store.headers = b"<!DOCTYPE html><p>Log in", {"Content-Type": "text/html"}
    with pytest.raises(InputError, match="gives a web page"):
        copy_of(f"{store.url}/corpus.txt?dl=0", tmp_path)


def test_a_stored_url_has_no_secret_and_stands_for_the_copy(store, tmp_path):
    kept = urls.stored(store.url + signed(1))
    assert SECRET not in kept and urls.stored(kept) == kept
    with pytest.raises(InputError, match=r"has no copy of .*set data\.train to its URL"):
        copy_of(kept, tmp_path)
    assert copy_of(store.url + signed(1), tmp_path) == copy_of(kept, tmp_path)


@pytest.mark.parametrize("url", ["https://host/a.csv?download=true", "s3://bucket/a?.csv", "/data/a@b?.csv"])
def test_a_url_without_a_secret_is_stored_as_it_is(url):
    assert urls.stored(url) == url


def test_a_run_continues_under_a_new_signature(store, tmp_path, caplog):
    job = JOB | base_model(tmp_path / "base", "llama")
    train(job | {"data.train": store.url + signed(1), "train.steps": 1}, tmp_path / "run")
    run = train(job | {"data.train": store.url + signed(2), "train.steps": 2}, tmp_path / "run")
    assert len(run.losses) == 2 and SECRET not in caplog.text
    assert holders(run.path) == []


def test_a_run_is_evaluated_from_its_copy_once_the_signature_has_expired(store, tmp_path):
    job = JOB | base_model(tmp_path / "base", "llama") | {"train.steps": 1, "train.eval_every": 1}
    run = train(job | {"data.train": str(CHAT), "data.eval": store.url + signed(1)}, tmp_path / "run")
    store.status = 403
    assert splitfl.Run(run.path).evaluate()["loss"] == pytest.approx(run.lines("eval")[-1]["loss"])
