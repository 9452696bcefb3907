"""Which party holds each weight of a model, where LoRA's adapters go, and what training changes."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from splitfl.core.errors import InputError
from splitfl.job.names import EMBEDDING, HEAD
from splitfl.job.schema import Config
from splitfl.job.topology import Party
from splitfl.models.spec import ModelSpec, Parameter, Part, Weight

LORA_A, LORA_B = ".lora_A.weight", ".lora_B.weight"


def part_of(model: ModelSpec, party: Party, config: Config) -> Part:
    """A chain shares out the middle blocks evenly. If they do not divide, the earlier backbones have one more.

    Without any backbone, the head has them.
    """
    first, last = config.model.embedding_blocks, model.blocks - config.model.head_blocks
    if last - first < config.model.backbones:
        raise InputError(
            f"the model has {model.blocks} blocks, and model.embedding_blocks and model.head_blocks leave"
            f" {max(0, last - first)} for model.backbones ({config.model.backbones})",
            public=True,
        )
    if not config.model.backbones:
        last = first
    blocks = {EMBEDDING: range(first), HEAD: range(last, model.blocks)}.get(party.role, range(first, last))
    index, count = party.position
    size, larger = divmod(len(blocks), count)
    start = blocks.start + index * size + min(index, larger)
    return Part(party.role == EMBEDDING, range(start, start + size + (index < larger)), party.role == HEAD)


def parameters(model: ModelSpec, party: Party, config: Config) -> dict[str, Parameter]:
    held = model.held_by(part_of(model, party, config))
    found = {name: _parameter(model, name, party, config) for name in held}
    if party.is_among(config.train.frozen) or trains_all(config, party.name, party.role):
        return found
    return found | _adapters(model, held, party, config)


def trains_all(config: Config, *names: str) -> bool:
    """Whether the parties that go by `names` train their weights themselves."""
    adapted = config.lora.parties if config.lora.rank else []
    return set(names).isdisjoint([*config.train.frozen, *adapted])


def is_adapter(name: str) -> bool:
    return name.endswith((LORA_A, LORA_B))


def are_experts(name: str, shape: tuple[int, ...]) -> bool:
    """Whether that weight is a stack of a mixture's matrices."""
    return len(shape) == 3 and ".experts." in name


def is_left_out(name: str, patterns: Iterable[str] | None) -> bool:
    """A pattern of `model.leave_out` names a parameter, or the module that holds it."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns or ())


def _parameter(model: ModelSpec, name: str, party: Party, config: Config) -> Parameter:
    weight, users, group = model.weights[name], (party.name, party.role), party.clip_group
    if model.is_tied and name == model.embedding_table:
        # It belongs to both ends, and counts towards the embedding's norm, though the head holds it.
        users, group = (EMBEDDING, HEAD), EMBEDDING
    is_matrix = name.removesuffix(".weight") in model.matrices or are_experts(name, weight.shape)
    frozen = Parameter(
        weight.shape, weight.init, weight.decay, group, False, weight.is_buffer, (), weight.lr_factor, is_matrix
    )
    if weight.is_buffer or not weight.is_trainable or not set(users).isdisjoint(config.train.frozen):
        return frozen
    if trains_all(config, *users) or weight.may_be_new:
        return frozen._replace(trained=True)
    if model.added_tokens and name in model.token_tables:
        # Under LoRA, the rows of added tokens are trained and no others. Weight decay would change the others too.
        return frozen._replace(trained=True, decay=False, rows=model.added_tokens)
    return frozen


def _adapters(model: ModelSpec, held: dict[str, Weight], party: Party, config: Config) -> dict[str, Parameter]:
    modules = [module for module in _targets(model, config) if f"{module}.weight" in held]
    found, rank = {}, config.lora.rank
    for module in sorted(modules, key=lambda module: held[f"{module}.weight"].place):
        matrix = model.matrices[module]
        found[module + LORA_A] = Parameter((rank, matrix.inputs), "uniform", True, party.clip_group)
        found[module + LORA_B] = Parameter((matrix.outputs, rank), "zeros", True, party.clip_group)
    return found


def _targets(model: ModelSpec, config: Config) -> list[str]:
    """As in peft, a target is the end of a module's name."""
    found = [] if config.lora.targets else [module for module, matrix in model.matrices.items() if matrix.is_adapted]
    for target in config.lora.targets or ():
        matches = [module for module in model.matrices if f".{module}".lower().endswith(f".{target.lower()}")]
        if not matches:
            names = ", ".join(dict.fromkeys(module.rpartition(".")[2] for module in model.matrices))
            raise InputError(f"lora.targets: {model.name} has no {target}, only {names}", public=True)
        found += matches
    if not found:
        raise InputError(f"lora.rank: {model.name} has no linear layer to adapt; set it to 0", public=True)
    return found
