"""`splitfl.train`."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from splitfl.api import notebook
from splitfl.api.callbacks import Callback, Callbacks
from splitfl.api.errors import plain_errors
from splitfl.api.job import Job, Part
from splitfl.api.run import PathLike, Run, with_functions
from splitfl.core import imports
from splitfl.core.control import Control
from splitfl.job.load import Settings, read_layers, trusting
from splitfl.launch import supervisor, training
from splitfl.launch.watching import Watching
from splitfl.planning.settling import settle
from splitfl.reporting.trackers.tracking import tracking


def train(
    *job: Part,
    out: PathLike,
    processes: bool = False,
    provider: str | None = None,
    kit: PathLike | None = None,
    trust: str | Sequence[str] = (),
    on_step: Callback | None = None,
    on_evaluation: Callback | None = None,
    progress: bool = True,
) -> Run:
    """Trains, or continues, the run in `out`. Each part of `job` is a file or a dict, and the later wins.

    With `processes` it is `splitfl launch`, and otherwise `splitfl simulate`, which then prints nothing.
    `provider`, `kit` and `trust` are those commands' options. A callback is given a line of `metrics.jsonl`, and stops
    the run by returning True. With `progress`, a notebook shows a bar.
    """
    run, given, control = Path(out), Job(job), Control()
    callbacks = Callbacks(control, on_step, on_evaluation)
    if processes:
        given.functions.require_importable()
    with plain_errors(), imports.giving(given.functions.by_name), ExitStack() as stack:
        config = settle([*stack.enter_context(given.layers(run)), *_options(provider, kit, trust)], run)
        stack.enter_context(tracking(config, run))
        bar = stack.enter_context(closing(notebook.ProgressBar())) if progress and notebook.is_open() else None

        def watch(line: dict[str, Any], total: int) -> None:
            if bar:
                bar.add(line, total)
            callbacks.call(line)

        if processes:
            supervisor.launch(config, run, control, watcher=watch)
        else:
            training.simulate(config, run, control, training.Options(extensions=[Watching(watch)]))
    if callbacks.error:
        raise callbacks.error
    return with_functions(Run(run), given.functions.by_name)


def _options(provider: str | None, kit: PathLike | None, trust: str | Sequence[str]) -> list[Settings]:
    service = {"provider.address": provider, "provider.kit": kit}
    sites = [trust] if isinstance(trust, str) else trust
    return [{key: os.fspath(value) for key, value in service.items() if value}, *read_layers((), trusting((), sites))]
