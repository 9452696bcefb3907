"""The quick start for an attested provider, as it is written but for the source of reports and their root."""

import re
import shlex
import shutil

import pytest
import transformers
import yaml

from splitfl.reporting import links
from tests.docs.test_quick_starts import OFFLINE, blocks, download
from tests.support.confidential import Machine, Root
from tests.support.hosts import Hosts, needs_namespaces
from tests.support.jobs import ROOT
from tests.support.processes import until

pytestmark = [pytest.mark.slow, pytest.mark.extended, pytest.mark.timeout(900), needs_namespaces]


def test_fine_tune_at_an_attested_provider(tmp_path, shell):
    (policy, job), (request, sign, serve, attest, launch, use) = blocks("attested", "yaml"), blocks("attested", "sh")
    download(yaml.safe_load(job)["model"]["pretrained"])
    machine, owner, provider = Machine(Root.create(tmp_path)), tmp_path / "owner", tmp_path / "provider"
    owner.mkdir(), provider.mkdir()
    (provider / "policy.yaml").write_text(policy)
    shutil.copy(ROOT / "examples/chats.jsonl", owner)
    with Hosts(tmp_path, {"owner": ["owner.example"], "provider": ["provider.example"]}) as hosts:

        def start(folder, script):
            return shell.start(command=["sh", "-ec", script], cwd=folder, prefix=hosts.prefix(folder.name), env=OFFLINE)

        start(owner, request).wait()
        shutil.copy(owner / "kits" / "acme.csr", provider)
        shutil.copy(provider / re.search(r"send it (\S+)\.", start(provider, sign).wait())[1], owner / "kits" / "acme")
        service = start(provider, serve.replace("splitfl", f"exec {shlex.join(machine.command())}", 1))
        until(lambda: "prints nothing more" in service.output)
        shown = start(owner, f"{attest.strip()} --root {machine.root.file}").wait()
        job = job.replace("MEASUREMENT", machine.measurement) + f'    root: "{machine.root.file}"\n'
        assert shown[shown.index("privacy:\n") :] == job[job.index("privacy:\n") :]
        (owner / "job.yaml").write_text(job)
        assert "next         splitfl export run" in start(owner, launch).wait(timeout=600)
        used = start(owner, use).wait(timeout=400)
        service.popen.terminate()
        assert len(service.wait().splitlines()) == 2
    assert "pigeon" in used and re.search(r"acme/job-\w{32} ", used)
    assert transformers.AutoModelForCausalLM.from_pretrained(owner / "model").num_parameters() > 134e6
    assert links.read(owner / "run" / "head") == {"provider": "attested"}
