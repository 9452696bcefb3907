"""The audit of a built-in language model: every attack, at both cuts, by a provider who has only what is public."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.batches import Batch
from splitfl.data.text.dataset import Feed
from splitfl.engines import sequence
from splitfl.job.load import override
from splitfl.job.resolved import Mode, resolve
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.privacy.audit import budget, canaries, evidence, scoring, trained
from splitfl.privacy.audit.activations import Inverter, nearest_neighbour
from splitfl.privacy.audit.channel import Channel
from splitfl.privacy.audit.context import Context
from splitfl.privacy.audit.evidence import Knowledge, Model, Seen
from splitfl.privacy.audit.frequencies import match_frequencies
from splitfl.privacy.audit.gradients import LabelReader, PublicHead
from splitfl.privacy.audit.scoring import Scores, flat
from splitfl.privacy.audit.subject import Effort, Subject, as_public_data, on_this_cpu, with_data
from splitfl.privacy.audit.trained import Tokens, TrainedInverter
from splitfl.tasks.causal_lm import open_feed

# Counting needs more text than the other attacks are marked on.
_COUNTED_TOKENS, _PUBLIC_TOKENS = 16_384, 262_144
# Where the first cut gives this much of the text away, the costly attacks on the other leave the canaries out.
_ALL = 0.995
_INVERTER = "inverter of the public layers"


def attack(subject: Subject, effort: Effort) -> dict[str, Any]:
    config = override(on_this_cpu(subject.config, engine="torch"), {"data.eval": None})
    feed = _feed(config, Mode.TRAIN, subject.run, subject.history)
    length, mask = config.data.seq_length, config.privacy.mask
    batch = evidence.sample(feed, max(effort.tokens, _COUNTED_TOKENS), length)
    rows = attacked = min(len(batch.inputs), -(-effort.tokens // length))
    truth = batch.inputs[:rows].reshape(-1)
    # Padding is the id 0 with no label of its own or before it.
    real = (batch.counted[:rows] | (batch.inputs[:rows] != 0)).reshape(-1)
    secrets = canaries.make(effort.canaries if feed.tokenizer_name else 0, mask)
    with tempfile.TemporaryDirectory() as cache:
        purpose = "Python's help topics, as the attacker's public text"
        attacker = resolve(with_data(config, as_public_data(effort.public_text, cache)), "head", Mode.TRAIN)
        public = Feed(attacker, subject.run, demo_name=purpose)
        text = evidence.sample(public, _PUBLIC_TOKENS, length)
        if secrets:
            settings = canaries.as_data(secrets, feed.tokenizer.decode(truth[real].tolist()), config, Path(cache))
            source = _feed(with_data(config, settings), Mode.EVALUATE, Path(cache), None)
            planted = source.evaluation_batch(0, count := source.rows("data.eval"))
            pairs = zip(astuple(batch), astuple(planted), strict=True)
            batch, attacked = Batch(*(np.concatenate([a[:rows], b, a[rows:]]) for a, b in pairs)), rows + count
    model = evidence.public_model(config, topology_of(config).parties)
    if max(text.inputs.max(), batch.inputs.max()) >= len(model.words):
        raise InputError("the public text has ids outside this model's vocabulary; give --public-text in its own ids")
    channel = Channel(config, epochs := subject.epochs(feed.rows("data.train")))
    seen = evidence.observe(Model(model.plans, model.weights | subject.weights), batch, attacked, channel)
    if not all(np.isfinite(part).all() for part in seen if part is not None):
        raise InputError("this checkpoint's activations are not finite; choose another with --step")

    def is_read(guess: np.ndarray) -> bool:
        return bool((guess[: len(truth)] == truth)[real].mean() >= _ALL)

    found, guesses = scoring.marked(_attacks(seen, Knowledge(model, text, channel), is_read, rows), truth, real)
    if secrets:
        texts = (feed.tokenizer.decode(one[len(truth) :].tolist()) for one in guesses)
        found |= canaries.count(secrets, feed.tokenizer.decode(planted.inputs.ravel().tolist()), texts, mask)
        found |= canaries.in_own_text(feed.describe(0))
    decode, places = feed.tokenizer.decode if feed.tokenizer_name else str, np.arange(len(truth)) % length
    return found | {
        "samples": scoring.samples(truth, guesses[0], real, places, decode) * effort.quotes,
        "epochs": epochs,
        "epsilons": budget.epsilons(config, model.words.shape[1], epochs, length),
    }


def _feed(config: Config, mode: Mode, run: Path, history: dict[str, str] | None) -> Feed:
    return open_feed(resolve(config, topology_of(config).routes[0].last, mode), run, None, history)


def _attacks(
    seen: Seen, known: Knowledge, is_read: Callable[[np.ndarray], bool], rows: int
) -> Iterator[tuple[str, np.ndarray]]:
    """Each attack's guesses of the tokens that went in. The canaries follow the first `rows`."""
    places = sequence.positions(seen.starts[: len(seen.outputs)]).reshape(-1)
    context = Context(known.text.inputs, len(known.model.words), places)

    first = [("nearest neighbour in the public table", nearest_neighbour(seen, known))]
    first.append(("frequency matching", match_frequencies(seen, known)))
    yield from first
    inverter = Inverter(seen, known)
    start, *_, refined = inverter.likelihoods()
    learnt = _trained_inverter(known).likelihood(flat(seen.activations[: len(seen.outputs)]), places)
    for name, one in ((_INVERTER, start), (_INVERTER, refined), ("trained inverter", learnt)):
        for guess in context.guesses(lambda run, one=one: one(run) + inverter.prior):  # type: ignore[misc]
            first.append((name, guess))
            yield name, guess
    if any(is_read(guess) for _, guess in first):
        seen = seen._replace(
            outputs=seen.outputs[:rows], gradients=None if seen.gradients is None else seen.gradients[:rows]
        )
    head = PublicHead(seen, known)

    def from_labels(scores: Scores) -> Scores:
        """A token is the label of the place before it, if its document has one."""

        def shifted(run: slice) -> np.ndarray:
            found = scores(slice(max(0, run.start - 1), run.stop - 1))
            found = found if run.start else np.concatenate([inverter.prior[None], found])
            found[places[run] == 0] = inverter.prior
            return found

        return shifted

    labels = from_labels(head.scores)
    yield "prediction by the public head", scoring.best(labels, head.count)
    if seen.gradients is not None:
        labels = from_labels(LabelReader(seen, known, head).scores)
    alone, *together = scoring.best_of_sums(labels, (lambda _: np.zeros(1, "f4"), start, refined, learnt), head.count)
    yield from [("labels from the head's gradient", alone)] * (seen.gradients is not None)
    yield from (("both cuts together", guess) for guess in together)


def _trained_inverter(known: Knowledge) -> TrainedInverter:
    rows = -(-trained.TOKENS // known.text.inputs.shape[1])
    ids, starts = known.text.inputs[:rows], known.text.starts[:rows]
    sent = known.channel.forward(known.channel.edges[0], known.model.embed(ids, starts))
    return TrainedInverter(
        Tokens(ids.reshape(-1), sequence.positions(starts).reshape(-1), flat(sent)), known.model.words
    )
