"""What each long-lived process tells Prometheus, against its own files."""

import re
import select
import socket
from contextlib import suppress
from unittest.mock import patch

import pytest

from splitfl.core import prometheus
from splitfl.core.errors import InputError
from tests.support.hub import on
from tests.support.jobs import ROOT, Run, write_job
from tests.support.processes import ROLES, child, until
from tests.support.scraping import scrape


@pytest.mark.slow
def test_each_process_of_a_run_serves_its_own_figures(job, shell, ports, tmp_path):
    addresses, run = {role: ports.take() for role in ROLES}, Run(tmp_path / "run")
    settings = job | on("torch") | {"train.steps": 10**6, "train.checkpoint_every": 2}
    settings |= {f"parties.{role}.metrics": address for role, address in addresses.items()}
    launcher = shell.start("launch", "-c", write_job(tmp_path / "job.yaml", settings), "--out", run.path)
    until(lambda: len(run.losses) > 5)
    child(launcher, "head").suspend()

    def settled():
        """The step under way may still end, and each figure is published at a moment of its own."""
        steps, scheduler, backbone = run.lines("train"), scrape(addresses["scheduler"]), scrape(addresses["backbone"])
        received = sum(step["bytes"]["head>backbone"] for step in steps)
        return (
            scheduler["splitfl_loss train"] == steps[-1]["loss"]
            and scheduler["splitfl_steps_total applied"] == scheduler["splitfl_step scheduler"] == len(steps)
            and scheduler["splitfl_tokens_total train"] == sum(step["tokens"] for step in steps)
            and backbone["splitfl_received_bytes_total backbone head"] >= received
        )

    until(settled)
    backbone = scrape(addresses["backbone"])
    assert backbone["splitfl_link_up backbone head"] == 1 and backbone["process_resident_memory_bytes"] > 0
    assert not any(name.startswith("splitfl_loss ") for name in backbone), "a provider is told no loss"
    launcher.popen.suspend()  # Or it could start the head again between two scrapes.
    child(launcher, "head").kill()
    until(lambda: scrape(addresses["backbone"])["splitfl_link_up backbone head"] == 0)
    until(lambda: scrape(addresses["scheduler"]).get("splitfl_interruptions_total scheduler"))


def test_a_busy_port_is_named(ports):
    with prometheus.serving(address := ports.take(), "--metrics"), pytest.raises(InputError, match="change --metrics"):
        prometheus.serving(address, "--metrics").__enter__()


@pytest.mark.parametrize("more", [b"", b"x"], ids=["silent", "trickling"])
def test_a_half_sent_request_is_cut_off(ports, capsys, more):
    with prometheus.serving(address := ports.take(), "--metrics"):
        host, port = address.split(":")
        with patch.object(prometheus, "REQUEST_SECONDS", 0.2), socket.create_connection((host, int(port))) as client:
            client.sendall(b"GET /metrics HTTP/1.1\r\nX-Unfinished: ")
            for _ in range(1000):
                if select.select([client], [], [], 0.01)[0]:
                    break
                with suppress(ConnectionError):
                    client.send(more)
            else:
                pytest.fail("the connection is still open")
        assert scrape(address)["process_resident_memory_bytes"] > 0
    assert "Traceback" not in capsys.readouterr().err


def test_the_manual_lists_every_metric():
    listed = set(re.findall(r"`(splitfl_\w+?)(?:_total)?`", (ROOT / "docs/monitoring.md").read_text()))
    assert listed == {family.name for family in prometheus.REGISTRY.collect() if family.name.startswith("splitfl_")}
