"""YAML as people type it, within limits."""

import re
from pathlib import Path
from typing import Any

import yaml

from splitfl.core.errors import InputError

MAX_CHARACTERS = 1 << 18
MAX_NODES = 20_000
MAX_DEPTH = 16


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 1e-4 as text and 010 as eight. This loader reads them as YAML 1.2 does."""

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        """The scanner's time grows with the square of the brackets that are open."""
        if self.flow_level > MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(token_class)


class _Dumper(yaml.SafeDumper):
    """It quotes a text, such as a class named 1e4, that `_Loader` would read as a number."""


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)


def read(path: Path) -> Any:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"cannot read the config file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    return parse(text, str(path))


def dump(tree: Any) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse(text: str, source: str) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{source} is longer than the limit of {MAX_CHARACTERS:,} characters")
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check(root, source)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line} is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source} is not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError(f"{source} is nested deeper than the limit of {MAX_DEPTH} levels") from None


def _check(root: yaml.Node, source: str) -> None:
    """Refuses repeated keys, and aliases that expand without bound."""
    pending = [(root, 0)]
    for _ in range(MAX_NODES):
        if not pending:
            return
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                name = key.value.lower() if isinstance(key, yaml.ScalarNode) else None
                if name is None or name in seen:
                    fault = "a key must be plain text" if name is None else f"the key {name} is given twice"
                    raise InputError(f"{source}, line {key.start_mark.line + 1}: {fault}")
                seen.add(name)
                # A key is a name, also where it reads as a number or as no.
                key.tag = key.tag if name == "<<" else "tag:yaml.org,2002:str"
                pending.append((value, depth + 1))
    raise InputError(f"{source} holds more than the limit of {MAX_NODES:,} values")
