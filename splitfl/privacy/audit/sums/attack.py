"""Plays some sums of the other owners' shares, runs every attack that applies to them, and marks the results."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from splitfl.core.tensors import IDS, LABELS, STARTS, Tensors
from splitfl.data.batches import batches_in
from splitfl.models.spec import Part
from splitfl.privacy.audit.subject import Effort, NoAttack, Subject
from splitfl.privacy.audit.sums import marks, rows, sequences, spans, texts
from splitfl.privacy.audit.sums.marks import Guess
from splitfl.privacy.audit.sums.others import Others, Step
from splitfl.privacy.audit.sums.texts import Planted
from splitfl.reporting.findings import SUMS_LOWER_BOUND
from splitfl.tasks.registry import task_of

TABLE, OUTPUT_TABLE = "rows of the embedding table", "rows of the output table"
SPAN, SPARSE, LABELS_ATTACK = "span of a block's inputs", "sparse recovery of inputs", "sparse recovery of labels"
# For sending the vocabulary through the blocks that are not trained.
_MULTIPLICATIONS, _FEWEST_TOKENS = 1.5e12, 2048
_MOST_SUMS, _KNOWN_BATCHES = 4, 512
# Where each step has the same rows, the attacker puts this many steps' sums together.
_WATCHED_STEPS = 8


class Seen(NamedTuple):
    """What goes into one sum."""

    # The other owners' batches, one owner's after another's.
    steps: list[Step]
    secrets: list[Planted]

    @property
    def micros(self) -> Step:
        return list(itertools.chain(*self.steps))

    @property
    def documents(self) -> list[np.ndarray]:
        return [ids for micro in self.micros for ids in texts.documents(micro)]

    @property
    def tokens(self) -> np.ndarray:
        return np.unique(np.concatenate(self.documents))


def attack(subject: Subject, effort: Effort, owners: int) -> dict[str, Any]:
    """`owners` is the fewest that a sum has, with the attacker."""
    config = subject.config
    if config.model.is_custom or config.model.is_tabular or task_of(config).reads == "images":
        raise NoAttack("the sums of a model that does not read text")
    if config.privacy.narrow:
        raise NoAttack("the sums of a model with a narrow cut")
    return _Audit(subject, effort, owners).findings()


class _Audit:
    def __init__(self, subject: Subject, effort: Effort, owners: int) -> None:
        self._effort, self._count = effort, max(1, owners - 1)
        self._others = others = Others(subject)
        self._config, self._model = others.config, others.model
        self._is_averaged = self._config.federation.ends == "averaged"
        self._epoch = batches_in(others.dataset.rows("data.train"), self._config.train.batch_size)
        self._waiting = texts.secrets(effort.canaries, others.dataset, self._config.privacy.mask)
        # How many of the owner's batches have been played.
        self._played = 0
        self._dictionary: tuple[np.ndarray, np.ndarray] | None = None

    def findings(self) -> dict[str, Any]:
        self._others.leave_zero(self._others.step(self._epoch)[:1])
        played, known = self._chosen(), self._known()
        ids = np.concatenate([np.empty(0, int), *(one for micro in known for one in texts.documents(micro))])
        common = marks.by_frequency(ids, self._model.vocab_size)
        blind = [Guess(common, seen.tokens) for seen in played]
        guesses, classes = defaultdict[str, list[list[Guess]]](list), list[Guess]()
        in_order = list[set[sequences.Text]]()
        for seen in played:
            sums, own = self._sums(seen), defaultdict[str, list[Guess]](list)
            for name, ranking in self._rankings(seen, sums, common):
                own[name] += [Guess(ranking, seen.tokens), Guess(marks.fused(ranking, common), seen.tokens)]
            for name, variants in own.items():
                guesses[name].append(variants)
            classes += self._classes(seen, sums[0])
            in_order.append(self._in_order(seen, sums, list(itertools.chain(*own.values()))))

        best = {name: max(zip(*by_sum, strict=True), key=_strength) for name, by_sum in guesses.items()}
        strongest = max(best, key=lambda name: _strength(best[name]), default=None)
        if not strongest:
            raise NoAttack("the weights that this job adds up")
        tokens = sum(len(one) for seen in played for one in seen.documents)
        found: dict[str, Any] = {
            "what": "weights" if self._is_averaged else "gradients",
            "other_owners": self._count,
            "count": len(played),
            "tokens": tokens // len(played),
            "distinct_tokens": sum(len(seen.tokens) for seen in played) // len(played),
            "dp": bool(self._others.dp),
            "rows_repeat": self._played > self._epoch,
            "attacks": {name: marks.mark(own) for name, own in best.items()},
            "blind_guess": marks.mark(blind),
            "strongest": strongest,
            "recovered": marks.mark(best[strongest])["recall"],
            "in_order": sum(map(_tokens_in_order, played, in_order)) / tokens,
            "secrets": _secrets(played, list(best.values()), blind, in_order),
            "note": SUMS_LOWER_BOUND,
        }
        if classes:
            labels = np.concatenate([np.empty(0, int), *(micro[LABELS] for micro in known)])
            usual = marks.by_frequency(labels, len(classes[0].ranking))
            unseen = [Guess(usual, one.truth) for one in classes]
            found["classes"] = marks.mark(classes) | {"blind_guess": marks.mark(unseen)}
        return found

    def _chosen(self) -> list[Seen]:
        """As many sums as hold `effort.tokens`, while the owner has fresh rows."""
        found, tokens = list[Seen](), 0
        size = self._count * (self._config.federation.average_every if self._is_averaged else 1)
        while len(found) < _MOST_SUMS and tokens < self._effort.tokens:
            steps = [self._others.step(self._played + 1 + index) for index in range(size)]
            self._played += size
            found.append(Seen(steps, texts.plant(list(itertools.chain(*steps)), self._waiting)))
            tokens += sum(map(len, found[-1].documents))
            if self._played + size >= self._epoch:
                break
        return found

    def _sums(self, seen: Seen) -> list[Tensors]:
        """Of one step or average, or of several steps with the same text."""
        others = self._others
        if self._is_averaged:
            return [_added(others.descent(seen.steps[owner :: self._count]) for owner in range(self._count))]
        sums = [others.gradients(seen.micros)]
        if self._config.lora.rank and self._epoch == 1 and not others.dp:
            for _ in range(_WATCHED_STEPS - 1):
                others.train(seen.micros)
                sums.append(others.gradients(seen.micros))
            others.rewind()
        return sums

    def _known(self) -> Step:
        """The owner's other rows, from which the attacker knows what is common."""
        numbers = range(self._played + 1, min(self._epoch, self._played + _KNOWN_BATCHES) + 1)
        return [micro for number in numbers for micro in self._others.step(number)]

    def _rankings(self, seen: Seen, sums: list[Tensors], common: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        model = self._model
        for name in dict.fromkeys((model.embedding_table, model.output_table)):
            if name and name in sums[0]:
                trained = np.array(self._others.summed[name].rows or range(len(sums[0][name])))
                gradient = sums[0][name][trained]
                found = rows.scored(gradient) if name == model.output_table else [rows.looked_up(gradient)]
                yield from ((TABLE if name == model.embedding_table else OUTPUT_TABLE, trained[one]) for one in found)
        if model.table_width != model.width:
            return
        yield from self._from_inputs(seen, sums, common)
        last = spans.last_block(model, sums, self._others.weights) if STARTS in seen.micros[0] else None
        if last:
            table = self._others.weights[str(model.output_table)][: len(common)].astype(np.float32)
            yield LABELS_ATTACK, spans.sparse(last, table, table[:0], spans.ROUGH)

    def _from_inputs(self, seen: Seen, sums: list[Tensors], common: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Of the earliest block that the sums cover."""
        model, weights = self._model, self._others.weights
        for place in range(model.blocks):
            if block := spans.block(model, weights, sums, place):
                break
        else:
            return
        if place:
            tokens, vectors = self._vectors(place, seen.documents[0], common)
            added = vectors[:0]
        else:
            tokens, vectors = np.arange(len(common)), self._others.table()
            added = spans.positions(model, weights, max(micro[IDS].shape[1] for micro in seen.micros))
        yield SPAN, tokens[spans.in_span(block, vectors, added)]
        # Noise, and Adam's steps, take the rows out of the inputs' span.
        is_exact = not (place or self._is_averaged or self._others.dp)
        yield SPARSE, tokens[spans.sparse(block, vectors, added, spans.EXACT if is_exact else spans.ROUGH)]

    def _vectors(self, place: int, text: np.ndarray, common: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The commonest tokens, as many as can be afforded, and what that block gets for each at a text's start."""
        if self._dictionary is None:
            frame = text[[0, 0]] if STARTS in self._others.step(1)[0] else text[[0, 0, -1]]
            work = len(frame) * self._model.work(Part(True, range(place), False))
            tokens = common[: max(_FEWEST_TOKENS, int(_MULTIPLICATIONS / max(1, work)))]
            ids = np.tile(frame, (len(tokens), 1))
            ids[:, 1] = tokens
            self._dictionary = tokens, self._others.first_blocks(place).states(ids, 1)
        return self._dictionary

    def _classes(self, seen: Seen, gradients: Tensors) -> list[Guess]:
        """For a classifier whose head has a bias."""
        labels = [micro[LABELS] for micro in seen.micros]
        if labels[0].ndim != 1 or labels[0].dtype.kind != "i":
            return []
        shape = (len(self._others.dataset.classes.names),)  # type: ignore[attr-defined]
        biases = [name for name, one in self._model.weights.items() if one.may_be_new and one.shape == shape]
        if not (biases and biases[-1] in gradients):
            return []
        return [Guess(rows.classes(gradients[biases[-1]]), np.unique(np.concatenate(labels)))]

    def _in_order(self, seen: Seen, sums: list[Tensors], guesses: list[Guess]) -> set[sequences.Text]:
        if not (guesses and STARTS in seen.micros[0] and self._model.blocks > 1):
            return set()
        second = spans.block(self._model, self._others.weights, sums, 1)
        if not (second and second.has_room):
            return set()
        tokens = max(guesses, key=lambda one: _strength([one])).named
        return sequences.grow(self._others.first_blocks(1), second, tokens, self._config.data.seq_length)


def _added(shares: Iterator[Tensors]) -> Tensors:
    total = next(shares)
    for share in shares:
        for name, array in share.items():
            total[name] += array
    return total


def _strength(guesses: Any) -> tuple[float, float]:
    found = marks.mark(guesses)
    return found["recall"], found["precision"]


def _tokens_in_order(seen: Seen, found: set[sequences.Text]) -> int:
    """Those that lie in a beginning which was found."""
    if not found:
        return 0
    return sum(tuple(ids[: end + 1].tolist()) in found for ids in seen.documents for end in range(len(ids)))


def _secrets(
    played: list[Seen], attacks: list[Any], blind: list[Guess], in_order: list[set[sequences.Text]]
) -> dict[str, int]:
    """How many were planted, how many have all their tokens named, and how many are spelled out in order."""
    found = dict.fromkeys(("planted", "tokens_named", "named_blindly", "in_order"), 0)
    for index, seen in enumerate(played):
        found["planted"] += len(seen.secrets)
        for ids in (one.ids for one in seen.secrets if one.is_read):
            found["tokens_named"] += any(np.isin(ids, guesses[index].named).all() for guesses in attacks)
            found["named_blindly"] += bool(np.isin(ids, blind[index].named).all())
            found["in_order"] += any(text[-len(ids) :] == tuple(ids.tolist()) for text in in_order[index])
    return found
