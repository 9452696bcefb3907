"""The schema's keys in dotted form, and what each key says of itself."""

import typing
from collections.abc import Iterator

from pydantic.fields import FieldInfo

from splitfl.job.names import role_of
from splitfl.job.schema import Config, Owner, Section, Trait

# Every owner has the keys that are listed under this one.
ANY_OWNER = "owners.NAME"


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if typing.get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section):
                yield from _fields(kind, f"{prefix}{name}.")


_FIELDS = {**dict(_fields(Config)), ANY_OWNER: FieldInfo(), **dict(_fields(Owner, f"{ANY_OWNER}."))}
KEYS = tuple(_FIELDS)
_SECTIONS = {key.rpartition(".")[0] for key in KEYS}


def listed_as(key: str) -> str:
    """As in `KEYS`: a named party has the keys of its role."""
    section, *rest = key.split(".")
    if section == "parties" and rest and (role := role_of(rest[0])):
        return ".".join([section, role, *rest[1:]])
    if section == "owners" and rest:
        return ".".join([ANY_OWNER, *rest[1:]])
    return key


def is_section(key: str) -> bool:
    return listed_as(key) in _SECTIONS


def is_off_by_default(section: str) -> bool:
    field = _FIELDS.get(listed_as(section))
    return field is not None and field.default is None


def is_marked(key: str, trait: Trait) -> bool:
    field = _FIELDS.get(listed_as(key))
    return field is not None and trait in field.metadata


def has(key: str, trait: Trait) -> bool:
    """Whether the key is marked with it, or a section that holds the key."""
    parts = key.split(".")
    return any(is_marked(".".join(parts[:length]), trait) for length in range(1, len(parts) + 1))


def marked(trait: Trait) -> tuple[str, ...]:
    return tuple(key for key in KEYS if is_marked(key, trait))
