"""The `ModelSpec` of a built-in family."""

import math

from splitfl.job.schema import Config
from splitfl.models.adapted import Paths
from splitfl.models.families import QUERY_LAYER, QUERY_TABLE, UNTIED_TABLE, family_of, output_table
from splitfl.models.resolve import architecture
from splitfl.models.spec import BEFORE, Architecture, Matrix, ModelSpec, Weight


def describe(resolved: Config) -> ModelSpec:
    model = architecture(resolved)
    family, table = family_of(model), (model.vocab_size, model.hidden_size)
    end = model.num_layers - family.query_layer
    layers = {f"{family.blocks}.{index}": index for index in range(end)}
    if family.query_layer:
        layers[QUERY_LAYER] = end

    weights, matrices = dict[str, Weight](), dict[str, Matrix]()
    for prefix, place in layers.items():
        weights |= _layer(model, prefix, place)
        matrices |= {f"{prefix}.{family.modules[kind]}": matrix for kind, matrix in _matrices(model).items()}
    if family.position_table:
        weights[family.position_table] = Weight((model.max_positions, model.hidden_size), BEFORE, "normal", True)
    weights |= _norm(model, family.final_norm, model.hidden_size, end, resolved.optimizer.decay_final_norm)
    weights[output_table(model)] = Weight(table, end, "normal", True, math.prod(table))
    if family.query_layer:
        weights[QUERY_TABLE] = Weight((model.max_positions, model.hidden_size), end, "normal", True)
    if not model.tie_embeddings:
        weights[family.embedding_table] = Weight(table, BEFORE, "normal", True)
    return ModelSpec(
        name=model.family,
        blocks=end,
        last_layers=model.num_layers - end,
        weights=weights,
        matrices=matrices,
        # 0.018 at a width of 1280. Narrow models stall at letter frequencies if they start that small.
        deviation=(2 / (5 * model.hidden_size)) ** 0.5,
        embedding_table=family.embedding_table,
        output_table=output_table(model),
        is_tied=model.tie_embeddings,
        pad_id=model.pad_id,
        positions=model.max_positions,
        added_tokens=tuple(model.added_tokens),
        token_tables=(family.embedding_table, output_table(model)),
        added_rows=model.vocab_size - (resolved.model.vocab_size or 0),
        tokens=resolved.data.seq_length,
        width=model.hidden_size,
        cache_width=2 * model.num_kv_heads * model.head_size,
        cut_widths=(model.hidden_size,) * (end + 1),
        architecture=model,
    )


def paths(model: ModelSpec) -> Paths:
    """An adapter of the model without its language head lacks the first part of each path."""
    tables = str(model.embedding_table), str(model.output_table)
    names = {name: name for name in model.weights} | {UNTIED_TABLE: tables[1]}
    trunk = tables[0].partition(".")[0]
    return Paths(names, lambda path: path if path in names else f"{trunk}.{path}", tables)


def _matrices(model: Architecture) -> dict[str, Matrix]:
    """Those of a layer, by what they do."""
    family, hidden, ffn = family_of(model), model.hidden_size, model.ffn_hidden_size
    queries, keys = model.num_heads * model.head_size, model.num_kv_heads * model.head_size
    outputs = {"query": queries, "key": keys, "value": keys, "qkv": queries + 2 * keys, "gate": ffn, "up": ffn}
    shapes = {kind: (size, hidden) for kind, size in outputs.items()}
    shapes |= {"output": (hidden, queries), "down": (hidden, ffn)}
    return {kind: Matrix(*shapes[kind], family.transposed) for kind in family.modules if kind in shapes}


def _layer(model: Architecture, prefix: str, place: int) -> dict[str, Weight]:
    family, matrices = family_of(model), _matrices(model)
    found: dict[str, Weight] = {}
    for kind, module in family.modules.items():
        name = f"{prefix}.{module}"
        if kind not in matrices:
            found |= _norm(model, name, model.head_size if kind.endswith("_norm") else model.hidden_size, place)
            continue
        outputs, inputs, *_ = matrices[kind]
        shape = (inputs, outputs) if family.transposed else (outputs, inputs)
        found[f"{name}.weight"] = Weight(shape, place, "normal", True, outputs * inputs)
        chosen = model.mlp_bias if kind in ("gate", "up", "down") else model.attention_bias
        if chosen or kind in family.always_biased or not family.rotary:
            found[f"{name}.bias"] = Weight((outputs,), place, "zeros", False)
    return found


def _norm(model: Architecture, name: str, size: int, place: int, decay: bool = False) -> dict[str, Weight]:
    found = {f"{name}.weight": Weight((size,), place, "ones", decay)}
    if not family_of(model).rotary:
        found[f"{name}.bias"] = Weight((size,), place, "zeros", decay)
    return found
