"""Which party holds each weight of a model that transformers builds, and which of them training changes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from splitfl.core.errors import InputError
from splitfl.core.tensors import NARROWING
from splitfl.job.schema import Config
from splitfl.job.topology import Party
from splitfl.models import slices
from splitfl.models.auto import TASKS
from splitfl.models.slices import LORA_A, LORA_B
from splitfl.models.spec import Parameter, Part

if TYPE_CHECKING:
    from splitfl.engines.torch.splitter.analysis import Analysis

# At a learning rate that suits pretrained weights, a narrow cut's matrix and the head after it learn far too slowly.
_NARROW_LR_FACTOR = 4.0


def parts(config: Config, blocks: int, parties: Sequence[Party]) -> dict[Party, Part]:
    model = config.model
    if (left := blocks - model.embedding_blocks - model.head_blocks) < model.backbones:
        raise InputError(
            f"the model has {blocks} blocks, and model.embedding_blocks and model.head_blocks leave {max(0, left)} for"
            f" model.backbones ({model.backbones})",
            public=True,
        )
    return {party: slices.share_of(party, blocks, model.embedding_blocks, model.head_blocks) for party in parties}


def may_be_new(config: Config, analysis: "Analysis", name: str) -> bool:
    """Whether it belongs to a head that predicts classes. LoRA trains such a head in full."""
    is_head = analysis.weights[name].is_on_top or ".pooler." in name if name in analysis.weights else False
    return is_head and TASKS[str(config.model.task)].has_classes


def parameters(config: Config, analysis: "Analysis", party: Party, part: Part) -> dict[str, Parameter]:
    trains_all, is_frozen = slices.trains_all(config, party.name, party.role), party.is_among(config.train.frozen)
    found = {}
    for name in analysis.held_by(part):
        weight, group = analysis.weights[name], party.clip_group
        trained = trains_all or (not is_frozen and may_be_new(config, analysis, name))
        if name == analysis.cuts.lent:
            trained, group = slices.trains_tied_table(config), slices.TABLE_GROUP
        is_matrix = len(weight.shape) > 1
        trained = trained and weight.is_trainable and not weight.is_buffer
        init = "normal" if is_matrix else "ones" if name.endswith((".weight", "_var")) else "zeros"
        found[name] = Parameter(weight.shape, init, is_matrix, group, trained, weight.is_buffer)  # type: ignore[arg-type]
    if config.privacy.narrow and part.embeds:
        shape = config.privacy.narrow.width, analysis.narrowed(part.blocks.stop)[-1]
        found[NARROWING] = Parameter(shape, "normal", True, party.clip_group, not is_frozen)
    for name in found if config.privacy.narrow else ():
        if name == NARROWING or may_be_new(config, analysis, name):
            found[name] = found[name]._replace(lr_factor=_NARROW_LR_FACTOR)
    for path in [] if trains_all or is_frozen else _targets(config, analysis):
        if f"{path}.weight" in found:
            (outputs, inputs), rank = analysis.matrices[path], config.lora.rank
            found[path + LORA_A] = Parameter((rank, inputs), "uniform", True, party.clip_group)
            found[path + LORA_B] = Parameter((outputs, rank), "zeros", True, party.clip_group)
    return found


def _targets(config: Config, analysis: "Analysis") -> list[str]:
    """As in peft, a target is the end of a module's name."""
    found: set[str] = set() if config.lora.targets else set(analysis.adaptable)
    for target in config.lora.targets or ():
        if not (matches := {path for path in analysis.matrices if f".{path}".lower().endswith(f".{target.lower()}")}):
            names = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in analysis.matrices))
            raise InputError(f"lora.targets: {analysis.recipe.architecture} has no {target}, only {names}", public=True)
        found |= matches
    if not found:
        raise InputError(
            f"lora.rank: {analysis.recipe.architecture} has no linear layer to adapt; set it to 0", public=True
        )
    return sorted(found)
