"""A model's `config.json`, as transformers has it, to splitfl's `model` keys and back."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from splitfl.core.errors import InputError
from splitfl.models.families import FAMILIES
from splitfl.models.spec import Architecture

FILE = "config.json"

_SIZES = ("vocab_size", "hidden_size", "num_layers", "num_heads", "ffn_hidden_size", "max_positions")
# splitfl's key to the file's.
_PANGU = {key: key for key in (*_SIZES, "activation")}
_GPT2 = {
    "vocab_size": "vocab_size",
    "hidden_size": "n_embd",
    "num_layers": "n_layer",
    "num_heads": "n_head",
    "ffn_hidden_size": "n_inner",
    "max_positions": "n_positions",
    "activation": "activation_function",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "layer_norm_epsilon",
}
_ROTARY = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "ffn_hidden_size": "intermediate_size",
    "max_positions": "max_position_embeddings",
    "activation": "hidden_act",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "num_kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "attention_bias": "attention_bias",
    "mlp_bias": "mlp_bias",
    "pad_id": "pad_token_id",
}
_ACTIVATIONS = {"quick_gelu": "fast_gelu", "gelu_new": "gelu_tanh", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
_WRITTEN_ACTIVATIONS = {"fast_gelu": "quick_gelu", "gelu_tanh": "gelu_pytorch_tanh"}
# Options that change the maths, with the one value that splitfl computes.
_REQUIRED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "partial_rotary_factor": 1,
}
_CLASSES = {"gpt2": "GPT2LMHeadModel"}


def read_json(path: Path) -> Any:
    """A number that JSON lacks is kept as transformers writes it."""
    return json.loads(path.read_text(encoding="utf-8-sig"), parse_constant=lambda name: {"__float__": name})


def _keys(family: str) -> dict[str, str]:
    keys = {"pangu": _PANGU, "gpt2": _GPT2}.get(family, _ROTARY)
    return {ours: theirs for ours, theirs in keys.items() if ours in _SIZES or ours in FAMILIES[family].options}


def read(settings: dict[str, Any]) -> dict[str, Any]:
    family = settings.get("model_type")
    if family not in FAMILIES:
        raise InputError(
            f"model.pretrained: the architecture {family!s:.80} is not supported; splitfl has {', '.join(FAMILIES)}"
        )
    rope = dict(settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    for key, value in _REQUIRED.items():
        if (found := rope.pop(key, settings.get(key))) not in (None, value):
            raise InputError(f"model.pretrained: {key} = {found!s:.80} is not supported")
    stated: dict[str, Any] = {"family": family, "head_size": 128 if family == "qwen3" else None}
    stated |= {ours: settings[theirs] for ours, theirs in _keys(family).items() if theirs in settings}
    if stated.get("activation") in _ACTIVATIONS:
        stated["activation"] = _ACTIVATIONS[stated["activation"]]
    if (stated.get("pad_id") or 0) < 0:
        del stated["pad_id"]
    if FAMILIES[family].rotary:
        stated["rope_theta"] = rope.pop("rope_theta", settings.get("rope_theta"))
        kind = rope.pop("rope_type", rope.pop("type", "default"))
        stated["rope_scaling"] = {} if kind == "default" else {"rope_type": kind, **rope}
    if family == "mistral" or (family.startswith("qwen") and settings.get("use_sliding_window")):
        stated["sliding_window"] = settings.get("sliding_window", 4096) or 0
    if family.startswith("qwen") and stated.get("sliding_window"):
        kinds = settings.get("layer_types") or ["full_attention"] * settings.get("max_window_layers", 28)
        stated["full_attention_layers"] = [index for index, kind in enumerate(kinds) if kind == "full_attention"]
    return {key: value for key, value in stated.items() if value is not None}


def write(model: Architecture) -> dict[str, Any]:
    family, values = model.family, asdict(model)
    if family != "pangu":
        values["activation"] = _WRITTEN_ACTIVATIONS.get(model.activation, model.activation)
    settings = {"model_type": family} | {theirs: values[ours] for ours, theirs in _keys(family).items()}
    if family != "pangu":
        settings["architectures"] = [_CLASSES.get(family, f"{family.capitalize()}ForCausalLM")]
    if FAMILIES[family].rotary:
        # In the spelling that old and new releases of transformers both read.
        settings |= {"rope_theta": model.rope_theta, "rope_scaling": dict(model.rope_scaling) or None}
    if "sliding_window" in FAMILIES[family].options:
        settings["sliding_window"] = model.sliding_window or None
    if family.startswith("qwen"):
        kinds = ["sliding_attention" if model.window(index) else "full_attention" for index in range(model.num_layers)]
        settings |= {"use_sliding_window": bool(model.sliding_window), "layer_types": kinds}
    return settings
