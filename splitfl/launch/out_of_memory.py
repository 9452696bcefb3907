"""A device that has run out of memory would do so again after a restart. So the job ends, with what to change."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from splitfl.core.errors import InputError, RunError
from splitfl.core.sizes import size_text
from splitfl.engines.memory import is_out_of_memory
from splitfl.job.names import role_of
from splitfl.job.schema import Config
from splitfl.planning.estimate import can_be_planned, estimate
from splitfl.planning.remedies import remedy

# The share of a device's memory that a plan may fill. The rest goes to gaps between tensors.
_USABLE = 0.9


@contextmanager
def as_error(name: str, config: Config | None = None, ranks: int = 1) -> Iterator[None]:
    """`config` is the resolved job, if it is at hand."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise _explained(name, config, ranks) from None


def _explained(name: str, config: Config | None, ranks: int) -> RunError:
    room = _room()
    size = f", which has {size_text(room)} for it" if room else ""
    advice = "free some of that memory, or see splitfl plan for a job that needs less"
    if config:
        advice = _planned(config, name, room * ranks) or "raise train.micro_batches, or lower train.batch_size"
    return RunError(f"the {name} ran out of memory on its device{size}; {advice}", public=True)


def _room() -> int:
    """Or 0, if that is not known."""
    gpu = sys.modules.get("splitfl.engines.torch.gpu")
    return gpu.room() if gpu else 0


def _planned(config: Config, name: str, room: int) -> str | None:
    role = str(role_of(name))

    def needed(job: Config) -> int:
        parties = [party for other, party in estimate(job).parties.items() if role_of(other) == role]
        return max(party.device_memory for party in parties)

    if not (room and can_be_planned(config)):
        return None
    try:
        own = estimate(config).parties[name]
    except InputError:
        return None
    # If the plan said that it fits, the plan was too low.
    target = min(round(_USABLE * room), own.state + own.activations // 2)
    return remedy(config, role, target, needed)
