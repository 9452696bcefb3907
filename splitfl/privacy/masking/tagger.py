"""The named-entity model, which runs on the owner's CPU."""

import functools
import importlib.util
import threading
from typing import Any

from splitfl.core import hub
from splitfl.core.errors import InputError

_FILES = ["*.json", "*.txt", "*.model", "*.safetensors"]
# The tokens that two windows of a long text have in common.
_OVERLAP = 32
# A tokenizer serves one thread at a time.
_LOCK = threading.Lock()


def require() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise InputError(
            "privacy.mask finds names with a model that needs torch; run: pip install 'splitfl[torch]', or set"
            " privacy.mask.model: null to use word lists alone, which find fewer"
        )


def entities(model: str, text: str) -> list[tuple[int, int, bool]]:
    """Where each starts and stops, and whether it is a person."""
    with _LOCK:
        return [(one["start"], one["end"], _is_person(one["entity_group"])) for one in _tagger(model)(text)]


def _is_person(label: str) -> bool:
    return label.upper().rpartition("-")[2] in ("PER", "PERSON", "NAME")


@functools.cache
def _tagger(name: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = hub.folder(name, _FILES, "privacy.mask.model")
    try:
        model = transformers.AutoModelForTokenClassification.from_pretrained(
            folder, use_safetensors=True, trust_remote_code=False, use_kernels=False
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"privacy.mask.model: cannot load {name}: {error!s:.300}") from None
    if not any(map(_is_person, model.config.id2label.values())):
        raise InputError(f"privacy.mask.model: {name} has no label PER, PERSON or NAME, so it finds no names")
    tokenizer.model_max_length = min(tokenizer.model_max_length, model.config.max_position_embeddings - 2)
    options = {"aggregation_strategy": "simple", "stride": min(_OVERLAP, tokenizer.model_max_length // 4)}
    return transformers.pipeline("token-classification", model=model, tokenizer=tokenizer, device="cpu", **options)
