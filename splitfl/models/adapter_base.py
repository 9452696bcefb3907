"""What an adapter changes in its base besides the weights: the settings in `config.json`, and the tokenizer's files."""

import re
import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from filelock import FileLock

from splitfl.core import files, hub, seeds
from splitfl.core.errors import InputError, write_error
from splitfl.models import config_json
from splitfl.models.adapter import HEAD_SETTINGS, Adapter
from splitfl.models.config_json import read_json

_TABLE = re.compile(
    r"(.*\.)?(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|shared|lm_head|embed_out)\.weight"
)
# A head's last layer. DETR's has one more output than it has classes.
_HEAD = re.compile(
    r"((classifier|score|classification_head|class_embed)(\.out_proj|\.\d+)?|(?P<detr>class_labels_classifier))\.weight"
)
_ENDINGS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
_CLASS_KEYS = ("id2label", "label2id", "num_labels", "problem_type")

_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.spm")
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*")
_TOKENIZER = (*_VOCABULARIES, *_TEMPLATES, "merges.txt", "*token*.json")


def adapted_settings(adapter: Adapter, base: dict[str, Any]) -> dict[str, Any]:
    """The config.json that the merged model would have."""
    settings = _with_head(adapter, base)
    if size := _vocabulary_size(adapter, vocabulary_size(base)):
        if "text_config" in settings:
            settings["text_config"] = settings["text_config"] | {"vocab_size": size}
        else:
            settings["vocab_size"] = size
    if _separates_tables(adapter) and not base.get("is_encoder_decoder"):
        settings["tie_word_embeddings"] = False
    return settings


def vocabulary_size(settings: dict[str, Any]) -> int:
    return settings.get("text_config", settings).get("vocab_size") or 0


def is_table(path: str) -> bool:
    return bool(_TABLE.fullmatch(path))


def combined_folder(own: Path, base: Path, patterns: list[str]) -> Path:
    """One that has the files which match `patterns`: the adapter's `own`, and those of its base that they leave."""
    ours, theirs = _matching(own, patterns), _matching(base, [*patterns, config_json.FILE])
    if not ours:
        return base
    replaced: tuple[str, ...] = ()
    if any(_is_among(name, _VOCABULARIES) for name in ours):
        replaced = _TOKENIZER
    elif _has_template(ours):
        replaced = _TEMPLATES
    chosen = {name: path for name, path in theirs.items() if not _is_among(name, replaced)} | ours
    contents = [(name, files.sha256(chosen[name])) for name in sorted(chosen)]
    folder = hub.assets_folder() / seeds.digest(*contents).hex()[:32]
    try:
        files.make_folder(folder)
        with FileLock(folder / ".lock"):
            for name in [name for name in chosen if not (folder / name).exists()]:
                files.make_folder((folder / name).parent)
                with files.replacing(folder / name) as draft:
                    shutil.copyfile(chosen[name], draft)
    except OSError as error:
        raise write_error(f"the adapter's tokenizer to {folder} (HF_ASSETS_CACHE)", error) from None
    return folder


def _with_head(adapter: Adapter, base: dict[str, Any]) -> dict[str, Any]:
    settings, count = dict(base), _outputs(adapter)
    ending = _ENDINGS.get(str(adapter.settings.get("task_type")))
    made_from = (adapter.settings.get("auto_mapping") or {}).get("base_model_class", "")
    if ending:
        settings["architectures"] = [f"{base.get('model_type')}{ending}"]
    elif "For" in made_from:
        settings["architectures"] = [made_from]
    elif count and "For" not in str(base.get("architectures")):  # peft has no task_type for images.
        settings["architectures"] = [f"{base.get('model_type')}ForImageClassification"]
    if not count:
        return settings
    if len(base.get("id2label") or ()) != count:
        settings = {key: value for key, value in settings.items() if key not in _CLASS_KEYS} | {"num_labels": count}
    for path in (adapter.folder / config_json.FILE, adapter.folder / HEAD_SETTINGS):
        stated = read_json(path) if path.exists() else {}
        if len(stated.get("id2label") or ()) == count:
            settings = {key: value for key, value in settings.items() if key not in _CLASS_KEYS}
            settings |= {key: stated[key] for key in _CLASS_KEYS if key in stated}
    return settings


def _outputs(adapter: Adapter) -> int:
    """The number of classes of the head that it brings, or 0."""
    for path, change in adapter.changes.items():
        head, tensor = _HEAD.fullmatch(path), change.copy or change.saved
        if head and tensor:
            rows = adapter.shape(tensor)[0]
            return rows - 1 if head["detr"] else rows
    return 0


def _vocabulary_size(adapter: Adapter, rows: int) -> int:
    """That of the tables which it brings, or which its trainable tokens extend. Otherwise 0."""
    tables = [change for path, change in adapter.changes.items() if is_table(path)]
    for change in tables:
        if tensor := change.copy or change.saved:
            return adapter.shape(tensor)[0]
    new = {id_ for change in tables for id_ in change.token_ids if id_ >= rows}
    if new and max(new) + 1 != rows + len(new):
        raise InputError(
            f"model.pretrained: the adapter {adapter.name} has no row for some tokens that its base lacks;"
            " save it with save_embedding_layers=True"
        )
    return rows + len(new) if new else 0


def _separates_tables(adapter: Adapter) -> bool:
    """Whether tables that are tied in the base differ under the adapter."""
    is_changed = any(is_table(path) and change.is_for_one_module for path, change in adapter.changes.items())
    return is_changed and not adapter.settings.get("ensure_weight_tying")


def _matching(folder: Path, patterns: list[str]) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for pattern in patterns for path in folder.glob(pattern)}


def _is_among(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _has_template(paths: dict[str, Path]) -> bool:
    settings = paths.get("tokenizer_config.json")
    return _TEMPLATES[0] in paths or bool(settings and b'"chat_template"' in settings.read_bytes())
