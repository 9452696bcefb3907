"""`splitfl init`: a commented job that fits a pretrained model and some data."""

import json
import math
import textwrap
from pathlib import Path
from typing import NamedTuple

from splitfl.core import urls
from splitfl.core.errors import InputError
from splitfl.engines import torch
from splitfl.engines.stage import QUANTISED_BITS
from splitfl.job import defaults, saved
from splitfl.job.load import Settings, build, override
from splitfl.job.names import PARTY_ROLES
from splitfl.job.schema import CAUSAL_LM, Config
from splitfl.job.topology import topology_of
from splitfl.models.model_files import ModelFiles
from splitfl.models.upstream import checkpoints_in
from splitfl.planning import objectives, settling
from splitfl.planning.fitting import Fitting
from splitfl.privacy import exposure
from splitfl.runs.checkpoints import migrations
from splitfl.tasks import registry

# Where `splitfl launch` trains the job that `splitfl init` writes by default.
RUN = Path("runs", "job")

_COMMENTS = {
    "model.embedding_blocks": "blocks that stay at the owner, before the provider's",
    "model.head_blocks": "and after them",
    "lora.rank": "0 trains all the weights; then lower optimizer.lr to about 2e-5",
    "data.eval_fraction": "the share that is held out to measure on",
    "data.seq_length": "tokens a row; `splitfl data` shows what does not fit",
    "train.objective": "sft, dpo, kto, grpo, or your own package.module:function",
    "train.batch_size": "rows a step",
    "train.micro_batches": "more of them need less memory, and give the same result",
    "train.early_stopping": "stop after this many evaluations in a row that are no better",
    "optimizer.decay_steps": "change it with train.steps: the learning rate is 0 from here on",
    "parties.backbone.engine": "torch or mindspore; add `device: gpu` where there is one",
    "parties.backbone.precision": "the fastest here; fp32 is faster on a CPU without bf16",
}
_COMMENTS_WITHOUT_PROVIDER = _COMMENTS | {
    "model.backbones": "no provider: the whole model runs at the owner",
    "parties.head.engine": _COMMENTS["parties.backbone.engine"],
    "model.embedding_blocks": "blocks that the embedding runs; the head runs the rest",
}


class Starter(NamedTuple):
    text: str
    config: Config


def sources(model: str, train: list[str], held_out: list[str] | None) -> Settings:
    return {"model.pretrained": model, "data.train": train} | ({"data.eval": held_out} if held_out else {})


def with_lora(*layers: Settings) -> list[Settings]:
    """A job that leaves `lora.rank` unset trains in full. One that `init` writes has adapters."""
    config = settling.draft(layers)
    if config.model.is_custom or config.model.is_tabular:
        raise InputError("--model is for pretrained models; docs/own-models.md has a job for your own")
    if any("lora.rank" in layer for layer in layers):
        return list(layers)
    return [{"lora.rank": Fitting(config, (), (), None).lora_rank()}, *layers]


def write_job(model: str, train: list[str], held_out: list[str] | None, given: Settings) -> Starter:
    """`given` are settings of the user's, which the job keeps and is fitted around."""
    if given.get("train.steps") == 0:
        raise InputError("splitfl init writes a job that trains; add --set train.steps=0 when you run it")
    layers = with_lora(sources(model, train, held_out), given)
    config = settling.draft(layers)
    topology = topology_of(config)
    readers = [topology.parties[topology.routes[0].last]]
    layers.append(objectives.chosen(config, readers, None, topology.nodes))
    config, stated = settling.draft(layers), settling.stated_in(layers)
    fitting = Fitting(config, stated, readers, None)
    if not (config.data.eval or fitting.size.can_be_split):
        raise InputError(
            f"{', '.join(map(urls.shown, train))} is too little to hold any of it out; add more, or name held-out data"
            " with --eval"
        )
    settings = {key: value for layer in layers for key, value in layer.items() if key != "train.epochs"}
    chosen = settling.fitted(config, fitting, topology.nodes, {})
    if chosen.get("train.micro_batches") != fitting.shape(True, shares_cores=True).get("train.micro_batches"):
        del chosen["train.micro_batches"]  # It follows from where the parties run.
    if config.train.epochs:
        size = chosen.get("train.batch_size", config.train.batch_size)
        steps = math.ceil(config.train.epochs * math.ceil(fitting.training_rows() / size))
        chosen |= {"train.steps": steps} | defaults.schedule(config.train, steps, True, {})
    if fitting.described.model.task:
        chosen["model.task"] = fitting.described.model.task
    chosen |= settling.engines(config, stated)
    chosen |= fitting.unset(_precisions(layers))
    if not topology.has_provider:
        chosen = {key: value for key, value in chosen.items() if not key.startswith("parties.backbone.")}
    settings = {"model.pretrained": model} | chosen | settings
    config = build(settings)
    has_section = any(key.startswith("privacy.") for key in settings)
    comments = _COMMENTS if topology.has_provider else _COMMENTS_WITHOUT_PROVIDER
    return Starter(_commented(settings, comments) + _choice_of_trust(config, has_section), config)


def with_precisions(layers: list[Settings], run: Path) -> list[Settings]:
    """Beneath them, those that `init` would write, or those of the run's last start."""
    if not (run / saved.FILE).exists():
        return [_precisions(layers), *layers]
    try:
        earlier = migrations.saved_settings(run)
    except InputError:  # The file is damaged, and will be written again.
        return layers
    keys = [f"parties.{role}.{key}" for role in PARTY_ROLES for key in ("precision", "frozen_precision")]
    return [{key: earlier[key] for key in keys if earlier.get(key)}, *layers]


def _precisions(layers: list[Settings]) -> Settings:
    """For a language model's parties on torch: bf16 where it is the faster, and the bits that it was published in."""
    config = settling.draft(layers)
    config = override(registry.described(config), settling.engines(config, settling.stated_in(layers)))
    roles = [role for role in PARTY_ROLES if config.party(role).engine == "torch"]
    if not roles or config.model.task not in (None, CAUSAL_LM):
        return {}
    found: Settings = {}
    published = _published_as(config) if config.lora.rank else None
    for role in roles:
        # A provider's hardware is not known here.
        if not (config.provider or config.privacy.dp) and torch.has_fast_bf16(config.party(role).device):
            found[f"parties.{role}.precision"] = "bf16"
        if published in QUANTISED_BITS:
            found[f"parties.{role}.frozen_precision"] = published
    return found


def _published_as(config: Config) -> str | None:
    name = str(config.model.pretrained)
    return None if checkpoints_in(name) else ModelFiles(name, config.model.revision, [], True, False).quantised_as


def _choice_of_trust(config: Config, has_section: bool) -> str:
    """A comment, since only the user can make that choice. A section that is written twice would be refused."""
    found = exposure.untrusted(config)
    if not found:
        return ""
    readers = ", ".join(dict.fromkeys(one.reader for one in found))
    if has_section:
        action, line = "add this line under privacy", f"#   trust: [{readers}]"
    else:
        action, line = "remove the # from the next line", f"# privacy: {{trust: [{readers}]}}"
    text = f"Between sites, this job is refused, because {found[0].describe()}. To allow that, {action}."
    return textwrap.fill(text, 118, initial_indent="# ", subsequent_indent="# ") + f"\n{line}\n"


def _commented(settings: Settings, comments: dict[str, str]) -> str:
    lines = [
        "# A job for splitfl. Paths are relative to the working directory, and docs/configuration.md has every key."
    ]
    order, above = list(Config.model_fields), list[str]()
    for key in sorted(settings, key=lambda key: (order.index(key.split(".")[0]), key.split(".")[:-1])):
        *sections, name = key.split(".")
        for depth, section in enumerate(sections):
            if sections[: depth + 1] != above[: depth + 1]:
                lines.append(f"{'  ' * depth}{section}:")
        above = sections
        # JSON is YAML, and quotes whatever a path holds.
        line = f"{'  ' * len(sections)}{name}: {json.dumps(settings[key], ensure_ascii=False)}"
        lines.append(f"{line:26}  # {comments[key]}" if key in comments else line)
    return "\n".join(lines) + "\n"
