"""An unset `train.objective` follows from the data's columns."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from splitfl.core.errors import InputError
from splitfl.data.text import feedback, records, sources
from splitfl.data.text.columns import Columns
from splitfl.data.text.records import Fields
from splitfl.job.load import Settings
from splitfl.job.names import SCHEDULER
from splitfl.job.resolved import ResolvedJob, resolve
from splitfl.job.schema import CAUSAL_LM, DPO, GRPO, KTO, SFT, Config
from splitfl.job.topology import Party
from splitfl.tasks import registry
from splitfl.tasks.objectives import dpo, kto

_KEY = "train.objective"


def chosen(config: Config, readers: Sequence[Party], run: Path | None, names: Collection[str]) -> Settings:
    """Nothing for supervised training. `readers` read their data here, and `names` are the processes that start."""
    if config.train.objective:
        return {}
    if config.train.rewards:
        return {_KEY: GRPO}
    if registry.task_of(config).name != CAUSAL_LM:
        return {}
    found = {_by_columns(resolve(config, reader.name), run) for reader in readers}
    if found <= {SFT} or registry.task_of(registry.described(config)).name != CAUSAL_LM:
        return {}
    objective = min(found - {SFT})
    if len(found) > 1 or SCHEDULER not in names or config.privacy.dp:
        raise InputError(
            f"the training data has preferences, so the job must say what to do with them: set {_KEY}={objective} at"
            f" every site to learn from them, or {_KEY}={SFT} to learn only the good answers"
        )
    return {_KEY: objective}


def _by_columns(job: ResolvedJob, run: Path | None) -> str:
    """What is wrong with the files is for their reader to say."""
    with suppress(InputError), tempfile.TemporaryDirectory() as scratch:
        for fields in _records(job, run or Path(scratch)):
            if dpo.is_pair(fields):
                return DPO
            if not any(map(fields.has, feedback.LABELS)) or records.shape_of(fields) in (None, "text"):
                break
            if kto.verdict(fields) is False:
                return KTO
    return SFT


def _records(job: ResolvedJob, run: Path) -> Iterator[Fields]:
    columns = Columns.of(job, began_earlier=False)
    for file in sources.find(job, run, "data.train", lambda _: None)[0]:
        for record in columns.schema.table(file.path, lambda _: None).records() if file.has_records else ():
            place = record.place(file.path)
            fields = columns.fields(columns.cells(record.value, place), place)
            if any(map(fields.has, fields)):
                yield fields
