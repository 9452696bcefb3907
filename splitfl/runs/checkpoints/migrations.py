"""Brings what an earlier release stored to today's form, as it is opened. No other module knows of earlier formats.

A record is migrated in memory, and reaches the disk in today's format when it is next written. A checkpoint's
`state.json` is never written again, because its hash is committed, perhaps at another site.
"""

import glob
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from splitfl.core import files, urls
from splitfl.core.errors import InputError
from splitfl.job import saved
from splitfl.job.fingerprint import architecture_in
from splitfl.job.load import Settings, build, read_file
from splitfl.job.schema import IGNORED_ADAPTER, Config, Data
from splitfl.runs.checkpoints.data_state import INPUTS, LABELS, ROW_IDS, DataState
from splitfl.runs.checkpoints.record import Damaged, Versioned, read_record
from splitfl.transport.wire import splitfl_pb2 as pb

# In the folder of a party whose checkpoints have an earlier reader's rows: the data state by today's reader.
ROWS_FILE = "rows.json"
# In a language model's data state. The first release wrote neither.
_READER, _TODAYS_READER = "reader_version", "2"
NO_ADDED_TOKENS = "no_added_tokens"
# In that of a partner whose first weights come from its secret. The second release did not write it.
SECRET_START = {"first_weights": "secret"}
# Of a model that transformers builds, if its tables have rows for added tokens. The second release gave it none.
ADDED_TOKENS = {"added_tokens": "true"}
# Of masked data. The second release, whose detectors went by a value's form alone, did not write it.
MASKING = {"mask_version": "2"}
# Of every data state. The second release, whose readers misread some files, did not write it.
_ROWS = {"rows_version": "3"}
# Of a run that such a release began, from then on.
_BEGAN_EARLIER = {"began_before_rows_version": "3"}
# The only text beside the first that those releases read from a labelled record.
EARLIER_FURTHER_FIELDS = ("text_pair",)
# The keys that a data state had before it had stable ids, and their ids.
_STABLE_IDS = {
    "the way of reading": "reader_version",
    "the way of masking": "mask_version",
    "the first weights": "first_weights",
    "rows for added tokens": "added_tokens",
    "no rows for added tokens": "no_added_tokens",
    "date for the chat template": "chat_template_date",
    "table of stand-ins (privacy.mask.table)": "privacy.mask.table",
    "data.train (row ids)": "data.train.row_ids",
    "data.train (inputs)": "data.train.inputs",
    "data.train (labels)": "data.train.labels",
    "data.eval (row ids)": "data.eval.row_ids",
    "data.eval (inputs)": "data.eval.inputs",
    "data.eval (labels)": "data.eval.labels",
}

# Formats 1 and 2 left these keys out of a job while they had these values.
_IMPLIED: Settings = {
    "model.backbones": 1,
    "privacy.labels": False,
    "privacy.narrow": None,
    "privacy.dp": None,
    "owners": None,
    "federation.by": "rows",
    "federation.ends": "shared",
    "federation.average_every": 10,
    "federation.min_owners": None,
}

# And these, which are in no fingerprint, while they had their defaults.
_UNSAID = (
    *("data.augment", "data.eval_fraction", "train.early_stopping"),
    *("privacy.mask", "privacy.warmup_steps", "privacy.max_recovered"),
)
# The defaults of those releases that were not None. They stay as they are here, whatever today's become.
_DEFAULTS: Settings = {
    "seed": 0,
    "model.dropout": 0.0,
    "model.embedding_blocks": 0,
    "model.head_blocks": 0,
    "model.backbones": 1,
    "lora.rank": 0,
    "lora.parties": ["backbone", "embedding", "head"],
    "data.seq_length": 32,
    "data.eod_reset": True,
    "data.shuffle": True,
    "data.labels": ["labels"],
    "federation.by": "rows",
    "federation.ends": "shared",
    "federation.average_every": 10,
    "train.batch_size": 16,
    "train.micro_batches": 1,
    "train.eval_every": 100,
    "train.checkpoint_every": 100,
    "train.keep_checkpoints": 3,
    "train.frozen": [],
    "train.early_stopping": 0,
    "train.validation_fraction": 0.0,
    "optimizer.type": "adamw",
    "optimizer.lr": 0.003,
    "optimizer.end_lr": 0.0,
    "optimizer.schedule": "cosine",
    "optimizer.warmup_steps": 20,
    "optimizer.decay_steps": 200000,
    "optimizer.power": 1.0,
    "optimizer.step_size": 1000,
    "optimizer.gamma": 0.1,
    "optimizer.momentum": 0.9,
    "optimizer.nesterov": False,
    "optimizer.ema_decay": 0.0,
    "optimizer.betas": [0.9, 0.95],
    "optimizer.eps": 1e-08,
    "optimizer.decay_final_norm": False,
    "optimizer.bias_correction": True,
    "optimizer.clip_norm": 1.0,
    "optimizer.clip_scope": "model",
    "wire.activations": "raw",
    "wire.gradients": "raw",
    "privacy.mask.detect": ["card", "email", "iban", "phone"],
    "privacy.mask.patterns": [],
    "privacy.mask.keep": [],
    "privacy.mask.regions": ["US", "GB"],
    "privacy.mask.model": "dslim/bert-base-NER",
    "privacy.narrow.penalty": 0.3,
    "privacy.warmup_steps": 0,
    "privacy.activations.noise": 0.0,
    "privacy.gradients.noise": 0.0,
    "privacy.secret_init": False,
    "privacy.labels": False,
}
_TABULAR_DEFAULTS: Settings = {
    "model.hidden_size": 64,
    "model.num_layers": 1,
    "train.batch_size": 4096,
    "train.checkpoint_every": 500,
    "optimizer.lr": 0.007,
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 10,
    "optimizer.ema_decay": 0.9,
    "optimizer.weight_decay": 1.5,
    "optimizer.clip_norm": None,
}
# A provider admits a job only with every shared key. Its stored jobs may lack these, and then have these values.
_NOT_YET_SUBMITTED = {
    "lora.dropout": "0.0",
    "train.objective": "null",
    "train.beta": "null",
    "train.group_size": "8",
    "train.max_new_tokens": "128",
}


def manifest(record: dict[str, Any]) -> dict[str, Any]:
    """From format 1 or 2."""
    return record | {"job": _job_fingerprint(record["job"]), "branch": {"id": record["run_id"]}}


def with_later_keys(job: Mapping[str, str]) -> dict[str, str]:
    """A stored job's fingerprint, with the keys that its release did not have. Such a run did without them."""
    absent = {"privacy.dp": "null", "train.validation_fraction": "0.0", "optimizer.ema_bias_correction": "false"}
    return absent | {"lora.dropout": "0.0"} | dict(job)


def provider_job(record: dict[str, Any]) -> dict[str, Any]:
    """The provider's `job.json`, whose formats are numbered by themselves."""
    if record["format_version"] not in (1, 2):
        return record
    submission = pb.Submission.FromString(bytes.fromhex(record["submission"]))
    fingerprint = dict(submission.fingerprint)
    if record["format_version"] == 1:
        fingerprint = with_later_keys(_job_fingerprint(fingerprint))
    if submission.fingerprint:  # A deleted job has none.
        submission.fingerprint.clear()
        submission.fingerprint.update(_NOT_YET_SUBMITTED | fingerprint)
    return record | {"format_version": 2, "submission": submission.SerializeToString(deterministic=True).hex()}


def saved_settings(folder: Path) -> Settings:
    """The `config.yaml` of a run's or a party's folder, with what its release left unsaid."""
    settings = read_file(folder / saved.FILE)
    if settings.get("model.pretrained"):
        settings.setdefault("model.adapter_digest", IGNORED_ADAPTER)
    settings.setdefault("train.validation_fraction", 0.0)
    if settings.get("origins.given") is not None:
        return settings
    is_tabular = settings.get("model.family") == "tabular"
    usual = _DEFAULTS | _TABULAR_DEFAULTS if is_tabular else _DEFAULTS
    unsaid = _IMPLIED | {key: usual.get(key) for key in _UNSAID}
    settings |= {key: value for key, value in unsaid.items() if not _has(settings, key)}
    # Those releases did not record what the user had set. A value that was their default counts as unset.
    usual = usual | {key: "mindspore" for key in settings if key.endswith(".engine")}
    given = [key for key, value in settings.items() if value != usual.get(key)]
    shorthands = ["data.augment"] if settings["data.augment"] == ["crop", "flip", "color"] else []
    return settings | {"origins.given": given, "origins.shorthands": shorthands}


def _has(settings: Settings, key: str) -> bool:
    return any(known == key or known.startswith(f"{key}.") for known in settings)


def _job_fingerprint(fingerprint: Mapping[str, str]) -> dict[str, str]:
    if not fingerprint:
        return {}
    implied = {key: json.dumps(value) for key, value in _IMPLIED.items()}
    if fingerprint.get("federation.by") == '"columns"':
        implied["data.eval_fraction"] = "null"
    found = implied | {key: value for key, value in fingerprint.items() if key != "data.labels"}  # It is private now.
    if "model.hub_config" in found:
        found["model.hub_config"] = json.dumps(architecture_in(json.loads(found["model.hub_config"])), sort_keys=True)
    return found


def with_stable_ids(stored: Mapping[str, str]) -> DataState:
    """A stored data state, of any format: the earlier keys are also in some records of format 3."""
    return {_STABLE_IDS.get(key, key): value for key, value in stored.items()}


def as_hashed(state: DataState) -> dict[str, str]:
    """With its earlier keys, for the digests that name what a run has stored, such as its cached rows."""
    earlier = {id_: key for key, id_ in _STABLE_IDS.items()}
    return {earlier.get(id_, id_): value for id_, value in state.items() if id_ not in _ROWS | _BEGAN_EARLIER}


def began_earlier(stored: Mapping[str, str] | None) -> bool:
    """Whether the first or the second release began the run.

    It then keeps all that its weights depend on: its classes, columns and tokens, and the rows that it holds out.
    """
    if not stored:
        return False
    return _has_second_rows(stored) or _BEGAN_EARLIER.keys() <= stored.keys()


def reader_marks(stored: Mapping[str, str] | None) -> DataState:
    """What every dataset adds to its data state."""
    return _ROWS | (_BEGAN_EARLIER if began_earlier(stored) else {})


def started_from_seed(data_state: Mapping[str, str] | None, config: Config, partner: str) -> bool:
    """The second release gave a partner secret weights only for a table under privacy.labels, and if it had no seed."""
    if not data_state or SECRET_START.keys() <= data_state.keys():
        return False
    return not (config.model.is_tabular and config.privacy.labels and config.party(partner).seed is None)


def began_without_added_tokens(data_state: Mapping[str, str] | None) -> bool:
    return bool(data_state) and not ADDED_TOKENS.keys() <= dict(data_state or {}).keys()


def findings(found: dict[str, Any]) -> dict[str, Any]:
    """An audit's file. Those of the first release are all of text."""
    if found.get("secrets") and "secrets_read" not in found:
        found = found | {f"secrets_{key}": _share_of_secrets(found["secrets"], key) for key in ("read", "recovered")}
    if found.get("findings"):
        return found | {"findings": findings(found["findings"])}
    if "tokens_recovered" not in found:
        return found
    return {"recovered": found["tokens_recovered"], "unit": "tokens"} | found


def _share_of_secrets(kinds: dict[str, Any], key: str) -> float:
    """The second release counted only the kinds that were masked, and names by themselves. Its findings stand."""
    others = [own for kind, own in kinds.items() if kind != "name"]
    groups = [[own for own in others if own["masked"]] or others]
    if kinds.get("name", {}).get("masked"):
        groups.append([kinds["name"]])
    return max(sum(own[key] for own in group) / sum(own["planted"] for own in group) for group in groups)


class Reading(NamedTuple):
    """What today's reader made the training or held-out rows from. Most of it is a language model's."""

    # Whether more than a value's form decided what was masked.
    is_masked_by_context: bool = False
    # Whether the files hold something that the second release misread.
    is_corrected: bool = False
    files: Sequence[Path] = ()
    # What else lies in their folders.
    unread: Sequence[Path] = ()
    is_text: bool = False
    has_examples: bool = False
    has_own_marks: bool = False
    tokenizer: Path | None = None
    tokenizer_eod_id: int | None = None
    has_extended_tokenizer: bool = False
    # Whether pixels or boxes are corrected, which no digest shows.
    has_other_pictures: bool = False


def has_earlier_rows(state: Mapping[str, str]) -> bool:
    """Whether an earlier release made the rows, in a way that has been corrected since."""
    return has_first_rows(state) or _has_earlier_mask(state) or _has_second_rows(state)


def _has_second_rows(state: Mapping[str, str]) -> bool:
    return not _ROWS.keys() <= state.keys()


def _has_earlier_mask(state: Mapping[str, str]) -> bool:
    return "privacy.mask" in state and not MASKING.keys() <= state.keys()


def has_first_rows(state: Mapping[str, str]) -> bool:
    """Whether they are a language model's, on the rows that the first release made."""
    return "data.eod_id" in state and _READER not in state


def lasting_state(stored: Mapping[str, str]) -> DataState:
    """What a language model's checkpoints say from now on. The first release gave added tokens no rows to train."""
    if NO_ADDED_TOKENS in stored or has_first_rows(stored):
        return {_READER: _TODAYS_READER, NO_ADDED_TOKENS: "true"}
    return {_READER: _TODAYS_READER}


def data_state(stored: DataState, folder: Path) -> DataState:
    """A checkpoint's data state as today's reader would have written it, as far as the party's `folder` tells."""
    if ROW_IDS["data.train"] in stored:
        stored = {"data.eval_fraction": "0"} | stored
    if has_earlier_rows(stored) and (folder / ROWS_FILE).exists():
        try:
            return stored | with_stable_ids(read_record(_Rows, folder / ROWS_FILE).terms)
        except Damaged as damage:
            raise InputError(f"{damage}; delete it, and start the same command again") from None
    return stored


def corrections(
    stored: DataState,
    today: DataState,
    readings: Mapping[str, Reading],
    config: Config,
    folder: Path,
    owner: str | None = None,
) -> DataState:
    """The values of `today` that differ from the `stored` ones because the reader has been corrected since.

    The stored hash is of rows that no reader here can make again. So a difference counts as the reader's only if the
    files hold something that a correction concerns, and nothing else shows that the user has changed them.
    """
    differing = {key: value for key, value in today.items() if stored.get(key, value) != value}
    unseen = [key for key, reading in readings.items() if reading.has_other_pictures and _has_second_rows(stored)]
    same = {key: today[key] for key in unseen if key in today and key not in differing}
    if not (differing and readings and (folder / saved.FILE).exists()):
        return same
    before, now = build(saved_settings(folder)).as_read_by(owner).data, config.as_read_by(owner).data
    first = next(iter(readings.values()))
    tokenizer = first.tokenizer
    has_ids = "data.eod_id" in stored
    if _has_other_keys(before, now) or (has_ids and _has_other_tokenizer(before, tokenizer, folder)):
        return {}
    found, is_first = same, has_first_rows(stored)
    has_own_end = differing.get("data.eod_id") == str(first.tokenizer_eod_id)
    if is_first and tokenizer and has_own_end and _end_token_was_missed(tokenizer):
        found["data.eod_id"] = differing["data.eod_id"]
    for key, reading in readings.items():
        name = key.removeprefix("data.")
        is_read_anew = is_first and ("data.eod_id" in found or _is_read_differently(reading))
        is_masked_anew = _has_earlier_mask(stored) and reading.is_masked_by_context
        is_corrected = _has_second_rows(stored) and reading.is_corrected
        ids = [id_ for id_ in (key, ROW_IDS[key], INPUTS[key], LABELS[key]) if id_ in differing]
        if not (ids and (is_read_anew or is_masked_anew or is_corrected)):
            continue
        if not _are_other_files(getattr(before, name), getattr(now, name)):
            found |= {id_: differing[id_] for id_ in ids if stored[id_] != "none"}
    return found


def keep_corrections(state: DataState, folder: Path) -> None:
    """From then on, the checkpoints that were there stand for the rows with that data state, and for no others."""
    record = _Rows(terms=state | {_READER: _TODAYS_READER} | MASKING | _ROWS)
    files.replace_text(folder / ROWS_FILE, record.model_dump_json(indent=2))


class _Rows(Versioned):
    terms: DataState


def _is_read_differently(reading: Reading) -> bool:
    """The first release read only these formats in a folder, but in all of its subfolders."""
    formats = ".txt", ".jsonl", ".npy"
    if any(path.suffix.lower() not in formats and not Path(f"{path}.db").exists() for path in reading.files):
        return True
    if any(path.is_dir() for path in reading.unread):
        return True
    return reading.has_examples or reading.has_own_marks or (reading.is_text and reading.has_extended_tokenizer)


def _has_other_keys(before: Data, now: Data) -> bool:
    keys = "eval_fraction", "columns", "chat_template_kwargs"
    if any(getattr(before, key) != getattr(now, key) for key in keys):
        return True
    return bool(before.chat_template) != bool(now.chat_template)


def _has_other_tokenizer(before: Data, tokenizer: Path | None, folder: Path) -> bool:
    """The head's folder has a copy of the run's."""
    if (before.tokenizer in (None, "bytes")) != (tokenizer is None):
        return True
    if tokenizer is None:
        return False
    companions = "tokenizer_config.json", "chat_template.jinja"
    ours = {"tokenizer.json": tokenizer} | {name: tokenizer.with_name(name) for name in companions}
    pairs = [(path, folder / "base" / name) for name, path in ours.items()]
    return any(path.exists() and copy.exists() and files.sha256(path) != files.sha256(copy) for path, copy in pairs)


def _are_other_files(before: list[str] | None, now: list[str] | None) -> bool:
    """Files that were copied can be compared with the originals. Those that were moved must keep their names."""
    if len(before or ()) != len(now or ()):
        return True
    for old, new in zip(before or (), now or (), strict=True):
        there, here = _files_of(old), _files_of(new)
        if "://" in old + new:
            differ = urls.copy_name(old) != urls.copy_name(new)
        elif there:
            differ = there != here and list(map(files.sha256, there)) != list(map(files.sha256, here))
        else:
            differ = Path(old).name != Path(new).absolute().name
        if differ:
            return True
    return False


def _files_of(pattern: str) -> list[Path]:
    given = Path(pattern).expanduser()
    matches = [given] if given.exists() else map(Path, sorted(glob.glob(str(given), recursive=True)))  # noqa: PTH207
    paths = [path for match in matches for path in (match, *sorted(match.rglob("[!.]*")))]
    return [path.resolve() for path in paths if path.is_file()]


def _end_token_was_missed(tokenizer: Path) -> bool:
    """The first release did not look for its name in special_tokens_map.json."""

    def names_it(path: Path) -> bool:
        return path.exists() and "eos_token" in json.loads(path.read_text(encoding="utf-8-sig") or "{}")

    settings, tokens = tokenizer.with_name("tokenizer_config.json"), tokenizer.with_name("special_tokens_map.json")
    return names_it(tokens) and not names_it(settings)
