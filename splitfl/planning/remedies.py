"""The settings with which a party needs less memory."""

from collections.abc import Callable, Iterator

from splitfl.core.errors import InputError
from splitfl.core.sizes import size_text
from splitfl.job.load import Settings, override
from splitfl.job.names import BACKBONE, role_of
from splitfl.job.schema import MAX_BACKBONES, Config


def remedy(config: Config, role: str, memory: int, needed: Callable[[Config], int]) -> str:
    """The usual changes for that role, the cheapest first, after which what is `needed` is within `memory`.

    `needed` raises `InputError` for a job that is ruled out.
    """
    tried: Settings = {}
    need = needed(config)
    for change in _changes(config, role):
        try:
            less = needed(_changed(config, role, tried | change))
        except InputError:
            continue
        if less < 0.9 * need or less <= memory:
            tried, need = tried | change, less
        if need <= memory:
            options = " ".join(f"--set {key}={str(value).lower()}" for key, value in tried.items())
            return f"{_conditions(tried)}it fits with {options}"
    return (
        f"with the usual changes it still needs {size_text(need)}, so take a smaller model, or a lower data.seq_length"
    )


def _conditions(changes: Settings) -> str:
    """A run that has begun cannot change these."""
    if "model.backbones" in changes:
        return "in a new run, with a device for each backbone, "
    return "in a new run, " if "lora.rank" in changes else ""


def _changes(config: Config, role: str) -> Iterator[Settings]:
    yield {"train.micro_batches": config.train.batch_size, "wire.in_flight": 2}
    yield {f"parties.{role}.recompute": True}
    if config.model.pretrained and not config.lora.rank:
        yield {"lora.rank": 16}
    yield {f"parties.{role}.engine": "torch", f"parties.{role}.precision": "bf16"}
    if not config.model.backbones:
        yield {"model.backbones": 1}
    if role == BACKBONE:
        yield from ({"model.backbones": 2**power} for power in range(1, MAX_BACKBONES.bit_length()))


def _changed(config: Config, role: str, changes: Settings) -> Config:
    """A party's own settings would hide those of its role, and the provider gives each backbone its own."""
    own = {
        f"parties.{name}.{key.rpartition('.')[2]}": value
        for name in config.parties.named
        for key, value in changes.items()
        if role_of(name) == role and key.startswith("parties.")
    }
    return override(config, changes | own)
