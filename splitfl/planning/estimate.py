"""What a job will take, from its model's config alone: each party's memory, disk and work, and the bytes of a step."""

import math
from dataclasses import dataclass

from splitfl.core.errors import InputError
from splitfl.core.tensors import TensorType
from splitfl.data.text import tokenizer
from splitfl.engines.stage import LOSS_TOKENS, QUANTISED_BITS, frozen_type, quantised_as
from splitfl.job.names import BACKBONE
from splitfl.job.schema import CAUSAL_LM, TRANSFORMERS, Config
from splitfl.job.topology import Party, Topology, topology_of
from splitfl.models import partition
from splitfl.models.families import family_of
from splitfl.models.resolve import open_pretrained, with_sizes
from splitfl.models.spec import ModelSpec
from splitfl.runtime.party.decoding import CACHE_BUDGET
from splitfl.runtime.party.flow import MIN_IN_FLIGHT
from splitfl.tasks import registry
from splitfl.tasks.description import describe
from splitfl.tasks.objectives import objective_of
from splitfl.transport.wire.chunks import Coding

MAX_LAYERS = 1024
_MIB = 1 << 20
# A process's resident memory once its engine has run a step, without and with compiled graphs or transformers' models.
_BASELINES = {"mindspore": (490 * _MIB, 560 * _MIB), "torch": (330 * _MIB, 460 * _MIB)}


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
    # What loading or saving its largest tensor takes, which is on the host whatever the device.
    loading: int
    # In one step.
    flops: float

    @property
    def memory(self) -> int:
        return self.baseline + self.device_memory

    @property
    def device_memory(self) -> int:
        """The part of its memory that is on a GPU, if it has one."""
        return self.state + self.activations


@dataclass(frozen=True)
class Estimate:
    parties: dict[str, PartyEstimate]
    # In a step, by sender and receiver, along the edges.
    bytes: dict[tuple[str, str], int]
    topology: Topology

    def crossing(self, site: str, inward: bool) -> int:
        """The bytes that reach that site from others, or leave it."""
        total = 0
        for pair, count in self.bytes.items():
            leaves, reaches = (self.topology.site_of(name) == site for name in pair)
            if leaves != reaches and reaches == inward:
                total += count
        return total


def can_be_planned(config: Config) -> bool:
    return not (config.model.is_custom or config.model.is_tabular)


def resolved(config: Config, reads_tokenizer: bool = True) -> Config:
    """With its model's sizes. No weight is fetched."""
    if not can_be_planned(config):
        raise InputError(
            "a plan is not for a tabular model or your own, whose sizes are known only once they are built"
        )
    config = registry.described(config)
    if config.model.family == TRANSFORMERS:
        return config
    pretrained, vocab_size = open_pretrained(config, [], described=True), config.model.vocab_size
    if reads_tokenizer and not (pretrained or vocab_size):
        vocab_size = tokenizer.open_tokenizer(config.data.tokenizer or tokenizer.BYTES, None).vocab_size
    return with_sizes(config, pretrained, vocab_size or 1)


def estimate(config: Config) -> Estimate:
    """Of a `resolved` job. Rows of text count as `data.seq_length` tokens long."""
    if (config.model.num_layers or 0) > MAX_LAYERS:
        raise InputError(f"model.num_layers is more than the limit of {MAX_LAYERS:,}")
    model, topology = describe(config), topology_of(config)
    slices = {name: _Slice(config, model, party) for name, party in topology.parties.items()}
    # A trained embedding table is the embedding's, wherever it is held.
    learners = {one.group for own in slices.values() for one in own.parameters.values() if one.trained} - {BACKBONE}
    learners |= {name for name, own in slices.items() if own.trained}
    sends_gradients = {name: any(one.is_among(learners) for one in topology.upstream(name)) for name in slices}
    sent: dict[tuple[str, str], int] = {}
    for edge in (edge for route in topology.routes for edge in route.edges):
        source, target = slices[edge.source], slices[edge.target]
        forward, backward = source.cut_bytes(Coding(edge.activation_codec)), 0
        if not target.party.reads:  # A byte for each token says where documents start.
            forward += config.train.batch_size * target.sequences * target.tokens
        forward *= source.forwards
        if sends_gradients[edge.target]:
            backward = source.cut_bytes(Coding(edge.gradient_codec, True))
        for pair, count in (((edge.source, edge.target), forward), ((edge.target, edge.source), backward)):
            sent[pair] = sent.get(pair, 0) + count
    parties = {
        name: own.estimate(sends_gradients[name], len(topology.routes_through(name))) for name, own in slices.items()
    }
    return Estimate(parties, sent, topology)


class _Slice:
    """One party's. Activations are counted in FP32 numbers."""

    def __init__(self, config: Config, model: ModelSpec, party: Party) -> None:
        self._config, self._model, self.party = config, model, party
        self._local = config.party(party.name)
        if not model.architecture:
            self._local = self._local.model_copy(update={"engine": "torch"})
        if self._local.engine not in _BASELINES:
            raise InputError(f"parties.{party.name}.engine: {self._local.engine} runs no language model")
        self._on_torch = self._local.engine == "torch"
        self._part = partition.part_of(model, party, config)
        self._layers = len(self._part.blocks) + (model.last_layers if self._part.scores else 0)
        self.parameters = partition.parameters(model, party, config)
        self.trained = sum(math.prod(one.shape) for one in self.parameters.values() if one.trained)
        # After a narrow cut, a text is one token long.
        is_one_token = config.privacy.narrow and model.embedding_table and not self._part.embeds
        self.tokens = 1 if is_one_token else model.tokens
        objective = objective_of(config.train)
        # The most rows of one example, and how often each goes forward in a step.
        self.sequences, self.forwards = (objective.sequences, objective.forwards) if objective else (1, 1)
        self._has_reference = bool(objective and objective.beta)
        self._samples = bool(objective and objective.new_tokens)

    def cut_bytes(self, coding: Coding) -> int:
        """Of what it sends on for a batch, or of the gradients of that. Micro-batches have at most two sizes."""
        train, narrow, total = self._config.train, self._config.privacy.narrow, 0
        vectors, width = self.tokens, self._model.cut_widths[self._part.blocks.stop]
        if narrow and self._part.embeds:
            vectors, width = 1, narrow.width
        size, larger = divmod(train.batch_size, train.micro_batches)
        for rows, count in ((size + 1, larger), (size, train.micro_batches - larger)):
            total += count * coding.usual_bytes(TensorType("float32", (rows * self.sequences * vectors, width)))
        return total

    def estimate(self, sends_gradients: bool, routes: int) -> PartyEstimate:
        model, optimizer, trained = self._model, self._config.optimizer, self.trained
        sizes = {name: math.prod(one.shape) for name, one in self.parameters.items()}
        total = sum(sizes.values())
        held = {name: round(size * self._bytes_a_number(name)) for name, size in sizes.items()}
        frozen = sum(held.values()) - 4 * trained
        quantised = sum(held[name] for name, one in self.parameters.items() if quantised_as(self._local, one))
        # The weights, the optimizer's moments, any moving average and any reference.
        copies = (3 if optimizer.type == "adamw" else 2) + bool(optimizer.ema_decay) + self._has_reference
        # Loading goes a tensor at a time, through two copies of it. On torch, no gradient takes room by then.
        loading = 2 * 4 * max(sizes.values(), default=0)
        loading_beyond_state = loading - 4 * trained if self._on_torch else loading
        light, heavy = _BASELINES[self._local.engine]
        imports_more = not model.architecture or self._local.frozen_precision == "nf4"
        is_heavy = imports_more if self._on_torch else self._layers or self._part.scores
        learns = sends_gradients or trained > 0
        passes = self.forwards
        if learns:
            passes += 2 if self._local.recompute else 1
        if 2 * trained > total:  # The weights' gradients take as long again as a forward.
            passes += 1
        work = model.work(self._part) + self._layers * self.tokens * model.width
        cache = 4 * CACHE_BUDGET * self._layers * model.cache_width
        activations = round(4 * (self._activations(learns, routes) + self._loss()))
        return PartyEstimate(
            parameters=total,
            trained=trained,
            baseline=heavy if is_heavy else light,
            state=4 * trained * (copies + 1) + frozen,
            activations=max(loading_beyond_state, activations, cache if self._samples else 0),
            frozen=frozen - quantised,
            checkpoint=4 * trained * copies,
            frozen_on_disk=4 * (total - trained),
            serving_memory=heavy + 4 * total + loading + cache,
            loading=loading,
            flops=2.0 * self._config.train.batch_size * self.sequences * self.tokens * routes * work * passes,
        )

    def _bytes_a_number(self, name: str) -> float:
        parameter = self.parameters[name]
        if kind := quantised_as(self._local, parameter):
            return QUANTISED_BITS[kind] / 8
        return 2 if parameter.frozen and frozen_type(self._local, len(parameter.shape)) != "float32" else 4

    def _activations(self, learns: bool, routes: int) -> float:
        """What the micro-batches in flight keep for their backwards, and what one layer needs at a time."""
        train, wire, width = self._config.train, self._config.wire, self._model.width
        window = min(train.micro_batches, wire.in_flight or MIN_IN_FLIGHT) * routes
        # Before the window is full, the first backward has usually come.
        in_flight = 1 if self._part.scores else min(window, 1 + window / 2, wire.max_in_flight)
        kept, waiting = self._kept_by_a_layer() if self._layers else 0, 0.0
        if learns:
            waiting = in_flight * (self._layers * (width if self._local.recompute else kept) + 2 * width)
        # A compiled layer takes much room to work in, which MindSpore's pool then gives to what is kept.
        total = waiting + 2 * kept if self._on_torch else max(6 * kept, waiting + kept)
        return train.evaluation_size * self.sequences * self.tokens * total

    def _kept_by_a_layer(self) -> float:
        """For each token, with the holes that the allocator leaves between its tensors."""
        model, shape, scores = self._model, self._model.architecture, 0
        if shape:
            scores = shape.num_heads * self.tokens * (3 if shape.dropout else 1)
        if shape and not self._on_torch:
            return 14 * model.width + (5 if family_of(shape).rotary else 4) * shape.ffn_hidden_size + 2 * scores
        # About what goes into and comes out of its matrices. A token goes through only some of a mixture's experts.
        kept = 2.0 * model.width
        for weight in model.weights.values():
            if weight.place == model.blocks // 2 and len(weight.shape) in (2, 3):
                kept += sum(weight.shape[-2:]) * weight.work / math.prod(weight.shape[-2:])
        if not shape:  # transformers' layers and peft's adapters take more steps, whose results leave more holes.
            kept *= 2.2 if self._config.lora.rank else 1.8
        elif shape.dropout:
            kept += scores
        return kept if self._local.precision == "fp32" else 0.7 * kept

    def _loss(self) -> int:
        """What a head that scores tokens needs at a time."""
        model, table = self._model, self._model.output_table
        if not (self._part.scores and table):
            return 0
        tokens = self._config.train.evaluation_size * self.sequences * self.tokens
        if registry.task_of(self._config).name != CAUSAL_LM:
            return 3 * tokens * model.vocab_size
        logits = min(tokens, LOSS_TOKENS[self._local.device]) * model.vocab_size * (2 if self._on_torch else 4)
        if self._local.precision == "fp32" and self._bytes_a_number(table) == 2:  # It is widened for each use.
            return logits + math.prod(model.weights[table].shape)
        return logits
