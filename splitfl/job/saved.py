"""The resolved config that each process leaves in the run."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from splitfl.core import files, urls
from splitfl.core.errors import RunError
from splitfl.job import yaml_text
from splitfl.job.schema import Config

FILE = "config.yaml"
# These say how `splitfl status` can reach the process that trains in a folder, and the one that serves it.
LIVE_FILE, SERVING_FILE = "live.yaml", "serving.yaml"


def save(config: Config, folder: Path) -> None:
    """Writes a file that `-c` reads from any working directory. A party's own seed and a URL's secret are left out."""
    tree = config.model_dump(mode="json") | {"parties": _sites(config)}
    for source in (tree["data"], *(tree["owners"] or {}).values()):
        for key in ("train", "eval"):
            source[key] = source[key] and [_absolute_pattern(pattern) for pattern in source[key]]
    for section, keys in (
        (tree["data"], ("tokenizer", "cache_dir", "chat_template")),
        (tree["model"], ("pretrained",)),
        (tree["privacy"]["mask"] or {}, ("terms", "model", "table")),
        (tree["privacy"]["attestation"] or {}, ("root",)),
    ):
        for key in keys:
            if section.get(key) and ((path := Path(section[key]).expanduser()).exists() or key == "table"):
                section[key] = str(path.absolute())
    _write(folder / FILE, tree)


@contextmanager
def advertising(config: Config | None, path: Path) -> Iterator[None]:
    """The file is pinned for as long as this process lives, which tells it from one that a crash left.

    Without a `config`, the process has no port.
    """
    _write(path, {"parties": _sites(config)} if config else {})
    try:
        with files.Pin(path):
            yield
    finally:
        path.unlink(missing_ok=True)


def _sites(config: Config) -> dict[str, Any]:
    sites = {name: dict(site) for name, site in config.parties.model_dump(mode="json").items() if site}
    for site in sites.values():
        for key in ("seed", "shared_weights"):
            site.pop(key, None)
        if site.get("tls"):
            site["tls"] = {key: str(Path(path).absolute()) for key, path in site["tls"].items()}
    return sites


def _write(path: Path, tree: dict[str, Any]) -> None:
    try:
        files.replace_text(path, yaml_text.dump(tree))
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None


def _absolute_pattern(pattern: str) -> str:
    if "://" in pattern:
        return urls.stored(pattern)
    path = Path(pattern).expanduser()
    return str(path.absolute() if path.exists() else glob.escape(str(Path.cwd())) / path)
