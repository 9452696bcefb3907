"""What a job will take, from its model's config alone: each party's memory, disk and work, and the bytes of a step."""

import math
from dataclasses import dataclass

from splitfl.core.errors import InputError
from splitfl.core.tensors import TensorType
from splitfl.data.text import tokenizer
from splitfl.engines.stage import frozen_type
from splitfl.job.names import BACKBONE
from splitfl.job.schema import TRANSFORMERS, Config
from splitfl.job.topology import Party, Topology, topology_of
from splitfl.models.resolve import open_pretrained, with_sizes
from splitfl.planning import hub_sizes, sizes
from splitfl.planning.sizes import PartySizes
from splitfl.runtime.party.flow import MIN_IN_FLIGHT
from splitfl.runtime.party.generation import CACHE_BUDGET
from splitfl.tasks import registry
from splitfl.transport.wire.chunks import Coding

_MIB = 1 << 20
# A process's resident memory once its engine has run a step, without and with compiled graphs or transformers' blocks.
_BASELINES = {"mindspore": (490 * _MIB, 560 * _MIB), "torch": (330 * _MIB, 440 * _MIB)}


@dataclass(frozen=True)
class PartyEstimate:
    parameters: int
    trained: int
    # In bytes. Its peak memory is the sum of the next three.
    baseline: int
    state: int
    activations: int
    # The part of `state` that other jobs on the same model can share.
    frozen: int
    checkpoint: int
    # What it writes once, and not with each checkpoint.
    frozen_on_disk: int
    # To generate, with a full KV cache.
    serving_memory: int
    # In one step.
    flops: float

    @property
    def memory(self) -> int:
        return self.baseline + self.state + self.activations


@dataclass(frozen=True)
class Estimate:
    parties: dict[str, PartyEstimate]
    # In a step, by sender and receiver, along the edges.
    bytes: dict[tuple[str, str], int]
    topology: Topology

    def crossing(self, site: str, inward: bool) -> int:
        """The bytes that reach that site from others, or leave it."""
        sites = {pair: [self.topology.site_of(name) == site for name in pair] for pair in self.bytes}
        return sum(count for pair, count in self.bytes.items() if sites[pair] == [not inward, inward])


def resolved(config: Config, reads_tokenizer: bool = True) -> Config:
    """With its model's sizes. No weight is fetched."""
    if config.model.is_own or config.model.is_tabular:
        raise InputError(
            "a plan is not for a tabular model or your own, whose sizes are known only once they are built"
        )
    if (config := registry.described(config)).model.family == TRANSFORMERS:
        return config
    pretrained, name = open_pretrained(config, [], described=True), config.data.tokenizer or tokenizer.BYTES
    is_known = pretrained or config.model.vocab_size
    size = (
        config.model.vocab_size or 1
        if is_known or not reads_tokenizer
        else tokenizer.open_tokenizer(name, None).vocab_size
    )
    return with_sizes(config, pretrained, size)


def estimate(config: Config) -> Estimate:
    """Of a `resolved` job."""
    topology = topology_of(config)
    by_module = (hub_sizes if config.model.family == TRANSFORMERS else sizes).of_parties(config)
    own = {name: by_module[party.module] for name, party in topology.parties.items()}
    # A trained embedding table is the embedding's, wherever it is held.
    learners = {one.group for party in by_module.values() for one in party.held.values() if one.trained} - {BACKBONE}
    learners |= {name for name in own if any(one.trained for one in own[name].held.values())}
    # Whether anything before a party is trained.
    wants = {name: any(one.is_among(learners) for one in topology.upstream(name)) for name in own}
    parties = {
        name: _party(config, party, own[name], wants[name], len(topology.routes_through(name)))
        for name, party in topology.parties.items()
    }
    sent: dict[tuple[str, str], int] = {}
    for edge in (edge for route in topology.routes for edge in route.edges):
        starts = config.train.batch_size * own[edge.target].tokens * (not topology.parties[edge.target].reads)
        forward = starts + _coded_bytes(config, own[edge.source], Coding(edge.activation_codec))
        backward = wants[edge.target] * _coded_bytes(config, own[edge.source], Coding(edge.gradient_codec, True))
        for pair, count in (((edge.source, edge.target), forward), ((edge.target, edge.source), backward)):
            sent[pair] = sent.get(pair, 0) + count
    return Estimate(parties, sent, topology)


def _coded_bytes(config: Config, sender: PartySizes, coding: Coding) -> int:
    """Of a batch's hidden states. Micro-batches have at most two sizes."""
    size, larger = divmod(config.train.batch_size, count := config.train.micro_batches)
    total = 0
    for rows, times in ((size + 1, larger), (size, count - larger)):
        kind = TensorType("float32", (rows, sender.code) if sender.code else (rows * sender.tokens, sender.sent_width))
        total += times * coding.usual_bytes(kind)
    return total


def _party(config: Config, party: Party, own: PartySizes, wants_gradients: bool, routes: int) -> PartyEstimate:
    local, optimizer, held = config.party(party.name), config.optimizer, own.held
    if own.engine not in _BASELINES:
        raise InputError(f"parties.{party.name}.engine: {own.engine} runs no language model")
    trained, frozen = (sum(math.prod(one.shape) for one in held.values() if one.trained == on) for on in (True, False))
    copies = 1 + (2 if optimizer.type == "adamw" else 1) + bool(optimizer.ema_decay)
    frozen_bytes = frozen * (4 if frozen_type(local.model_copy(update={"engine": own.engine}), 2) == "float32" else 2)
    # Loading and saving go a tensor at a time, through a few copies of it.
    largest = 4 * max((math.prod(one.shape) for one in held.values()), default=0)
    learns = wants_gradients or bool(trained)
    passes = 1 + learns * (1 + local.recompute) + (trained > frozen)
    return PartyEstimate(
        parameters=trained + frozen,
        trained=trained,
        baseline=_BASELINES[own.engine][own.is_heavy],
        state=4 * trained * (copies + 1) + frozen_bytes,
        activations=max(2 * largest, _activations(config, party, own, learns, routes)),
        frozen=frozen_bytes,
        checkpoint=4 * trained * copies,
        frozen_on_disk=4 * frozen,
        serving_memory=_BASELINES[own.engine][True]
        + 4 * (trained + frozen)
        + 2 * largest
        + 4 * CACHE_BUDGET * own.layers * own.cache,
        flops=2.0 * config.train.batch_size * own.tokens * routes * own.work * passes,
    )


def _activations(config: Config, party: Party, own: PartySizes, learns: bool, routes: int) -> int:
    """What the micro-batches in flight keep for their backwards, and what one layer and the loss need at a time."""
    local, train = config.party(party.name), config.train
    window = min(train.micro_batches, config.wire.in_flight or MIN_IN_FLIGHT) * routes
    # Before the window is full, the first backward has usually come.
    in_flight = 1 if party.reads == "labels" else min(window, 1 + window / 2, config.wire.max_in_flight)
    kept = own.kept * bool(own.layers)
    waiting = learns * in_flight * (own.layers * (own.width if local.recompute else kept) + 2 * own.width)
    # A compiled layer takes much room to work in, which MindSpore's pool then gives to what is kept.
    total = max(6 * kept, waiting + kept) if own.engine == "mindspore" else waiting + 2 * kept
    return round(4 * (train.evaluation_size * own.tokens * total + own.logits))
