"""A party's data state: what its checkpoints say of the rows that it reads, and of how it reads them.

Checkpoints store its keys, so they never change. Each is a key of the job, or one of the ids here.
"""

DataState = dict[str, str]

CHAT_DATE = "chat_template_date"
MASK_TABLE = "privacy.mask.table"
# By "data.train" and "data.eval": the ids of the digests of a table's or a custom model's rows.
ROW_IDS = {"data.train": "data.train.row_ids", "data.eval": "data.eval.row_ids"}
INPUTS = {"data.train": "data.train.inputs", "data.eval": "data.eval.inputs"}
LABELS = {"data.train": "data.train.labels", "data.eval": "data.eval.labels"}

_WORDING = {
    CHAT_DATE: "date for the chat template",
    MASK_TABLE: "table of stand-ins (privacy.mask.table)",
    **{id_: f"{key} (row ids)" for key, id_ in ROW_IDS.items()},
    **{id_: f"{key} (inputs)" for key, id_ in INPUTS.items()},
    **{id_: f"{key} (labels)" for key, id_ in LABELS.items()},
}


def values_id(key: str, reads: str | None) -> str:
    """Of the digest of what a party `reads` from the rows of `key`."""
    return LABELS[key] if reads == "labels" else INPUTS[key]


def wording_of(id_: str) -> str:
    """What a message calls it."""
    return _WORDING.get(id_, id_)
