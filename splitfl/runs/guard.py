"""Keeps a run out of a folder in which it would replace the user's files."""

from collections.abc import Callable, Collection
from pathlib import Path

from splitfl.core import files, outputs
from splitfl.core.errors import InputError
from splitfl.job import saved, yaml_text
from splitfl.job.names import SCHEDULER
from splitfl.job.schema import Config
from splitfl.models.export import ORIGIN
from splitfl.reporting import comparison, history, links, metrics, recoveries
from splitfl.runs.checkpoints import manifest
from splitfl.runtime.scheduler.commits import SUMS_FILE
from splitfl.tasks.task import BASE

# A saved job has them all.
_SECTIONS = {"seed", "model", "lora", "data", "train", "optimizer", "wire", "privacy", "parties", "timeouts"}


def guard_run(config: Config, run: Path, names: Collection[str]) -> None:
    """Before the processes of those `names` write anything."""
    folders = [run]
    if config.mirror and "://" not in config.mirror.removeprefix("file://"):
        folders.append(Path(config.mirror.removeprefix("file://")).expanduser())
    for folder in folders:
        if SCHEDULER in names:
            _guard_records(folder)
        for name in names:
            _guard(folder / name / saved.FILE, _is_saved_job)
    for name in names:
        _guard_unused_folder(run / name)
    if SCHEDULER in names and config.model.is_tabular:
        outputs.guard(run / comparison.FILE, comparison.KIND)


def _guard_records(run: Path) -> None:
    has_manifest = (run / manifest.FILE).exists()
    _guard(run / metrics.FILE, lambda path: has_manifest or metrics.begins_as_ours(path))
    # Without either, it is a copy that the user has made a job of. A mirror gives the metrics back first.
    has_begun = has_manifest or (run / metrics.FILE).exists()
    _guard(run / saved.FILE, lambda path: has_begun and _is_saved_job(path))
    _guard(run / SUMS_FILE, lambda _: has_begun)
    _guard(run / recoveries.FILE, lambda _: has_manifest or bool(recoveries.read(run)))


def _guard_unused_folder(folder: Path) -> None:
    if (folder / saved.FILE).exists() or (folder / files.LOCK).exists():
        return
    replaced = [folder / saved.LIVE_FILE, folder / links.FILE, folder / history.FILE]
    if not (folder / BASE / ORIGIN).exists():
        replaced += filter(Path.is_file, (folder / BASE).rglob("*"))
    for path in replaced:
        _guard(path, lambda _: False)


def _guard(path: Path, is_own: Callable[[Path], bool]) -> None:
    outputs.guard(path, outputs.Kind("a run's own file", is_own, "move it, or give the run a folder of its own"))


def _is_saved_job(path: Path) -> bool:
    try:
        tree = yaml_text.read(path)
    except InputError:
        return False
    return isinstance(tree, dict) and tree.keys() >= _SECTIONS
