"""Real jobs through an attested service."""

import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import splitfl
from splitfl.provider import confinement
from splitfl.transport import protection
from tests.support.adapters import make_adapter
from tests.support.attested import AttestedProvider, Received
from tests.support.confidential import Machine, Root
from tests.support.hub import load_model, on
from tests.support.jobs import Run, assert_identical, train
from tests.support.owners import federation, only
from tests.support.processes import has_ended, until

pytestmark = pytest.mark.slow

SEED = 918273645


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return Machine(Root.create(tmp_path_factory.mktemp("root")))


@pytest.fixture(scope="module")
def lora(pretrained):
    own = {"lora.rank": 2, "data.tokenizer": "bytes", "train.checkpoint_every": 5, "seed": SEED}
    return pretrained("gpt2") | on("torch") | own


def all_bytes(*folders):
    """Each file's name and content."""
    paths = [path for folder in folders for path in folder.rglob("*")]
    found = [str(path.name).encode() for path in paths]
    for path in filter(lambda path: path.is_file(), paths):
        found.append(path.read_bytes())
    return b"\n".join(found)


def secrets_of(run, solo):
    """What an ordinary provider's disk would hold, and the key in each usual spelling."""
    key = bytes.fromhex((run / "provider.key").read_text())
    words = ["data_offsets", "safetensors", "lora_", "transformer.h", "seq_length", "lora.rank", "run_id", "step-0"]
    words += [str(SEED), json.loads((run / "manifest.json").read_text())["run_id"], "The backbone", "The run"]
    found = [spelling for word in words for spelling in (word.encode(), word.encode().hex().encode())]
    tensors = [np.asarray(tensor) for tensor in splitfl.Run(solo).weights().values()]
    found += [tensor.tobytes()[:32] for tensor in tensors if len(np.unique(tensor.ravel()[:8])) == 8]
    return [*found, key, key.hex().encode(), base64.b64encode(key)]


def test_a_job_survives_kills_and_gives_the_ordinary_result_while_the_provider_can_read_none_of_it(
    machine, lora, tmp_path, ports, shell
):
    provider = AttestedProvider(machine, tmp_path, ports, models=[lora["model.pretrained"]])
    job, run = lora | {"train.steps": 40, "mirror": str(tmp_path / "mirror")}, Run(tmp_path / "run")
    (home := tmp_path / "home").mkdir()
    scratch = {"HOME": str(home), "TMPDIR": str(home)}
    first = provider.start(shell, env=scratch)
    with ThreadPoolExecutor(1) as pool:
        owner = pool.submit(provider.train, "acme", job, run.path)
        until(lambda: owner.done() or len(run.losses) > 7)
        (backbone,) = first.popen.children() or owner.result()
        seen = [repr((one.cmdline(), one.environ())).encode() for one in (backbone, first.popen)]
        memory = confinement.MEMORY.resolve() / backbone.cwd().split("/")[3]
        backbone.kill()
        until(lambda: owner.done() or len(run.losses) > 22)
        orphans = first.popen.children()
        first.popen.kill()
        until(lambda: all(map(has_ended, orphans)))
        shutil.rmtree(memory)  # As when the machine is lost.
        seen.append(all_bytes(provider.out, home, shell.cwd))
        assert not owner.done()
        second = provider.start(shell, env=scratch)
        owner.result(200)

    solo = train(lora | {"train.steps": 40}, tmp_path / "solo")
    assert run.losses == solo.losses
    assert splitfl.Run(run.path).evaluate() == splitfl.Run(solo.path).evaluate()
    assert_identical(splitfl.Run(run.path).weights(), splitfl.Run(solo.path).weights())
    assert b"The run finished at step 40" in b"".join(provider.client("acme", run.path).fetch("", 0, "output.log"))

    second.popen.terminate()
    seen += [first.output.encode(), second.wait().encode(), all_bytes(provider.out, home, shell.cwd)]
    hidden, ordinary = secrets_of(run.path, solo.path), all_bytes(solo.path / "backbone")
    assert len([one for one in hidden if one in ordinary]) > 20
    assert [one for one in hidden if any(one in place for place in seen)] == []
    assert not memory.exists()

    (shown,) = protection.attestations(run.path)
    assert (shown.technology, shown.measurement, shown.vendor_root) == ("sev-snp", machine.measurement, False)
    key, copy = run.path / "provider.key", tmp_path / "mirror" / "provider.key"
    assert copy.read_bytes() == key.read_bytes()
    assert key.stat().st_mode & 0o777 == copy.stat().st_mode & 0o777 == 0o600


@pytest.mark.extended
def test_owners_who_share_the_key_train_one_job_and_each_checks_the_provider(machine, tmp_path, ports, monkeypatch):
    job = only(federation(tmp_path), "north", "south") | on("torch") | {"train.steps": 3}
    provider = AttestedProvider(machine, tmp_path, ports, tenants=("north", "south"))
    north, south = tmp_path / "run-north", tmp_path / "run-south"
    shared = {"parties.scheduler.address": ports.take()}
    with provider.running(monkeypatch), ThreadPoolExecutor(1) as pool:
        lead = pool.submit(provider.train, "north", job, north, sites=["north", "coordinator"], ports=shared)
        name = until(lambda: provider.client("north").jobs())[0].name
        with pytest.raises(splitfl.InputError, match=r"copy the provider\.key from the coordinator's run"):
            provider.train("south", job, south, name, sites=["south"], ports=shared)
        shutil.copy(north / "provider.key", south)
        provider.train("south", job, south, name, sites=["south"], ports=shared)
        run = lead.result(60)
        scores = splitfl.Run(south).evaluate()
    solo = train(job, tmp_path / "solo")
    assert run.losses == pytest.approx(solo.losses, abs=1e-5)
    assert scores["loss"] == pytest.approx(splitfl.Run(solo.path, owner="south").evaluate()["loss"], abs=1e-5)
    assert protection.attestations(south) == protection.attestations(north) != []


def test_a_run_from_an_adapter_goes_on_from_its_mirror_whatever_happens_to_the_providers_model(
    machine, lora, tmp_path, ports, monkeypatch
):
    base = shutil.copytree(lora["model.pretrained"], tmp_path / "base")
    make_adapter(tmp_path / "adapter", load_model(base))
    shutil.copytree(tmp_path / "adapter", theirs := tmp_path / "theirs")
    job = lora | {"model.pretrained": str(tmp_path / "adapter"), "train.steps": 4}
    provider = AttestedProvider(machine, tmp_path, ports, models={"adapter": str(theirs), str(base): None})
    mirrored = job | {"mirror": str(tmp_path / "mirror")}
    with provider.running(monkeypatch):
        provider.train("acme", mirrored | {"train.steps": 2}, tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    (theirs / "adapter_model.safetensors").write_bytes(b"planted")
    with provider.running(monkeypatch):
        run = provider.train("acme", mirrored, tmp_path / "run")
    assert run.losses == train(job, tmp_path / "solo").losses


def test_a_link_is_refused_when_the_service_comes_back_as_other_software(machine, lora, tmp_path, ports, monkeypatch):
    provider, run = AttestedProvider(machine, tmp_path, ports, models=[lora["model.pretrained"]]), Run(tmp_path / "run")
    received = Received(monkeypatch)
    with ThreadPoolExecutor(1) as pool:
        with provider.running(monkeypatch):
            owner = pool.submit(provider.train, "acme", lora | {"train.steps": 10**6}, run.path)
            until(lambda: owner.done() or len(run.committed) > 1)
        received.calls.clear()
        with provider.running(monkeypatch, replace(machine, image="changed")):
            assert "is not in privacy.attestation.measurements" in str(owner.exception(60))
            for use in (splitfl.Run(run.path).evaluate, lambda: splitfl.Run(run.path).export(tmp_path / "model")):
                with pytest.raises(splitfl.InputError, match="nothing was sent"):
                    use()
    # The owner's own processes link to each other, without credentials.
    assert "Attest" in received.methods and set(received.methods) <= {"Attest", "Link"}
    assert not any("splitfl-credentials-bin" in call["keys"] for call in received.calls)
