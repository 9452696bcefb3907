"""PanGu-alpha's parameters, and which party holds each. Every matrix is stored as (out, in)."""

from splitfl.models.spec import Architecture, Parameter
from splitfl.roles import BACKBONE, EMBEDDING, HEAD, Role

WORD_TABLE = "word_embedding.weight"
POSITION_TABLE = "position_embedding.weight"
QUERY_TABLE = "query_embedding.weight"
FINAL_NORM = "final_norm"
QUERY_LAYER = "query_layer"
NORM_EPS = 1e-5


def blocks_of(model: Architecture, role: Role) -> range:
    """The last of the layers is the query layer, which is not a block."""
    first, last = model.embedding_blocks, model.num_layers - 1 - model.head_blocks
    spans = {EMBEDDING: range(first), BACKBONE: range(first, last), HEAD: range(last, model.num_layers - 1)}
    return spans[role]


def layer_parameters(model: Architecture, role: Role) -> dict[str, Parameter]:
    hidden, ffn = model.hidden_size, model.ffn_hidden_size
    matrices = {f"attention.{name}": (hidden, hidden) for name in ("query", "key", "value", "output")}
    matrices |= {"ffn.up": (ffn, hidden), "ffn.down": (hidden, ffn)}
    found = _norm("norm1", hidden, role) | _norm("norm2", hidden, role)
    for name, shape in matrices.items():
        found[f"{name}.weight"] = Parameter(shape, "normal", True, role)
        found[f"{name}.bias"] = Parameter(shape[:1], "zeros", False, role)
    return found


def parameters(model: Architecture, role: Role, decay_final_norm: bool = False) -> dict[str, Parameter]:
    def table(rows: int, group: Role) -> Parameter:
        return Parameter((rows, model.hidden_size), "normal", True, group)

    prefixes = [f"blocks.{index}" for index in blocks_of(model, role)] + ([QUERY_LAYER] if role == HEAD else [])
    layer = layer_parameters(model, role)
    found = {f"{prefix}.{name}": parameter for prefix in prefixes for name, parameter in layer.items()}
    if role == EMBEDDING:
        found[POSITION_TABLE] = table(model.max_positions, EMBEDDING)
    if role == HEAD:
        found |= _norm(FINAL_NORM, model.hidden_size, HEAD, decay_final_norm)
        found[QUERY_TABLE] = table(model.max_positions, HEAD)
        # The head needs all of the tied table and the embedding only a few rows, so the head holds it.
        found[WORD_TABLE] = table(model.vocab_size, EMBEDDING)
    return found


def _norm(name: str, size: int, role: Role, decay: bool = False) -> dict[str, Parameter]:
    return {
        f"{name}.weight": Parameter((size,), "ones", decay, role),
        f"{name}.bias": Parameter((size,), "zeros", decay, role),
    }
