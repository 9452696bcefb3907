"""Writes a trained model as a folder that transformers loads: merged, or as a peft adapter."""

import json
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from splitfl.core import files, outputs
from splitfl.core.errors import InputError
from splitfl.core.tensor_file import write_tensors
from splitfl.core.tensors import BFLOAT16, Lazy, TensorType
from splitfl.job.schema import Config
from splitfl.models import adapter, config_json
from splitfl.models.adapter import Adapter
from splitfl.models.adapter_export import Contents, joined
from splitfl.models.config_json import read_json
from splitfl.models.model_files import WEIGHTS
from splitfl.models.partition import LORA_A, LORA_B, is_adapter
from splitfl.models.spec import Architecture, ModelSpec

Format = Literal["safetensors", "gguf"]
Dtype = Literal["fp32", "bf16", "fp16"]
DTYPES = {"fp32": np.dtype("float32"), "bf16": BFLOAT16, "fp16": np.dtype("float16")}

# A receipt marks a folder's files as an export, which a later export of the same model may replace.
_RECEIPTS = {"safetensors": "splitfl.json", "gguf": "splitfl-gguf.json"}
# Beside the tokenizer in the head's folder. A continued run may name another model, but keeps its first one's weights.
ORIGIN = "origin.json"
_RESTATED = (
    "rope_parameters",
    "torch_dtype",
    "transformers_version",
    "_name_or_path",
    "auto_map",
    "quantization_config",
)


class Destination(NamedTuple):
    folder: Path
    # Holds the tokenizer, and the pretrained model's own settings.
    base: Path
    # Says which checkpoint the export is of.
    receipt: dict[str, Any]
    # The branches of the run that were given up for the receipt's.
    replaces: Collection[str]
    format: Format
    dtype: Dtype


def origin(config: Config) -> dict[str, Any]:
    """The model that the run starts from, in peft's words. Under "adapter" is the one that was merged into it."""
    name, revision = config.model.pretrained, config.model.revision
    first = Adapter.find(name, revision) if name and not config.model.ignores_adapter else None
    if not first:
        return {"base_model_name_or_path": name and _absolute(name), "revision": revision}
    start = {"name": _absolute(first.name), "revision": revision, "digest": first.digest}
    base, base_revision = first.base or (first.name, revision)
    return {"base_model_name_or_path": _absolute(base), "revision": base_revision, "adapter": start}


def _absolute(name: str) -> str:
    folder = Path(name).expanduser()
    return str(folder.absolute()) if folder.exists() else name


def merged(model: ModelSpec, weights: Lazy, scale: float) -> Lazy:
    """In FP32, with each adapter added to its matrix."""

    def read(name: str) -> np.ndarray:
        weight, module = weights[name].astype(layout[name].dtype, copy=False), name.removesuffix(".weight")
        if module + LORA_A not in weights:
            return weight
        change = weights[module + LORA_B] @ weights[module + LORA_A] * np.float32(scale)
        return weight + (change.T if model.matrices[module].is_transposed else change)

    layout = {
        name: TensorType("float32" if "float" in dtype else dtype, shape)
        for name, (dtype, shape) in weights.layout.items()
        if not is_adapter(name)
    }
    return Lazy(layout, read)


def narrowed(weights: Lazy, dtype: Dtype) -> Lazy:
    """With its floating tensors rounded to a 16-bit `dtype`. FP32 leaves every tensor as it is."""
    if dtype == "fp32":
        return weights

    def read(name: str) -> np.ndarray:
        weight = weights[name]
        if weight.dtype.name == layout[name].dtype:
            return weight
        with np.errstate(over="ignore"):
            rounded = weight.astype(DTYPES[dtype])
        if np.isfinite(rounded).sum() < np.isfinite(weight).sum():
            raise InputError(f"{name} holds a value that is too large for {dtype}; export with another --dtype")
        return rounded

    layout = {
        name: TensorType(DTYPES[dtype].name if "float" in stored else stored, shape)
        for name, (stored, shape) in weights.layout.items()
    }
    return Lazy(layout, read)


def write_weights(destination: Destination, weights: Lazy, texts: dict[str, str] | None = None) -> Path:
    return _write_safetensors(destination, texts or {}, WEIGHTS, weights)


def built_in_settings(base: Path, config: Config, model: Architecture) -> dict[str, Any]:
    """The export's config.json. `base` may hold the pretrained model's."""
    original = base / config_json.FILE
    settings = read_json(original) if original.exists() else {"bos_token_id": None, "eos_token_id": config.data.eod_id}
    settings = {key: value for key, value in settings.items() if key not in _RESTATED}
    return settings | config_json.write(model) | {"eod_id": config.data.eod_id}


def write_adapter(
    destination: Destination,
    config: Config,
    model: ModelSpec,
    trained: Lazy,
    kind: dict[str, Any],
    texts: dict[str, str],
    path_of: Callable[[str], str],
) -> Path:
    """Beside the adapters, peft takes a whole head, and the tables that hold added tokens.

    `kind` has peft's settings that say which class to build. See `adapted.Paths` for `path_of`.
    """
    if not config.model.pretrained or model.name == "pangu" or config.model.leave_out:
        raise InputError("an adapter needs a whole model.pretrained that transformers loads; export without --adapter")
    trained = trained.only(name for name in trained if is_adapter(name) or not model.weights[name].is_buffer)
    whole = [name for name in trained if not is_adapter(name)]
    head = [name for name in whole if model.weights[name].may_be_new]
    tables = model.token_tables if model.added_tokens else ()
    if odd := [name for name in whole if name not in (*head, *tables)]:
        raise InputError(f"this run trained {odd[0]} itself, which an adapter cannot hold; export without --adapter")
    # peft itself saves a whole `classifier`, and fails if it is also told of that module's parts.
    modules = {name.rpartition(".")[0] if ".pooler." in name else name.partition(".")[0] for name in head}
    base = read_json(destination.base / ORIGIN)
    first = _first_adapter(base.pop("adapter", None), str(base["base_model_name_or_path"]))
    settings = {
        "peft_type": "LORA",
        **kind,
        **base,
        "r": config.lora.rank,
        "lora_alpha": config.lora.scale * config.lora.rank,
        "lora_dropout": config.lora.dropout,
        "target_modules": sorted(name.removesuffix(LORA_A) for name in trained if name.endswith(LORA_A)),
        "fan_in_fan_out": any(matrix.is_transposed for matrix in model.matrices.values()),
        "modules_to_save": sorted(modules) or None,
    }
    if first:
        settings, trained = joined(first, path_of, Contents(settings, trained))
    layout = {adapter.PREFIX + name: type_ for name, type_ in trained.layout.items()}
    tensors = Lazy(layout, lambda name: trained[name.removeprefix(adapter.PREFIX)])
    return _write_safetensors(destination, texts | {adapter.SETTINGS: as_json(settings)}, adapter.WEIGHTS, tensors)


def _first_adapter(start: dict[str, Any] | None, base: str) -> Adapter | None:
    """The one that the run started from, which must not have changed."""
    if (Path(base) / adapter.SETTINGS).exists() or (start and start["name"] == base):
        raise InputError(
            f"peft would load the adapter in {base} together with that base, so a new one cannot name it;"
            " export without --adapter"
        )
    if not start:
        return None
    is_gone = Path(start["name"]).is_absolute() and not Path(start["name"]).is_dir()
    first = None if is_gone else Adapter.find(start["name"], start["revision"])
    if not first or first.digest != start["digest"]:
        raise InputError(
            f"{start['name']} no longer holds the adapter that this run started from; restore it, or export without"
            " --adapter"
        )
    return first


def as_json(record: dict[str, Any]) -> str:
    return json.dumps(record, indent=2) + "\n"


def _write_safetensors(destination: Destination, texts: dict[str, str], name: str, tensors: Lazy) -> Path:
    """`texts` are files by name. The other files of the base are copied."""
    base = destination.base
    copies = {str(path.relative_to(base)): path for path in base.rglob("[!.]*") if path.is_file()}
    contents = {file: path.read_bytes() for file, path in copies.items() if file not in (config_json.FILE, ORIGIN)}
    contents |= {file: text.encode() for file, text in texts.items()}
    tensors = narrowed(tensors, destination.dtype)
    return write_files(destination, name, lambda path: write_tensors(path, tensors), contents)


def write_files(
    destination: Destination, name: str, write: Callable[[Path], object], contents: dict[str, bytes]
) -> Path:
    """`write` makes the weights' file, which is called `name`. `contents` are the other files, by name."""
    folder, receipt = destination.folder, _RECEIPTS[destination.format]
    contents = contents | {receipt: as_json(destination.receipt).encode()}
    names = [name, *sorted(contents.keys() - {receipt}), receipt]
    _guard(destination, names)
    for file in names:
        files.make_folder((folder / file).parent)
    # No file is replaced until all are on disk. The receipt goes first, so the same command can finish a part.
    with ExitStack() as stack:
        drafts = {file: stack.enter_context(files.replacing(folder / file)) for file in names}
        write(drafts[name])
        for file, content in contents.items():
            drafts[file].write_bytes(content)
        for draft in filter(Path.is_file, drafts.values()):
            files.sync(draft)
    return folder / name


def _guard(destination: Destination, names: Collection[str]) -> None:
    """transformers would load other safetensors files in place of the new ones. A GGUF file is opened by name."""
    folder, is_same_model = destination.folder, _holds_same_model(destination)
    kind = outputs.Kind(
        "a part of this model's own export",
        lambda path: is_same_model and str(path.relative_to(folder)) in names,
        "choose an empty folder, since this one already holds another model",
    )
    rivals = sorted(folder.glob("*.safetensors")) if destination.format == "safetensors" else []
    for path in [*(folder / name for name in names), *rivals]:
        outputs.guard(path, kind)


def _holds_same_model(destination: Destination) -> bool:
    """At any step. A receipt that names no owner fits every owner. A copy that went its own way is another model."""
    path, receipt = destination.folder / _RECEIPTS[destination.format], destination.receipt
    try:
        earlier = dict(read_json(path)) if path.is_file() else {}
    except (ValueError, TypeError):
        return False
    owners = {earlier.get("owner"), receipt.get("owner")} - {None}
    is_same_branch = earlier.get("branch") in (None, receipt["branch"], *destination.replaces)
    return earlier.get("run_id") == receipt["run_id"] and is_same_branch and len(owners) < 2
