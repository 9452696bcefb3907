"""A small model at the owner, which drafts tokens for the split one."""

import inspect
from collections.abc import Callable

import torch
import transformers
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from splitfl.core import hub
from splitfl.core.errors import InputError
from splitfl.data.text.tokenizer import Tokenizer, open_tokenizer
from splitfl.engines.sequence import common_length
from splitfl.engines.torch import LOCK

_KEY = "generation.drafts"
_SAMPLE = "The 12 owners train one model"
_MAX_TOKENS = 6
# A draft ends with a token that the small model is less sure of than this.
_SURE = 0.4


class DraftModel:
    def __init__(self, name: str, tokenizer: Tokenizer) -> None:
        folder = hub.folder(name, ["*.json", "*.safetensors"], _KEY, None)
        self._size = tokenizer.vocab_size
        transformers.logging.disable_progress_bar()
        try:
            with LOCK:
                self._model = transformers.AutoModelForCausalLM.from_pretrained(
                    folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, use_kernels=False
                )
        except (OSError, ValueError) as error:
            raise InputError(f"{_KEY}: cannot load {name} as a causal language model: {error!s:.200}") from None
        if _is_recurrent(self._model):
            raise InputError(f"{_KEY}: {name} has a recurrent state, so it cannot draft; name another model, or prompt")
        ours, theirs = (one.encode_with_offsets([_SAMPLE])[0][0] for one in (tokenizer, open_tokenizer(str(folder))))
        if ours.tolist() != theirs.tolist():
            raise InputError(f"{_KEY}: {name} has another tokenizer than this run; name a model of the same family")
        keywords = inspect.signature(self._model.forward).parameters
        self._cache_keyword = "cache" if "cache" in keywords else "past_key_values"
        config = self._model.config.get_text_config()
        self._known_ids, self._positions = config.vocab_size, getattr(config, "max_position_embeddings", None)

    def new_drafter(self) -> Callable[[list[int], int], list[int]]:
        cache, cached = transformers.DynamicCache(), list[int]()

        def draft(context: list[int], limit: int) -> list[int]:
            limit = min(limit, _MAX_TOKENS, (self._positions or len(context) + limit) - len(context))
            if limit <= 0 or max(context) >= self._known_ids:
                return []
            kept = common_length(cached, context[:-1])
            if kept < len(cached):
                cache.crop(kept - len(cached))
            drafted = self._continue(context[kept:], cache, limit)
            cached[:] = context + drafted[:-1]
            return drafted

        return draft

    def _continue(self, ids: list[int], cache: transformers.DynamicCache, limit: int) -> list[int]:
        drafted: list[int] = []
        with LOCK, torch.no_grad():
            while len(drafted) < limit:
                given = torch.tensor([drafted[-1:] or ids])
                logits = self._model(given, use_cache=True, logits_to_keep=1, **{self._cache_keyword: cache}).logits
                chance, token = logits[0, -1, : self._size].softmax(0).max(0)
                drafted.append(int(token))
                if chance < _SURE:
                    break
        return drafted


def _is_recurrent(model: transformers.PreTrainedModel) -> bool:
    """Such a state cannot go back to before a draft that was wrong."""
    layers = transformers.DynamicCache(config=model.config).layers
    return any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
