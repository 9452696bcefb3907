"""The JSON files of a run, and the format version that they carry."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from splitfl.core.errors import InputError

FORMAT_VERSION = 3
MAX_RECORD_BYTES = 16 << 20

Step = Annotated[int, Field(ge=0, lt=2**63)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Damaged(Exception):
    """A stored file is missing, or is not what was written."""


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Versioned(Record):
    format_version: Annotated[int, Field(ge=1)] = FORMAT_VERSION


R = TypeVar("R", bound=Versioned)
Migration = Callable[[dict[str, Any]], dict[str, Any]]


def read_record(kind: type[R], path: Path, migrate: Migration | None = None) -> R:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_RECORD_BYTES + 1)
    except OSError as error:
        raise Damaged(f"cannot read {path}: {error.strerror}") from None
    return parse_record(kind, data, str(path), migrate)


def parse_record(kind: type[R], data: bytes, source: str, migrate: Migration | None = None) -> R:
    """`migrate` brings a record of an earlier format to today's."""
    if len(data) > MAX_RECORD_BYTES:
        raise Damaged(f"{source} is larger than the limit of {MAX_RECORD_BYTES:,} bytes")
    try:
        record = json.loads(data)
        version = record["format_version"]
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(f"{source} is in format {version}, and this splitfl reads up to {FORMAT_VERSION}; upgrade")
        if migrate and version in range(1, FORMAT_VERSION):
            data = json.dumps(migrate(record) | {"format_version": FORMAT_VERSION}).encode()
        return kind.model_validate_json(data)
    except (ValidationError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Damaged(f"{source} is damaged") from None
