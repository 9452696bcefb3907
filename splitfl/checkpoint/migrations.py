"""Brings what an earlier release stored to today's form, as it is opened. No other module knows of earlier formats.

A record is migrated in memory, and reaches the disk in today's format when it is next written. A checkpoint's
`state.json` is never written again, because its hash is committed, perhaps at another site.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from splitfl.config import saved
from splitfl.config.load import Settings, read_file
from splitfl.wire import splitfl_pb2 as pb

# Formats 1 and 2 left these keys out of a job while they had these values.
_IMPLIED: Settings = {
    "model.backbones": 1,
    "privacy.labels": False,
    "privacy.narrow": None,
    "owners": None,
    "federation.by": "rows",
    "federation.ends": "shared",
    "federation.average_every": 10,
    "federation.min_owners": None,
}


def manifest(record: dict[str, Any]) -> dict[str, Any]:
    """From format 1 or 2."""
    return record | {"job": _job_terms(record["job"]), "branch": {"id": record["run_id"]}}


def provider_job(record: dict[str, Any]) -> dict[str, Any]:
    """The provider's `job.json`, whose formats are numbered by themselves."""
    if record["format_version"] != 1:
        return record
    submission = pb.Submission.FromString(bytes.fromhex(record["submission"]))
    submission.terms.update(_job_terms(submission.terms))
    return record | {"format_version": 2, "submission": submission.SerializeToString(deterministic=True).hex()}


def saved_settings(folder: Path) -> Settings:
    """The `config.yaml` of a run's or a party's folder, with what its release left unsaid."""
    settings = read_file(folder / saved.FILE)
    return settings | {key: value for key, value in _IMPLIED.items() if not _has(settings, key)}


def _has(settings: Settings, key: str) -> bool:
    return any(known == key or known.startswith(f"{key}.") for known in settings)


def _job_terms(terms: Mapping[str, str]) -> dict[str, str]:
    if not terms:
        return {}
    implied = {key: json.dumps(value) for key, value in _IMPLIED.items()}
    if terms.get("federation.by") == '"columns"':
        implied["data.eval_fraction"] = "null"
    return implied | dict(terms)
