"""The sizes from which a job is estimated, and their values for the built-in language models."""

from typing import NamedTuple

from splitfl.core.errors import InputError
from splitfl.engines.stage import LOSS_TOKENS
from splitfl.job.schema import Config, PartyConfig
from splitfl.job.topology import Party, topology_of
from splitfl.models import built_in, partition
from splitfl.models.families import family_of
from splitfl.models.resolve import architecture
from splitfl.models.spec import Architecture, Parameter

MAX_LAYERS = 1024


class PartySizes(NamedTuple):
    held: dict[str, Parameter]
    # In a row.
    tokens: int
    # In numbers for each token: its hidden state, and all that goes on to the next party.
    width: int
    sent_width: int
    layers: int
    # For each token: the numbers that a layer keeps for its backward, and the party's multiplications in a forward.
    kept: float
    work: int
    # The numbers that the loss needs at a time.
    logits: int
    # For each token and layer, in the KV cache.
    cache: int
    engine: str
    # Its engine compiles graphs, or imports transformers.
    is_heavy: bool
    # Under `privacy.narrow`: the numbers that it sends for a whole row.
    code: int = 0


def of_parties(config: Config) -> dict[str, PartySizes]:
    """By module."""
    model = architecture(config)
    if model.num_layers > MAX_LAYERS:
        raise InputError(f"model.num_layers is more than the limit of {MAX_LAYERS:,}")
    parties = {party.module: party for party in topology_of(config).parties.values()}
    return {module: _sizes(config, model, party) for module, party in parties.items()}


def _sizes(config: Config, model: Architecture, party: Party) -> PartySizes:
    spec = built_in.describe(config)
    local, part, length = config.party(party.name), partition.part_of(spec, party, config), config.data.seq_length
    layers = len(part.blocks) + (part.scores and family_of(model).query_layer)
    scored = min(config.train.evaluation_size * length, LOSS_TOKENS[local.device]) * part.scores
    is_plain = model.family == "pangu" and not config.lora.rank
    return PartySizes(
        held=partition.parameters(spec, party, config),
        tokens=length,
        width=model.hidden_size,
        sent_width=model.hidden_size,
        layers=layers,
        kept=_kept_by_a_layer(config, model, local),
        work=round(spec.work(part)) + layers * length * model.num_heads * model.head_size,
        logits=scored * model.vocab_size * (2 if local.engine == "torch" else 4),
        cache=2 * model.num_kv_heads * model.head_size,
        engine=local.engine,
        is_heavy=bool(layers or part.scores) if local.engine == "mindspore" else bool(layers) and not is_plain,
    )


def _kept_by_a_layer(config: Config, model: Architecture, local: PartyConfig) -> float:
    """In FP32 numbers for each token, with the holes that the allocator leaves between them."""
    hidden, ffn, gated = model.hidden_size, model.ffn_hidden_size, family_of(model).rotary
    scores = model.num_heads * config.data.seq_length * (1 + 2 * bool(model.dropout))
    if local.engine == "mindspore":
        return 14 * hidden + (5 if gated else 4) * ffn + 2 * scores
    steps = 4 if gated else 2 if model.family == "pangu" else 5
    adapters = bool(config.lora.rank) * (6 * hidden + (3 if gated else 1.5) * ffn)
    return (10 * hidden + steps * ffn + adapters + scores * bool(model.dropout)) * (
        1 if local.precision == "fp32" else 0.7
    )
