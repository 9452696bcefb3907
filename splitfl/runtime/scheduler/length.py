"""The scheduler's choice of a run's length and schedule, where the job leaves them to the size of the data."""

import logging
from collections.abc import Mapping

from splitfl.job import defaults
from splitfl.job.fingerprint import adopted
from splitfl.job.load import Settings, override
from splitfl.job.schema import Config
from splitfl.privacy.dp import defaults as dp_defaults
from splitfl.runtime.scheduler.decisions import total_steps

log = logging.getLogger(__name__)


def settled(
    config: Config, owners_fingerprint: Mapping[str, str], rows: int, evaluates: bool, kept: Settings
) -> Config:
    """A pending key takes what an owner's party has stated, or what the run has `kept`, or else what suits `rows`."""
    config = adopted(config, owners_fingerprint, (*defaults.SHAPE, *defaults.SCHEDULE))
    chosen: Settings = {}
    if "train.steps" in config.origins.pending:
        steps = dp_defaults.steps if config.privacy.dp else defaults.steps
        chosen["train.steps"] = kept.get("train.steps", steps(rows, config.train.batch_size))
    # A run of no steps has nothing to fit a schedule to. That waits until it is extended.
    if total := total_steps(override(config, chosen), rows):
        schedule = defaults.schedule(config.train, total, evaluates, kept)
        chosen |= {key: value for key, value in schedule.items() if key in config.origins.pending}
    if news := {key: value for key, value in chosen.items() if key not in kept or kept[key] != value}:
        log.info("%s", defaults.described(news))
    return override(config, {"train.epochs": None} | chosen if "train.steps" in chosen else chosen)
