"""The credit table at two owners: splitfl's scorecard, beside SecretFlow's linear model and its trees."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from sklearn.metrics import roc_auc_score

import splitfl
from benchmarks import running
from benchmarks.risk import CREDIT, Rows
from splitfl.launch.ports import reserve_port

_BASELINE = Path(__file__).with_name("secretflow_baseline.py")
_MODELS = {"linear": "SecretFlow, logistic regression on secret shares", "trees": "SecretFlow, SecureBoost"}


def measure(_: Path | None) -> str:
    python = os.environ.get("SPLITFL_SECRETFLOW_PYTHON")
    if not python:
        sys.exit("set SPLITFL_SECRETFLOW_PYTHON to the python of an environment with secretflow-lite")
    with running.scratch() as folder:
        job, began = Rows(CREDIT).by_columns(folder, "scorecard"), time.monotonic()
        running.launch(folder / "run", job)
        found = {"splitfl, scorecard": (time.monotonic() - began, splitfl.Run(folder / "run").evaluations[-1]["auc"])}
        found |= {name: _theirs(python, folder, model) for model, name in _MODELS.items()}
    rows = [[name, f"{seconds:.0f}", f"{auc:.3f}"] for name, (seconds, auc) in found.items()]
    return running.table(("contender", "seconds", "held-out AUC"), rows)


def _theirs(python: str, folder: Path, model: str) -> tuple[float, float]:
    with ExitStack() as stack, (folder / "log").open("w") as log:
        ports = [reserve_port(stack).rpartition(":")[2] for _ in range(4)]
        began, processes = time.monotonic(), []
        for owner in ("bank", "insurer"):
            # With -I, this file does not hide the package of its name.
            command = [python, "-I", str(_BASELINE), owner, str(folder), model, *ports]
            processes.append(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
            stack.callback(processes[-1].kill)
        if any(process.wait() for process in processes):
            sys.exit((folder / "log").read_text()[-3000:])
        return time.monotonic() - began, roc_auc_score(*json.loads((folder / "scores.json").read_text()))
