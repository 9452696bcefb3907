"""`splitfl explain`: what a stored model of a table makes of its columns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from splitfl.core.errors import InputError
from splitfl.data.labels import Labels
from splitfl.data.tabular.scorecard import Points
from splitfl.inference.session import Session
from splitfl.reporting import comparison, explanation
from splitfl.runs.stored import StoredRun
from splitfl.tasks.metrics import Metrics


def explain(stored: StoredRun, files: Sequence[Path], pairs: Sequence[str]) -> dict[str, Any]:
    """By columns, the importance was measured as the training ended, so no partner need take part."""
    session = Session.of(stored, stored.config(files, pairs)).explaining()
    config, step, states = session.config, stored.commit.step, stored.data_states()
    (route,) = stored.topology.routes
    labels, points = Labels.kept_in(states[route.last]) or Labels(), Points.kept_in(states.get(route.names[-2]))
    reviewed, importance = comparison.read(stored.run, step), dict[str, float]()
    has_held_out = any(config.as_read_by(name).data.eval for name in config.owners or [""]) or config.data.eval_fraction
    if reviewed and reviewed.importance and not (files or pairs):
        importance = reviewed.importance
    elif has_held_out and stored.folders.keys() >= set(stored.topology.partners):
        importance = session.importance()
    elif not points:
        lacking = "a run that has ended, or every partner's folder and data" if has_held_out else "held-out data"
        raise InputError(f"the importance of the columns needs {lacking}")
    positive, effect_on = None, "the prediction" if labels.is_regression else "the log-odds of the predicted class"
    if len(labels.classes) == 2:
        metrics = Metrics(labels=labels)
        metrics.choose_positive(config.data.positive)
        positive = metrics.positive_class
        effect_on = f"the log-odds of {positive}"
    found = {"step": step, "positive": positive, "effect_on": effect_on, "importance": importance}
    return found | {"points": explanation.scorecard(points, labels, positive)} if points else found
