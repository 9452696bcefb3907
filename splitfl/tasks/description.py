"""A job's `ModelSpec`, from whichever of the two producers knows its model."""

from typing import TYPE_CHECKING

from splitfl.engines import torch as engine
from splitfl.job.schema import TRANSFORMERS, Config
from splitfl.models import built_in
from splitfl.models.auto import Recipe
from splitfl.models.spec import ModelSpec
from splitfl.tasks.registry import task_of

if TYPE_CHECKING:
    from splitfl.engines.torch.splitter.analysis import Analysis


def describe(resolved: Config) -> ModelSpec:
    """Of a job whose model's sizes are settled. A tabular or a custom model has none. No weight is read."""
    if resolved.model.family != TRANSFORMERS:
        return built_in.describe(resolved)
    analysis = analysis_of(resolved)
    from splitfl.engines.torch.splitter import description

    return description.describe(analysis, resolved)


def analysis_of(resolved: Config) -> "Analysis":
    """What the splitter finds in a model that transformers builds."""
    auto_model = task_of(resolved).auto_model
    assert auto_model
    recipe = Recipe.of(resolved, auto_model)
    engine.require(f"{recipe.architecture} runs on the torch engine, which")
    from splitfl.engines.torch.splitter.analysis import analyse

    return analyse(recipe)
