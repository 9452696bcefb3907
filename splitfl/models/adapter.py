"""A LoRA adapter as peft saves it: its settings, and what each of its tensors does. peft itself is not needed."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from splitfl.core import files, hub, seeds
from splitfl.core.errors import InputError
from splitfl.core.tensor_file import read_tensors
from splitfl.core.tensors import Lazy
from splitfl.models import config_json
from splitfl.models.config_json import read_json

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# In splitfl's exports: the keys of config.json that describe the adapter's head, for which peft has no place.
HEAD_SETTINGS = "head_config.json"
PREFIX = "base_model.model."
_KEY = "model.pretrained"

_APPLIED = {"peft_type", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "modules_to_save"}
_APPLIED |= {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"}
_APPLIED |= {"trainable_token_indices", "ensure_weight_tying"}
# The tensors, or the model's own layers, show what these chose.
_IMPLIED = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"}
_IMPLIED |= {"bias", "lora_bias", "use_dora"}
_WITHOUT_EFFECT = {"peft_version", "inference_mode", "lora_dropout", "eva_config", "megatron_core", "qalora_group_size"}
# The others, such as PiSSA and OLoRA, change the base's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")

# By the end of a tensor's name: its field in a `Change`, and the parameter of its module that it changes.
_ENDINGS = {
    ".lora_A.weight": ("down", "weight"),
    ".lora_B.weight": ("up", "weight"),
    ".lora_embedding_A": ("down", "weight"),
    ".lora_embedding_B": ("up", "weight"),
    ".lora_magnitude_vector": ("magnitude", "weight"),
    ".lora_magnitude_vector.weight": ("magnitude", "weight"),
    ".lora_B.bias": ("shift", "bias"),
    ".trainable_tokens_delta": ("rows", "weight"),
}
_WRAPPER = re.compile(r"\.(?:base_layer|original_module|modules_to_save|token_adapter)(?=\.|$)")


@dataclass
class Change:
    """What an adapter does to one parameter. The fields that are text name its tensors."""

    # The base's own value, saved anew. All the modules that are tied to it take it.
    saved: str | None = None
    # The new rows of `token_ids`, which tied modules take too.
    rows: str | None = None
    token_ids: tuple[int, ...] = ()
    # The value in a module of `modules_to_save`, which is a copy and so is tied to no other.
    copy: str | None = None
    # LoRA's A and B, DoRA's magnitude, and the bias of B.
    down: str | None = None
    up: str | None = None
    magnitude: str | None = None
    shift: str | None = None
    scale: float = 1.0

    @property
    def tensors(self) -> list[str]:
        found = self.saved, self.rows, self.copy, self.down, self.up, self.magnitude, self.shift
        return [name for name in found if name]

    @property
    def is_for_one_module(self) -> bool:
        return bool(self.copy or self.down or self.shift)


class Adapter:
    def __init__(self, name: str, revision: str | None, folder: Path) -> None:
        """`folder` holds what has been fetched of it, which includes `SETTINGS`."""
        self.name, self.revision, self.folder = name, revision, folder
        try:
            self.settings: dict[str, Any] = {**read_json(folder / SETTINGS)}
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{_KEY}: cannot read the {SETTINGS} of {name}: {error}") from None
        self._check_settings()

    @classmethod
    def find(cls, name: str, revision: str | None) -> "Adapter | None":
        folder = hub.folder(name, [SETTINGS, config_json.FILE], _KEY, revision)
        return cls(name, revision, folder) if (folder / SETTINGS).exists() else None

    @property
    def base(self) -> tuple[str, str | None] | None:
        """Its name and revision, or None if it lies beside the adapter.

        As in transformers, the weights beside an adapter on the hub are not its base. They are often the merged model.
        """
        name, revision = self.settings.get("base_model_name_or_path"), self.settings.get("revision")
        has_model = (self.folder / config_json.FILE).exists()
        if has_model and Path(self.name).expanduser().is_dir():
            has_model = any(self.folder.glob("model*.safetensors*")) or any(self.folder.glob("pytorch_model*"))
            name = None if has_model else name
        if has_model and name in (None, "", self.name):
            return None
        if not (name and isinstance(name, str)):
            raise InputError(
                f"{_KEY}: the adapter {self.name} names no base; set base_model_name_or_path in {SETTINGS}"
            )
        return name, str(revision) if revision else None

    @cached_property
    def tensors(self) -> Lazy:
        try:
            return read_tensors(self._path)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{_KEY}: cannot read {self._path}: {error}") from None

    @cached_property
    def digest(self) -> str:
        """The same wherever the adapter and its base are kept."""
        scales = sorted((path, change.scale, change.token_ids) for path, change in self.changes.items())
        return seeds.digest(files.sha256(self._path), repr(scales)).hex()[:16]

    @cached_property
    def changes(self) -> dict[str, Change]:
        """By the path that the parameter had in the model that the adapter was trained on."""
        found = defaultdict[str, Change](Change)
        try:
            for tensor in self.tensors:
                field, path = self._meaning(tensor)
                setattr(found[path], field, tensor)
            for path, change in found.items():
                self._complete(path.rpartition(".")[0], change)
        except (ValueError, TypeError, AttributeError, IndexError, re.error) as error:
            raise InputError(f"{_KEY}: the {SETTINGS} of {self.name} is not as peft saves it: {error}") from None
        if not found:
            raise InputError(f"{_KEY}: the adapter {self.name} holds no tensor; save it again")
        return dict(found)

    def shape(self, tensor: str) -> tuple[int, ...]:
        return self.tensors.layout[tensor].shape

    def refusal(self, cause: str) -> InputError:
        return InputError(
            f"{_KEY}: the adapter {self.name} {cause}; merge it with peft's merge_and_unload, and name the merged model"
        )

    @cached_property
    def _path(self) -> Path:
        path = self.folder / WEIGHTS
        if not path.exists():
            path = hub.folder(self.name, [WEIGHTS], _KEY, self.revision) / WEIGHTS
        if not path.exists():
            raise InputError(
                f"{_KEY}: {self.name} has no {WEIGHTS}, and splitfl never reads a pickle such as adapter_model.bin;"
                " save the adapter again with peft"
            )
        return path

    def _check_settings(self) -> None:
        method, start = self.settings.get("peft_type"), self.settings.get("init_lora_weights", True)
        if method != "LORA":
            raise self.refusal(f"has the peft_type {method!s:.80}, and splitfl applies only LORA")
        if start not in _PLAIN_STARTS:
            raise self.refusal(f"has init_lora_weights = {start!s:.80}, which changes its base too")
        for key in sorted(self.settings.keys() - _APPLIED - _IMPLIED - _WITHOUT_EFFECT):
            if self.settings[key]:
                raise self.refusal(f"sets {key:.80}, which splitfl does not apply")

    def _meaning(self, tensor: str) -> tuple[str, str]:
        """Its field in a `Change`, and the path of the parameter."""
        name = tensor.removeprefix(PREFIX)
        path = _WRAPPER.sub("", name)
        for ending, (field, parameter) in _ENDINGS.items():
            if path.endswith(ending) and ".original_module." not in name:
                return field, f"{path.removesuffix(ending)}.{parameter}"
        copied = self.settings.get("modules_to_save") or ()
        is_copy = ".original_module." not in name and any(f"{module}." in path for module in copied)
        return "copy" if is_copy else "saved", path

    def _complete(self, module: str, change: Change) -> None:
        """With what the settings say of its tensors."""
        rank, alpha = (
            self._for_module(module, "rank_pattern", "r"),
            self._for_module(module, "alpha_pattern", "lora_alpha"),
        )
        if change.down or change.up or change.magnitude:
            if not (change.down and change.up):
                raise InputError(f"{_KEY}: the adapter {self.name} lacks lora_A or lora_B of {module}; save it again")
            if self.shape(change.down)[0] != rank or self.shape(change.up)[1] != rank:
                raise ValueError(f"it gives {module} the rank {rank}, which its tensors do not have")
        if change.down or change.shift:
            change.scale = alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)
        if change.rows:
            change.token_ids = self._token_ids(module)
            if len(change.token_ids) != self.shape(change.rows)[0]:
                raise ValueError(f"its trainable_token_indices are not those of {change.rows}")

    def _for_module(self, module: str, patterns: str, default: str) -> float:
        for pattern, value in (self.settings.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return self.settings.get(default, 8)

    def _token_ids(self, module: str) -> tuple[int, ...]:
        """A module that is not listed has the tokens of the table that it is tied to."""
        ids = self.settings.get("trainable_token_indices") or ()
        if isinstance(ids, dict):
            own = [listed for ending, listed in ids.items() if module.endswith(ending)]
            ids = (own or list(ids.values()))[0]
        return tuple(map(int, ids))
