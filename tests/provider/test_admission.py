"""A job that the provider's engines or GPUs could not run is changed or refused when it is submitted."""

import json
import re

import pytest
import yaml

from splitfl.core.errors import InputError
from splitfl.job.fingerprint import job_fingerprint
from splitfl.job.load import build
from splitfl.provider import admission, devices, policy
from splitfl.provider.pods import Pods
from splitfl.provider.policy import Policy
from splitfl.transport.wire import splitfl_pb2 as pb
from tests.planning.test_plan import LLAMA_8B
from tests.support.processes import until
from tests.support.service import state, submit

ONE_GPU = {"devices": ["gpu:0"], "gpu_memory": "80GiB"}
CLUSTER = {"kind": "kubernetes", "image": "splitfl", "claim": "data"}
CUSTOM, CODE = {"model.family": "mine:build"}, {"code": {"mine:build": "1GiB"}}


def admit(settings, **rules):
    """As `launch` submits it: of a backbone's settings, the engine and the precision only if they are stated."""
    config, rules = build(settings), Policy.model_validate({"models": "*"} | rules)
    own = config.parties.backbone.shared()
    for key in ("engine", "precision"):
        if f"parties.backbone.{key}" not in settings:
            del own[key]
    requested = {name: json.dumps(own) for name in ("backbone", *(f"backbone-{n}" for n in range(1, 9)))}
    sent = pb.Submission(
        fingerprint=job_fingerprint(config), model=config.model.pretrained, requested_settings=requested
    )
    return admission.admit(sent, rules, rules.tenant("acme"))


def advice_in(refusal):
    return {key: yaml.safe_load(value) for key, value in re.findall(r"--set (\S+)=(\S+)", str(refusal.value))}


@pytest.fixture
def large(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    return {"model.pretrained": str(tmp_path), "data.seq_length": 1024, "train.batch_size": 8}


@pytest.mark.parametrize("model", [{}, {"model.family": "tabular"}], ids=["language", "tabular"])
@pytest.mark.parametrize("engine", ["mindspore", "tensorflow"])
def test_a_built_in_model_runs_on_torch_on_a_gpu(model, engine):
    config, _ = admit(model | {"parties.backbone.engine": engine}, **ONE_GPU)
    assert (config.parties.backbone.engine, config.parties.backbone.device) == ("torch", "gpu")


def test_a_job_on_a_gpu_is_planned_in_bf16_unless_it_asks_for_another_precision():
    config, _ = admit({}, **ONE_GPU)
    assert config.parties.backbone.precision == "bf16" and "parties.backbone.precision" in config.origins.pending
    asked, _ = admit({"parties.backbone.precision": "fp32"}, **ONE_GPU)
    assert asked.parties.backbone.precision == admit({})[0].parties.backbone.precision == "fp32"


def test_a_cluster_runs_torch_on_its_gpus_though_the_service_lacks_it(monkeypatch):
    monkeypatch.setattr("splitfl.engines.torch.is_installed", lambda: False)
    config, _ = admit({}, runner=CLUSTER, **ONE_GPU)
    assert config.parties.backbone.engine == "torch" and "parties.backbone.engine" not in config.origins.pending


@pytest.mark.parametrize("provider", [ONE_GPU], indirect=True)
def test_a_tenant_is_told_of_another_engine_than_it_asked_for(provider):
    config = build({"parties.backbone.engine": "mindspore"})
    told = provider.client("acme", "one").submit(job_fingerprint(config), config, ["backbone"])
    assert told.reason == "the backbone runs on torch there, not on mindspore"


@pytest.mark.parametrize(
    ("engine", "rules"),
    [
        (None, ONE_GPU),
        ("mindspore", ONE_GPU),
        ("tensorflow", ONE_GPU),
        ("tensorflow", {"runner": {"kind": "torchrun"}}),
    ],
)
def test_custom_code_for_an_engine_that_cannot_use_the_devices_is_refused(engine, rules):
    settings = CUSTOM | ({"parties.backbone.engine": engine} if engine else {})
    with pytest.raises(InputError, match=r"parties\.backbone\.engine is \w+, .* only torch runs; set it to torch"):
        admit(settings, **CODE, **rules)


def test_a_policy_can_list_an_engine_that_the_provider_has_built_for_its_gpus():
    settings = CUSTOM | {"parties.backbone.engine": "tensorflow"}
    config, _ = admit(settings, engines=["torch", "tensorflow"], **CODE, **ONE_GPU)
    assert config.parties.backbone.engine == "tensorflow"


def test_an_engine_that_is_not_installed_is_refused(monkeypatch):
    monkeypatch.setattr("splitfl.engines.torch.is_installed", lambda: False)
    with pytest.raises(InputError, match="is torch, and on the provider's CPUs only mindspore or tensorflow runs"):
        admit({"parties.backbone.engine": "torch"})


@pytest.mark.parametrize("runner", [{}, CLUSTER], ids=["local", "kubernetes"])
def test_a_job_too_large_for_its_gpu_is_refused_with_settings_that_are_admitted(large, runner):
    message = r"needs \d{3}(\.\d)? GiB on its GPU, which has 80\.0 GiB; in a new run, it fits"
    with pytest.raises(InputError, match=message) as refusal:
        admit(large, runner=runner, **ONE_GPU)
    _, needs = admit(large | advice_in(refusal), runner=runner, **ONE_GPU)
    # 7 billion weights in the backbone take at least two bytes each.
    assert 14e9 < needs.gpu_memory <= 80 << 30 and needs.devices == 1


def test_the_advice_holds_for_a_chain_of_backbones(large):
    chain = large | {"model.backbones": 2, "parties.backbone.precision": "fp32"}
    rules = {"devices": ["gpu:0", "gpu:1"], "gpu_memory": "12GiB"}
    with pytest.raises(InputError, match="on each of its 2 GPUs") as refusal:
        admit(chain, **rules)
    assert advice_in(refusal)["parties.backbone.precision"] == "bf16"
    assert admit(chain | advice_in(refusal), **rules)[1].devices == 2


@pytest.mark.parametrize("rules", [{"gpu_memory": "12GiB"}, {"gpu_memory": "24GiB", "backbone": {"precision": "fp32"}}])
def test_no_advice_needs_more_gpus_than_there_are_or_a_setting_that_the_policy_fixes(large, rules):
    with pytest.raises(InputError, match="so take a smaller model"):
        admit(large, devices=["gpu:0"], **rules)


def test_ranks_share_what_one_gpu_cannot_hold(large):
    gpus = [f"gpu:{number}" for number in range(8)]
    _, needs = admit(large, devices=gpus, gpu_memory="80GiB", runner={"kind": "torchrun", "ranks": 8})
    assert needs.gpu_memory < 80 << 30 < needs.memory and needs.devices == 8


@pytest.mark.parametrize(
    "provider", [{"devices": ["gpu:0", "gpu:1"], "gpu_memory": {"gpu:0": "1MiB", "gpu:1": "1GiB"}}], indirect=True
)
def test_a_job_gets_a_gpu_that_it_fits_and_waits_for_it(provider, started):
    submit(provider).await_start()
    second = submit(provider, job="two")
    until(lambda: "devices are in use" in state(second).reason)
    assert [one.task.gpus for one in started] == [["1"]]


@pytest.mark.parametrize("provider", [ONE_GPU], indirect=True)
def test_a_small_job_is_not_ended_for_the_memory_that_cuda_takes(provider, started):
    tenant = submit(provider)
    tenant.await_start()
    started[0].held, seconds = 3 << 30, tenant.jobs()[0].seconds
    until(lambda: state(tenant).seconds > seconds + 0.2)
    assert started[0].ended is None


def test_the_memory_of_this_machines_gpus_is_asked_of_torch(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(
        "import os, types\n"
        "sizes = [{'2': 16, '5': 80}[gpu] << 30 for gpu in os.environ['CUDA_VISIBLE_DEVICES'].split(',')]\n"
        "cuda = types.SimpleNamespace(get_device_properties=lambda n: types.SimpleNamespace(total_memory=sizes[n]))\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert devices.with_gpu_memory(Policy(devices=["gpu:5", "gpu:2"])).gpu_memory == {
        "gpu:5": 80 << 30,
        "gpu:2": 16 << 30,
    }
    with pytest.raises(InputError, match="devices: PyTorch cannot use gpu:7 here"):
        devices.with_gpu_memory(Policy(devices=["gpu:7"]))


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"devices": ["gpu:0"], "runner": CLUSTER}, "yaml: gpu_memory: the service cannot see a cluster's GPUs"),
        ({"devices": ["gpu:0"], "gpu_memory": "large"}, "yaml: gpu_memory: should be a size such as 80GiB"),
        ({"devices": ["gpu:0"], "gpu_memory": {"gpu:1": "1GiB"}}, "yaml: gpu_memory: should be one size, or"),
        ({"devices": ["gpu:0"], "backbone": {"engine": "mindspore"}}, "yaml: backbone.engine: set it to torch, or"),
        ({"devices": ["gpu:0"], "gpu_memory": 80}, "yaml: gpu_memory: should have a unit"),
        ({"gpu_memory": "80GiB"}, "yaml: gpu_memory: devices lists no GPU"),
        ({"runner": {"image": "splitfl", "claim": "data"}}, "runner: has an image .* add kind: kubernetes"),
        ({"runner": CLUSTER | {"sub_path": "../other"}}, "runner.sub_path: should be a path from the volume's root"),
        ({"runner": CLUSTER | {"pod": {"securityContext": {}}}}, "runner.pod: cannot set securityContext"),
        ({"host_names": "gpu.provider.example"}, "yaml: host_names: should be a list, in square brackets"),
        ({"engines": []}, "yaml: engines: should not be empty"),
        ({"engines": ["pytorch"]}, "yaml: engines.0: should be '"),
        ({"runner": "kubernetes"}, "yaml: runner: should hold keys and values"),
        ({"limits": {"memory": "lots"}}, "yaml: limits.memory: should be a size such as 8GiB"),
        ({"tenants": ["provider"]}, "yaml: tenants.provider: splitfl uses that name itself"),
    ],
)
def test_a_policy_that_no_job_could_run_under_names_its_key(tmp_path, rules, message):
    (tmp_path / "policy.yaml").write_text(yaml.safe_dump(rules))
    with pytest.raises(InputError, match=message):
        policy.read(tmp_path / "policy.yaml")


def test_a_folder_on_no_volume_is_refused_for_a_cluster(tmp_path, monkeypatch):
    monkeypatch.setattr("os.path.ismount", lambda path: str(path) == "/")
    with pytest.raises(InputError, match=r"is on no mounted volume; .* set runner\.sub_path"):
        Pods(tmp_path, Policy(runner=CLUSTER).runner, has_gpus=False)
