"""The parts of a date that repeat. Bins over the dates themselves cannot show a season or a weekend."""

from typing import Literal

import numpy as np

Part = Literal["month", "weekday", "day", "hour"]
NAMES: dict[Part, tuple[str, ...]] = {
    "month": ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"),
    "weekday": ("mon", "tue", "wed", "thu", "fri", "sat", "sun"),
    "day": tuple(map(str, range(1, 32))),
    "hour": tuple(map(str, range(24))),
}
# In days. Over a shorter span than this, a part only tells earlier rows from later ones.
_LEAST_SPANS: dict[Part, int] = {"month": 366, "weekday": 14, "day": 90, "hour": 2}
_THURSDAY = 3


def worth_having(span: float, has_times: bool) -> list[Part]:
    return [part for part, least in _LEAST_SPANS.items() if span >= least and (has_times or part != "hour")]


def numbers(part: Part, days: np.ndarray) -> np.ndarray:
    """Their indices in `NAMES`, from days since 1970. NaN stays NaN."""
    moments = np.rint(np.nan_to_num(days) * 86_400).astype("datetime64[s]")
    dates, months = moments.astype("datetime64[D]"), moments.astype("datetime64[M]")
    match part:
        case "month":
            found = months.astype(int) % 12
        case "weekday":
            found = (dates.astype(int) + _THURSDAY) % 7
        case "day":
            found = (dates - months).astype(int)
        case "hour":
            found = (moments - dates).astype(int) // 3600
    return np.where(np.isnan(days), np.nan, found).astype(np.float32)
