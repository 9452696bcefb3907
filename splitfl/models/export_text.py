"""The settings with which transformers tokenises an export as training did, and stops where an answer ends."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from splitfl.data.text import tokenizer as tokenizers
from splitfl.data.text.chat_template import ChatTemplate, with_defaults
from splitfl.data.text.tokenizer import SubwordTokenizer
from splitfl.job.schema import Config
from splitfl.models.config_json import read_json
from splitfl.models.model_files import GENERATION_SETTINGS

# It takes tokenizer.json as it is. A model's own class rebuilds the tokenizer by that model's rules.
_PLAIN_CLASS = "PreTrainedTokenizerFast"
_PLAIN_MODULE = "tokenization_plain"
# With these, transformers would change what tokenizer.json does.
_OVERRIDES = ("add_bos_token", "add_eos_token", "auto_map")


def end_ids(base: Path, *others: int | None) -> list[int]:
    """All the tokens at which a text ends: `others`, and those of the pretrained model whose settings are in `base`."""
    stated = _settings(base / GENERATION_SETTINGS).get("eos_token_id")
    ids = [*others, *(stated if isinstance(stated, list) else [stated])]
    return [id_ for id_ in dict.fromkeys(ids) if isinstance(id_, int)]


def text_files(base: Path, config: Config) -> dict[str, str]:
    """By name, the files that take the place of those in `base`."""
    if not (base / tokenizers.FILE).exists():
        return {}
    tokenizer, keywords = SubwordTokenizer(base / tokenizers.FILE), config.data.chat_template_kwargs or {}
    settings = {key: value for key, value in _settings(base / tokenizers.SETTINGS).items() if key not in _OVERRIDES}
    # A model's own class would have supplied these.
    settings |= tokenizer.named_tokens | {"model_input_names": ["input_ids", "attention_mask"]}
    found = {}
    if (
        "qwen2" in (config.model.family, config.model.transformers_settings.get("model_type"))
        and not tokenizer.is_qwen2s
    ):
        # For this family, transformers heeds the tokenizer's class only if it is also offered one as code.
        settings["auto_map"] = {"AutoTokenizer": [None, f"{_PLAIN_MODULE}.{_PLAIN_CLASS}"]}
        found[f"{_PLAIN_MODULE}.py"] = f"from transformers import {_PLAIN_CLASS}  # noqa: F401\n"
    for name, file in (("default", tokenizers.TEMPLATE), ("tool_use", tokenizers.TOOL_TEMPLATE)):
        if name in tokenizer.chat_templates:
            settings.pop("chat_template", None)
            found[file] = with_defaults(tokenizer.chat_templates[name], keywords)
    ends = end_ids(base, config.data.eod_id, ChatTemplate(tokenizer, keywords).end_of_turn)
    generation = {
        key: value for key, value in _settings(base / GENERATION_SETTINGS).items() if key != "_from_model_config"
    }
    generation |= {"eos_token_id": ends} if ends else {}
    records = {tokenizers.SETTINGS: settings | {"tokenizer_class": _PLAIN_CLASS}, GENERATION_SETTINGS: generation}
    return found | {name: json.dumps(record, indent=2) + "\n" for name, record in records.items()}


def _settings(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(read_json(path))
    return {}
