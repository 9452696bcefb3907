"""The commands of the quick starts, as they are written. test_clinics.py has those for separate sites."""

import csv
import re
import shutil

import pytest
import transformers
import yaml

import splitfl
from splitfl.core import hub
from tests.support.hosts import Hosts, needs_namespaces
from tests.support.jobs import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CHAT_MODEL, OFFLINE = "HuggingFaceTB/SmolLM2-135M-Instruct", {"HF_HUB_OFFLINE": "1"}


def blocks(page, kind):
    text = (ROOT / "docs" / ("deployment.md" if page == "provider" else f"quickstart-{page}.md")).read_text()
    return re.findall(rf"```{kind}\n(.*?)```", text.partition("\n## Without the service")[0], re.S)


def download(model):
    """The hosts of a test reach no hub."""
    hub.folder(model, ["*.json", "*.jinja", "model.safetensors"], "")


@needs_namespaces
@pytest.mark.extended
def test_fine_tune_with_a_provider(tmp_path, shell):
    download(CHAT_MODEL)
    (shell.cwd / "examples").symlink_to(ROOT / "examples")
    *training, using = blocks("fine-tune", "sh")
    script = "".join([*training, "echo trained\n", using, "kill %1\n"])
    with Hosts(tmp_path, {"owner": ["owner.example"]}) as hosts:  # On a host of its own, port 7401 is free.
        output = shell.start(command=["bash", "-ec", script], prefix=hosts.prefix("owner"), env=OFFLINE).wait(
            timeout=800
        )
    assert "pigeon" in output.partition("\ntrained\n")[2]
    assert transformers.AutoModelForCausalLM.from_pretrained(shell.cwd / "runs/my-model").num_parameters() > 134e6


@pytest.mark.extended
def test_many_owners_on_one_machine(shell):
    (shell.cwd / "job.yaml").write_text(blocks("many-owners", "yaml")[0])
    shell.start(command=["sh", "-ec", blocks("many-owners", "sh")[0]]).wait(timeout=800)
    first, last = splitfl.Run(shell.cwd / "runs/clinics").evaluations
    assert last["loss"] < first["loss"] and list(last["owners"]) == ["north", "south", "west"]


def test_shared_customers(shell):
    (commands,), (job,) = blocks("shared-customers", "sh"), blocks("shared-customers", "yaml")
    output = shell.run(command=["sh", "-ec", commands], env={"PYTHONPATH": str(ROOT)})
    together, alone = map(float, re.search(r"AUC ([\d.]+) together, and AUC ([\d.]+) for bank alone", output).groups())
    assert job == (shell.cwd / "customers" / "job.yaml").read_text() and together > alone + 0.05
    assert len(list(csv.reader((shell.cwd / "customers/scores.csv").open()))) > 8000 and "sent no gradients" in output


@needs_namespaces
@pytest.mark.extended
def test_run_a_provider(tmp_path, shell):
    (policy, job), (request, sign, serve, launch, ask, usage) = blocks("provider", "yaml"), blocks("provider", "sh")
    download(yaml.safe_load(job)["model"]["pretrained"])
    owner, provider = (tmp_path / site for site in ("owner", "provider"))
    for folder, name, text in ((owner, "job.yaml", job), (provider, "policy.yaml", policy)):
        folder.mkdir(), (folder / name).write_text(text)
    shutil.copy(ROOT / "examples/chats.jsonl", owner)
    with Hosts(tmp_path, {"owner": ["owner.example"], "provider": ["provider.example"]}) as hosts:

        def start(folder, script):
            return shell.start(command=["sh", "-ec", script], cwd=folder, prefix=hosts.prefix(folder.name), env=OFFLINE)

        hosts.firewall(f"ip daddr {hosts.addresses['owner']} tcp flags & (syn | ack) == syn drop")
        start(owner, request).wait()
        shutil.copy(owner / "kits" / "acme.csr", provider)
        shutil.copy(provider / re.search(r"send it (\S+)\.", start(provider, sign).wait())[1], owner / "kits" / "acme")
        start(provider, serve)
        assert "next         splitfl export run" in start(owner, launch).wait(timeout=400)
        assert "pigeon" in start(owner, ask).wait()
        assert re.search(r"acme +1 jobs", start(provider, usage).wait())
        shell.close()
