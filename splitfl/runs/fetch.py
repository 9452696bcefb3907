"""Copies a backbone's checkpoint from the provider's service, and checks each file against the owner's manifest."""

import hashlib
from contextlib import suppress
from pathlib import Path

from splitfl.core import files
from splitfl.core.errors import InputError, RunError
from splitfl.job import saved
from splitfl.job.resolved import Mode, resolve
from splitfl.job.schema import Config
from splitfl.runs.checkpoints.manifest import Part
from splitfl.runs.checkpoints.record import MAX_RECORD_BYTES, Damaged
from splitfl.runs.checkpoints.store import INDEX, Store, writing
from splitfl.tasks.registry import load_task
from splitfl.transport.provider_client import ProviderClient

# In a run's folder. Its checkpoints lack the optimizer's state, so training cannot go on from them.
FOLDER = "fetched"
# In a step's folder, once it has all that a party needs to serve it.
WHOLE = "whole"


def fetch(job: Config, run: Path, name: str, part: Part, store: Store, frozen: bool) -> None:
    """Into `store`. The `frozen` weights are made from the owner's own pretrained model, if that gives the same."""
    client = ProviderClient.of(job, run, patient=False)

    def copy(path: Path, digest: str, limit: float = float("inf")) -> None:
        if path.exists() and files.sha256(path) == digest:
            return
        files.make_folder(path.parent)
        with writing(path), files.replacing(path) as draft, draft.open("wb") as file:
            found = hashlib.sha256()
            for chunk in client.fetch(name, part.step, path.name):
                found.update(chunk)
                if file.write(chunk) and file.tell() > limit:
                    break
            if found.hexdigest() != digest:
                raise RunError(f"the provider's {path.name} is not the one that this run committed at step {part.step}")

    copy(store.path(part.step) / INDEX, part.digest, MAX_RECORD_BYTES)
    weights, optimizer, unchanging = store.listing(part.step)
    copy(*weights)
    if job.keeps_other_weights:
        copy(*optimizer)
    if frozen and unchanging[1]:
        with suppress(Damaged, InputError):
            if not unchanging[0].exists():
                task = load_task(resolve(job.model_copy(update={"provider": None}), name, Mode.EVALUATE), None)
                names = [key for key, parameter in task.spec.parameters.items() if parameter.frozen]
                store.save_frozen(task.first_weights().only(names), unchanging[1])
        copy(*unchanging)
    if frozen:
        saved.save(job, store.folder)
        with writing(store.path(part.step)):
            (store.path(part.step) / WHOLE).touch()
