"""Layers of files and `--set` pairs, merged into one validated `Config`."""

import difflib
import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from splitfl.core.errors import InputError
from splitfl.job import tabular, yaml_text
from splitfl.job.keys import ANY_OWNER, KEYS, is_marked, is_off_by_default, is_section, listed_as
from splitfl.job.names import owner_of
from splitfl.job.schema import Config, Owner, Parties, Trait

# Dotted key to value. A list is one value.
Settings = dict[str, Any]


_PENDING, _TRUST = "origins.pending", "privacy.trust"
_RIVALS = {"train.steps": "train.epochs", "train.epochs": "train.steps"}


class _AlsoTrusted(list[str]):
    """Sites that a layer adds to those that the earlier layers trust."""


def trusting(pairs: Sequence[str] | None, sites: Sequence[str] | None) -> list[str]:
    """The `--set` pairs, followed by those that stand for `--trust`."""
    return [*(pairs or ()), *(f"{_TRUST}+={site}" for site in sites or ())]


def load(files: Sequence[Path] = (), pairs: Sequence[str] = (), base: Iterable[Settings] = ()) -> Config:
    """The later layer wins, key by key: `base`, then the files, then the pairs."""
    return build(*base, *read_layers(files, pairs))


def read_layers(files: Sequence[Path] | None, pairs: Sequence[str] | None) -> list[Settings]:
    return [*map(read_file, files or ()), *map(read_pair, pairs or ())]


def build(*layers: Settings) -> Config:
    tree: dict[str, Any] = {}
    pending: list[str] = []
    given = {key: value for layer in layers for key, value in layer.items()}
    for layer in ({**tabular.defaults(given)}, *layers):
        displaced = {rival: None for key, rival in _RIVALS.items() if layer.get(key) is not None and rival not in layer}
        for key, value in (displaced | layer).items():
            _assign(tree, key, value)
        # A key that a later layer sets is no longer left to another process.
        if pending and _PENDING not in layer:
            pending = [key for key in pending if key not in displaced | layer]
            _assign(tree, _PENDING, pending)
        elif isinstance(layer.get(_PENDING), list):
            pending = list(map(str, layer[_PENDING]))
    section: tuple[str, ...] = ()
    try:
        config = Config.model_validate(tree)
        for name in config.parties.named:
            section = "parties", name
            config.party(name)
    except ValidationError as error:
        raise InputError(_explain(error.errors()[0], section)) from None
    return config


def load_over(stored: Settings, files: Sequence[Path], pairs: Sequence[str]) -> Config:
    """The user's settings over a run's. One for a role also replaces what the run has for each party of that role."""
    layers = read_layers(files, pairs)
    given = {key for layer in layers for key in layer}
    return build(
        {key: value for key, value in stored.items() if listed_as(key) == key or listed_as(key) not in given}, *layers
    )


def override(config: Config, settings: Settings) -> Config:
    return build(settings_of(config), settings)


def settings_of(config: Config) -> Settings:
    return flatten(config.model_dump(mode="json"))


def with_owners(settings: Settings, owners: Collection[str]) -> Settings:
    """Without any other owner, and its parties."""

    def is_kept(key: str) -> bool:
        section, name, *_ = *key.split("."), ""
        owner = name if section == "owners" else owner_of(name) if section == "parties" else None
        return not owner or owner in owners

    return {key: value for key, value in settings.items() if is_kept(key)} | {"federation.min_owners": None}


def read_file(path: Path) -> Settings:
    tree = yaml_text.read(path)
    if not isinstance(tree, dict | None):
        raise InputError(f"{path} should hold keys and values, such as 'train: {{steps: 100}}'")
    settings = _known(flatten(tree or {}), str(path))
    # A kit is moved as a whole, so its site file names the certificates beside it.
    return settings | {
        key: str(path.absolute().parent / Path(value).expanduser())
        for key, value in settings.items()
        if ".tls." in key and isinstance(value, str)
    }


def read_mapping(tree: Mapping[str, Any]) -> Settings:
    """Nested, or with dotted keys. A path may be a `Path`."""
    try:
        return _known(flatten(json.loads(json.dumps(dict(tree), default=os.fspath))), "the job")
    except TypeError as error:
        raise InputError(f"a job holds text, numbers, paths, lists and dicts: {error}") from None


def read_pair(pair: str) -> Settings:
    key, equals, text = pair.partition("=")
    if not equals:
        raise InputError(f"--set {pair} has no value; write --set key=value")
    if key == f"{_TRUST}+":
        return {_TRUST: _AlsoTrusted(text.split(","))}
    # In YAML a leading * is an alias and # starts a comment. On a command line they belong to a path.
    value = text if text.startswith("*") or "#" in text else yaml_text.parse(text, f"--set {key}")
    return _known(flatten({key: value}), "--set")


def flatten(tree: dict[Any, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for name, value in tree.items():
        key = prefix + str(name).strip().lower()
        value = _named_owners(value) if key == "owners" else value
        section = key.rpartition(".")[0]
        if is_marked(section, Trait.OPEN):
            key = f"{section}.{str(name).strip().rpartition('.')[2]}"
        if isinstance(value, dict) and value and not is_marked(key, Trait.OPEN):
            flat |= flatten(value, key + ".")
        else:
            flat[key] = value
    return flat


def _named_owners(value: Any) -> Any:
    """A site that holds no data needs a list of their names alone."""
    if not isinstance(value, list):
        return value
    if odd := [owner for owner in value if not isinstance(owner, str)]:
        raise InputError(
            f"owners lists {odd[0]!r:.80}, which is no name; put a name such as no or 007 in quotes, and give an"
            " owner's settings without a dash before its name"
        )
    return {owner.strip().lower(): {} for owner in value}


def _known(settings: Settings, source: str) -> Settings:
    for key in settings:
        if listed_as(key) not in KEYS and not is_marked(key.rpartition(".")[0], Trait.OPEN):
            raise InputError(f"unknown key {key} in {source}; {_suggestion(key)}")
    return settings


def _suggestion(key: str) -> str:
    section, _, name = key.rpartition(".")
    top, second, *rest = *key.split("."), ""
    if top == "owners" and len(rest) > 2 and name in Owner.model_fields:
        return "an owner's name cannot hold a dot"
    if top == "parties" and not difflib.get_close_matches(second, list(Parties.model_fields), cutoff=0.7):
        return f"parties takes a role or a party's name, such as head or {second:.40}-head"
    siblings = [known.rpartition(".")[2] for known in KEYS if known.rpartition(".")[0] == listed_as(section)]
    near = (
        [f"{section}.{match}".lstrip(".") for match in difflib.get_close_matches(name, siblings, cutoff=0.7)]
        or difflib.get_close_matches(key, [known for known in KEYS if known.endswith("." + name)], cutoff=0)
        or difflib.get_close_matches(key, KEYS, cutoff=0.7)
    )
    return f"did you mean {near[0]}?" if near else "docs/configuration.md lists the keys"


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(tree.get(section), dict):
            tree[section] = {}
        tree = tree[section]
    if isinstance(value, _AlsoTrusted):
        earlier = tree.get(name) or []
        tree[name] = [*earlier, *value] if isinstance(earlier, list) else [earlier, *value]
    elif is_section(key) and (value == {} or (value is None and listed_as(key) == ANY_OWNER)):
        tree[name] = tree.get(name) or {}
    elif is_section(key) and value is None:
        if is_off_by_default(key):  # Any other was just left empty.
            tree[name] = None
    else:
        tree[name] = _named_owners(value) if key == "owners" else value


def _explain(error: ErrorDetails, section: tuple[str, ...]) -> str:
    key = ".".join(part for part in (*section, *error["loc"]) if isinstance(part, str))
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "missing":
        return f"{key} is missing"
    if error["type"] == "model_type":
        problem = "should hold keys and values"
    elif key.endswith(".[key]"):
        return f"{key.removesuffix('.[key]'):.200}: {problem}"
    elif key != "owners" and is_section(key):
        return problem
    return f"{key} is {error['input']!r:.80}: {problem}"
