"""The checkpoints of MindSpore Federated's PanGu-alpha example, under splitfl's parameter names."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.models import ckpt
from splitfl.models.families import QUERY_LAYER

_LAYER = {
    "norm1": "layernorm1",
    "norm2": "layernorm2",
    "attention.query": "attention.dense1",
    "attention.key": "attention.dense2",
    "attention.value": "attention.dense3",
    "attention.output": "attention.projection",
    "ffn.up": "output.mapping",
    "ffn.down": "output.projection",
}
# Upstream stores these as (in, out).
_TRANSPOSED = ("attention.output.weight", "ffn.up.weight", "ffn.down.weight")
_WORD_TABLE, _POSITION_TABLE = "word_embedding.embedding_table", "position_embedding.embedding_table"
_WHOLE = {
    "word_embedding.weight": _WORD_TABLE,
    "position_embedding.weight": _POSITION_TABLE,
    "query_embedding.weight": "embedding_table",
    "final_norm.weight": "gamma",
    "final_norm.bias": "beta",
}


def upstream_name(name: str) -> str:
    if name in _WHOLE:
        return _WHOLE[name]
    match = re.fullmatch(rf"(?:{QUERY_LAYER}\.|(blocks\.\d+\.))(.+)\.(weight|bias)", name)
    assert match, name
    block, part, leaf = match.groups()
    if part.startswith("norm"):
        leaf = "gamma" if leaf == "weight" else "beta"
    return f"{block or ''}{_LAYER[part]}.{leaf}"


def checkpoints_in(folder: str) -> list[Path]:
    return sorted(Path(folder).expanduser().glob("*.[cC][kK][pP][tT]"))


class UpstreamCheckpoints:
    """Files are known by what they hold, not by their names, and a site needs only those that it reads from."""

    eod_id: int | None = 6

    def __init__(self, folder: Path, paths: list[Path]) -> None:
        self.folder, self.settings = folder, dict[str, Any]()
        self._entries: dict[str, ckpt.Entry] = {}
        for path in paths:
            for name, entry in ckpt.index(path).items():
                # Local mode writes this prefix and the follower process does not.
                first = self._entries.setdefault(name.removeprefix("network.net."), entry)
                if first is not entry and len(entry.shape) == 2:
                    raise InputError(
                        f"model.pretrained: {first.path.name} and {path.name} both hold {name};"
                        f" keep one checkpoint of each party in {folder}"
                    )
        self.stated = self._sizes()

    def _sizes(self) -> dict[str, Any]:
        stated: dict[str, Any] = {"family": "pangu"}
        for name, entry in self._entries.items():
            block = re.match(r"blocks\.(\d+)\.", name)
            if block:
                stated["num_layers"] = max(stated.get("num_layers", 0), int(block[1]) + 2)
            if len(entry.shape) != 2:
                continue
            if name == _WORD_TABLE:
                stated["vocab_size"], stated["hidden_size"] = entry.shape
            elif name == _POSITION_TABLE:
                stated["max_positions"] = entry.shape[0]
            elif name.endswith("output.mapping.weight"):
                stated.setdefault("hidden_size", entry.shape[0])
                stated.setdefault("ffn_hidden_size", entry.shape[1])
        return stated

    def check(self, name: str, shape: tuple[int, ...]) -> str:
        theirs = upstream_name(name)
        if theirs not in self._entries:
            raise InputError(f"model.pretrained: no checkpoint in {self.folder} holds the parameter {theirs}")
        entry = self._entries[theirs]
        expected = shape[::-1] if name.endswith(_TRANSPOSED) else shape
        if entry.shape != expected:
            raise InputError(f"model.pretrained: {theirs} in {entry.path} has the shape {entry.shape}, not {expected}")
        return "float32"

    def read(self, name: str) -> np.ndarray:
        theirs = upstream_name(name)
        array = self._entries[theirs].read(theirs)
        return np.ascontiguousarray(array.T if name.endswith(_TRANSPOSED) else array)
