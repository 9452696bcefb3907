"""A small job for every task and objective, and the settings that put one on the device."""

import functools
from pathlib import Path

from tests.support import objectives, problem_types, tasks
from tests.support.columns import by_columns
from tests.support.hub import job_for, make_model, on
from tests.support.jobs import PARTIES, tiny_job
from tests.support.own import own_job
from tests.support.owners import federation

LORA = {"lora.rank": 4}
ENDS = {"model.embedding_blocks": 1, "model.head_blocks": 1}
SHORT = {"train.steps": 2, "train.micro_batches": 2}


def everywhere(**settings):
    return {f"parties.{role}.{key}": value for role in PARTIES for key, value in settings.items()}


def on_gpu(precision="fp32", **settings):
    return everywhere(device="gpu", precision=precision, **settings)


def language_model(family, folder, **settings):
    job = job_for(tiny_job(folder), make_model(folder / "model", family, **settings))
    return job | ENDS | {"data.eod_id": 6}


def _objective(name, family, folder, settings=None):
    return objectives.job_of(name, objectives.base(folder / "model", family), folder) | (settings or {})


def _own_objective(function, folder):
    return _objective("dpo", "llama", folder, {"train.objective": f"{objectives.MODULE}:{function}", "train.beta": 0.1})


def _regression(folder):
    return problem_types.job_of(folder, len, problem_type="regression", num_labels=1)


def _multi_label(folder):
    def labels(words):
        return ["Good"] if len(words) % 2 else ["Good", "Bad"]

    return problem_types.job_of(folder, labels, problem_type="multi_label_classification")


BUILDERS = {
    "pangu": tiny_job,
    "llama": functools.partial(language_model, "llama", pad_token_id=None),
    "mistral, lora": lambda folder: language_model("mistral", folder, head_dim=8) | LORA,
    "gemma2, lora": lambda folder: language_model("gemma2", folder) | LORA,
    "mixtral": functools.partial(language_model, "mixtral"),
    "mamba": functools.partial(language_model, "mamba"),
    **{task: functools.partial(tasks.make_job, task=task) for task in tasks.MODELS},
    "regression": _regression,
    "multi-label": _multi_label,
    "table": by_columns,
    "own model": lambda folder: own_job(folder, on("torch")),
    "owners": federation,
    "dpo": functools.partial(_objective, "dpo", "llama"),
    "kto": functools.partial(_objective, "kto", "phi", settings=objectives.LORA),
    "grpo": functools.partial(_objective, "grpo", "llama", settings=objectives.LORA),
    "own objective": functools.partial(_own_objective, "own_dpo_of_logits"),
}


def job_named(name, folder: Path):
    return BUILDERS[name](folder) | on("torch") | SHORT
