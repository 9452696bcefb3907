"""By columns: how much of the labels a partner can read from what it is sent, and from its own activations.

The attacks on gradients are those of Li et al. (arXiv 2102.08504). A figure is an AUC, for which 0.5 is a blind guess.
With many classes it is the mean of each class's against the rest, and a number counts as above or below its median.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import CATEGORIES, Lazy, Tensors, floating
from splitfl.data.batches import batches_in
from splitfl.engines.stage import MicroBatch, Stage, build_stage
from splitfl.job.fingerprint import first_difference
from splitfl.job.load import override
from splitfl.job.resolved import Mode
from splitfl.privacy.audit.decoder import MAX_WIDTH, Decoder, explained
from splitfl.privacy.defences import Defences
from splitfl.reporting.findings import LABELS_LOWER_BOUND
from splitfl.runs.checkpoints.data_state import wording_of
from splitfl.runs.stored import StoredRun
from splitfl.runtime.unsplit import load_tasks
from splitfl.tasks.metrics import area_under_roc
from splitfl.tasks.task import Task

_ROWS, _MAX_CLASSES = 8192, 20
# An attacker who has come by some labels has this many of each class.
KNOWN_LABELS = 20

# By partner, and by "inputs", "activations" and "gradients": a row for each example.
Views = dict[str, dict[str, np.ndarray]]


def audit(stored: StoredRun) -> dict[str, Any]:
    """Replays some training batches, with the first weights and with the checkpoint's. It needs every owner's data."""
    config = override(stored.job(), {"mirror": None, "model.pretrained": None})
    data_states = stored.data_states()
    tasks = load_tasks(config, stored.run, data_states, mode=Mode.TRAIN)
    for name, task in tasks.items():
        if key := task.dataset and first_difference(task.dataset.data_state(), data_states[name]):
            raise InputError(
                f"the {name} was trained on another {wording_of(key)}; restore its files to audit this run"
            )
    stages, weights = {name: build_stage(task.spec) for name, task in tasks.items()}, stored.weights(averaged=False)
    leaks = defaultdict[str, float](float)
    for is_trained in (False, True):
        for name, task in tasks.items():
            stages[name].load(weights.only(task.spec.parameters) if is_trained else task.first_weights(), Lazy.of({}))
        views, labels = _replay(tasks, stages)
        classes = classes_of(labels, tasks[stored.topology.routes[0].last].metrics().labels.is_regression)
        for seen in views.values():
            for attack, auc in from_gradients(seen["gradients"], classes):
                leaks[attack] = max(leaks[attack], auc)
    return {
        "step": stored.commit.step,
        "rows": len(labels),
        "label_leak_auc": max(leaks.values()),
        "gradients_sent": any(seen["gradients"].size for seen in views.values()),
        "attacks": leaks,
        "partners": {
            name: {
                "activations": dict(_from_features(seen["activations"], classes)),
                "columns": dict(_from_features(seen["inputs"], classes)),
                "columns_recovered": _rebuilt(seen),
            }
            for name, seen in views.items()
        },
        "note": LABELS_LOWER_BOUND,
    }


def _replay(tasks: Mapping[str, Task], stages: Mapping[str, Stage]) -> tuple[Views, np.ndarray]:
    """What each partner has and gets, behind the job's defences but without a codec's rounding, and the labels."""
    topology = next(iter(tasks.values())).topology
    (route,) = topology.routes
    seen, labels = defaultdict[tuple[str, str], list[np.ndarray]](list), []
    head, size = tasks[route.last], tasks[route.last].config.train.batch_size
    defences, rows = Defences(head.config, None, head.rows_are_vectors), range(size)
    assert head.dataset
    count = min(_ROWS, head.dataset.rows("data.train"))
    for step in range(1, 1 + batches_in(count, size)):
        micro, sent = MicroBatch(step, 0, rows, True), dict[str, Tensors]()
        for name in route.names:
            given = {key: array for edge in route.into(name) for key, array in sent[edge.source].items()}
            if dataset := tasks[name].dataset:
                batch = dataset.training_batch(step)
                given |= batch.targets(rows, 1 / size) if name == route.last else batch.read(rows)
            sent[name] = stages[name].forward(micro, given)
            if name in topology.partners:
                seen[name, "inputs"].append(_flat({k: a for k, a in given.items() if k != CATEGORIES}, size))
                seen[name, "activations"].append(_flat(floating(sent[name]), size))
                sent[name] = defences.activations(sent[name], step)
        labels.append(given[head.metrics().key])
        back: Tensors = {}
        for name in reversed(route.names):
            if route.into(name):
                back = stages[name].backward(0, back)
        for edge in route.edges:
            if edge.source not in topology.partners:
                continue
            theirs = {key: array for key, array in back.items() if key in sent[edge.source]}
            seen[edge.source, "gradients"].append(_flat(defences.sent_back(edge, theirs, 1 / size, step), size))
        for stage in stages.values():
            stage.discard()
    views: Views = defaultdict(dict)
    for (name, kind), parts in seen.items():
        views[str(topology.parties[name].owner)][kind] = np.concatenate(parts)[:count]
    return views, np.concatenate(labels)[:count]


def _rebuilt(seen: Mapping[str, np.ndarray]) -> float | None:
    """How much of a partner's inputs the labels' owner rebuilds, if it knows them for three rows in four."""
    sent, inputs, split = seen["activations"], seen["inputs"], len(seen["inputs"]) // 4
    if split < 2 or not (0 < sent.shape[1] <= MAX_WIDTH and inputs.shape[1] <= MAX_WIDTH):
        return None
    return explained(Decoder(sent[split:], inputs[split:])(sent[:split]), inputs[:split])


def _flat(tensors: Tensors, rows: int) -> np.ndarray:
    parts = [array.reshape(rows, -1) for array in tensors.values() if array.shape[:1] == (rows,)]
    return np.nan_to_num(np.concatenate([np.empty((rows, 0), np.float32), *parts], 1, dtype=np.float32))


def classes_of(labels: np.ndarray, is_regression: bool) -> list[np.ndarray]:
    """For each class that is attacked, which rows have it. Of two classes, that is the rarer."""
    labels = labels.reshape(len(labels), -1)
    labels = labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1)
    if is_regression:
        labels = labels > np.median(labels)
    values, counts = np.unique(labels, return_counts=True)
    common = [values[index] for index in np.argsort(-counts) if counts[index] > 1]
    if len(common) < 2:
        raise InputError("the training rows have too few labels of a second class to attack")
    return [labels == value for value in (common[1:] if len(common) == 2 else common[:_MAX_CLASSES])]


def from_gradients(gradients: np.ndarray, classes: list[np.ndarray]) -> Iterator[tuple[str, float]]:
    norms = np.linalg.norm(gradients.astype(np.float64), axis=1)
    directions = gradients / np.maximum(norms, 1e-30)[:, None]
    yield "the gradient's norm", _mean_auc([norms] * len(classes), classes)
    yield "its direction, with no label known", _unsupervised(directions, classes)
    for count, known in ((1, "one label"), (KNOWN_LABELS, f"{KNOWN_LABELS} labels of a class")):
        examples = [np.flatnonzero(inside)[: min(count, inside.sum() // 2)] for inside in classes]
        scores = [directions @ directions[rows].mean(0) for rows in examples]
        yield f"its direction, with {known} known", _mean_auc(scores, classes, examples)


def _from_features(features: np.ndarray, classes: list[np.ndarray]) -> Iterator[tuple[str, float]]:
    features = features - features.mean(0)
    yield "with no label known", _unsupervised(features, classes)
    scores, examples = [], []
    for inside in classes:
        yes, no = (np.flatnonzero(side)[: min(KNOWN_LABELS, side.sum() // 2)] for side in (inside, ~inside))
        scores.append(features @ (features[yes].mean(0) - features[no].mean(0)))
        examples.append(np.concatenate([yes, no]))
    yield f"with {KNOWN_LABELS} labels of a class known", _mean_auc(scores, classes, examples)


def _unsupervised(vectors: np.ndarray, classes: list[np.ndarray]) -> float:
    """Ranks the rows along their first principal component, which power iteration finds."""
    centred, scores = vectors - vectors.mean(0), np.random.default_rng(0).standard_normal(len(vectors), np.float32)
    for _ in range(30):
        scores = centred @ (scores @ centred)
        scores /= max(np.abs(scores).max(), 1e-30)
    return _mean_auc([scores] * len(classes), classes)


def _mean_auc(scores: list[np.ndarray], classes: list[np.ndarray], known: list[np.ndarray] | None = None) -> float:
    """Without the `known` rows. An order that is the wrong way round tells as much."""
    areas = []
    for number, (own, inside) in enumerate(zip(scores, classes, strict=True)):
        own, inside = (np.delete(array, known[number] if known else []) for array in (own, inside))
        areas.append(area_under_roc(own[inside], own[~inside]))
    return float(np.mean([max(area, 1 - area) for area in areas]))
