"""A model of the user's own: `model.family: package.module:factory`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from splitfl.core.errors import InputError
from splitfl.core.imports import function_named
from splitfl.job.schema import Config, Model
from splitfl.job.topology import Party

_SHARED_KEYS = {"family", "pretrained", "revision", "adapter_digest", "leave_out", "backbones"}


def refuse_other_keys(config: Config, own_keys: set[str], model: str, remedy: str = "", adapts: bool = False) -> None:
    """Those of the built-in language models. A model that `adapts` can have LoRA."""
    given = [
        f"model.{key}" for key in Model.model_fields.keys() - _SHARED_KEYS - own_keys if getattr(config.model, key)
    ]
    given.sort()
    if config.lora.rank and not adapts:
        given.append("lora.rank")
    if given:
        raise InputError(f"{given[0]} does not apply to {model}{remedy}", public=True)


def factory_for(config: Config, party: Party) -> Callable[[], Any]:
    """The module is looked for in the working directory too. Only this process's own config ever names it."""
    refuse_other_keys(config, {"options"}, "a model of your own", "; its settings go in model.options")
    if config.privacy.secret_init:
        raise InputError(
            "privacy.secret_init does not apply to a model of your own; set its parties' seed", public=True
        )
    factory = function_named(str(config.model.family), "model.family")
    name = str(config.model.family).partition(":")[2]
    options = config.model.options or {}
    if party.module != party.role:
        if "party" not in inspect.signature(factory).parameters or "party" in options:
            raise InputError(
                f"model.family: this job has several parties in the role {party.role}, so {name} needs an argument"
                f" named party, which is given a name such as {party.module}",
                public=True,
            )
        options = options | {"party": party.module}
    try:
        inspect.signature(factory).bind(party.role, **options)
    except TypeError as error:
        raise InputError(f"model.family: {name} cannot be called with a role and model.options: {error}") from None
    return functools.partial(factory, party.role, **options)
