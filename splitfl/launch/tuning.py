"""`splitfl launch --tune`: a short trial of each way to share this machine, and the choice of the fastest."""

import json
import logging
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from splitfl.core import files
from splitfl.core.errors import InputError
from splitfl.job.load import Settings, override, read_file
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.launch.cores import available
from splitfl.reporting import metrics

FILE = "tuning.json"
_STEPS, _WARM_STEPS, _MAX_FACTOR = 6, 2, 8

log = logging.getLogger(__name__)


def candidates(config: Config) -> list[Settings]:
    """Never fewer micro-batches than the job has, since those may be all that fits in memory.

    Parties that are given no number of threads are bound to their own cores. With all, an idle one frees its cores.
    """
    least, cores = config.train.micro_batches, len(available())
    counts = [
        least * 2**power for power in range(_MAX_FACTOR.bit_length()) if least * 2**power <= config.train.batch_size
    ]
    free = [
        name
        for name in topology_of(config).parties
        if config.party(name).device == "cpu" and not config.party(name).threads
    ]
    found: list[Settings] = []
    for count in counts:
        found.append({"train.micro_batches": count})
        if count > 1 and free and cores > 1:
            found.append({"train.micro_batches": count} | {f"parties.{name}.threads": cores for name in free})
    return found


def tuned(config: Config, run: Path, launch: Callable[[Config, Path], bool]) -> Config | None:
    """None if a trial was stopped. The choice is kept in the run, so that a continued run rounds as it did before."""
    if config.provider:
        raise InputError("--tune runs the whole job on this machine, so it cannot go with --provider")
    if (run / FILE).exists():
        return override(config, read_file(run / FILE))
    short: Settings = {"train.steps": _STEPS, "train.checkpoint_every": 0, "mirror": None, "data.eval_fraction": None}
    short |= {f"{source}.eval": None for source in ("data", *(f"owners.{owner}" for owner in config.owners or ()))}
    short |= {"privacy.warmup_steps": 0, "privacy.max_recovered": None}
    short |= {"data.cache_dir": config.data.cache_dir or str(run.absolute() / "cache")}
    files.make_folder(run)
    seconds = []
    choices = candidates(config)
    for settings in choices:
        with tempfile.TemporaryDirectory(prefix=".trial-", dir=run) as folder:
            if not launch(override(config, short | settings), Path(folder)):
                return None
            steps = metrics.read_fields(Path(folder), "train")[_WARM_STEPS:]
        seconds.append(statistics.median(step["seconds"] for step in steps))
        log.info("Trial of %s: %.3g s a step.", _described(settings), seconds[-1])
    best = choices[seconds.index(min(seconds))]
    log.info("Training with %s. To try again, delete %s.", _described(best), run / FILE)
    files.replace_text(run / FILE, json.dumps(best))
    return override(config, best)


def _described(settings: Settings) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())
