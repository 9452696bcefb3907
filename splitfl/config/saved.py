"""The resolved config that each process leaves in the run."""

import glob
from pathlib import Path

import yaml

from splitfl import files
from splitfl.config.schema import Config
from splitfl.errors import RunError

FILE = "config.yaml"


def save(config: Config, folder: Path) -> None:
    """Writes a file that `-c` reads from any working directory. A party's own seed is a secret, and is left out."""
    tree = config.model_dump(mode="json")
    for site in tree["parties"].values():
        site.pop("seed", None)
    for key in ("train", "eval"):
        tree["data"][key] = tree["data"][key] and [_absolute_pattern(pattern) for pattern in tree["data"][key]]
    for section, key in (("data", "tokenizer"), ("data", "cache_dir"), ("model", "pretrained")):
        if tree[section][key] and Path(tree[section][key]).exists():
            tree[section][key] = str(Path(tree[section][key]).absolute())
    try:
        files.replace_text(folder / FILE, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))
    except OSError as error:
        raise RunError(f"cannot write {folder / FILE}: {error.strerror}") from None


def _absolute_pattern(pattern: str) -> str:
    path = Path(pattern).expanduser()
    return str(path.absolute() if path.exists() else glob.escape(str(Path.cwd())) / path)
