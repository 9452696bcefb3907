"""What each defence's epsilon adds up to. docs/privacy.md says what it covers."""

import math

from dp_accounting import get_epsilon_gaussian

from splitfl.job.schema import Config

DELTA = 1e-5


def epsilons(config: Config, width: int, uses: int, vectors: int, parts: int = 1) -> dict[str, dict[str, float | None]]:
    """For one vector, for a row of that many `vectors`, and for that row's `uses`. None: there is no bound.

    Where a cut has several tensors, a vector of that `width` is clipped in as many `parts`.
    """
    counts = {"token": 1, "row": vectors, "run": vectors * uses}
    found: dict[str, dict[str, float | None]] = {}
    if signs := config.privacy.embedding_dp:
        found["embedding_dp"] = {
            name: None if signs.eps is None else signs.eps / 2 * width * count for name, count in counts.items()
        }
    for key in ("activations", "gradients"):
        if gaussian := getattr(config.privacy, key):
            # Two clipped vectors lie up to twice the clip apart, and Gaussian mechanisms compose into one.
            deviation = gaussian.noise / 2 / math.sqrt(parts)
            found[key] = {name: _gaussian(deviation / math.sqrt(count)) for name, count in counts.items()}
    return found


def _gaussian(deviation: float) -> float | None:
    return float(get_epsilon_gaussian(deviation, DELTA)) if deviation > 1e-7 else None
