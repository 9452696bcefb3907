"""What `splitfl explain` tells: each column's importance, and a scorecard's points."""

import math
from typing import Any

from splitfl.data.labels import Labels
from splitfl.data.tabular.scorecard import Points

# As is usual, this many points double the odds.
POINTS_TO_DOUBLE = 20
_MAX_BINS_SHOWN = 40


def scorecard(kept: Points, labels: Labels, positive: str | None) -> dict[str, Any]:
    """With two classes, more points make the `positive` one likelier. Otherwise they are in the label's unit."""
    scale, offset = labels.deviation, labels.mean
    if positive is not None:
        scale = POINTS_TO_DOUBLE / math.log(2) * (1 if positive == labels.classes[1] else -1)
    columns = {
        column.name: {name: scale * own + 0.0 for name, own in zip(column.bins, column.points, strict=False)}
        for column in kept.columns
    }
    return {"base": scale * kept.intercept + offset, "columns": columns, "hidden": list(kept.hidden)}


def describe(found: dict[str, Any]) -> str:
    parts = [_importance(found)] if found["importance"] else []
    if "points" in found:
        parts.append(_points(found["points"], found["positive"]))
    return "\n\n".join(parts)


def _importance(found: dict[str, Any]) -> str:
    lines = [f"Importance: the mean size of each column's effect on {found['effect_on']}, over held-out rows."]
    return "\n".join([*lines, *(f"  {size:9.4g}  {name}" for name, size in found["importance"].items())])


def _points(card: dict[str, Any], positive: str | None) -> str:
    form = "+9.4g" if positive is None else "+9.1f"
    if positive is None:
        lines = ["Points: a row's prediction is the base plus the points of its bins."]
    else:
        lines = [
            "Points: a row has the base plus the points of its bins.",
            f"The odds of {positive} are even at 0, and double with every {POINTS_TO_DOUBLE} points.",
        ]
    lines.append(f"  {card['base']:{form}}  base")
    for column, bins in card["columns"].items():
        shown = bins if len(bins) <= _MAX_BINS_SHOWN else dict(sorted(bins.items(), key=lambda pair: -abs(pair[1])))
        lines += [column, *(f"  {points:{form}}  {name}" for name, points in list(shown.items())[:_MAX_BINS_SHOWN])]
        if len(bins) > _MAX_BINS_SHOWN:
            lines.append(f"  and {len(bins) - _MAX_BINS_SHOWN:,} bins with fewer points, which --json lists")
    lines += [f"{partner} adds points for columns that it does not show." for partner in card["hidden"]]
    return "\n".join(lines)
