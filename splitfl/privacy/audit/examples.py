"""The audit of every model but a causal language model: texts, images and rows, at the first cut.

The attacker is given more than a provider has. It may send examples of its own through the owner's trained layers, and
unless it is given others, those are the owner's other rows.
"""

import itertools
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import (
    CATEGORIES,
    EXTENTS,
    FEATURES,
    HIDDEN,
    IDS,
    LABELS,
    PIXELS,
    ROWS,
    Lazy,
    Tensors,
    floating,
)
from splitfl.data.batches import batches_in, micro_batches
from splitfl.engines.stage import MicroBatch, build_stage
from splitfl.job.load import override
from splitfl.job.resolved import Mode, resolve
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.privacy.audit import budget, canaries, marking, scoring, trained
from splitfl.privacy.audit.channel import Channel
from splitfl.privacy.audit.context import Context
from splitfl.privacy.audit.decoder import MAX_WIDTH, Decoder, explained
from splitfl.privacy.audit.marking import Attacks, Truth
from splitfl.privacy.audit.subject import Effort, NoAttack, Subject, as_public_data, on_this_cpu, with_data
from splitfl.privacy.audit.trained import Tokens, TrainedInverter
from splitfl.tasks.registry import load_task, task_of

_KNOWN_ROWS, _ATTACKED_ROWS, _KNOWN_IMAGES, _LEAST_ROWS, _LESSONS = 8192, 1024, 128, 8, 100
_THUMBNAIL, _MAX_EXTRA_TOKENS, _CATEGORY_SLOTS = 16, 8, 8


class Row(NamedTuple):
    inputs: Tensors
    sent: Tensors
    # Of a classifier's row: 1 for its class. The head's gradient gives that away.
    label: np.ndarray


def attack(subject: Subject, effort: Effort) -> dict[str, Any]:
    if inputs := task_of(subject.config).unattacked_inputs:
        raise NoAttack(inputs)
    return _Audit(subject, effort).findings()


class _Audit:
    def __init__(self, subject: Subject, effort: Effort) -> None:
        self._effort = effort
        self._config = config = on_this_cpu(subject.config)
        (route,) = topology_of(config).routes
        task = load_task(resolve(config, route.names[0], Mode.TRAIN), subject.run, subject.data_state)
        self._task: Any = task
        self._stage = build_stage(task.spec)
        self._stage.load(subject.weights.only(task.spec.parameters), Lazy.of({}))
        assert task.dataset
        self._count = task.dataset.rows("data.train")
        self._epochs = subject.epochs(self._count)
        self._channel = Channel(config, self._epochs, task.rows_are_vectors)
        table = task.model.embedding_table if task.model else None
        self._table = subject.weights[table].astype(np.float32) if table else None

    def findings(self) -> dict[str, Any]:
        if self._count < _LEAST_ROWS:
            raise InputError(f"an audit needs at least {_LEAST_ROWS} training rows, and there are {self._count}")
        rows = self._rows(self._task, "data.train")
        # With a quarter of the rows attacked, the others are left to learn from.
        most = self._count if self._effort.public_text else self._count // 4
        first = next(rows)
        rows, is_text = itertools.chain([first], rows), self._table is not None
        with tempfile.TemporaryDirectory() as folder:
            known = self._public_rows(folder) if self._effort.public_text else rows
            if is_text:
                found = self._texts(_until(itertools.islice(rows, most), self._effort.tokens), known, Path(folder))
            else:
                limit = _KNOWN_IMAGES if PIXELS in first.inputs and not self._config.privacy.narrow else _KNOWN_ROWS
                ours = list(itertools.islice(rows, min(most, _ATTACKED_ROWS, limit // 4)))
                found = _numbers(ours, list(itertools.islice(known, limit)))
        sent = next(iter(first.sent.values()))
        width = sent.size if self._task.rows_are_vectors else sent.shape[-1]
        vectors = self._config.data.seq_length if is_text and sent.ndim > 1 else sent.size // width
        epsilons = budget.epsilons(self._config, width, self._epochs, vectors)
        epsilons.pop("gradients", None)
        found["unattacked_text"] = self._task.kind.has_unattacked_text
        return found | {"epochs": self._epochs, "epsilons": epsilons}

    def _public_rows(self, folder: str) -> Iterator[Row]:
        config = with_data(self._config, as_public_data(self._effort.public_text, folder))
        config = override(config, {"model.classes": self._task.config.model.classes})
        return self._rows(load_task(resolve(config, self._task.party.role, Mode.TRAIN), Path(folder)), "data.train")

    def _rows(self, task: Any, key: str) -> Iterator[Row]:
        """Each once. Training rows come in the order of the first epoch."""
        train, dataset = self._config.train, task.dataset
        total, size = dataset.rows(key), train.batch_size
        for index in range(batches_in(total, size)):
            batch = dataset.training_batch(index + 1) if key == "data.train" else dataset.evaluation_batch(index, size)
            tied_rows = {ROWS: self._table[batch.ids]} if self._table is not None and task.model.is_tied else {}
            source, count = task.inputs(batch, tied_rows, self._stage), min(size, total - index * size)
            for rows in micro_batches(count, min(count, train.micro_batches)):
                inputs = source.inputs(rows)
                sent = self._sent(inputs, rows)
                labels = np.empty((len(rows), 0), np.float32)
                if self._config.privacy.narrow and IDS in inputs:
                    labels = np.eye(len(dataset.classes.names), dtype=np.float32)[batch.targets(rows, 1)[LABELS]]
                yield from (Row(_row(inputs, at), _row(sent, at), labels[at]) for at in range(len(rows)))

    def _sent(self, inputs: Tensors, rows: range) -> Tensors:
        outputs = floating(self._stage.forward(MicroBatch(1, 0, rows, False), inputs))
        names = [HIDDEN] if self._task.model else list(outputs)
        with_rows = {name: outputs[name] for name in names if outputs[name].shape[:1] == (len(rows),)}
        return self._channel.forward(self._channel.edges[0], with_rows)

    def _planted(self, secrets: list[canaries.Canary], text: str, config: Config, folder: Path) -> list[Row]:
        folder.mkdir()
        settings = canaries.as_data(secrets, text, config, folder) | {"model.classes": self._task.config.model.classes}
        settings["data.seq_length"] = max(config.data.seq_length, canaries.LENGTH)
        task = load_task(resolve(with_data(config, settings), self._task.party.role, Mode.PREDICT), folder)
        return list(self._rows(task, "data.eval"))

    def _texts(self, ours: list[Row], known: Iterator[Row], folder: Path) -> dict[str, Any]:
        assert self._table is not None
        config, tokenizer = self._config, self._task.dataset.tokenizer
        # The marks that a tokenizer adds are nobody's secret.
        marks, tokens = tokenizer.all_special_ids, _tokens(ours)
        truth = Truth(tokens.ids, ~np.isin(tokens.ids, marks), tokens.places)

        secrets, planted, lessons = canaries.make(self._effort.canaries, config.privacy.mask), [], []
        text = tokenizer.decode(truth.ids[truth.is_text].tolist())
        if secrets:
            planted = self._planted(secrets, text, config, folder / "planted")
        if secrets and not config.privacy.narrow:
            # The attacker knows what secrets look like, and makes some up for itself.
            plain, others = override(config, {"privacy.mask": None}), canaries.make(_LESSONS, None, seed=1)
            lessons = self._planted(others, text, plain, folder / "lessons")

        seen = _tokens(ours + planted)
        if config.privacy.narrow:
            own = _tokens(list(itertools.islice(known, _KNOWN_ROWS)))
            attacks = trained.from_codes(own, ~np.isin(own.ids, marks), seen.vectors, seen.places, len(ours[0].label))
        else:
            own = _tokens(lessons + _until(known, trained.TOKENS))
            attacks = _from_vectors(own, seen, self._table)

        found, guesses = marking.mark(attacks, truth)
        found["blind_guess"] = max(found["blind_guess"], truth.share(_commonest_by_place(own, marks, truth.places)))
        if secrets:
            ids, *guessed = (one[len(truth.ids) :] for one in (seen.ids, *guesses))
            found |= canaries.count(secrets, ids, guessed, self._task.dataset, config.privacy.mask)
        if self._effort.quotes:
            found["samples"] = marking.samples(truth, guesses[0], tokenizer.decode)
        return found


def _row(tensors: Tensors, at: int) -> Tensors:
    return {name: array[at] for name, array in tensors.items()}


def _until(rows: Iterator[Row], tokens: int) -> list[Row]:
    found = []
    for row in rows:
        found.append(row)
        tokens -= int(row.inputs[EXTENTS][0])
        if tokens <= 0:
            break
    return found


def _tokens(rows: list[Row]) -> Tokens:
    ids, places, vectors = [], [], []
    for row in rows:
        length, sent = row.inputs[EXTENTS][0], row.sent.get(HIDDEN, np.empty(0))
        if sent.ndim not in (1, 2) or not sent.size or (sent.ndim == 2 and len(sent) != len(row.inputs[IDS])):
            raise NoAttack("a model that does not send one vector for each token")
        ids.append(row.inputs[IDS][:length])
        places.append(np.arange(length))
        vectors.append(sent[:length] if sent.ndim == 2 else np.concatenate([sent, row.label])[None])
    return Tokens(np.concatenate(ids).astype(np.int64), np.concatenate(places), np.concatenate(vectors))


def _from_vectors(own: Tokens, seen: Tokens, table: np.ndarray) -> Attacks:
    if table.shape[1] == seen.vectors.shape[1]:
        yield "nearest neighbour in the table", scoring.nearest(seen.vectors, table)
    likelihood = TrainedInverter(own, table).likelihood(seen.vectors, seen.places)
    for guess in Context(own.ids, len(table), seen.places).guesses(likelihood):
        yield "trained inverter", guess


def _commonest_by_place(own: Tokens, marks: list[int], places: np.ndarray) -> np.ndarray:
    """What someone guesses who is sent nothing, but knows how such texts go."""
    real = ~np.isin(own.ids, marks)
    best = [np.bincount(own.ids[real & (own.places == at)], minlength=1).argmax() for at in range(places.max() + 1)]
    return np.array(best)[places]


def _numbers(ours: list[Row], known: list[Row]) -> dict[str, Any]:
    unit, pair = ("pixels", _pixels) if PIXELS in ours[0].inputs else ("columns", _columns)
    sent, truth = map(np.concatenate, zip(*map(pair, ours), strict=True))
    known_sent, known_truth = map(np.concatenate, zip(*map(pair, known), strict=True))
    share = explained(Decoder(known_sent, known_truth)(sent), truth)
    found = {"unit": unit, "rows": len(ours), "blind_guess": 0.0, "samples": []}
    return found | {"recovered": share, "strongest": "trained inverter", "attacks": {"trained inverter": share}}


def _columns(row: Row) -> tuple[np.ndarray, np.ndarray]:
    if row.inputs.keys() == {FEATURES, CATEGORIES}:  # A table's embedded category is attacked by its last bits.
        slots = row.inputs[CATEGORIES][:, None] % _CATEGORY_SLOTS == np.arange(_CATEGORY_SLOTS)
        row = row._replace(inputs=row.inputs | {CATEGORIES: slots.astype(np.float32)})
    if not (row.sent and row.inputs.keys() == floating(row.inputs).keys()):
        raise NoAttack("a model of your own that reads whole numbers or images")
    sent, inputs = (
        np.concatenate([x.ravel() for x in one.values()], dtype="f4")[None] for one in (row.sent, row.inputs)
    )
    if max(sent.size, inputs.size) > MAX_WIDTH:
        raise NoAttack(f"rows of more than {MAX_WIDTH:,} numbers")
    return sent, inputs


def _pixels(row: Row) -> tuple[np.ndarray, np.ndarray]:
    """Each patch's vector with its pixels. A whole image's code, or a large patch's, is paired with a thumbnail."""
    sent, image = row.sent[HIDDEN], row.inputs[PIXELS]
    vectors = sent.reshape(len(sent), -1).T if sent.ndim == 3 else np.atleast_2d(sent)
    side = math.isqrt(len(vectors))
    if len(vectors) - side**2 > _MAX_EXTRA_TOKENS or image.shape[1] != image.shape[2] or image.shape[1] % side:
        raise NoAttack("a model that does not send one vector for each square patch of an image")
    patch = image.shape[1] // side
    size = max(one for one in range(1, _THUMBNAIL + 1) if patch % one == 0)
    cells = image.reshape(-1, side, size, patch // size, side, size, patch // size).mean((3, 6))
    return vectors[-(side**2) :], cells.transpose(1, 3, 0, 2, 4).reshape(side**2, -1)
