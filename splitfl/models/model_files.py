"""A model in the Hugging Face layout, in a folder or on the hub. Only the shards that a party reads are fetched."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from safetensors import SafetensorError

from splitfl.core import hub
from splitfl.core.errors import InputError
from splitfl.core.tensor_file import read_tensors
from splitfl.core.tensors import Lazy
from splitfl.models import adapter, adapter_base, config_json, quantised_files
from splitfl.models.adapted import Adapted, BaseWeights, Paths
from splitfl.models.adapter import Adapter
from splitfl.models.config_json import read_json
from splitfl.models.families import UNTIED_TABLE
from splitfl.models.spec import ModelSpec

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
GENERATION_SETTINGS = "generation_config.json"
_KEY = "model.pretrained"
WAY_OUT = "; to start it afresh, name it in model.leave_out"
_TIED = "tie_word_embeddings"
_FACTOR = re.compile(r"\.lora_(embedding_)?[AB]\b")
_FLOATS = ("float32", "float16", "bfloat16", "float64")


class ModelFiles:
    """`check` and `read` give the weights of the base alone. `adapted` adds the adapter, if the model has one."""

    def __init__(
        self,
        name: str,
        revision: str | None,
        companions: list[str],
        described: bool,
        built_in: bool = True,
        with_adapter: bool = True,
    ) -> None:
        """`companions` are more files to fetch, if the model has them. Weights that are not `described` come alone.

        Only a `built_in` family's settings are turned into `model` keys.
        """
        self._companions = [GENERATION_SETTINGS, *companions]
        wanted = [config_json.FILE, INDEX, adapter.SETTINGS, adapter.HEAD_SETTINGS, *self._companions]
        self.name, self._revision = name, revision
        self._folder = hub.folder(name, wanted, _KEY, revision)
        self.adapter: Adapter | None = None
        if with_adapter and (self._folder / adapter.SETTINGS).exists():
            self.adapter = Adapter(name, revision, self._folder)
            if not described:
                raise self.adapter.refusal("cannot be applied to a model of your own")
            self._open_base(self.adapter, wanted)
        elif with_adapter and any(self._folder.glob("adapter_model.*")):
            raise InputError(f"{_KEY}: {name} has an adapter's weights without its {adapter.SETTINGS}; restore that")
        self._shards: dict[str, Lazy] = {}
        if described and not (self._folder / config_json.FILE).exists():
            raise InputError(f"{_KEY}: {self.name} has no {config_json.FILE}, no {adapter.SETTINGS} and no .ckpt files")
        try:
            self._base_settings: dict[str, Any] = {**read_json(self._folder / config_json.FILE)} if described else {}
            self.settings = self._base_settings
            if self.adapter:
                self.settings = adapter_base.adapted_settings(self.adapter, self._base_settings)
            self.stated = config_json.read(self.settings) if described and built_in else {}
            self.quantised_as = quantised_files.kind_of(self._base_settings)
            self.eod_id: int | None = self.settings.get("eod_id")
            indexed = (self._folder / INDEX).exists() and not (self._folder / WEIGHTS).exists()
            self._places = dict(read_json(self._folder / INDEX)["weight_map"]) if indexed else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{_KEY}: cannot read the settings of {name}: {error}") from None
        self.folder = self._folder
        if self.adapter and self.adapter.base and companions:
            self.folder = adapter_base.combined_folder(self.adapter.folder, self._folder, self._companions)

    def names(self) -> list[str]:
        return [name for name in self._stored_names if name not in self._quantised.companions]

    def __contains__(self, name: str) -> bool:
        return any(stored in self._names for stored in self._spellings(name))

    def adapted(self, base: BaseWeights, model: ModelSpec, paths: Paths) -> BaseWeights:
        """`base` has this model's weights under the names that they have in `model`."""
        if not self.adapter:
            return base
        # A base that does not say whether its tables are tied stores both of them if they are not.
        has_one_table = bool(paths.tables) and not all(table in base for table in paths.tables or ())
        is_untied = self.settings.get(_TIED) is False and self._base_settings.get(_TIED, has_one_table)
        return Adapted(base, self.adapter, model, paths, is_untied, adapter_base.vocabulary_size(self._base_settings))

    def unread(self, model: ModelSpec) -> list[str]:
        """The stored tensors that a built-in family has no place for."""
        read = {stored for name in model.weights for stored in self._spellings(name)}
        return [name for name in self.names() if name not in read]

    def read_tied(self, first: str, others: Iterable[str]) -> np.ndarray:
        """The one value of stored tensors that the model ties."""
        value = self._stored(first)
        for other in others:
            if not np.array_equal(self._stored(other), value):
                raise InputError(
                    f"{_KEY}: {first} and {other} differ in {self.name}, though its {config_json.FILE} ties them;"
                    f" set {_TIED} to false there"
                )
        return value

    def check(self, name: str, shape: tuple[int, ...]) -> str:
        shard, stored = self._find(name)
        dtype, found = shard.layout[stored]
        if stored in self._quantised:
            dtype, found = "float32", self._quantised.shape(stored, found)
        if found != shape:
            raise InputError(f"{_KEY}: {stored} in {self.name} has the shape {found}, not {shape}{WAY_OUT}")
        if dtype not in _FLOATS and self.stated:
            raise InputError(f"{_KEY}: {stored} in {self.name} is of type {dtype}, and has no scales beside it")
        return dtype

    def read(self, name: str) -> np.ndarray:
        _, stored = self._find(name)
        twins = [other for other in self._spellings(name)[2:] if other != stored and other in self._names]
        return self.read_tied(stored, twins)

    @property
    def _stored_names(self) -> Iterable[str]:
        return self._shard(WEIGHTS) if self._places is None else self._places

    @cached_property
    def _quantised(self) -> quantised_files.QuantisedFiles:
        names = self._stored_names if self.quantised_as else ()
        is_transposed = self._base_settings.get("model_type") == "gpt2"
        return quantised_files.QuantisedFiles(names, lambda name: self._find(name)[0][name], is_transposed)

    @cached_property
    def _names(self) -> set[str]:
        return set(self.names())

    @cached_property
    def _stray_factor(self) -> str | None:
        """One of LoRA's among the weights, as a peft model's whole state has them."""
        return next((name for name in self.names() if _FACTOR.search(name)), None)

    def _stored(self, name: str) -> np.ndarray:
        if self._stray_factor:
            raise InputError(
                f"{_KEY}: the weights of {self.name} hold {self._stray_factor:.200}, which belongs to an adapter;"
                " merge that with peft's merge_and_unload, or save it with save_pretrained"
            )
        shard, stored = self._find(name)
        if stored in self._quantised:
            return self._quantised.read(stored, shard.layout[stored].shape)
        return shard[stored]

    def _open_base(self, found: Adapter, wanted: list[str]) -> None:
        if not found.base:
            return
        self.name, self._revision = found.base
        self._folder = hub.folder(
            self.name, wanted, f"{_KEY}: the base in {found.name}/{adapter.SETTINGS}", self._revision
        )
        if (self._folder / adapter.SETTINGS).exists():
            raise found.refusal(f"has the base {self.name}, which has an adapter of its own")

    def _spellings(self, name: str) -> list[str]:
        # A model that was saved without its language head lacks the first part of each name.
        spellings = [name, name.partition(".")[2]]
        is_tied = self.stated.get("tie_embeddings") or (self.stated and self._base_settings.get(_TIED))
        if is_tied and name.endswith(("wte.weight", "embed_tokens.weight")):
            spellings.append(UNTIED_TABLE)
        return spellings

    def _find(self, name: str) -> tuple[Lazy, str]:
        for stored in self._spellings(name):
            file = WEIGHTS if self._places is None else self._places.get(stored)
            if file and stored in self._shard(file):
                return self._shard(file), stored
        raise InputError(f"{_KEY}: {self.name} lacks the parameter {name}{WAY_OUT}")

    def _shard(self, file: str) -> Lazy:
        if not re.fullmatch(r"\w[\w.-]*", str(file)):
            raise InputError(f"{_KEY}: the index of {self.name} names {file!s:.80}, which is not a file beside it")
        if file not in self._shards:
            path = self._folder / file
            if not path.exists():
                path = hub.folder(self.name, [file], _KEY, self._revision) / file
            if not path.exists():
                raise InputError(f"{_KEY}: {self.name} has no {file}; splitfl reads safetensors, and never a pickle")
            try:
                self._shards[file] = read_tensors(path)
            except (OSError, SafetensorError) as error:
                raise InputError(f"{_KEY}: cannot read {path}: {error}") from None
        return self._shards[file]
