"""A job's `ModelSpec`, from whichever of the two producers knows its model."""

from splitfl.engines import torch as engine
from splitfl.job.schema import TRANSFORMERS, Config
from splitfl.models import built_in
from splitfl.models.auto import Recipe
from splitfl.models.spec import ModelSpec


def describe(resolved: Config) -> ModelSpec:
    """Of a job whose model's sizes are settled. A tabular or a custom model has none. No weight is read."""
    if resolved.model.family != TRANSFORMERS:
        return built_in.describe(resolved)
    recipe = Recipe.of(resolved)
    engine.require(f"{recipe.architecture} runs on the torch engine, which")
    from splitfl.engines.torch.splitter import analysis, description

    return description.describe(analysis.analyse(recipe), resolved)
