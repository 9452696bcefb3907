"""Which party holds each parameter of a language model, and which of them training changes."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from splitfl.core.errors import InputError
from splitfl.job.names import EMBEDDING, HEAD
from splitfl.job.schema import Config
from splitfl.job.topology import Party
from splitfl.models.families import QUERY_LAYER, QUERY_TABLE, family_of, output_table
from splitfl.models.spec import Architecture, Parameter, Part

LORA_A, LORA_B = ".lora_A.weight", ".lora_B.weight"
# A tied table counts towards the embedding's norm, though the head holds it.
TABLE_GROUP = EMBEDDING


def block_count(model: Architecture) -> int:
    """PanGu's last layer is its query layer, which is not a block."""
    return model.num_layers - family_of(model).query_layer


def part_of(model: Architecture, party: Party) -> Part:
    return share_of(party, block_count(model), model.embedding_blocks, model.head_blocks)


def share_of(party: Party, total: int, first: int, at_head: int) -> Part:
    """A chain shares out the middle blocks evenly. If they do not divide, the earlier backbones have one more."""
    last = total - at_head
    blocks = {EMBEDDING: range(first), HEAD: range(last, total)}.get(party.role, range(first, last))
    index, count = party.position
    size, larger = divmod(len(blocks), count)
    start = blocks.start + index * size + min(index, larger)
    return Part(party.role == EMBEDDING, range(start, start + size + (index < larger)), party.role == HEAD)


def is_adapter(name: str) -> bool:
    return name.endswith((LORA_A, LORA_B))


def is_left_out(name: str, patterns: Iterable[str] | None) -> bool:
    """A pattern of `model.leave_out` names a parameter, or the module that holds it."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns or ())


def trains_table(model: Architecture, config: Config) -> bool:
    """Whether all of the table of token embeddings is trained. A tied one belongs to both ends."""
    return trains_all(config, EMBEDDING) and (trains_all(config, HEAD) or not model.tie_embeddings)


def trains_tied_table(config: Config) -> bool:
    return trains_all(config, EMBEDDING, HEAD)


def embedding_table(model: Architecture, config: Config) -> Parameter:
    users = (EMBEDDING, HEAD) if model.tie_embeddings else (EMBEDDING,)
    return _token_table(model, config, TABLE_GROUP, users)


def _token_table(model: Architecture, config: Config, group: str, users: tuple[str, ...]) -> Parameter:
    """Under LoRA, the rows of added tokens are trained and no others. Weight decay would change the others too."""
    table = Parameter((model.vocab_size, model.hidden_size), "normal", True, group, trains_all(config, *users))
    if table.trained or not model.added_tokens or not set(users).isdisjoint(config.train.frozen):
        return table
    return table._replace(trained=True, decay=False, rows=tuple(model.added_tokens))


def parameters(model: Architecture, party: Party, config: Config) -> dict[str, Parameter]:
    family, trained = family_of(model), trains_all(config, party.name, party.role)
    role, group = party.role, party.clip_group

    def table(rows: int) -> Parameter:
        return Parameter((rows, model.hidden_size), "normal", True, group)

    prefixes = [f"{family.blocks}.{index}" for index in part_of(model, party).blocks]
    prefixes += [QUERY_LAYER] if role == HEAD and family.query_layer else []
    found = {f"{prefix}.{name}": parameter for prefix in prefixes for name, parameter in _block(model, group).items()}
    if role == EMBEDDING and family.position_table:
        found[family.position_table] = table(model.max_positions)
    if role == HEAD:
        found |= _norm(model, family.final_norm, model.hidden_size, group, config.optimizer.decay_final_norm)
        found[output_table(model)] = table(model.vocab_size)
        if family.query_layer:
            found[QUERY_TABLE] = table(model.max_positions)
    found = {name: parameter._replace(trained=trained) for name, parameter in found.items()}
    if role == HEAD:
        found[output_table(model)] = _token_table(model, config, group, (HEAD,))
    # The head needs all of a tied table and the embedding only a few rows, so the head holds it.
    if role == (HEAD if model.tie_embeddings else EMBEDDING):
        found[family.embedding_table] = embedding_table(model, config)
    adapters = _adapters(model, party, config)
    return found | {f"{prefix}.{name}": parameter for prefix in prefixes for name, parameter in adapters.items()}


def trains_all(config: Config, *names: str) -> bool:
    """Whether the party that goes by `names` trains its weights themselves."""
    return set(names).isdisjoint([*config.train.frozen, *(config.lora.parties if config.lora.rank else ())])


def matrices(model: Architecture) -> dict[str, tuple[int, int]]:
    """Each matrix of a block as (out, in), by what it does."""
    hidden, ffn = model.hidden_size, model.ffn_hidden_size
    queries, keys = model.num_heads * model.head_size, model.num_kv_heads * model.head_size
    outputs = {"query": queries, "key": keys, "value": keys, "qkv": queries + 2 * keys, "gate": ffn, "up": ffn}
    shapes = {kind: (size, hidden) for kind, size in outputs.items()}
    shapes |= {"output": (hidden, queries), "down": (hidden, ffn)}
    return {kind: shapes[kind] for kind in family_of(model).modules if kind in shapes}


def _block(model: Architecture, group: str) -> dict[str, Parameter]:
    family, shapes = family_of(model), matrices(model)
    found: dict[str, Parameter] = {}
    for kind, name in family.modules.items():
        if kind not in shapes:
            found |= _norm(model, name, model.head_size if kind.endswith("_norm") else model.hidden_size, group)
            continue
        shape = shapes[kind]
        found[f"{name}.weight"] = Parameter(shape[::-1] if family.transposed else shape, "normal", True, group)
        chosen = model.mlp_bias if kind in ("gate", "up", "down") else model.attention_bias
        if chosen or kind in family.always_biased or not family.rotary:
            found[f"{name}.bias"] = Parameter(shape[:1], "zeros", False, group)
    return found


def _norm(model: Architecture, name: str, size: int, group: str, decay: bool = False) -> dict[str, Parameter]:
    found = {f"{name}.weight": Parameter((size,), "ones", decay, group)}
    if not family_of(model).rotary:
        found[f"{name}.bias"] = Parameter((size,), "zeros", decay, group)
    return found


def _adapters(model: Architecture, party: Party, config: Config) -> dict[str, Parameter]:
    """Of one block. As in peft, a target is the end of a module's name."""
    lora = config.lora
    if party.is_among(config.train.frozen) or trains_all(config, party.name, party.role):
        return {}
    shapes = {family_of(model).modules[kind]: shape for kind, shape in matrices(model).items()}
    found: dict[str, Parameter] = {}
    for target in lora.targets or shapes:
        matches = [name for name in shapes if f".{name}".endswith(f".{target.lower()}")]
        if not matches:
            raise InputError(f"lora.targets: {model.family} has no {target}, only {', '.join(shapes)}", public=True)
        for name in matches:
            found[name + LORA_A] = Parameter((lora.rank, shapes[name][1]), "uniform", True, party.clip_group)
            found[name + LORA_B] = Parameter((shapes[name][0], lora.rank), "zeros", True, party.clip_group)
    return found
