"""What can be done with a run from its checkpoints alone."""

import threading
from collections.abc import Sequence
from pathlib import Path

from splitfl.checkpoint import manifest
from splitfl.checkpoint.manifest import Commit, Manifest
from splitfl.checkpoint.record import Damaged
from splitfl.checkpoint.store import Store
from splitfl.config import saved
from splitfl.config.load import Settings, load, override, read_file
from splitfl.config.schema import Config
from splitfl.config.terms import first_difference, job_terms, model_settings
from splitfl.data.batches import batches_in
from splitfl.errors import InputError, RunError
from splitfl.models import exported
from splitfl.reporting.records import EvalRecord
from splitfl.roles import HEAD, PARTIES, SCHEDULER, Role
from splitfl.runtime.control import Control
from splitfl.runtime.crew import Crew
from splitfl.runtime.party import Party
from splitfl.runtime.process import Duty, run_together
from splitfl.tensors import Tensors
from splitfl.transport.mailbox import Interrupted, Mailbox


class StoredRun:
    """A run's folder with all three parties' folders in it."""

    def __init__(self, run: Path, which: str = "last") -> None:
        found = manifest.read(run)
        if found is None:
            raise InputError(f"{run} is not a run: it has no {manifest.FILE}")
        self.run = run
        self.manifest: Manifest = found
        self.commit: Commit = found.choose(which)
        for role in PARTIES:
            store = Store(run / role)
            if not store.path(self.commit.step).exists():
                raise InputError(f"{store.path(self.commit.step)} is missing; copy the {role}'s folder into {run}")
            if (found.run_id, self.commit.step, self.commit.digests[role]) not in store.held():
                raise RunError(f"{store.path(self.commit.step)} is not the checkpoint that the scheduler committed")

    def config(self, files: Sequence[Path] = (), pairs: Sequence[str] = ()) -> Config:
        """The job as the head saved it, with each party's own site settings, under the user's overrides."""
        layers: list[Settings] = [read_file(self.run / HEAD / saved.FILE), model_settings(self.manifest.job)]
        for role in PARTIES:
            own = read_file(self.run / role / saved.FILE)
            layers.append({key: value for key, value in own.items() if key.startswith(f"parties.{role}.")})
        config = override(
            load(files, pairs, layers), {"model.pretrained": None, "train.steps": 0, "train.epochs": None}
        )
        model = {key: self.manifest.job[key] for key in model_settings(self.manifest.job)}
        if key := first_difference(model, job_terms(config)):
            raise InputError(f"{key} is {model[key]} in this run, and cannot be changed")
        return config

    def evaluate(self, config: Config) -> EvalRecord:
        if config.data.train and not config.data.eval:
            raise InputError("this run has no held-out data; add --set data.eval=FILE")
        step = self.commit.step

        def schedule(mailbox: Mailbox) -> EvalRecord:
            crew = Crew(mailbox, threading.Event())
            try:
                crew.gather()
                ready = crew.begin(self.manifest.run_id, self.commit)
                score = crew.evaluate(step, batches_in(ready[HEAD].eval_rows, config.train.evaluation_size))
                assert score, "nobody asks for a stop"
            except Interrupted as why:
                raise RunError(str(why)) from None
            crew.dismiss(step, early=False, patience=config.timeouts.wait)
            return EvalRecord.of(step, score)

        def take_part(mailbox: Mailbox) -> object:
            return Party(config, self.run, mailbox, Control(), read_only=True).run()

        duties: dict[Role, Duty] = {SCHEDULER: schedule, **dict.fromkeys(PARTIES, take_part)}
        return run_together(duties, config, Control())

    def weights(self) -> Tensors:
        try:
            parts = [Store(self.run / role).weights(self.commit.step) for role in PARTIES]
        except Damaged as damage:
            raise RunError(f"{damage}; choose another checkpoint with --step") from None
        return {name: array for part in parts for name, array in part.items()}

    def export(self, folder: Path) -> None:
        try:
            exported.write(folder, self.config(), self.weights())
        except OSError as error:
            raise RunError(f"cannot write the model in {folder}: {error.strerror}") from None
