"""By default a partner is sent nothing that depends on the labels, and nobody else knows its first weights."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import splitfl
from examples import customers
from splitfl.job.load import build
from splitfl.launch import verify
from splitfl.privacy.exposure import exposures
from splitfl.reporting import site
from splitfl.runs.stored import StoredRun
from splitfl.runtime.unsplit import load_tasks
from splitfl.transport.wire import splitfl_pb2 as pb
from tests.release import record
from tests.support.columns import BANK, by_columns, known_to, unseeded
from tests.support.hub import on
from tests.support.jobs import assert_same_run, train
from tests.support.own import arrays
from tests.support.releases import RELEASE_2
from tests.support.sites import Sites
from tests.support.taps import Tap

PARTNER = "insurer-embedding"


def layers(role, party=None):
    class Backbone(nn.Linear):
        def forward(self, bank, insurer):
            return super().forward(torch.cat([bank, insurer], 1)).tanh()

    class Head(nn.Linear):
        def forward(self, hidden, labels):
            return nn.functional.cross_entropy(super().forward(hidden), labels.long(), reduction="none")

    class Embedding(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    columns = 18 if party == PARTNER else 3
    return {"embedding": Embedding(columns, 32), "backbone": Backbone(64, 8), "head": Head(8, 3)}[role]


def own_model(folder, labels=None):
    whole = arrays(90)
    np.savez(folder / "insurer.npz", ids=whole["ids"], x=np.random.default_rng(1).standard_normal((90, 18), np.float32))
    np.savez(folder / "bank.npz", ids=whole["ids"], x=whole["x"][:, :3], labels=whole["labels"][labels or slice(None)])
    job = on("torch") | {"model.family": "tests.privacy.test_partners:layers", "federation.by": "columns"}
    job |= {"owners.insurer.train": str(folder / "insurer.npz"), "owners.bank.train": str(folder / "bank.npz")}
    return job | {"owners.bank.labels": "labels", "train.batch_size": 64, "train.steps": 4, "timeouts.wait": 60}


def table(folder, labels=None):
    job = unseeded(by_columns(folder)) | {"model.hidden_size": 64, "train.steps": 4, "data.eval_fraction": None}
    customers.write(folder / "bank.csv", BANK | {"default": BANK["default"][labels or slice(None)]}, known_to("bank"))
    return job


def with_secret(run):
    """A fixed one, in place of one that is drawn."""
    (run / PARTNER).mkdir(parents=True)
    (run / PARTNER / "secret").write_bytes(bytes(range(32)))
    return run


def rebuilt(job, run):
    """The bank's attack: it inverts the first weights that its job gives the partner, on the first activations.

    Returns the mean correlation with the partner's true inputs.
    """
    train(job | {"train.steps": 1}, with_secret(run), network=(tap := Tap()))
    task = load_tasks(build(job, {f"parties.{PARTNER}.seed": build(job).party_seed(PARTNER)}), run)[PARTNER]
    first = task.first_weights()
    weight, bias = (next(first[name] for name in first.layout if name.endswith(end)) for end in ("weight", "bias"))
    sent = np.frombuffer(tap.payloads("backbone", PARTNER, "activations")[0], np.float32).reshape(64, -1)
    before_tanh = np.arctanh(sent.clip(-0.999999, 0.999999)) if job["model.family"] == "tabular" else sent
    guess = np.linalg.lstsq(weight, (before_tanh - bias).T, rcond=1e-4)[0]
    (truth,) = task.dataset.training_batch(1).read(range(64)).values()
    return np.mean(
        [np.corrcoef(one, true)[0, 1] for one, true in zip(guess, truth.T, strict=True) if true.std() > 0.01]
    )


@pytest.mark.parametrize(
    ("model", "settings"),
    [(table, {}), (table, {"privacy.labels": False}), (table, {"parties.embedding.seed": 5}), (own_model, {})],
)
def test_the_jobs_seed_and_the_first_activations_do_not_give_a_partners_columns(tmp_path, model, settings):
    job = model(tmp_path) | settings
    known = {f"parties.{PARTNER}.seed": build(job).party_seed(PARTNER)}
    assert rebuilt(job | known, tmp_path / "known") > 0.95
    assert abs(rebuilt(job, tmp_path / "secret")) < 0.4


@pytest.mark.slow
@pytest.mark.parametrize("model", [table, own_model])
def test_each_run_draws_a_secret_and_goes_on_with_it_exactly(tmp_path, model):
    job = model(tmp_path) | {"train.checkpoint_every": 2}
    train(job | {"train.steps": 2}, tmp_path / "resumed")
    (tmp_path / "straight" / PARTNER).mkdir(parents=True)
    shutil.copy(tmp_path / "resumed" / PARTNER / "secret", tmp_path / "straight" / PARTNER)
    (frozen,) = (tmp_path / "resumed" / PARTNER).glob("frozen*")
    frozen.write_bytes(b"")
    straight = train(job, tmp_path / "straight")
    assert_same_run(train(job, tmp_path / "resumed"), straight)
    assert train(job, tmp_path / "other").losses != straight.losses
    assert verify.compare(build(job), 3, tmp_path / "verified").beyond(1e-5) == []


@pytest.mark.parametrize("model", [table, pytest.param(own_model, marks=pytest.mark.slow)])
def test_a_partner_is_sent_and_keeps_the_same_whatever_the_labels_are(tmp_path, model):
    def view(name, labels, settings):
        (folder := tmp_path / name).mkdir()
        job = model(folder, labels) | settings
        with_secret(folder / "insurer")
        sites = Sites({"bank": job, "insurer": job}, folder)
        assert not sites.errors
        frames = {pair: list(map(pb.Frame.FromString, sent)) for pair, sent in sites.received("insurer").items()}
        for frame in (frame for sent in frames.values() for frame in sent):
            frame.quorum_id = 0
        # The others hold random ids, or the blinded customers.
        kinds = "train", "decision", "evaluate", "gradients", "chunk", "save", "finish"
        others = {frame.WhichOneof("body") for sent in frames.values() for frame in sent}.difference(kinds)
        assert others <= {"invite", "begin", "relayed_chunk", "release", "bye"}
        kept = {path.name: path.read_bytes() for path in sorted(folder.glob("insurer/**/*.safetensors"))}
        return {pair: [one for one in sent if one.WhichOneof("body") in kinds] for pair, sent in frames.items()}, kept

    clipped, other_labels = {"optimizer.clip_norm": 0.01}, slice(None, None, -1)
    default = view("default", None, clipped)
    assert default == view("other labels", other_labels, clipped)
    assert default != view("unprotected", None, clipped | {"privacy.labels": False})


def test_a_stored_run_that_sent_gradients_goes_on_so_and_needs_trust(tmp_path):
    folder = record.unpack(RELEASE_2, tmp_path / "copy", "columns")
    run = folder / "runs" / "columns"
    assert "labels" in {one.what for one in exposures(StoredRun(run).job())}
    assert not site.find(run, "bank").config.privacy.labels, "the report must not say that the labels were protected"
    splitfl.train(record.jobs_in(folder)["columns"] | {"train.steps": 5}, out=run)
    assert json.loads((run / "manifest.json").read_text())["job"]["privacy.labels"] == "false"
    assert "labels" in {one.what for one in exposures(StoredRun(run).job())}
