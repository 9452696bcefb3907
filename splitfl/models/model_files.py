"""A model in the Hugging Face layout, in a folder or on the hub. Only the shards that a party reads are fetched."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from splitfl.core import hub
from splitfl.core.errors import InputError
from splitfl.core.tensor_file import read_tensors
from splitfl.core.tensors import Lazy
from splitfl.models import config_json

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
GENERATION_SETTINGS = "generation_config.json"
_KEY = "model.pretrained"
WAY_OUT = "; to start it afresh, name it in model.leave_out"
_FLOATS = ("float32", "float16", "bfloat16", "float64")


class ModelFiles:
    def __init__(
        self, name: str, revision: str | None, companions: list[str], described: bool, built_in: bool = True
    ) -> None:
        """`companions` are more files to fetch, if the model has them. Weights that are not `described` come alone.

        Only a `built_in` family's settings are turned into `model` keys.
        """
        self.name, self._revision = name, revision
        self.folder = hub.folder(name, [config_json.FILE, INDEX, GENERATION_SETTINGS, *companions], _KEY, revision)
        self._shards: dict[str, Lazy] = {}
        if described and not (self.folder / config_json.FILE).exists():
            raise InputError(f"{_KEY}: {name} has no {config_json.FILE}, and no .ckpt files")
        try:
            self.settings: dict[str, Any] = {**read_json(self.folder / config_json.FILE)} if described else {}
            self.stated = config_json.read(self.settings) if described and built_in else {}
            self.eod_id: int | None = self.settings.get("eod_id")
            indexed = (self.folder / INDEX).exists() and not (self.folder / WEIGHTS).exists()
            self._places = dict(read_json(self.folder / INDEX)["weight_map"]) if indexed else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{_KEY}: cannot read the settings of {name}: {error}") from None

    def names(self) -> list[str]:
        return list(self._shard(WEIGHTS) if self._places is None else self._places)

    def check(self, name: str, shape: tuple[int, ...]) -> str:
        shard, stored = self._find(name)
        dtype, found = shard.layout[stored]
        if found != shape:
            raise InputError(f"{_KEY}: {stored} in {self.name} has the shape {found}, not {shape}{WAY_OUT}")
        if dtype not in _FLOATS and self.stated:
            raise InputError(f"{_KEY}: {stored} in {self.name} is of type {dtype}; quantised weights are not supported")
        return dtype

    def read(self, name: str) -> np.ndarray:
        shard, stored = self._find(name)
        return shard[stored]

    def _find(self, name: str) -> tuple[Lazy, str]:
        # A model that was saved without its language head lacks the first part of each name.
        spellings = [name, name.partition(".")[2]]
        if self.stated.get("tie_embeddings") and name.endswith(("wte.weight", "embed_tokens.weight")):
            spellings.append("lm_head.weight")
        for stored in spellings:
            file = WEIGHTS if self._places is None else self._places.get(stored)
            if file and stored in self._shard(file):
                return self._shard(file), stored
        raise InputError(f"{_KEY}: {self.name} lacks the parameter {name}{WAY_OUT}")

    def _shard(self, file: str) -> Lazy:
        if not re.fullmatch(r"\w[\w.-]*", str(file)):
            raise InputError(f"{_KEY}: the index of {self.name} names {file!s:.80}, which is not a file beside it")
        if file not in self._shards:
            path = self.folder / file
            if not path.exists():
                path = hub.folder(self.name, [file], _KEY, self._revision) / file
            if not path.exists():
                raise InputError(f"{_KEY}: {self.name} has no {file}; splitfl reads safetensors, and never a pickle")
            try:
                self._shards[file] = read_tensors(path)
            except (OSError, SafetensorError) as error:
                raise InputError(f"{_KEY}: cannot read {path}: {error}") from None
        return self._shards[file]


def read_json(path: Path) -> Any:
    """A number that JSON lacks is kept as transformers writes it."""
    return json.loads(path.read_text(encoding="utf-8-sig"), parse_constant=lambda name: {"__float__": name})
