"""`splitfl restore`: the request to go on from what a folder holds, though the run has come further elsewhere."""

from contextlib import ExitStack
from pathlib import Path

from splitfl.core import files
from splitfl.core.errors import InputError
from splitfl.job.names import PARTY_ROLES, SCHEDULER, role_of
from splitfl.runs.checkpoints import lineage, manifest
from splitfl.runs.checkpoints.lineage import Lineage, Place


def restore(run: Path, which: str | None = None) -> int | None:
    """Deletes no checkpoint. Returns the step that the run will go on from, if its scheduler's folder is here."""
    folders = [path for path in sorted(run.glob("*")) if role_of(path.name) in PARTY_ROLES and path.is_dir()]
    has_scheduler = (run / manifest.FILE).exists()
    if not (has_scheduler or folders):
        raise InputError(f"{run} is not a run: it has no {manifest.FILE}, and no party's folder")
    if which and not has_scheduler:
        raise InputError(f"{run} has no {manifest.FILE}; give --step at the site that runs the scheduler")
    with ExitStack() as locks:
        for folder in [*folders, run / SCHEDULER] if has_scheduler else folders:
            locks.enter_context(files.claim(folder))
        step = _take_over(run, which) if has_scheduler else None
        for folder in folders:
            lineage.write(folder, Lineage(place=Place.of(folder), restored=True))
    return step


def _take_over(run: Path, which: str | None) -> int:
    stored = manifest.read(run)
    assert stored
    step = stored.choose(which or "last").step if stored.checkpoints or which else 0
    changes = {
        "checkpoints": tuple(commit for commit in stored.checkpoints if commit.step <= step),
        "branch": stored.branch.model_copy(update={"takeover": "asked"}),
        "finishing": False,
    }
    (run / manifest.SET_ASIDE_FILE).unlink(missing_ok=True)
    manifest.write(run, stored.model_copy(update=changes))
    return step
