"""By columns: each site's audit of what it sends, from its own folders and its own table."""

from pathlib import Path
from typing import Any

import numpy as np

from splitfl.core import outputs
from splitfl.core.errors import InputError
from splitfl.core.tensors import HIDDEN, LABELS, Lazy
from splitfl.data.examples import ExampleBatch
from splitfl.data.tabular.dataset import Tabular
from splitfl.engines.custom import cut_name
from splitfl.engines.stage import MicroBatch, Stage, build_stage
from splitfl.job import saved
from splitfl.job.load import build, override
from splitfl.job.resolved import Mode, resolve
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.privacy import columns
from splitfl.privacy.audit import labels
from splitfl.privacy.audit.decoder import Decoder, explained
from splitfl.privacy.audit.subject import on_this_cpu
from splitfl.privacy.defences import Defences
from splitfl.reporting.findings import FILE, KIND, LABELS_LOWER_BOUND, write
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.store import Store
from splitfl.runs.stored import StoredRun, committed_step, reading
from splitfl.tasks.registry import load_task
from splitfl.tasks.scorecard import ScorecardTask
from splitfl.tasks.task import Task

_COMMON_VALUES = 32


def audit(run: Path, config: Config, which: str) -> dict[str, Any]:
    """Of the sites whose folders are in `run`. Writes the findings."""
    outputs.guard(run / FILE, KIND)
    topology = topology_of(config)
    here = [name for name in topology.parties if (run / name / saved.FILE).exists()]
    step, head = committed_step(run, which), topology.routes[0].last
    if not topology.partners:
        raise InputError("this run has no partner, so it sends nothing to attack")
    findings: dict[str, Any] = {"step": step, "label_leak_auc": None, "attacks": {}, "partners": {}}
    findings |= {"gradients_sent": not config.privacy.labels, "note": LABELS_LOWER_BOUND}
    if len(here) == len(topology.parties) and not config.model.is_scorecard:
        findings = labels.audit(StoredRun(run, which))
    elif not config.model.is_tabular:
        raise InputError("the audit of a model of your own needs every party's folder and data on one machine")
    elif head in here and not config.privacy.labels:
        findings |= _of_the_gradients(run, step, config)
    for name in set(here) & set(topology.partners) if config.model.is_tabular else ():
        owner = str(topology.parties[name].owner)
        findings["partners"][owner] = findings["partners"].get(owner, {}) | _of_the_columns(run, name, step)
    write(run / FILE, findings)
    return findings


def _task(run: Path, name: str, step: int, mode: Mode) -> Task:
    """It holds out its owner's training files, whether or not the other owners have their rows."""
    config = build(migrations.saved_settings(run / name))
    owner = topology_of(config).parties[name].owner or config.labels_owner
    files = {f"owners.{owner}.eval": config.as_read_by(owner).data.train, "data.eval_fraction": None}
    config = override(on_this_cpu(reading(config, run / name)), files)
    task: Any = load_task(resolve(config, name, mode), run, Store(run / name).progress(step).data_terms)
    if task.ids:
        task.keep_rows(None)
    return task


def _batch(task: Task) -> ExampleBatch:
    dataset = task.dataset
    assert isinstance(dataset, Tabular)
    return dataset.encode("data.eval", _places(dataset), None)


def _places(dataset: Tabular) -> np.ndarray:
    return columns.sampled(np.arange(dataset.rows("data.eval")))


def _stage(task: Task, run: Path, step: int) -> Stage:
    stage, store = build_stage(task.spec), Store(run / task.party.name)
    stage.load(store.frozen(step) | store.weights(step), Lazy.of({}))
    return stage


def _of_the_columns(run: Path, name: str, step: int) -> dict[str, Any]:
    task = _task(run, name, step, Mode.PREDICT)
    dataset, inputs = task.dataset, _batch(task).arrays
    assert isinstance(dataset, Tabular)
    fitted = dataset.preprocessing
    places = np.array([row.places for row in dataset.asked(_places(dataset).tolist())])
    bins = fitted.bins(places, np.zeros(places.shape, bool))
    are_ordered = [feature.is_number for _, feature in fitted.encoded]
    if isinstance(task, ScorecardTask):
        from splitfl.engines.scorecard.rehearsal import rehearsals

        rounds = task.leakage.rounds if task.leakage else None
        trials = [numbers[:, :rounds] for numbers in rehearsals(task.spec.layout, bins)]
        known = max((columns.from_known_rows(numbers, bins, are_ordered) for numbers in trials), key=np.mean)
    else:
        clean = _stage(task, run, step).forward(MicroBatch(step, 0, range(len(bins)), False), inputs)
        (sent,) = Defences(task.config, None, True).activations(clean, step).values()
        trials = [sent, np.arctanh(sent.clip(-0.999, 0.999))]
        known = np.maximum(columns.from_known_rows(sent, bins, are_ordered), _decoded(sent, bins, are_ordered))
    blind = max((columns.without_known_rows(numbers, bins) for numbers in trials), key=np.mean)
    count = len(fitted.used)
    shares = np.column_stack([known, blind])[:count].round(4)
    return {
        "columns_recovered": float(shares[:, 0].mean()) if count else None,
        "without_known_rows": float(shares[:, 1].mean()) if count else 0.0,
        "is_rehearsal": isinstance(task, ScorecardTask),
        "by_column": dict(zip((one.name for one in fitted.used.values()), shares.tolist(), strict=True)),
    }


def _decoded(sent: np.ndarray, bins: np.ndarray, are_ordered: list[bool]) -> np.ndarray:
    """By column, with a decoder that is trained on three rows in four. A category counts by its commonest values."""
    split, targets = len(bins) // 4, []
    if split < 2 or not are_ordered:
        return np.zeros(len(are_ordered))
    for column, is_ordered in zip(bins.T, are_ordered, strict=True):
        common = np.argsort(-np.bincount(column))[:_COMMON_VALUES]
        targets.append((column[:, None] if is_ordered else column[:, None] == common).astype(np.float32))
    scaled = [(target - target.mean(0)) / (np.linalg.norm(target.std(0)) or 1) for target in targets]
    truth, ends = np.concatenate(scaled, 1), np.cumsum([target.shape[1] for target in targets])[:-1]
    guess = Decoder(sent[split:], truth[split:])(sent[:split])
    return np.array(list(map(explained, np.split(guess, ends, 1), np.split(truth[:split], ends, 1))))


def _of_the_gradients(run: Path, step: int, config: Config) -> dict[str, Any]:
    """The partners' activations are not here, so zeros stand in for them."""
    topology = topology_of(config)
    (route,) = topology.routes
    tasks = {name: _task(run, name, step, Mode.EVALUATE) for name in route.names if name not in topology.partners}
    targets = _batch(tasks[route.last])
    rows, narrow = range(len(targets.counted)), config.privacy.narrow
    zeros = np.zeros((len(rows), narrow.width if narrow else config.model.hidden_size or 0), np.float32)
    sent = {name: {cut_name(topology.site_of(name), HIDDEN): zeros} for name in topology.partners}
    stages, micro = {name: _stage(task, run, step) for name, task in tasks.items()}, MicroBatch(step, 0, rows, True)
    for name, task in tasks.items():
        given = {key: array for edge in route.into(name) for key, array in sent[edge.source].items()}
        if task.party.reads:
            given |= targets.targets(rows, 1.0) if name == route.last else _batch(task).arrays
        sent[name] = stages[name].forward(micro, given)
    back: dict[str, np.ndarray] = {}
    for name in reversed([name for name in tasks if route.into(name)]):
        back = stages[name].backward(0, back)
    truth, attacks = targets.arrays[LABELS], dict[str, float]()
    classes, defences = labels.classes_of(truth, truth.dtype.kind == "f"), Defences(config, None, True)
    for edge in (edge for edge in route.edges if edge.source in topology.partners):
        (gradients,) = defences.sent_back(edge, {key: back[key] for key in sent[edge.source]}, 1.0, step).values()
        for attack, auc in labels.from_gradients(gradients, classes):
            attacks[attack] = max(auc, attacks.get(attack, 0.0))
    return {"rows": len(truth), "label_leak_auc": max(attacks.values()), "attacks": attacks}
