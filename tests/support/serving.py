"""A run behind `splitfl serve --http`, and the official client."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai

from splitfl.inference import http
from splitfl.inference.session import Session
from splitfl.runs.stored import StoredRun
from tests.support.jobs import ROOT
from tests.support.processes import Ports, until

KEY = "sesame"
TOOL_TEMPLATES = {path.stem: path.read_text() for path in sorted((ROOT / "tests/fixtures/tool-templates").iterdir())}


@contextmanager
def served(path, key=KEY, **options):
    stored, stop = StoredRun(path), threading.Event()
    with Ports() as ports, ThreadPoolExecutor(1) as pool:
        address = ports.take()
        serving = pool.submit(http.serve, lambda: Session.of(stored), address, key, stop, **options)
        plain = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"http://{address}/v1", api_key=key or "none", max_retries=0, http_client=plain)

        def is_up():
            try:
                return client.models.list()
            except openai.APIConnectionError:
                return serving.done()

        try:
            until(is_up)
            yield client
        finally:
            stop.set()
            serving.result()
