"""Weights & Biases, with all that it collects by itself turned off."""

import os
from collections.abc import Sequence

from splitfl.core import files
from splitfl.reporting.trackers.tracker import BEFORE_ALL, Point, Subject

# The library reads these as it is imported or set up. Without an image's name, it would ask Kubernetes for one.
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
os.environ.setdefault("WANDB_DOCKER", "")
# That of the user's own script, which may end it.
os.environ.pop("WANDB_SERVICE", None)

import wandb

# The charts' x axis. The library's own counter is a point's position, since a step and its evaluation are two rows.
_STEP = "step"
_PRIVATE = {
    "console": "off",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "host": "splitfl",
    "sagemaker_disable": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class Tracker:
    def __init__(self, subject: Subject) -> None:
        defaults = wandb.setup(wandb.Settings(**_PRIVATE)).settings
        self._run = wandb.init(
            id=subject.id,
            resume="allow",
            project=defaults.project or "splitfl",
            name=defaults.run_name or subject.name,
            config=subject.hyperparameters,
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(**_PRIVATE),
        )
        self._run.define_metric("*", step_metric=_STEP)
        # Offline, there is no server to ask how far the run has come.
        self._note = subject.folder / f".wandb-{subject.id}" if self._run.offline else None
        if self._note:
            self.reached = int(self._note.read_text()) if self._note.exists() else BEFORE_ALL
        else:
            self.reached = self._run.step - 1

    def send(self, points: Sequence[Point]) -> None:
        for point in points:
            self._run.log({_STEP: point.step} | point.numbers, step=point.position, commit=True)
        if self._note:
            files.replace_text(self._note, str(points[-1].position))

    def close(self) -> None:
        self._run.finish()
