"""What llama.cpp computes for each architecture, and a model's settings and weights in its terms."""

import logging
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np

from splitfl.core.tensors import Lazy
from splitfl.models.gguf import refusal
from splitfl.models.rope import factors

log = logging.getLogger(__name__)

# A soft cap that is too high to change a logit, for an architecture that always has one.
_NO_CAP = 65536.0
_SLIDING, _FULL = "sliding_attention", "full_attention"
_ROPE_KEYS = {
    "default": set[str](),
    "linear": {"factor"},
    "yarn": {"factor", "original_max_position_embeddings"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    id: gguf.MODEL_ARCH
    activations: tuple[str, ...] = ("silu",)
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    # The modules whose biases llama.cpp adds.
    biased: tuple[str, ...] = ()
    may_be_untied: bool = True
    # It rotates neighbouring dimensions of a head together, where transformers pairs the head's two halves.
    rotates_neighbours: bool = False
    # transformers adds this to a norm's weight, and llama.cpp does not.
    norm_offset: float = 0.0
    # Of this many blocks in a row, all but the last have a sliding window. Zero: none has.
    window_period: int = 0
    always_caps_logits: bool = False
    # At this depth, llama.cpp scales queries by the model's width for each head, and not by a head's size.
    largest_depth: int = 0


_QKV = ("q_proj", "k_proj", "v_proj")
_GELU = ("gelu_pytorch_tanh", "gelu_new")
_LLAMA = Architecture(
    id=gguf.MODEL_ARCH.LLAMA,
    rope_types=("default", "linear", "yarn", "llama3"),
    biased=(*_QKV, "o_proj", "gate_proj", "up_proj", "down_proj"),
    rotates_neighbours=True,
)
# By transformers' `model_type`.
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Architecture(id=gguf.MODEL_ARCH.QWEN2, biased=_QKV),
    "qwen3": Architecture(id=gguf.MODEL_ARCH.QWEN3),
    # The first Gemma's files say "gelu", which differs from the approximation less than llama.cpp's table of it does.
    "gemma": Architecture(id=gguf.MODEL_ARCH.GEMMA, activations=(*_GELU, "gelu"), may_be_untied=False, norm_offset=1.0),
    "gemma2": Architecture(
        id=gguf.MODEL_ARCH.GEMMA2,
        activations=_GELU,
        rope_types=("default",),
        may_be_untied=False,
        norm_offset=1.0,
        window_period=2,
        always_caps_logits=True,
        largest_depth=46,
    ),
    "gemma3_text": Architecture(
        id=gguf.MODEL_ARCH.GEMMA3,
        activations=_GELU,
        rope_types=("default", "linear"),
        norm_offset=1.0,
        window_period=6,
        largest_depth=62,
    ),
}


class Model:
    def __init__(self, settings: dict[str, Any]) -> None:
        """`settings` are transformers' config, with its defaults. What llama.cpp would compute otherwise is refused."""
        self._settings, self._type = settings, settings["model_type"]
        if self._type not in ARCHITECTURES:
            raise refusal(f"splitfl writes GGUF for {', '.join(ARCHITECTURES)}, and this model is a {self._type:.80}")
        self._architecture = ARCHITECTURES[self._type]
        self.name = gguf.MODEL_ARCH_NAMES[self._architecture.id]
        self._depth, self._heads = settings["num_hidden_layers"], settings["num_attention_heads"]
        self._head_size = settings.get("head_dim") or settings["hidden_size"] // self._heads
        rope = settings["rope_parameters"]
        self._rope, self._window_rope = rope.get(_FULL, rope), rope.get(_SLIDING, rope)
        self._window = settings.get("sliding_window") or 0
        self._layer_types = settings.get("layer_types") or [_SLIDING if self._window else _FULL] * self._depth
        if key := self._unmatched_key():
            raise refusal(f"llama.cpp cannot compute a {self._type} with this model's {key}")

    def add_settings(self, writer: gguf.GGUFWriter) -> None:
        settings, architecture = self._settings, self._architecture
        writer.add_block_count(self._depth)
        writer.add_context_length(self._context_length())
        writer.add_embedding_length(settings["hidden_size"])
        writer.add_feed_forward_length(settings["intermediate_size"])
        writer.add_head_count(self._heads)
        writer.add_head_count_kv(settings.get("num_key_value_heads") or self._heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(settings["rms_norm_eps"])
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(self._rope["rope_theta"])
        if self._rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(self._rope["rope_type"]))
            writer.add_rope_scaling_factor(self._rope["factor"])
        if self._rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(self._rope["original_max_position_embeddings"])
        if architecture.window_period:
            writer.add_sliding_window(self._window)
            writer.add_rope_freq_base_swa(self._window_rope["rope_theta"])
            # Ollama's name for it.
            writer.add_float32(f"{self.name}.rope.local.freq_base", self._window_rope["rope_theta"])
        if architecture.always_caps_logits:
            writer.add_attn_logit_softcapping(settings["attn_logit_softcapping"] or _NO_CAP)
        if architecture.always_caps_logits or settings.get("final_logit_softcapping"):
            writer.add_final_logit_softcapping(settings["final_logit_softcapping"] or _NO_CAP)

    def tensors(self, weights: Lazy) -> Lazy:
        """From FP32 weights under transformers' names."""
        names, sources = gguf.get_tensor_name_map(self._architecture.id, self._depth), {}
        for name in weights:
            theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if not theirs or not self._is_used(name):
                raise refusal(f"llama.cpp's {self.name} has no place for this model's {name}")
            sources[theirs] = name
        layout = {theirs: weights.layout[name] for theirs, name in sources.items()}
        found = Lazy(layout, lambda theirs: self._converted(sources[theirs], weights[sources[theirs]]))
        if self._rope["rope_type"] == "llama3":
            return found | Lazy.of({"rope_freqs.weight": self._llama3_divisors()})
        return found

    def _unmatched_key(self) -> str | None:
        settings, architecture = self._settings, self._architecture
        activation = "hidden_activation" if "hidden_activation" in settings else "hidden_act"
        if settings[activation] not in architecture.activations:
            return activation
        for rope in (self._rope, self._window_rope):
            if rope["rope_type"] not in architecture.rope_types:
                return "rope_type"
            if others := rope.keys() - {"rope_type", "type", "rope_theta"} - _ROPE_KEYS[rope["rope_type"]]:
                return min(others)
        if settings.get("use_bidirectional_attention"):
            return "use_bidirectional_attention"
        if not (period := architecture.window_period):
            return None
        if self._window_rope["rope_type"] != "default":
            return "rope_type"
        if self._layer_types != [_SLIDING if (index + 1) % period else _FULL for index in range(self._depth)]:
            return "layer_types"
        is_largest = self._depth == architecture.largest_depth
        scalar = settings["hidden_size"] // self._heads if is_largest else self._head_size
        return None if settings["query_pre_attn_scalar"] == scalar else "query_pre_attn_scalar"

    def _context_length(self) -> int:
        """Within a window's length, it makes no difference that llama.cpp lacks the window."""
        length = self._settings["max_position_embeddings"]
        if self._architecture.window_period or _SLIDING not in self._layer_types or not 0 < self._window < length:
            return length
        log.warning(
            f"llama.cpp has no sliding window for {self._type}, so the GGUF file states a context of"
            f" {self._window:,} tokens. A longer context gives other text."
        )
        return self._window

    def _is_used(self, name: str) -> bool:
        *_, module, kind = name.split(".")
        if kind == "bias":
            return module in self._architecture.biased
        return module != "lm_head" or self._architecture.may_be_untied

    def _converted(self, name: str, weight: np.ndarray) -> np.ndarray:
        module = name.split(".")[-2]
        if module.endswith("norm"):
            return weight + np.float32(self._architecture.norm_offset)
        if module in ("q_proj", "k_proj") and self._architecture.rotates_neighbours:
            rows = np.arange(len(weight)).reshape(-1, 2, self._head_size // 2)
            return weight[rows.transpose(0, 2, 1).reshape(-1)]
        return weight

    def _llama3_divisors(self) -> np.ndarray:
        """llama.cpp divides each rotary frequency by one of these."""
        speeds = self._rope["rope_theta"] ** -(np.arange(0, self._head_size, 2) / self._head_size)
        return (1 / factors(speeds, self._rope)).astype(np.float32)
