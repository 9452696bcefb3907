"""What a job's unset keys become, at its first start and at later ones."""

import json
import logging
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import yaml

import splitfl
from splitfl.core.control import Control
from splitfl.core.errors import InputError
from splitfl.engines import torch as torch_engine
from splitfl.job import tabular
from splitfl.job.fingerprint import job_fingerprint
from splitfl.job.load import build, load, settings_of
from splitfl.job.schema import Mask
from splitfl.job.topology import topology_of
from splitfl.launch.threads import Threads
from splitfl.launch.training import main_of
from splitfl.planning import starter
from splitfl.planning.settling import settle
from splitfl.transport.memory import MemoryNetwork
from tests.support import tasks
from tests.support.commands import command
from tests.support.hub import make_model, on
from tests.support.jobs import PARTIES, ROOT, Run, write_job
from tests.support.service import TRUSTING, Provider
from tests.support.text import TEMPLATES, VOCAB, make_tokenizer, write_records


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A job that names a model and its data, and nothing else."""
    folder = tmp_path_factory.mktemp("bare")
    model = make_model(folder / "model", "llama", vocab_size=VOCAB, max_position_embeddings=256, num_hidden_layers=4)
    records = [{"instruction": f"{n} van " * (1 + n % 3), "output": "It left."} for n in range(6)]
    return {
        "model.pretrained": str(make_tokenizer(model, TEMPLATES["chatml"])),
        "data.train": str(write_records(folder / "rows.jsonl", records)),
    }


@pytest.fixture(scope="module")
def trained(bare, tmp_path_factory):
    return splitfl.train(bare, out=tmp_path_factory.mktemp("run")).path


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def saved(folder):
    return load([folder / "config.yaml"])


def train_apart(sites, folder):
    """Each of `sites` is the processes that one command starts, with the settings that it is given."""
    mains = {}
    for names, settings in sites.items():
        config = settle([settings, {"timeouts.wait": 120}], folder / names[0], names)
        mains[names] = config, {name: main_of(name, config, folder / names[0], Control()) for name in names}
    network = MemoryNetwork()
    with ThreadPoolExecutor(len(sites)) as pool:
        started = [
            pool.submit(Threads(config, Control(), network).run, own, folder / names[0])
            for names, (config, own) in mains.items()
        ]
        for one in started:
            one.result()
    return Run(folder / "scheduler")


def test_unset_keys_are_those_that_init_writes_and_are_printed(bare, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("splitfl.engines.torch.has_fast_bf16", lambda _: False)
    arguments = "--model", bare["model.pretrained"], "--data", bare["data.train"], "--set", "lora.rank=0"
    command("init", *arguments, "--out", tmp_path / "job.yaml")
    with caplog.at_level(logging.INFO):
        config = settle([bare], None)
    written = load([tmp_path / "job.yaml"])
    assert config.model_dump(exclude={"origins"}) == written.model_dump(exclude={"origins"})
    assert (config.lora.rank, config.optimizer.lr, config.model.head_blocks) == (0, 2e-5, 1)
    assert (config.data.seq_length, config.train.steps, config.optimizer.decay_steps) == (64, 20, 20)
    assert all(pair in caplog.text for pair in ("optimizer.lr=2e-05", "train.steps=20", "head.engine=torch"))


def test_a_small_batch_is_cut_in_two_only_where_the_parties_can_overlap(bare):
    def count(*layers, **options):
        return settle([bare, *layers], None, **options).train.micro_batches

    assert count() == 1
    assert count(emulates_link=True) == count(names=["scheduler", "embedding", "head"]) == 2
    assert count({"train.batch_size": 48}) == count({"train.batch_size": 48}, emulates_link=True) == 3


def test_a_run_keeps_its_precision_on_a_machine_with_other_hardware(bare, trained, tmp_path, monkeypatch):
    monkeypatch.setattr("splitfl.engines.torch.has_fast_bf16", lambda _: True)

    def precision(run, *layers):
        return build(*starter.with_precisions([bare, *layers], run)).parties.backbone.precision

    assert precision(tmp_path) == "bf16"
    assert precision(trained) == precision(tmp_path, {"provider.address": "127.0.0.1:7401"}) == "fp32"


@pytest.mark.parametrize(
    ("settings", "has_bf16", "expected"),
    [
        ({}, True, "bf16"),
        ({}, False, "fp32"),
        ({"parties.backbone.precision": "fp32"}, True, "fp32"),
        ({"model.backbones": 2, "parties.backbone-2.device": "cpu"}, True, "fp32"),
    ],
)
def test_a_party_on_a_gpu_computes_in_bf16_if_that_has_it(bare, monkeypatch, settings, has_bf16, expected):
    monkeypatch.setattr("splitfl.engines.torch.has_fast_bf16", lambda _: has_bf16)
    config = settle([bare, {"parties.backbone.device": "gpu"}, settings], None)
    last = "backbone-2" if "model.backbones" in settings else "backbone"
    assert (config.party(last).precision, config.party("head").precision) == (expected, "fp32")


def test_a_site_without_torch_can_name_another_sites_gpu(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    remote = {"parties.backbone.engine": "torch", "parties.backbone.device": "gpu"}
    assert settle([job, remote], None, ["scheduler"]).parties.backbone.precision == "bf16"


def test_a_run_that_began_in_fp32_on_a_gpu_goes_on_so(bare, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    saved = run / "backbone" / "config.yaml"
    earlier = yaml.safe_load(saved.read_text())
    earlier["parties"]["backbone"]["device"] = "gpu"
    earlier["origins"]["given"].append("parties.backbone.precision")
    saved.write_text(yaml.safe_dump(earlier))
    on_gpu = [bare, {"parties.backbone.device": "gpu"}]
    assert settle(on_gpu, run).parties.backbone.precision == "fp32"
    assert settle(on_gpu, trained).parties.backbone.precision == "bf16"
    assert settle([*on_gpu, {"parties.backbone.precision": "fp16"}], run).parties.backbone.precision == "fp16"


def test_a_bare_job_learns_and_measures_on_held_out_rows(trained):
    losses = Run(trained).column("loss", "eval")
    assert losses[-1] < losses[0]
    assert 1e-5 < max(Run(trained).column("lr")) <= 2e-5


def test_stated_keys_stay_and_the_others_fit_around_them(bare):
    stated = {"lora.rank": 2, "train.micro_batches": 32, "data.eval_fraction": None, "model.backbones": 3}
    config = settle([bare, stated], None)
    assert (config.optimizer.lr, config.train.batch_size, config.train.early_stopping) == (3e-4, 32, 0)
    assert (config.data.eval_fraction, config.model.embedding_blocks, config.model.head_blocks) == (None, 0, 0)


def test_ids_that_come_in_rows_give_their_length(bare, tmp_path):
    np.save(tmp_path / "rows.npy", np.full((20, 34), 7))
    assert settle([bare, {"data.train": str(tmp_path / "rows.npy")}], None).data.seq_length == 33


def test_a_job_without_a_pretrained_model_is_the_demo():
    assert settle([], None).model_dump(exclude={"origins"}) == build().model_dump(exclude={"origins"})


@pytest.mark.parametrize(
    ("is_pretrained", "settings", "is_installed", "engines"),
    [
        (True, {}, False, ["mindspore"] * 3),
        (True, {"parties.backbone.device": "ascend"}, True, ["torch", "mindspore", "torch"]),
        (True, {"parties.head.engine": "mindspore"}, True, ["torch", "torch", "mindspore"]),
        (False, {"model.family": "tabular", "privacy.dp.epsilon": 8}, True, ["torch"] * 3),
        (False, {"model.family": "tabular", "privacy.dp.epsilon": 8}, False, ["mindspore"] * 3),
        (False, {"parties.backbone.device": "gpu"}, True, ["mindspore", "torch", "mindspore"]),
        (
            False,
            {"model.backbones": 2, "parties.backbone-2.device": "gpu"},
            True,
            ["mindspore"] * 2 + ["torch", "mindspore"],
        ),
    ],
)
def test_an_unset_engine_suits_the_model_and_the_device(
    bare, monkeypatch, is_pretrained, settings, is_installed, engines
):
    monkeypatch.setattr(torch_engine, "is_installed", lambda: is_installed)
    config = settle([bare if is_pretrained else {}, settings], None)
    assert [config.party(name).engine for name in topology_of(config).parties] == engines


@pytest.mark.parametrize("name", ["model", "instruct"])
def test_a_run_is_not_continued_under_another_model(bare, run, tmp_path, name):
    other = shutil.copytree(bare["model.pretrained"], tmp_path / name)
    with pytest.raises(InputError, match="started from the model"):
        settle([bare, {"model.pretrained": str(other)}], run)


def test_a_runs_model_may_move_if_it_keeps_its_name(bare, run, tmp_path):
    for path in run.rglob("config.yaml"):
        path.write_text(path.read_text().replace(bare["model.pretrained"], str(tmp_path / "gone" / "model")))
    assert settle([bare], run).model.pretrained == bare["model.pretrained"]


def test_plan_and_data_show_the_job_that_would_run(bare, trained, tmp_path):
    jobs = write_job(tmp_path / "job.yaml", bare), trained / "config.yaml"
    for arguments in (["plan"], ["data", "--out", tmp_path]):
        ours, theirs = (json.loads(command(*arguments, "--json", "-c", job)) for job in jobs)
        assert ours == theirs
    assert json.loads(command("plan", "--json", "-c", jobs[0], "--set", "data.train=elsewhere.txt"))["memory"]


@pytest.mark.parametrize("longer", [{"train.steps": 24}, {"train.epochs": 12}])
def test_an_extended_run_goes_on_learning(bare, run, longer):
    before = saved(run)
    steps = splitfl.train(bare | longer, out=run).steps
    assert len(steps) == 24 and all(step["lr"] > 0 for step in steps[20:])
    after = saved(run)
    assert (after.optimizer.warmup_steps, after.train.eval_every) == (
        before.optimizer.warmup_steps,
        before.train.eval_every,
    )


def test_a_run_of_no_steps_gets_its_schedule_when_it_is_extended(bare, tmp_path):
    splitfl.train(bare | {"train.steps": 0}, out=tmp_path)
    assert len(splitfl.train(bare | {"train.steps": 3}, out=tmp_path).steps) == 3
    assert (saved(tmp_path).optimizer.decay_steps, saved(tmp_path).train.eval_every) == (3, 1)


def test_a_continued_run_keeps_what_it_chose_without_reading_the_data(bare, run, monkeypatch):
    monkeypatch.setattr("splitfl.planning.fitting.open_dataset", None)
    monkeypatch.setattr(torch_engine, "is_installed", lambda: False)
    again = settle([bare], run)
    assert job_fingerprint(again).items() <= job_fingerprint(saved(run)).items()
    assert again.data.eval_fraction == 0.1
    assert {again.party(name).engine for name in PARTIES} == {"torch"}


def test_a_run_keeps_what_its_mask_stood_for_until_the_user_says_otherwise(job, tmp_path, monkeypatch):
    text = tmp_path / "text.txt"
    text.write_text("Write to ann@example.org about the van. " * 8)
    masked = job | on("torch") | {"data.train": text, "data.eval": None, "model.vocab_size": None, "data.eod_id": None}
    masked |= {"privacy.mask": True, "train.steps": 1}
    monkeypatch.setattr("splitfl.privacy.masking.tagger.entities", lambda model, text: [])  # Its model is a download.
    splitfl.train(masked, out=tmp_path / "run")
    layer = json.loads(json.dumps(masked, default=str))
    config = tmp_path / "run" / "head" / "config.yaml"
    tree = yaml.safe_load(config.read_text())
    tree["privacy"]["mask"]["detect"] = ["email"]  # As if that had been the default then.
    config.write_text(yaml.safe_dump(tree))
    assert settle([layer], tmp_path / "run").privacy.mask.detect == ["email"]
    assert settle([layer], tmp_path / "new").privacy.mask == Mask()
    assert settle([layer, {"privacy.mask.detect": "card"}], tmp_path / "run").privacy.mask.detect == ["card"]
    del layer["privacy.mask"]
    assert settle([layer], tmp_path / "run").privacy.mask is None


def test_a_table_keeps_the_tabular_defaults_when_those_change(tmp_path, monkeypatch):
    (tmp_path / "rows.csv").write_text("x,labels\n" + "".join(f"{n / 7},{n % 2}\n" for n in range(20)))
    job = on("torch") | {"model.family": "tabular", "data.train": tmp_path / "rows.csv", "train.batch_size": 4}
    splitfl.train(job | {"train.steps": 1, "privacy.narrow": 4}, out=tmp_path / "run")
    monkeypatch.setattr(tabular, "_NETWORK", tabular._NETWORK | {"optimizer.lr": 1.0, "model.hidden_size": 8})
    assert len(splitfl.train(job | {"train.steps": 2, "privacy.narrow": 4}, out=tmp_path / "run").steps) == 2
    assert (saved(tmp_path / "run").optimizer.lr, saved(tmp_path / "run").model.hidden_size) == (7e-3, 64)


def test_true_keeps_the_augmentations_that_it_stood_for(tmp_path):
    job = tasks.make_job(tmp_path, "image-classification") | {"train.steps": 1}
    splitfl.train(job | {"data.augment": True}, out=tmp_path / "run")
    config = tmp_path / "run" / "head" / "config.yaml"
    config.write_text(config.read_text().replace("  - color\n", ""))
    assert settle([job, {"data.augment": True}], tmp_path / "run").data.augment == ["crop", "flip"]
    assert settle([job], tmp_path / "run").data.augment is None


def test_a_key_that_is_taken_out_of_the_job_does_not_come_back(bare, tmp_path):
    local = {"mirror": f"file://{tmp_path}/mirror", "parties.scheduler.address": "127.0.0.1:1", "timeouts.wait": 99}
    stated = {"train.steps": 1, "wire.activations": "q8", "optimizer.lr": 1e-3}
    splitfl.train(bare | local | stated, out=tmp_path / "run")
    again = settings_of(settle([bare], tmp_path / "run"))
    assert [again[key] for key in local | stated] == [None, None, 600, 20, "raw", 2e-5]
    with pytest.raises(InputError, match=r"this run was started with optimizer\.lr = 0\.001"):
        splitfl.train(bare, out=tmp_path / "run")


def test_a_run_that_comes_from_its_mirror_keeps_its_values(bare, tmp_path, monkeypatch):
    job = bare | {"mirror": f"file://{tmp_path}/mirror"}
    splitfl.train(job | {"train.steps": 2}, out=tmp_path / "lost")
    monkeypatch.setattr("splitfl.job.defaults.batch_size", lambda rows: 7)
    monkeypatch.setattr("splitfl.job.defaults.eval_fraction", lambda rows: 0.5)
    assert len(splitfl.train(job | {"train.steps": 3}, out=tmp_path / "new").steps) == 3
    assert saved(tmp_path / "new").train.batch_size == saved(tmp_path / "lost").train.batch_size


@pytest.mark.parametrize("names", [None, ["backbone"], ["scheduler"], ["head"]])
def test_a_run_of_an_earlier_release_keeps_the_defaults_of_that_release(names):
    fixtures = ROOT / "tests" / "fixtures" / "release-1"
    job = {"model.pretrained": str(fixtures / "gpt2-tiny"), "data.train": str(fixtures / "train.npy"), "lora.rank": 2}
    config = settle([job, {"train.steps": 8}], fixtures / "runs" / "lora", names)
    assert (config.optimizer.lr, config.optimizer.decay_steps, config.train.eval_every) == (3e-3, 200_000, 100)
    assert (config.model.head_blocks, config.data.eval_fraction, config.train.early_stopping) == (0, None, 0)


def test_what_was_set_for_a_run_of_an_earlier_release_does_not_come_back():
    config = settle([], ROOT / "tests" / "fixtures" / "release-1" / "runs" / "lora")
    assert (config.lora.rank, config.train.micro_batches, config.party("head").engine) == (0, 1, "mindspore")


def test_a_provider_without_the_data_trains_the_job_that_the_owner_fitted(bare, trained, tmp_path):
    away = bare | {"data.train": "elsewhere.jsonl"}
    sites = {("scheduler", "embedding", "head"): bare, ("backbone",): away}
    assert train_apart(sites, tmp_path).losses == pytest.approx(Run(trained).losses, abs=1e-5)
    sites["scheduler", "embedding", "head"] = bare | {"train.steps": 22}
    assert all(train_apart(sites, tmp_path).column("lr")[20:]) and Run(tmp_path / "scheduler").committed[-1] == 22


def test_owners_with_other_data_and_a_coordinator_without_the_model_agree(bare, tmp_path):
    records = [{"instruction": "van " * 30, "output": f"It left depot {number}."} for number in range(9)]
    files = {"north": bare["data.train"], "south": str(write_records(tmp_path / "south.jsonl", records))}
    job = {"model.pretrained": bare["model.pretrained"], "owners": list(files), "train.epochs": 2}
    sites = {
        (f"{owner}-embedding", f"{owner}-head"): job | {f"owners.{owner}.train": path} for owner, path in files.items()
    }
    run = train_apart(sites | {("scheduler",): job | {"model.pretrained": "/elsewhere"}, ("backbone",): job}, tmp_path)
    config = saved(run.path)
    assert (config.data.seq_length, config.model.head_blocks, config.optimizer.lr) == (256, 1, 3e-4)
    assert config.optimizer.decay_steps == len(run.losses) and all(run.column("lr"))
    assert all(set(line["owners"]) == set(files) for line in run.lines("eval")) and run.lines("eval")


def test_train_without_processes_runs_the_backbone_at_the_provider(bare, trained, tmp_path, ports):
    with Provider(tmp_path, ports, models=[bare["model.pretrained"]]).running() as provider:
        ours = splitfl.train(bare | TRUSTING | {"provider": provider.settings("acme", "job")}, out=tmp_path / "run")
    assert [step["loss"] for step in ours.steps] == pytest.approx(Run(trained).losses, abs=1e-5)
    assert not (tmp_path / "run" / "backbone").exists()
    (theirs,) = provider.out.rglob("backbone/config.yaml")
    assert saved(theirs.parent).party("backbone").engine == "torch"


@pytest.mark.slow
def test_launch_with_a_model_and_data_trains_adapters_and_continues(bare, shell):
    arguments = "launch", "--model", bare["model.pretrained"], "--data", bare["data.train"]
    assert "optimizer.lr=0.0003" in shell.run(*arguments)
    run = Run(shell.cwd / "runs" / "job")
    first = run.losses
    shell.run(*arguments, "--set", "train.steps=22")
    assert saved(run.path).lora.rank == 16 and run.losses[:20] == first and all(run.column("lr")[20:])
    assert run.committed[-1] == 22
