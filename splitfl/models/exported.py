"""A whole model in one folder, as `splitfl export` writes it and `model.pretrained` reads it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from splitfl import files
from splitfl.checkpoint.tensor_file import write_tensors
from splitfl.config.schema import Config
from splitfl.errors import InputError
from splitfl.tensors import Tensors

WEIGHTS = "model.safetensors"
SETTINGS = "config.json"
_SIZES = ("vocab_size", "hidden_size", "num_layers", "num_heads", "ffn_hidden_size", "max_positions", "activation")


def write(folder: Path, config: Config, weights: Tensors) -> None:
    files.make_folder(folder)
    with files.replacing(folder / WEIGHTS) as draft:
        write_tensors(draft, weights)
    settings = {"model_type": config.model.family, "eod_id": config.data.eod_id}
    settings |= {key: getattr(config.model, key) for key in _SIZES}
    files.replace_text(folder / SETTINGS, json.dumps(settings, indent=2) + "\n")


class Exported:
    def __init__(self, folder: Path) -> None:
        self._path = folder / WEIGHTS
        try:
            settings = json.loads((folder / SETTINGS).read_text(encoding="utf-8-sig"))
            if settings["model_type"] != "pangu":
                raise InputError(f"model.pretrained: the architecture {settings['model_type']} is not supported")
            self.stated: dict[str, Any] = {"family": "pangu"} | {key: settings[key] for key in _SIZES}
            self.eod_id: int | None = settings["eod_id"]
            with safe_open(self._path, "numpy") as file:
                self._shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise InputError(f"model.pretrained: cannot read the model in {folder}: {error}") from None

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._shapes:
            raise InputError(f"model.pretrained: {self._path} lacks the parameter {name}")
        if self._shapes[name] != shape:
            raise InputError(
                f"model.pretrained: {name} in {self._path} has the shape {self._shapes[name]}, not {shape}"
            )

    def read(self, name: str) -> np.ndarray:
        with safe_open(self._path, "numpy") as file:
            return file.get_tensor(name).astype(np.float32, copy=False)
