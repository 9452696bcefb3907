"""The files that a backbone reads of a pretrained model. An attested provider takes only those that the owner has."""

import json
from pathlib import Path

from splitfl.core import files, hub
from splitfl.core.errors import InputError, reason
from splitfl.job.schema import Config
from splitfl.models import adapter, config_json, model_files
from splitfl.runs.checkpoints.store import writing

# In a run's folder, so that a run goes on with the model that it began with, and reads it only once.
FILE = "provider-model.json"
_KEY = "model.pretrained"
_ADAPTER_FILES = [adapter.SETTINGS, adapter.HEAD_SETTINGS, adapter.WEIGHTS]


def of_run(config: Config, run: Path, has_begun: bool) -> dict[str, str]:
    """Each file's SHA-256, by name."""
    if not config.model.pretrained:
        return {}
    if has_begun and (digests := _kept(run)):
        return digests
    try:
        digests = {name: files.sha256(path) for name, path in paths_of(config).items()}
    except OSError as error:
        raise InputError(f"{_KEY}: cannot read {error.filename}: {reason(error)}") from None
    with writing(run / FILE):
        files.replace_text(run / FILE, json.dumps(digests, indent=2) + "\n")
    return digests


def paths_of(config: Config) -> dict[str, Path]:
    """By the names that they would have in one folder, with an adapter beside its base."""
    name, revision = str(config.model.pretrained), config.model.revision
    found = {}
    if start := adapter.Adapter.find(name, revision):
        found = _existing(name, revision, _ADAPTER_FILES)
        name, revision = start.base or (name, revision)
    found |= _existing(name, revision, [config_json.FILE, model_files.WEIGHTS, model_files.INDEX])
    if model_files.WEIGHTS in found:
        found.pop(model_files.INDEX, None)
    elif model_files.INDEX in found:
        found |= _existing(name, revision, _shards(found[model_files.INDEX]))
    else:
        raise InputError(f"{_KEY}: {name} has no {model_files.WEIGHTS}, and an attested provider reads no other format")
    return found


def _existing(name: str, revision: str | None, wanted: list[str]) -> dict[str, Path]:
    folder = hub.folder(name, wanted, _KEY, revision)
    return {file: folder / file for file in wanted if (folder / file).is_file()}


def _shards(index: Path) -> list[str]:
    try:
        names = set(config_json.read_json(index)["weight_map"].values())
        return sorted(name for name in names if name == Path(name).name and name.endswith(".safetensors"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{_KEY}: {index} is damaged") from None


def _kept(run: Path) -> dict[str, str]:
    try:
        return {str(name): str(digest) for name, digest in json.loads((run / FILE).read_bytes()).items()}
    except (OSError, ValueError, AttributeError):
        return {}
