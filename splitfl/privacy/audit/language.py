"""The audit of a causal language model: every attack, at both cuts, by a provider who has only what is public."""

import math
import tempfile
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.batches import Batch
from splitfl.data.text.dataset import TextDataset
from splitfl.engines import sequence
from splitfl.job.names import HEAD
from splitfl.job.resolved import Mode, resolve
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.privacy.audit import budget, canaries, marking, scoring, trained
from splitfl.privacy.audit.activations import Inverter, nearest_neighbour
from splitfl.privacy.audit.channel import Channel
from splitfl.privacy.audit.context import Context
from splitfl.privacy.audit.evidence import Knowledge, Seen, observe
from splitfl.privacy.audit.frequencies import match_frequencies
from splitfl.privacy.audit.gradients import LabelReader, PublicHead
from splitfl.privacy.audit.marking import Attacks, Truth
from splitfl.privacy.audit.model import Model
from splitfl.privacy.audit.scoring import Scores, flat
from splitfl.privacy.audit.subject import Effort, Subject, as_public_data, on_this_cpu, with_data
from splitfl.privacy.audit.trained import Tokens, TrainedInverter
from splitfl.tasks.causal_lm import open_text_dataset

# Counting needs more text than the other attacks are marked on.
_COUNTED_TOKENS, _PUBLIC_TOKENS = 16_384, 262_144
# Where the first cut gives this much of the text away, the costly attacks on the other leave the canaries out.
_ALL = 0.995
_INVERTER = "inverter of the public layers"


def attack(subject: Subject, effort: Effort) -> dict[str, Any]:
    config = on_this_cpu(subject.config, engine="torch")
    length, mask = config.data.seq_length, config.privacy.mask
    head = resolve(config, topology_of(config).routes[0].last, Mode.TRAIN)
    dataset = open_text_dataset(head, subject.run, None, subject.data_state)
    batch = _sample(dataset, max(effort.tokens, _COUNTED_TOKENS), length)
    rows = attacked = min(len(batch.inputs), math.ceil(effort.tokens / length))
    ids = batch.inputs[:rows].ravel()
    # Padding is the id 0 with no label of its own or before it.
    truth = Truth(ids, batch.counted[:rows].ravel() | (ids != 0), np.arange(len(ids)) % length)

    secrets = canaries.make(effort.canaries if dataset.tokenizer_name else 0, mask)
    if secrets:
        planted = _planted(secrets, dataset.tokenizer.decode(ids[truth.is_text].tolist()), config)
        pairs = zip(astuple(batch), astuple(planted), strict=True)
        batch = Batch(*(np.concatenate([ours[:rows], theirs, ours[rows:]]) for ours, theirs in pairs))
        attacked += len(planted.inputs)

    model, text = Model.public(config), _public_text(config, subject.run, effort)
    if max(text.inputs.max(), batch.inputs.max()) >= len(model.input_table):
        raise InputError("the public text has ids outside this model's vocabulary; give --public-text in its own ids")
    epochs = subject.epochs(dataset.rows("data.train"))
    channel = Channel(config, epochs)
    seen = observe(model.with_weights(subject.weights), batch, attacked, channel)

    found, guesses = marking.mark(_attacks(seen, Knowledge(model, text, channel), truth, rows), truth)
    if secrets:
        found |= canaries.count(secrets, planted.inputs.ravel(), (one[len(ids) :] for one in guesses), dataset, mask)
    if effort.quotes:
        decode = dataset.tokenizer.decode if dataset.tokenizer_name else str
        found["samples"] = marking.samples(truth, guesses[0], decode)
    width = seen.activations.shape[2]
    return found | {"epochs": epochs, "epsilons": budget.epsilons(config, width, epochs, length, model.vectors_a_token)}


def _sample(dataset: TextDataset, tokens: int, length: int) -> Batch:
    """Rows from all over the training data, in an order that has nothing to do with their place."""
    count = dataset.rows("data.train")
    rows = np.random.default_rng(0).choice(count, min(count, math.ceil(tokens / length)), replace=False)
    return dataset.batch("data.train", rows.tolist(), len(rows))


def _public_text(config: Config, run: Path, effort: Effort) -> Batch:
    with tempfile.TemporaryDirectory() as cache:
        job = resolve(with_data(config, as_public_data(effort.public_text, cache)), HEAD, Mode.TRAIN)
        dataset = TextDataset(job, run, demo_name="Python's help topics, as the attacker's public text")
        return _sample(dataset, _PUBLIC_TOKENS, config.data.seq_length)


def _planted(secrets: list[canaries.Canary], text: str, config: Config) -> Batch:
    with tempfile.TemporaryDirectory() as cache:
        job = resolve(with_data(config, canaries.as_data(secrets, text, config, Path(cache))), HEAD, Mode.EVALUATE)
        dataset = open_text_dataset(job, Path(cache), None, None)
        return dataset.evaluation_batch(0, dataset.rows("data.eval"))


def _attacks(seen: Seen, known: Knowledge, truth: Truth, rows: int) -> Attacks:
    """The canaries follow the first `rows`."""
    places = sequence.positions(seen.starts[seen.attacked]).ravel()
    first_cut = [
        ("nearest neighbour in the public table", nearest_neighbour(seen, known)),
        ("frequency matching", match_frequencies(seen, known)),
    ]
    yield from first_cut
    inverter, context = Inverter(seen, known), Context(known.text.inputs, len(known.model.input_table), places)
    likelihoods = [*inverter.likelihoods(), _trained_likelihood(seen, known, places)]
    for name, likelihood in zip((_INVERTER, _INVERTER, "trained inverter"), likelihoods, strict=True):
        for guess in context.guesses(likelihood):
            first_cut.append((name, guess))
            yield name, guess

    if any(truth.share(guess) >= _ALL for _, guess in first_cut):
        count = len(known.channel.batches(0, rows))
        seen = seen._replace(outputs=seen.outputs[:count], gradients=seen.gradients[:count])
    head = PublicHead(seen, known)
    labels = _as_inputs(head.scores, places, inverter.prior)
    yield "prediction by the public head", scoring.best(labels, head.count)
    if seen.gradients:
        labels = _as_inputs(LabelReader(seen, known, head).scores, places, inverter.prior)
    alone, *together = scoring.best_of_sums(labels, likelihoods, head.count)
    if seen.gradients:
        yield "labels from the head's gradient", alone
    for guess in together:
        yield "both cuts together", guess


def _trained_likelihood(seen: Seen, known: Knowledge, places: np.ndarray) -> Scores:
    ids, starts, sent = known.sent(trained.TOKENS)
    own = Tokens(ids.ravel(), sequence.positions(starts).ravel(), flat(sent))
    return TrainedInverter(own, known.model.input_table).likelihood(flat(seen.activations[seen.attacked]), places)


def _as_inputs(labels: Scores, places: np.ndarray, prior: np.ndarray) -> Scores:
    """A token is the label of the place before it, if its document has one."""

    def shifted(run: slice) -> np.ndarray:
        found = labels(slice(max(0, run.start - 1), run.stop - 1))
        if run.start == 0:
            found = np.concatenate([prior[None], found])
        found[places[run] == 0] = prior
        return found

    return shifted
