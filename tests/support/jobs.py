"""Small jobs, and what their runs leave on disk. Most tests share one shape, so that it is compiled once."""

import json
import os
from pathlib import Path

import numpy as np
import yaml
from safetensors.numpy import load_file

from splitfl.job.load import build
from splitfl.launch.training import simulate

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "tests" / "fixtures" / "pangu-reference"
TEXT = Path(os.environ.get("SPLITFL_WIKITEXT", ROOT.parent / "shared" / "wikitext-2")) / "test.txt"
PARTIES = ("embedding", "backbone", "head")
VOCAB, LENGTH, EOD = 96, 16, 6

TINY = {
    "model.vocab_size": VOCAB,
    "model.hidden_size": 32,
    "model.num_layers": 3,
    "model.num_heads": 4,
    "data.seq_length": LENGTH,
    "data.eod_id": EOD,
    "train.batch_size": 4,
    "train.steps": 6,
    "train.eval_every": 0,
    "train.checkpoint_every": 0,
    "optimizer.lr": 3e-3,
    "optimizer.warmup_steps": 2,
    "optimizer.decay_steps": 30,
    "timeouts.wait": 120,
}


def learnable_ids(count, seed=0):
    """Each id mostly follows from the one before it, and about one in twelve ends a document."""
    rng = np.random.default_rng(seed)
    ids = 10 + np.cumsum(rng.choice([1, 1, 1, 2], count)) % 40
    return np.where(rng.random(count) < 1 / 12, EOD, ids)


def tiny_job(folder):
    """27 training rows and 6 held-out rows, the last of each cut short."""
    np.save(folder / "train.npy", learnable_ids(26 * LENGTH + 8))
    np.save(folder / "eval.npy", learnable_ids(5 * LENGTH + 4, seed=1))
    return TINY | {"data.train": str(folder / "train.npy"), "data.eval": str(folder / "eval.npy")}


def write_job(path, settings):
    path.write_text(yaml.safe_dump(settings))
    return path


def train(settings, run, **options):
    simulate(build(settings), run, **options)
    return Run(run)


class Run:
    """Reads a run's files as a user's script would."""

    def __init__(self, path):
        self.path = Path(path)

    def lines(self, kind):
        path = self.path / "metrics.jsonl"
        whole = path.read_text().split("\n")[:-1] if path.exists() else []
        return [line for line in map(json.loads, whole) if line["kind"] == kind]

    def column(self, name, kind="train"):
        return [line[name] for line in self.lines(kind)]

    @property
    def losses(self):
        return self.column("loss")

    @property
    def committed(self):
        path = self.path / "manifest.json"
        return [commit["step"] for commit in json.loads(path.read_text())["checkpoints"]] if path.exists() else []

    def checkpoint(self, role, step=None):
        return self.path / role / f"step-{self.committed[-1] if step is None else step:08d}"

    @property
    def parties(self):
        return list(json.loads((self.path / "manifest.json").read_text())["checkpoints"][0]["digests"])

    def tensors(self, kind, step=None, roles=None):
        files = [self.checkpoint(role, step) / f"{kind}.safetensors" for role in roles or self.parties]
        return {name: array for file in files for name, array in load_file(file).items()}

    def weights(self, step=None, roles=None):
        return self.tensors("weights", step, roles)

    def figures(self):
        """The metrics, but for the times."""
        return [line | {"seconds": 0, "time": 0} for kind in ("train", "eval") for line in self.lines(kind)]


def assert_identical(ours, theirs):
    assert ours and ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name].tobytes() != theirs[name].tobytes()] == []


def assert_same_run(ours, theirs):
    assert ours.figures() == theirs.figures()
    for kind in ("weights", "optimizer"):
        assert_identical(
            *(
                {
                    f"{party} {name}": array
                    for party in run.parties
                    for name, array in run.tensors(kind, roles=[party]).items()
                }
                for run in (ours, theirs)
            )
        )


def assert_close(ours, theirs, tolerance=1e-4):
    """Each tensor within `tolerance` of its norm.

    Left out are the weights that cannot change the loss: their gradient is rounding noise, which Adam magnifies. A key
    bias shifts all of a query's scores alike, and the query at position 0 has one key to choose from.
    """
    assert ours and ours.keys() == theirs.keys()
    for name in ours:
        gap = ours[name] - theirs[name]
        if name.endswith("c_attn.bias"):
            gap = gap.reshape(3, -1)[::2]
        elif name == "query_embedding.weight":
            gap = gap[1:]
        if not name.endswith("attention.key.bias"):
            assert np.linalg.norm(gap) <= tolerance * np.linalg.norm(theirs[name]), name


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and not path.name.endswith(".lock")}
