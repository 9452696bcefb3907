"""What an owner does alone, before it opens any link: the warm-up, and the audit of `privacy.max_recovered`."""

import json
import logging
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from filelock import FileLock

from splitfl import masking
from splitfl.audit import run as auditing
from splitfl.checkpoint.store import Store, writing
from splitfl.checkpoint.tensor_file import write_tensors
from splitfl.config.load import Settings, build, settings_of, with_owners
from splitfl.config.names import BACKBONE, role_of
from splitfl.config.schema import Config, MaxRecovered
from splitfl.config.terms import job_terms
from splitfl.core import seeds
from splitfl.core.errors import InputError
from splitfl.core.memory import return_freed_memory
from splitfl.data.discovery import cache_folder
from splitfl.party.mirroring import open_mirror
from splitfl.reporting import findings
from splitfl.runs.stored import StoredRun
from splitfl.storage import files
from splitfl.tasks.registry import load_task, open_dataset
from splitfl.tasks.task import WARMED
from splitfl.topology.graph import topology_of

# Trains a job in a folder, in this process. It returns whether the last step was reached.
Train = Callable[[Config, Path], bool]

log = logging.getLogger(__name__)


def prepare(config: Config, run: Path, names: Collection[str], train: Train) -> bool:
    """For each owner that has an end among `names`. Returns False if the warm-up was stopped."""
    privacy, topology = config.privacy, topology_of(config)
    if not (privacy.warmup_steps or privacy.max_recovered or (privacy.mask and config.mirror)):
        return True
    for route in topology.routes:
        ends, owner = (route.names[0], route.last), topology.parties[route.last].owner
        if not set(ends).isdisjoint(names):
            own = build(with_owners(settings_of(config), [owner])) if owner else config
            files.make_folder(run)
            # The embedding and the head may be started apart. The first does the work, and the other finds it done.
            with FileLock(run / f".{route.last}.preflight.lock"):
                if not _prepare(own, run, ends, train):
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
    path, has_started = head / findings.PREFLIGHT_FILE, any(Store(run / name).held() for name in ends)
    done = findings.read(path) or {}
    if has_started and privacy.warmup_steps not in (0, before := done.get("warmup_steps", 0)):
        raise InputError(
            f"this run was started with privacy.warmup_steps = {before}, not {privacy.warmup_steps};"
            " restore that value to continue it, or choose another --out"
        )
    if not has_started and (privacy.warmup_steps or privacy.max_recovered):
        data = open_dataset(config, topology_of(config).parties[ends[1]], run, None).terms()
        key = seeds.digest(job_terms(config), config.model.pretrained, privacy.warmup_steps, data).hex()[:16]
        if done.get("job") != key:
            if privacy.warmup_steps and not _warm_up(config, run, ends, head / ".warmup" / key, train):
                return False
            _write(path, done := {"job": key, "warmup_steps": privacy.warmup_steps})
            shutil.rmtree(head / ".warmup", ignore_errors=True)
    if privacy.max_recovered:
        if "findings" not in done:
            log.info("Auditing the job on this machine, for privacy.max_recovered.")
            _write(path, done := done | {"findings": auditing.audit_in_advance(config, run)})
        _judge(done["findings"], privacy.max_recovered, config)
        if not (has_started or done.get("passed")):
            _write(path, done | {"passed": True})
    return True


def _warm_up(config: Config, run: Path, ends: tuple[str, str], folder: Path, train: Train) -> bool:
    """The ends train against a frozen copy of the backbone's first weights. It is a run, so it too can be continued."""
    log.info("Warming up for %s steps on this machine, with nothing sent.", f"{config.privacy.warmup_steps:,}")
    local = _local_job(config, run, ends[1])
    if not any(one.trained for name in ends for one in load_task(config, name, run).plan.parameters.values()):
        raise InputError(
            "privacy.warmup_steps has nothing to train at the owner; give it blocks with model.embedding_blocks or"
            " model.head_blocks, and leave its ends out of train.frozen"
        )
    if not train(local, folder):
        return False
    stored = StoredRun(folder)
    for name in ends:
        files.make_folder(run / name)
        with writing(run / name / WARMED), files.replacing(run / name / WARMED) as draft:
            # Frozen weights that came from the warm-up's own secret must stay as they were.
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


def _judge(found: dict[str, Any], limits: MaxRecovered, config: Config) -> None:
    if found["recovered"] is None:
        raise InputError(f"privacy.max_recovered cannot be checked, so the job is refused: {found['note']}")
    if limits.data is not None and found.get("unattacked_text"):
        raise InputError(
            "privacy.max_recovered cannot be checked, so the job is refused: this model's gradients carry its text, and"
            " splitfl has no attack on them; with privacy.mask, set privacy.max_recovered: {secrets: SHARE}"
        )
    if limits.secrets is not None and found.get("secrets_recovered") is None:
        raise InputError(
            "privacy.max_recovered.secrets cannot be checked, so the job is refused: this data is not text"
        )
    # Only a narrow cut is relied on to hide a secret that the model has read.
    exposed = findings.worst_secrets if config.privacy.narrow else findings.unmasked_secrets
    if limits.secrets is not None and (share := exposed(found)) > limits.secrets:
        raise InputError(
            f"the provider could read {share:.1%} of the audit's planted secrets, and privacy.max_recovered allows"
            f" {limits.secrets:.1%}, so the job is refused; docs/privacy.md says how privacy.mask finds them"
        )
    if limits.data is not None and found["recovered"] > limits.data:
        remedy = "privacy.mask hides only identifiers, whose limit is privacy.max_recovered: {secrets: SHARE}"
        remedy = remedy if config.privacy.mask else "docs/privacy.md has the defences"
        raise InputError(
            f"the audit recovers {found['recovered']:.1%} of the {found['unit']}, and privacy.max_recovered allows"
            f" {limits.data:.1%}, so the job is refused; {remedy}"
        )
    secrets = f" and {findings.worst_secrets(found):.1%} of its planted secrets" if "secrets" in found else ""
    log.info(
        "The audit recovers %s of the %s%s, within privacy.max_recovered.",
        f"{found['recovered']:.1%}",
        found["unit"],
        secrets,
    )


def _write(path: Path, record: dict[str, Any]) -> None:
    files.make_folder(path.parent)
    with writing(path):
        files.replace_text(path, json.dumps(record, indent=2) + "\n")
