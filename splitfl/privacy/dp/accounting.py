"""The plan of a run's noise, and the epsilon that its steps add up to, by `dp-accounting`'s loss distributions."""

import functools
import importlib.util
from typing import Annotated, Any

from pydantic import Field

from splitfl.core.errors import InputError
from splitfl.job.dp import Dp
from splitfl.runs.checkpoints.record import Record

_USUAL_DELTA = 1e-5
# The accountant rounds losses up to a grid with this many points to the budget.
_GRID_POINTS = 4000
_NOISE_RANGE, _NOISE_TOLERANCE = (0.1, 10_000.0), 1.002


class Plan(Record):
    """It is made before a run's first step, and never changes. `steps` batches spend the budget."""

    epsilon: Annotated[float, Field(gt=0)]
    delta: Annotated[float, Field(gt=0, lt=1)]
    # The chance of each record to be in a batch.
    rate: Annotated[float, Field(gt=0, le=1)]
    steps: Annotated[int, Field(ge=1)]
    # The noise's standard deviation, in clip norms.
    noise: Annotated[float, Field(ge=0)]

    def epsilon_after(self, batches: int) -> float:
        return _epsilon(self.noise, self.rate, batches, self.delta, self.epsilon) if batches else 0.0


def require() -> None:
    if not importlib.util.find_spec("dp_accounting"):
        raise InputError("privacy.dp needs the library dp-accounting; run: pip install 'splitfl[dp]'")


def plan(settings: Dp, records: int, batch_size: int, steps: int) -> Plan:
    """With the least noise that keeps `steps` batches within the budget."""
    rate, delta = min(1.0, batch_size / records), settings.delta or min(_USUAL_DELTA, 0.1 / records)
    noise = _least_noise(settings.epsilon, rate, steps, delta)
    return Plan(epsilon=settings.epsilon, delta=delta, rate=rate, steps=steps, noise=noise)


@functools.lru_cache(maxsize=8)
def _least_noise(budget: float, rate: float, steps: int, delta: float) -> float:
    def suffices(noise: float) -> bool:
        return _epsilon(noise, rate, steps, delta, budget) <= budget

    least, most = _NOISE_RANGE
    enough = 1.0
    while not suffices(enough):
        least, enough = enough, enough * 2
        if enough > most:
            raise InputError(
                f"privacy.dp.epsilon {budget:g} is too small for {steps:,} steps; raise it, or lower train.steps",
                public=True,
            )
    while enough / least > _NOISE_TOLERANCE:
        # Little noise has a wide distribution, which is slow to compose, so it is approached from above.
        middle = max((least * enough) ** 0.5, enough * 0.75)
        if suffices(middle):
            enough = middle
        else:
            least = middle
    return enough


def _epsilon(noise: float, rate: float, batches: int, delta: float, budget: float) -> float:
    return float(_one_batch(noise, rate, budget / _GRID_POINTS).self_compose(batches).get_epsilon_for_delta(delta))


@functools.lru_cache(maxsize=4)
def _one_batch(noise: float, rate: float, grid: float) -> Any:
    """For a record that is added or removed."""
    from dp_accounting.pld import privacy_loss_distribution  # It takes a second to import.

    return privacy_loss_distribution.from_gaussian_mechanism(
        noise, sampling_prob=rate, value_discretization_interval=grid
    )
