"""Nothing readable leaves a site unless its job says so."""

import shutil
import socket

import pytest
import yaml

import splitfl
from splitfl.core.errors import InputError
from splitfl.job.load import build, load, trusting
from splitfl.job.topology import topology_of
from splitfl.launch import consent
from splitfl.privacy.exposure import exposures
from splitfl.transport.provision import provision
from tests.support.columns import by_columns
from tests.support.commands import command
from tests.support.hub import on
from tests.support.jobs import train, write_job
from tests.support.owners import federation, only
from tests.support.processes import until
from tests.support.service import Provider
from tests.support.tasks import MODELS

THREE = {"owners": ["a", "b", "c"]}
COLUMNS = {"model.family": "tabular", "federation.by": "columns", "owners.bank.labels": "y", "owners.shop.id": "id"}
AWAY = {"parties.backbone.address": "provider.example:7401", "parties.scheduler.address": "coordinator.example:7400"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"provider reads owner"}),
        ({"privacy.mask.detect": "email", "privacy.activations": {"clip": 1, "noise": 9}}, {"provider reads owner"}),
        ({"privacy.max_recovered.secrets": 0.1}, {"provider reads owner"}),
        ({"privacy.max_recovered": 0.1}, set()),
        ({"privacy.max_recovered": 1}, {"provider reads owner"}),
        (THREE | {"privacy.max_recovered": 0.1}, set()),
        (THREE, {"provider reads a", "provider reads b", "provider reads c"}),
        ({"owners": ["a", "b"], "privacy.max_recovered": 0.1}, {"a reads b", "b reads a"}),
        ({"owners": ["a", "b"], "privacy.max_recovered": 0.1, "federation.ends": "private"}, set()),
        (
            THREE | {"privacy.max_recovered": 0.1, "federation.min_owners": 2, "federation.ends": "averaged"},
            {f"{one} reads {other}" for one in "abc" for other in "abc" if one != other},
        ),
        (COLUMNS, {"bank reads shop"}),
        (COLUMNS | {"privacy.labels": False}, {"bank reads shop", "shop reads bank"}),
    ],
)
def test_who_could_read_what(settings, expected):
    assert {f"{one.reader} reads {one.owner}" for one in exposures(build(settings))} == expected


@pytest.mark.parametrize(
    ("settings", "sites", "wanted"),
    [
        ({}, ["owner"], None),
        (AWAY, ["owner", "provider"], None),
        (AWAY, ["provider"], None),
        (AWAY, ["owner"], "--trust provider,"),
        (AWAY | {"privacy.trust": "Provider"}, ["owner"], None),
        ({"provider.address": "127.0.0.1:7401"}, ["owner"], None),
        ({"provider": {"address": "127.0.0.1:7401", "kit": "kit"}}, ["owner"], "--trust provider,"),
        (AWAY | THREE, ["coordinator"], None),
        (AWAY | THREE | {"privacy.trust": "provider"}, ["a"], None),
        (AWAY | THREE | {"privacy.trust": ["provider", "b"], "federation.min_owners": 2}, ["a"], "add --trust c,"),
        (AWAY | {"owners": ["a", "b"], "privacy.trust": "provider"}, ["a", "coordinator"], "add --trust b,"),
        (AWAY | {"owners": ["a", "b"], "privacy.trust": "provider"}, ["a", "b"], None),
        (AWAY | COLUMNS, ["bank"], None),
        (AWAY | COLUMNS | {"privacy.labels": False}, ["bank"], "shop could read bank's labels"),
        (AWAY | COLUMNS, ["shop"], "bank could read shop's columns"),
    ],
)
def test_only_a_peer_that_is_started_elsewhere_and_is_not_on_plain_loopback_needs_trust(settings, sites, wanted):
    config = build(settings)
    names = [name for site in sites for name in topology_of(config).at_site(site)]
    try:
        consent.require(config, names)
        refusal = None
    except InputError as error:
        refusal = str(error)
    assert wanted in refusal if wanted else refusal is None


def refusal_of(settings, use="training"):
    config = build(AWAY | settings)
    with pytest.raises(InputError) as error:
        consent.require(config, topology_of(config).at_site("owner"), use)
    return str(error.value)


def test_a_refusal_names_a_trusted_site_that_the_job_does_not_have():
    assert "trusts providr, which is none of its sites" in refusal_of({"privacy.trust": "providr"})
    assert "none of its sites" not in refusal_of({})


def test_a_refusal_offers_a_limit_only_where_the_gate_would_test_it():
    tagger = {"model.task": "token-classification"}
    assert "or set a limit" in refusal_of(tagger)
    assert "or run the training command again with a limit" in refusal_of(tagger, "inference")
    assert "limit" not in refusal_of({"model.task": "seq2seq"}) + refusal_of({"model.task": "detection"})
    assert "limit" not in refusal_of({}), "no usable language model meets one"


class Site:
    """The other organisation: a port that only counts its callers."""

    def __init__(self, folder, settings):
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.socket.setblocking(False)
        self.address = f"127.0.0.1:{self.socket.getsockname()[1]}"
        self.kits = folder / "kits"
        topology = topology_of(build(settings))
        backbones = [name for name in topology.parties if topology.role_of(name) == "backbone"]
        addresses = {f"parties.{name}.address": self.address for name in backbones}
        provision(self.kits, build(settings, addresses), days=90)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.socket, pytest.raises(BlockingIOError):
            self.socket.accept()


def refused(*arguments):
    with pytest.raises(InputError, match="nothing was sent, because") as error:
        command(*arguments)
    return str(error.value)


@pytest.mark.parametrize(
    "start",
    [["launch", "--site", "owner"], ["scheduler"], ["party", "--role", "embedding"], ["party", "--role", "head"]],
    ids=" ".join,
)
def test_every_way_to_start_is_refused_before_the_first_byte(job, tmp_path, start):
    path = write_job(tmp_path / "job.yaml", job)
    with Site(tmp_path, job) as site:
        message = refused(*start, "-c", path, "-c", site.kits / "owner.yaml", "--out", tmp_path / "run")
    assert "the provider could read the owner's text" in message and "--trust provider" in message
    assert len(message.splitlines()) <= 4 and not (tmp_path / "run").exists()


TASKS = {task: {"model.task": task} for task in (*MODELS, "causal-lm")} | {
    "tabular": {"model.family": "tabular"},
    "own": {"model.family": "mine:build"},
}
# Each with the site whose data would be read, and the site that would read it.
SHAPES = {
    "one owner": ({"data.train": "absent"}, "owner", "provider"),
    "a chain": ({"data.train": "absent", "model.backbones": 2}, "owner", "provider"),
    "by rows": (THREE | {"owners.a.train": "absent"}, "a", "provider"),
    "by columns": ({"federation.by": "columns", "owners.bank.labels": "y", "owners.shop.id": "id"}, "shop", "bank"),
}


@pytest.mark.parametrize(
    ("shape", "task"),
    [(shape, task) for shape in SHAPES for task in TASKS if shape != "by columns" or task in ("tabular", "own")],
)
def test_every_shape_and_task_is_refused(tmp_path, shape, task):
    """The one site that is not refused, the labels' owner, is in test_partners.py."""
    settings, site, reader = SHAPES[shape]
    path = write_job(tmp_path / "job.yaml", settings := settings | TASKS[task])
    with Site(tmp_path, settings) as other:
        message = refused(
            "launch", "--site", site, "-c", path, "-c", other.kits / f"{site}.yaml", "--out", tmp_path / "run"
        )
    assert f"--trust {reader}," in message and not (tmp_path / "run").exists()


@pytest.mark.parametrize("processes", [False, True])
def test_a_job_is_refused_before_it_is_submitted(job, tmp_path, ports, monkeypatch, processes):
    """The kit is found in kits/, which makes the link to a loopback address one of TLS."""
    monkeypatch.chdir(tmp_path)
    with (
        Provider(tmp_path, ports, ["acme"]).running() as provider,
        pytest.raises(InputError, match="the provider could read"),
    ):
        splitfl.train(job | {"provider.address": provider.address}, out=tmp_path / "run", processes=processes)
    assert not (provider.out / "jobs").exists()


@pytest.fixture(scope="module")
def trained(job, tmp_path_factory):
    """On one machine, so with no trust. Its backbone has since gone to a provider."""
    run = train(job | on("torch") | {"train.steps": 1, "data.tokenizer": "bytes"}, tmp_path_factory.mktemp("run")).path
    shutil.rmtree(run / "backbone")
    return run


@pytest.mark.parametrize(
    "use",
    [
        ["generate", "--live"],
        ["serve", "--role", "head"],
        ["serve", "--role", "embedding"],
        ["serve", "--http", "HTTP"],
    ],
    ids=" ".join,
)
def test_prompts_need_trust_too(job, trained, tmp_path, ports, use):
    name, *options = (ports.take() if word == "HTTP" else word for word in use)
    with Site(tmp_path, job) as site:
        refused(name, trained, *options, "-c", site.kits / "owner.yaml")


@pytest.mark.parametrize(
    "use",
    [["generate", "--live"], ["serve", "--role", "embedding"], ["serve", "--http", "HTTP"]],
    ids=" ".join,
)
def test_a_limit_that_is_set_only_to_use_a_run_does_not_count(job, trained, tmp_path, ports, use):
    name, *options = (ports.take() if word == "HTTP" else word for word in use)
    with Site(tmp_path, job) as site:
        message = refused(name, trained, *options, "-c", site.kits / "owner.yaml", "--set=privacy.max_recovered=0.2")
    assert "no audit in training has met" in message


@pytest.mark.slow
def test_a_run_at_the_providers_service_needs_trust_for_every_use(job, tmp_path, ports):
    run, prompts = tmp_path / "run", tmp_path / "prompts.txt"
    prompts.write_text("anna saw\n")
    uses = [["eval"], ["generate"], ["predict", "--data", prompts, "--to", tmp_path / "out.csv"]]
    with Provider(tmp_path, ports, ["acme"]).running() as provider:
        provider.train("acme", job | on("torch") | {"train.steps": 1, "data.tokenizer": "bytes"}, run)
        for name, *options in [*uses, ["serve", "--http", ports.take()]]:
            options.append("--set=privacy.trust=[]")  # Or that of the training would hold.
            refused(name, run, *options)
            assert "no audit in training has met" in refused(name, run, *options, "--set=privacy.max_recovered=0.2")


def test_a_partner_does_not_predict_without_trust(tmp_path):
    settings = by_columns(tmp_path) | {"train.steps": 1}
    run, data = train(settings, tmp_path / "run").path, f"insurer={tmp_path}/insurer.csv"
    with Site(tmp_path, settings) as site:
        assert "--trust bank" in refused("predict", run, "--live", "--data", data, "-c", site.kits / "insurer.yaml")


def test_the_flag_adds_to_the_jobs_trust_and_trust_is_not_kept_for_the_next_start(job, tmp_path):
    assert load((), trusting(["privacy.trust=a"], ["B", "c"])).privacy.trust == ["a", "b", "c"]
    path, run = write_job(tmp_path / "job.yaml", job | on("torch") | {"train.steps": 1}), tmp_path / "run"
    command("simulate", "-c", path, "--out", run)
    command("simulate", "-c", path, "--out", run, "--trust", "provider", "--set", "train.steps=2")
    assert load([run / "head" / "config.yaml"]).privacy.trust == ["provider"]
    with Site(tmp_path, job) as site:
        refused("launch", "--site", "owner", "-c", path, "-c", site.kits / "owner.yaml", "--out", run)


def test_a_trial_on_one_machine_and_the_preview_say_what_the_job_will_need(job, tmp_path, caplog):
    train(job | on("torch") | {"train.steps": 0}, tmp_path / "run")
    assert caplog.text.count("the provider could read the owner's text") == 1
    path = write_job(tmp_path / "job.yaml", job)
    assert "that needs --trust provider" in command("data", "-c", path, "--out", tmp_path / "run")


@pytest.mark.parametrize("pairs", [[], ["--set", "privacy.secret_init=true"]])
def test_init_writes_the_choice_as_a_comment(pretrained, tmp_path, pairs):
    settings, path = pretrained("gpt2"), tmp_path / "job.yaml"
    command("init", "--model", settings["model.pretrained"], "--data", settings["data.train"], "--out", path, *pairs)
    assert load([path]).privacy.trust == []
    line = yaml.safe_load(path.read_text().splitlines()[-1].removeprefix("#"))
    assert line == ({"trust": ["provider"]} if pairs else {"privacy": {"trust": ["provider"]}})


@pytest.mark.slow
def test_one_of_many_owners_generates_live_without_the_coordinator(tmp_path, shell, ports):
    settings = only(federation(tmp_path), "east", "north") | {"data.tokenizer": "bytes", "train.steps": 2}
    run = train(settings, tmp_path / "run").path
    expected = splitfl.Run(run, "east").generate("01", max_tokens=6)
    provision(kits := tmp_path / "kits", build(settings, {"parties.backbone.address": ports.take()}), days=90)
    for site, pattern in (("provider", "backbone"), ("east", "east-*")):
        (tmp_path / site).mkdir()
        for folder in run.glob(pattern):
            folder.rename(tmp_path / site / folder.name)
    own = "-c", kits / "east.yaml", "--trust", "provider"
    message = refused("serve", tmp_path / "east", "--role", "head", "--name", "east-head", *own)
    assert "the coordinator could read east's prompts and answers" in message

    backbone = shell.start("serve", tmp_path / "provider", "--role", "backbone", "-c", kits / "provider.yaml")
    until(lambda: "is serving" in backbone.output)
    for _ in range(2):
        text = command("generate", tmp_path / "east", "--live", "--prompt", "01", "--max-tokens", 6, *own)
        assert text.encode().decode("unicode_escape") == expected + "\n"
