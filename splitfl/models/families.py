"""The built-in families of language models. Parameters have the names and layouts that transformers gives them."""

from dataclasses import dataclass, field
from typing import Any

from splitfl.models.spec import Architecture

QUERY_LAYER = "query_layer"
QUERY_TABLE = "query_embedding.weight"
UNTIED_TABLE = "lm_head.weight"


@dataclass(frozen=True, kw_only=True)
class Family:
    blocks: str
    embedding_table: str
    final_norm: str
    # With a position table go layer norms and biases. Without one go rotary positions and RMS norms.
    position_table: str | None = None
    # What each module of a block does, to its name.
    modules: dict[str, str]
    # The `model` keys that this family alone has, or for which it has its own default. None: derived from the sizes.
    options: dict[str, Any] = field(default_factory=dict)
    always_biased: tuple[str, ...] = ()
    # Matrices are stored as (in, out).
    transposed: bool = False
    query_layer: bool = False

    @property
    def rotary(self) -> bool:
        return self.position_table is None


_ROTARY_MODULES = {
    "norm1": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "norm2": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_ROTARY_OPTIONS = {
    "activation": "silu",
    "tie_embeddings": False,
    "norm_eps": 1e-6,
    "num_kv_heads": None,
    "head_size": None,
    "rope_theta": 10_000.0,
    "rope_scaling": {},
    "pad_id": None,
}
_WINDOWS = {"sliding_window": 0, "full_attention_layers": []}


def _rotary(options: dict[str, Any], modules: dict[str, str] | None = None, biased: tuple[str, ...] = ()) -> Family:
    return Family(
        blocks="model.layers",
        embedding_table="model.embed_tokens.weight",
        final_norm="model.norm",
        modules=_ROTARY_MODULES | (modules or {}),
        options=_ROTARY_OPTIONS | options,
        always_biased=biased,
    )


FAMILIES = {
    "pangu": Family(
        blocks="blocks",
        embedding_table="word_embedding.weight",
        position_table="position_embedding.weight",
        final_norm="final_norm",
        modules={
            "norm1": "norm1",
            **{name: f"attention.{name}" for name in ("query", "key", "value", "output")},
            "norm2": "norm2",
            **{name: f"ffn.{name}" for name in ("up", "down")},
        },
        options={"activation": "fast_gelu"},
        query_layer=True,
    ),
    "gpt2": Family(
        blocks="transformer.h",
        embedding_table="transformer.wte.weight",
        position_table="transformer.wpe.weight",
        final_norm="transformer.ln_f",
        modules={
            "norm1": "ln_1",
            "qkv": "attn.c_attn",
            "output": "attn.c_proj",
            "norm2": "ln_2",
            "up": "mlp.c_fc",
            "down": "mlp.c_proj",
        },
        options={"activation": "gelu_tanh", "tie_embeddings": True, "norm_eps": 1e-5},
        transposed=True,
    ),
    "llama": _rotary({"attention_bias": False, "mlp_bias": False}),
    "mistral": _rotary({"sliding_window": 4096}),
    "qwen2": _rotary(_WINDOWS, biased=("query", "key", "value")),
    "qwen3": _rotary(
        _WINDOWS | {"attention_bias": False}, {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
    ),
}


def family_of(model: Architecture) -> Family:
    return FAMILIES[model.family]


def output_table(model: Architecture) -> str:
    return family_of(model).embedding_table if model.tie_embeddings else UNTIED_TABLE
