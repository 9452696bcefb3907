"""The `ModelSpec` of a model that transformers builds."""

import math
from typing import Any

from splitfl.core.tensors import NARROWING
from splitfl.engines.torch import LOCK
from splitfl.engines.torch.splitter import skeleton
from splitfl.engines.torch.splitter.analysis import Analysis
from splitfl.engines.torch.splitter.objectives import SAMPLE_LENGTH, SAMPLE_ROWS, SAMPLE_SIDE
from splitfl.job.schema import Config
from splitfl.models.partition import are_experts
from splitfl.models.spec import BEFORE, Init, ModelSpec, Weight

_FIRST_DEVIATION = 0.02
# At a learning rate that suits pretrained weights, a narrow cut's matrix and the head after it learn far too slowly.
_NARROW_LR_FACTOR = 4.0
# A detector's images have no fixed size. A provider is not told the owner's, and takes DETR's own.
_DETECTED_PIXELS = 800 * 1066


def describe(analysis: Analysis, config: Config) -> ModelSpec:
    text, output_table = analysis.config.get_text_config(), _output_table(analysis)
    weights = {name: _weight(analysis, name, output_table, config) for name in analysis.weights}
    if config.privacy.narrow:
        shape = config.privacy.narrow.width, analysis.narrowed(min(config.model.embedding_blocks, analysis.blocks))[1]
        weights[NARROWING] = Weight(shape, BEFORE, "normal", True, may_be_new=True, lr_factor=_NARROW_LR_FACTOR)
    token_tables, added_rows = _token_tables(analysis) if config.model.added_tokens else ((), 0)
    first = next(iter(analysis.cuts.crossing(0).values())).shape or (SAMPLE_ROWS, 1)
    sample_tokens, width = math.prod(first[:-1]), first[-1]
    cuts = (analysis.cuts.crossing(block).values() for block in range(analysis.blocks + 1))
    return ModelSpec(
        name=analysis.recipe.architecture,
        blocks=analysis.blocks,
        last_layers=analysis.blocks if getattr(analysis.config, "is_encoder_decoder", False) else 0,
        weights=weights,
        matrices=analysis.matrices,
        deviation=_FIRST_DEVIATION,
        embedding_table=analysis.table,
        output_table=output_table,
        is_tied=analysis.cuts.tied is not None,
        pad_id=analysis.pad_id,
        positions=analysis.positions,
        added_tokens=tuple(config.model.added_tokens or ()),
        token_tables=token_tables,
        added_rows=added_rows,
        tokens=round(_growth(analysis, config) * sample_tokens / SAMPLE_ROWS),
        width=width,
        cache_width=_cache_width(text, width),
        cut_widths=tuple(sum(math.prod(port.shape or ()) for port in ports) // sample_tokens for ports in cuts),
    )


def _weight(analysis: Analysis, name: str, output_table: str | None, config: Config) -> Weight:
    found, place = analysis.weights[name], analysis.cuts.places[name]
    is_matrix = len(found.shape) > 1
    init: Init = "ones" if name.endswith((".weight", "_var")) else "zeros"
    may_be_new = analysis.recipe.auto_model.has_classes and (found.is_on_top or ".pooler." in name)
    is_looked_up = place == BEFORE or (name == analysis.table and name != output_table)
    work = math.prod(found.shape) if is_matrix and not (is_looked_up or found.is_buffer) else 0
    if are_experts(name, found.shape):  # A token goes through only some of them.
        chosen = getattr(analysis.config.get_text_config(), "num_experts_per_tok", None)
        work = work * chosen // found.shape[0] if isinstance(chosen, int) else work
    return Weight(
        found.shape,
        place,
        init="normal" if is_matrix else init,
        decay=is_matrix,
        work=work,
        is_buffer=found.is_buffer,
        is_trainable=found.is_trainable,
        may_be_new=may_be_new,
        lr_factor=_NARROW_LR_FACTOR if may_be_new and config.privacy.narrow else 1.0,
    )


def _output_table(analysis: Analysis) -> str | None:
    """The last matrix on top of the model that has a row for each token, or else the embedding table."""
    if analysis.recipe.auto_model.has_classes or not analysis.table:
        return None
    rows = analysis.weights[analysis.table].shape[0]
    for name, weight in reversed(analysis.weights.items()):
        if weight.is_on_top and len(weight.shape) == 2 and weight.shape[0] == rows:
            return name
    return analysis.table


def _token_tables(analysis: Analysis) -> tuple[tuple[str, ...], int]:
    """The weights whose shapes depend on the vocabulary, and how many more rows they have than the pretrained ones."""
    recipe, size = analysis.recipe, analysis.config.get_text_config().vocab_size
    with LOCK:
        larger = skeleton.build(recipe._replace(vocab_size=size + 1)).state_dict()
        stored = skeleton.config_of(recipe._replace(vocab_size=0)).get_text_config().vocab_size
    return tuple(name for name, weight in analysis.weights.items() if weight.shape != larger[name].shape), size - stored


def _growth(analysis: Analysis, config: Config) -> float:
    """How much longer a real row is than the sample's."""
    if analysis.table:
        return config.data.seq_length / SAMPLE_LENGTH
    return _DETECTED_PIXELS / SAMPLE_SIDE**2 if analysis.recipe.task == "detection" else 1.0


def _cache_width(config: Any, width: int) -> int:
    heads, shared, size = (vars(config).get(key) for key in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    if not (isinstance(heads, int) and isinstance(shared, int)):
        return 2 * width
    return 2 * shared * (size if isinstance(size, int) else width // heads)
