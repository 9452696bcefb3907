"""What an owner does before it opens any link: local pretraining, and the first test of `privacy.max_recovered`."""

import logging
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from splitfl.core import files, seeds
from splitfl.core.errors import InputError
from splitfl.core.memory import return_freed_memory
from splitfl.core.tensor_file import write_tensors
from splitfl.data.files.discovery import cache_folder
from splitfl.job import defaults
from splitfl.job.fingerprint import job_fingerprint
from splitfl.job.load import Settings, build, settings_of
from splitfl.job.names import BACKBONE, role_of
from splitfl.job.resolved import resolve
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.launch import gate
from splitfl.privacy import masking
from splitfl.privacy.audit import run as auditing
from splitfl.reporting import gate_record
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.data_state import DataState
from splitfl.runs.checkpoints.store import Store, writing
from splitfl.runs.stored import StoredRun
from splitfl.runtime.party.mirroring import open_mirror
from splitfl.runtime.scheduler.decisions import total_steps
from splitfl.tasks.registry import load_task, open_dataset
from splitfl.tasks.task import PRETRAINED_ENDS

# Trains a job in a folder, in this process. It returns whether the last step was reached.
Train = Callable[[Config, Path], bool]

log = logging.getLogger(__name__)


def prepare(config: Config, run: Path, names: Collection[str], train: Train) -> bool:
    """For each owner that has an end among `names`. Returns False if the pretraining was stopped."""
    privacy, topology = config.privacy, topology_of(config)
    if not (privacy.warmup_steps or privacy.max_recovered or (privacy.mask and config.mirror)):
        return True
    for route in topology.routes:
        ends = route.names[0], route.last
        if not set(ends).isdisjoint(names):
            files.make_folder(run)
            with gate.lock(run, route.last):
                if not _prepare(gate.owners_job(config, route), run, ends, train):
                    return False
    return_freed_memory()
    return True


def _prepare(config: Config, run: Path, ends: tuple[str, str], train: Train) -> bool:
    privacy, head = config.privacy, run / ends[1]
    for name in ends:  # An empty disk gets its run back first, with its stand-ins and what was done here before.
        if mirror := open_mirror(config, run / name):
            mirror.close()
    if privacy.max_recovered:
        auditing.require()
    done, has_started = gate_record.read(head), any(Store(run / name).held() for name in ends)
    if has_started and privacy.warmup_steps not in (0, done.warmup_steps):
        raise InputError(
            f"this run was started with privacy.warmup_steps = {done.warmup_steps}, not {privacy.warmup_steps};"
            " restore that value to continue it, or choose another --out"
        )
    # The ends of a run that has begun test it themselves, once they know the checkpoint that it goes on from.
    if has_started or not (privacy.warmup_steps or privacy.max_recovered):
        return True
    dataset = open_dataset(resolve(config, ends[1]), run, None)
    key = pretraining_key(config, dataset.data_state())
    if done.job != key:
        if privacy.warmup_steps and not _pretrain(config, run, ends, head / ".warmup" / key, train):
            return False
        gate_record.write(head, gate_record.GateRecord(job=key, warmup_steps=privacy.warmup_steps))
        shutil.rmtree(head / ".warmup", ignore_errors=True)
    if privacy.max_recovered:
        planned = _planned_steps(config, dataset.rows("data.train"))
        gate.AuditGate(config, run).before_run(planned, evaluates=bool(dataset.rows("data.eval")))
    return True


def pretraining_key(config: Config, data_state: DataState) -> str:
    """It tells whether the pretraining that a folder holds, whole or in part, is this job's."""
    data = migrations.as_hashed(data_state)
    return seeds.digest(job_fingerprint(config), config.model.pretrained, config.privacy.warmup_steps, data).hex()[:16]


def _planned_steps(config: Config, rows: int) -> int:
    """As far as this owner can tell. The scheduler may choose more, which then need a test of their own."""
    if "train.steps" in config.origins.pending:
        return defaults.steps(rows, config.train.batch_size)
    return total_steps(config, rows, bool(config.train.validation_fraction))


def _pretrain(config: Config, run: Path, ends: tuple[str, str], folder: Path, train: Train) -> bool:
    """The ends train against a frozen copy of the backbone's first weights. It is a run, so it too can be continued."""
    log.info("Pretraining for %s steps on this machine, with nothing sent.", f"{config.privacy.warmup_steps:,}")
    local = _local_job(config, run, ends[1])
    if not any(one.trained for name in ends for one in load_task(resolve(config, name), run).spec.parameters.values()):
        raise InputError(
            "privacy.warmup_steps has nothing to train at the owner; give it blocks with model.embedding_blocks or"
            " model.head_blocks, and leave its ends out of train.frozen"
        )
    if not train(local, folder):
        return False
    stored = StoredRun(folder)
    for name in ends:
        files.make_folder(run / name)
        with writing(run / name / PRETRAINED_ENDS), files.replacing(run / name / PRETRAINED_ENDS) as draft:
            # Frozen weights that came from the pretraining's own secret must stay as they were.
            write_tensors(draft, stored.weights(frozen=config.privacy.secret_init, parties=[name]))
    return True


def _local_job(config: Config, run: Path, head: str) -> Config:
    steps, local = config.privacy.warmup_steps, config.party(head)
    settings = {
        key: value
        for key, value in settings_of(config).items()
        if not (key.startswith("parties.") and role_of(key.split(".")[1]) == BACKBONE)
    }
    changes: Settings = {f"parties.{BACKBONE}.{key}": getattr(local, key) for key in ("engine", "device", "precision")}
    changes |= dict.fromkeys(("provider", "mirror", "privacy.max_recovered"))
    changes |= dict.fromkeys(
        ("privacy.warmup_steps", "train.eval_every", "train.early_stopping", "optimizer.ema_decay"), 0
    )
    changes |= {"train.steps": steps, "train.frozen": [*config.train.frozen, BACKBONE], "train.keep_checkpoints": 1}
    changes |= {
        "optimizer.decay_steps": steps,
        "optimizer.warmup_steps": min(config.optimizer.warmup_steps, steps // 10),
    }
    changes["data.cache_dir"] = str(cache_folder(config, run))
    if mask := config.privacy.mask:
        changes["privacy.mask.table"] = mask.table or str(run / head / masking.TABLE)
    return build(settings, changes)
