"""Tries every causal language model that transformers lists, small and random, through a whole split job.

    python -m benchmarks.architectures [--write] [NAME ...]

The job takes one step of plain SGD at a learning rate of 1, so its export is the first weights less their gradient.
Its loss, that gradient and its greedy text are compared with transformers' own, which sees each document alone.
"""

import argparse
import json
import logging
import re
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import splitfl
from splitfl.engines.torch.splitter import skeleton, tiny
from splitfl.models.auto import Recipe
from splitfl.tasks import causal_lm

TOLERANCE = 1e-5
LAYERS, LENGTH, EOD, PROMPT, NEW_TOKENS = 4, 16, 10, "Once upon", 6
PAGE = Path(__file__).parents[1] / "docs" / "architectures.md"
_MAX_PARAMETERS = 100_000_000
# Some default configs leave these unset.
_NEEDED = {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1, "head_dim": 32}


class Result(NamedTuple):
    loss: float
    gradient: float
    # "same", "other", or why the split model gave none.
    text: str

    @property
    def failure(self) -> str | None:
        if not max(self.loss, self.gradient) <= TOLERANCE:
            return f"its loss or its gradient is more than {TOLERANCE:g} from the whole model's"
        return None if self.text == "same" else "it trains, but " + self.text.replace("other", "writes another text")


def small_model(name: str, **settings: int) -> Any:
    """From the architecture's default config, with few layers if it allows that."""
    recipe = Recipe("{}", causal_lm.MODEL)
    for config in _small_configs(name, settings):
        with suppress(Exception), tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            config = transformers.AutoConfig.from_pretrained(folder)
            if sum(x.numel() for x in skeleton.build(recipe, config).parameters()) < _MAX_PARAMETERS:
                model = tiny.randomised(recipe, config)
                model(input_ids=torch.arange(11, 20)[None], use_cache=False)
                return model
    return None


def compare(model: Any, folder: Path, settings: dict[str, Any] | None = None) -> Result:
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder / "model")
    rows = np.random.default_rng(0).integers(32, 127, (2, LENGTH + 1))
    rows[0, 6] = EOD
    np.save(folder / "rows.npy", rows)
    job = {
        "model": {"pretrained": folder / "model", "embedding_blocks": 0, "head_blocks": 0},
        "data": {"train": folder / "rows.npy", "tokenizer": "bytes", "seq_length": LENGTH, "eod_id": EOD},
        "data.eval_fraction": None,
        "train": {"steps": 1, "batch_size": 2, "micro_batches": 1},
        "optimizer": {
            "type": "sgd",
            "lr": 1,
            "momentum": 0,
            "warmup_steps": 0,
            "schedule": "constant",
            "clip_norm": None,
        },
        "parties": {role: {"engine": "torch"} for role in ("embedding", "backbone", "head")},
    }
    splitfl.train(job, settings or {}, {"train.steps": 0}, out=folder / "run")
    try:
        ours = splitfl.Run(folder / "run").generate(PROMPT, max_tokens=NEW_TOKENS)
        text = "same" if ours == _greedy(model) else "other"
    except splitfl.InputError as error:
        text = str(error).partition(";")[0].removeprefix("this architecture ")
    run = splitfl.train(job, settings or {}, out=folder / "run")
    run.export(folder / "export")
    documents = [torch.from_numpy(ids)[None] for ids in (rows[0, :7], rows[0, 7:], rows[1])]
    logits = [model(input_ids=ids[:, :-1], use_cache=False).logits[0] for ids in documents]
    loss = torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat([ids[0, 1:] for ids in documents]))
    loss.backward()
    after = dict(transformers.AutoModelForCausalLM.from_pretrained(folder / "export").named_parameters())
    gaps, sizes = [], []
    for name, weight in model.named_parameters():
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        gaps.append((weight - gradient - after[name]).detach().abs().max())
        sizes.append(gradient.abs().max())
    return Result(abs(run.steps[0]["loss"] - loss.item()), float(max(gaps) / max(1, *sizes)), text)


def verdict(name: str) -> str | None:
    """Why it fails, if it does."""
    if not (model := small_model(name)):
        return "not tried: its default config gives no small model that runs"
    with tempfile.TemporaryDirectory() as folder:
        try:
            return compare(model, Path(folder), {"model.task": "causal-lm"}).failure
        except splitfl.InputError as error:
            return "refused: " + re.sub(
                r" \(.*", "", str(error).partition(f"split {model.config.model_type}: ")[2] or str(error)
            )


def _small_configs(name: str, settings: dict[str, int]) -> Iterator[Any]:
    for is_short in (True, False):
        for hidden_too in (True, False):
            with suppress(Exception):
                config = skeleton.config_of(Recipe(json.dumps({"model_type": name} | settings), causal_lm.MODEL))
                for part in skeleton.parts_of(config):
                    unset = [key for key, value in vars(part).items() if value is None and key in _NEEDED]
                    vars(part).update({key: _NEEDED[key] for key in unset})
                    vars(part).update({"is_decoder": True} if hasattr(part, "is_decoder") else {})
                    if is_short:
                        _shorten(part)
                yield tiny.narrowed(config, hidden_too)


def _shorten(config: Any) -> None:
    """Every kind of layer stays."""
    values, count = vars(config), getattr(config, "num_hidden_layers", 0)
    for key, value in list(values.items()):
        if isinstance(value, list) and len(value) == count > LAYERS:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            values[key] = (kinds[:1] * LAYERS + kinds)[-LAYERS:]
        elif type(value) is int and re.search(r"^(n|num|num_hidden|decoder|encoder)_layers?$", key):
            values[key] = min(value, LAYERS)
        elif type(value) is int and "shared_layers" in key:
            values[key] = 0


@torch.no_grad()
def _greedy(model: Any) -> str:
    ids = list(PROMPT.encode())
    for _ in range(NEW_TOKENS):
        if (token := int(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax())) == EOD:
            break
        ids.append(token)
    return bytes(id_ for id_ in ids[len(PROMPT) :] if 0 < id_ < 256).decode(errors="replace")


def report(verdicts: dict[str, str | None]) -> str:
    groups = defaultdict[str | None, list[str]](list)
    for name, why in verdicts.items():
        groups[why].append(f"`{name}`")
    passed = groups.pop(None, [])
    lines = [
        f"Of the {len(verdicts)} causal architectures of transformers {transformers.__version__}, {len(passed)} pass:",
        "",
        ", ".join(passed) + ".",
        "",
        "| why the others do not | architectures |",
        "|---|---|",
    ]
    return "\n".join(
        lines + [f"| {why} | {', '.join(names)} |" for why, names in sorted(groups.items(), key=lambda g: -len(g[1]))]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--write", action="store_true", help=f"Put the result into {PAGE.name}.")
    options, verdicts = parser.parse_args(), dict[str, str | None]()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    for name in options.names:
        try:
            verdicts[name] = verdict(name)
        except Exception as error:
            verdicts[name] = f"it fails with {type(error).__name__}"
            logging.exception(name)
        print(name, verdicts[name] or "passes", flush=True)
    print(text := report(verdicts))
    if options.write:
        PAGE.write_text(PAGE.read_text().partition("## The result")[0] + f"## The result\n\n{text}\n")


if __name__ == "__main__":
    main()
