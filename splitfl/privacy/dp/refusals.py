"""The jobs in which DP-SGD could not keep its guarantee."""

import re
from collections.abc import Iterable

from splitfl.core.errors import InputError
from splitfl.job.resolved import ResolvedJob
from splitfl.job.schema import Config

_STATISTICS = re.compile(r"(running|moving)_(mean|var)")


def check_job(job: ResolvedJob) -> None:
    config, party = job.config, job.party
    privacy, local = config.privacy, config.party(party.name)
    if not privacy.dp:
        return
    check_sharing(config)
    if privacy.warmup_steps:
        raise _refusal("privacy.warmup_steps would train on the records outside its budget; set it to 0")
    if privacy.narrow and privacy.narrow.penalty:
        raise _refusal("privacy.narrow.penalty mixes the records of a micro-batch; set it to 0")
    if (privacy.dp.ranges or privacy.dp.categories) and not config.model.is_tabular:
        raise _refusal("ranges and categories are for a table's columns; list a classifier's classes in model.classes")
    if config.model.is_tabular and party.reads == "inputs" and party.is_among(config.train.frozen):
        raise _refusal(f"a table's frozen {party.role} would be fitted to the rows; take it out of train.frozen")
    if job.trains and (local.precision == "fp16" or local.loss_scale):
        raise _refusal(
            f"a loss scale would react to single records; set parties.{party.name}.precision to bf16 or fp32,"
            " with no loss_scale"
        )


def check_sharing(config: Config) -> None:
    if config.privacy.dp and config.by_columns:
        raise _refusal(
            "by columns every owner knows which rows are in each batch, so nothing would be hidden from a partner;"
            " remove it, or use federation.by: rows"
        )


def check_evaluation_of_training_rows(job: ResolvedJob) -> None:
    if job.config.privacy.dp and job.trains:
        raise _refusal(f"{job.key('data.eval')} cannot be the training data, since its figures have no noise; unset it")


def check_buffers(names: Iterable[str]) -> None:
    if statistics := [name for name in names if _STATISTICS.search(name)]:
        raise changing_buffer(statistics[0])


def changing_buffer(name: str) -> InputError:
    return _refusal(
        f"{name:.80} keeps statistics of the records, as a batch norm does; use a model with layer or group norms"
    )


def _refusal(reason: str) -> InputError:
    return InputError(f"under privacy.dp, {reason}", public=True)
