"""The audit of every model but the built-in language models: texts, images and rows, at the first cut.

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
from splitfl.core.tensors import EXTENTS, HIDDEN, IDS, LABELS, PIXELS, ROWS, STARTS, Lazy, Tensors, all_finite, floating
from splitfl.data.batches import batches_in, micro_batches
from splitfl.engines import sequence
from splitfl.engines.stage import MicroBatch, build_stage
from splitfl.job.load import override
from splitfl.job.resolved import Mode, resolve
from splitfl.job.schema import CAUSAL_LM, Config
from splitfl.job.topology import topology_of
from splitfl.privacy.audit import budget, canaries, scoring, trained
from splitfl.privacy.audit.channel import Channel
from splitfl.privacy.audit.context import Context
from splitfl.privacy.audit.decoder import MAX_WIDTH, Decoder, explained
from splitfl.privacy.audit.subject import Effort, Subject, as_public_data, on_this_cpu, with_data
from splitfl.privacy.audit.trained import Tokens, TrainedInverter
from splitfl.tasks.registry import load_task

_KNOWN_ROWS, _ATTACKED_ROWS, _KNOWN_IMAGES, _LEAST_ROWS, _LESSONS = 8192, 1024, 128, 8, 100
_THUMBNAIL, _MAX_EXTRA_TOKENS = 16, 8


class NoAttack(Exception):
    """splitfl has none for this model or data."""


class Row(NamedTuple):
    inputs: Tensors
    sent: Tensors
    # Of a classifier's row: 1 for its class. The head's gradient gives that away.
    label: np.ndarray


def attack(subject: Subject, effort: Effort) -> dict[str, Any]:
    if subject.config.model.task == "detection":
        raise NoAttack("a detector's images")
    return _Audit(subject, effort).findings()


class _Audit:
    def __init__(self, subject: Subject, effort: Effort) -> None:
        self._effort, self._subject = effort, subject
        self._config = config = override(on_this_cpu(subject.config), {"data.eval": None})
        (route,) = topology_of(config).routes
        self._task: Any = (task := load_task(resolve(config, route.names[0], Mode.TRAIN), subject.run, subject.history))
        self._stage = build_stage(task.plan)
        self._stage.load(subject.weights.only(task.plan.parameters), Lazy.of({}))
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
        most, first = self._count if self._effort.public_text else self._count // 4, next(rows)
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
        # Its targets are text too, and the head's gradient follows from them.
        found["unattacked_text"] = self._config.model.task in (CAUSAL_LM, "seq2seq")
        return found | {"epochs": self._epochs, "epsilons": epsilons}

    def _public_rows(self, folder: str) -> Iterator[Row]:
        config = with_data(self._config, as_public_data(self._effort.public_text, folder))
        config = override(config, {"model.classes": self._task.config.model.classes})
        return self._rows(load_task(resolve(config, self._task.party.role, Mode.TRAIN), Path(folder)), "data.train")

    def _rows(self, task: Any, key: str) -> Iterator[Row]:
        """Each once. Training rows come in the order of the first epoch."""
        train, dataset, total = self._config.train, task.dataset, task.dataset.rows(key)
        for index in range(batches_in(total, size := train.batch_size)):
            batch = dataset.training_batch(index + 1) if key == "data.train" else dataset.evaluation_batch(index, size)
            loan = {ROWS: self._table[batch.ids]} if self._table is not None and task.model.is_tied else {}
            source, count = task.inputs(batch, loan, self._stage), min(size, total - index * size)
            for part in micro_batches(count, min(count, train.micro_batches)):
                sent = self._sent(inputs := source.inputs(rows := range(part.start, part.stop)), rows)
                labels = np.empty((len(rows), 0), np.float32)
                if self._config.privacy.narrow and IDS in inputs:
                    labels = np.eye(len(dataset.classes.names), dtype=np.float32)[batch.targets(rows, 1)[LABELS]]
                yield from (Row(_row(inputs, at), _row(sent, at), labels[at]) for at in range(len(rows)))

    def _sent(self, inputs: Tensors, rows: range) -> Tensors:
        outputs = floating(self._stage.forward(MicroBatch(1, 0, rows, False), inputs))
        if not all_finite(outputs):
            raise InputError("this checkpoint's activations are not finite; choose another with --step")
        names = [HIDDEN] if self._task.model else list(outputs)
        edge, with_rows = self._channel.edges[0], [name for name in names if outputs[name].shape[:1] == (len(rows),)]
        return {name: self._channel.forward(edge, outputs[name]) for name in with_rows}

    def _planted(self, secrets: list[canaries.Canary], text: str, config: Config, folder: Path) -> list[Row]:
        folder.mkdir()
        settings = canaries.as_data(secrets, text, config, folder) | {"model.classes": self._task.config.model.classes}
        settings |= {} if self._task.text_model else {"data.seq_length": max(config.data.seq_length, canaries.LENGTH)}
        task = load_task(resolve(with_data(config, settings), self._task.party.role, Mode.PREDICT), folder)
        return list(self._rows(task, "data.eval"))

    def _texts(self, ours: list[Row], known: Iterator[Row], folder: Path) -> dict[str, Any]:
        assert self._table is not None
        config, tokenizer = self._config, self._task.dataset.tokenizer
        is_code = bool(config.privacy.narrow)
        # The marks that a tokenizer adds, and a language model's padding, are nobody's secret.
        marks, truth = getattr(tokenizer, "all_special_ids", [0]), _tokens(ours)
        is_readable, planted, lessons = bool(getattr(self._task.dataset, "tokenizer_name", True)), [], []
        if secrets := canaries.make(self._effort.canaries * is_readable, config.privacy.mask):
            text = tokenizer.decode(truth.ids[~np.isin(truth.ids, marks)].tolist())
            planted = self._planted(secrets, text, config, folder / "planted")
            # The attacker knows what secrets look like, and makes some up for itself.
            plain, others = override(config, {"privacy.mask": None}), canaries.make(_LESSONS, None, seed=1)
            lessons = [] if is_code else self._planted(others, text, plain, folder / "lessons")
        own = _tokens(
            lessons + (list(itertools.islice(known, _KNOWN_ROWS)) if is_code else _until(known, trained.TOKENS))
        )
        seen = _tokens(ours + planted)
        attacks = (
            trained.from_codes(own, ~np.isin(own.ids, marks), seen.vectors, seen.places, len(ours[0].label))
            if is_code
            else _from_vectors(own, seen, self._table)
        )
        found, guesses = scoring.marked(attacks, truth.ids, real := ~np.isin(truth.ids, marks))
        by_place = _commonest_by_place(own, marks, truth.places)
        found["blind_guess"] = max(found["blind_guess"], float((by_place == truth.ids)[real].mean()))
        if secrets:
            texts = (tokenizer.decode(guess[len(real) :].tolist()) for guess in guesses)
            found |= canaries.count(
                secrets, tokenizer.decode(seen.ids[len(real) :].tolist()), texts, config.privacy.mask
            )
            found |= canaries.in_own_text(self._task.dataset.describe(0))
        decode = tokenizer.decode if is_readable else str
        return found | {
            "samples": scoring.samples(truth.ids, guesses[0], real, truth.places, decode) * self._effort.quotes
        }


def _row(tensors: Tensors, at: int) -> Tensors:
    return {name: array[at] for name, array in tensors.items()}


def _until(rows: Iterator[Row], tokens: int) -> list[Row]:
    found = []
    while tokens > 0 and (row := next(rows, None)):
        found.append(row)
        tokens -= _length(row)
    return found


def _length(row: Row) -> int:
    return int(row.inputs[EXTENTS][0]) if EXTENTS in row.inputs else len(row.inputs[IDS])


def _tokens(rows: list[Row]) -> Tokens:
    ids, places, vectors = [], [], []
    for row in rows:
        length, sent = _length(row), row.sent.get(HIDDEN, np.empty(0))
        if sent.ndim not in (1, 2) or not sent.size or (sent.ndim == 2 and len(sent) != len(row.inputs[IDS])):
            raise NoAttack("a model that does not send one vector for each token")
        ids.append(row.inputs[IDS][:length])
        places.append(sequence.positions(row.inputs[STARTS][None])[0] if STARTS in row.inputs else np.arange(length))
        vectors.append(sent[:length] if sent.ndim == 2 else np.concatenate([sent, row.label])[None])
    return Tokens(np.concatenate(ids).astype(np.int64), np.concatenate(places), np.concatenate(vectors))


def _from_vectors(own: Tokens, seen: Tokens, table: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    if table.shape[1] == seen.vectors.shape[1]:
        rows = scoring.unit(table)
        yield "nearest neighbour in the table", scoring.best(lambda run: seen.vectors[run] @ rows.T, len(seen.ids))
    inverter = TrainedInverter(own, table)
    likelihood = inverter.likelihood(seen.vectors, seen.places)
    for guess in Context(own.ids, len(table), seen.places).guesses(lambda run: likelihood(run) + inverter.prior):
        yield "trained inverter", guess


def _commonest_by_place(own: Tokens, marks: list[int], places: np.ndarray) -> np.ndarray:
    """What someone guesses who is sent nothing, but knows how such texts go."""
    real = ~np.isin(own.ids, marks)
    best = [np.bincount(own.ids[real & (own.places == at)], minlength=1).argmax() for at in range(places.max() + 1)]
    return np.array(best)[places]


def _numbers(ours: list[Row], known: list[Row]) -> dict[str, Any]:
    pairs = _pixels if PIXELS in ours[0].inputs else _columns
    (features, truth), own = (tuple(map(np.concatenate, zip(*map(pairs, rows), strict=True))) for rows in (ours, known))
    share = explained(Decoder(*own)(features), truth)
    found: dict[str, Any] = {
        "unit": "pixels" if pairs is _pixels else "columns",
        "rows": len(ours),
        "blind_guess": 0.0,
        "samples": [],
    }
    return found | {"recovered": share, "strongest": "trained inverter", "attacks": {"trained inverter": share}}


def _columns(row: Row) -> tuple[np.ndarray, np.ndarray]:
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
