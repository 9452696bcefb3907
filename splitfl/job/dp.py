"""The keys of `privacy.dp`."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from splitfl.job.section import Amount, Section, Shared, Trait


def _range(bounds: tuple[float, float]) -> tuple[float, float]:
    if not -1e30 <= bounds[0] < bounds[1] <= 1e30:
        raise ValueError("should be a lowest number and a higher one, such as [18, 90]")
    return bounds


def _name(value: Any) -> Any:
    """YAML reads `true` as a switch, and a category may have that name."""
    return str(value).lower() if isinstance(value, bool) else value


Range = Annotated[tuple[float, float], AfterValidator(_range)]
Names = Annotated[list[Annotated[str, BeforeValidator(_name)]], Field(min_length=2, max_length=1000)]


class Dp(Section):
    epsilon: Shared[Annotated[Amount, Field(ge=0.05, le=100)]]
    # Unset, it follows from the number of records.
    delta: Shared[Annotated[Amount, Field(ge=1e-12, le=0.01)] | None] = None
    clip: Shared[Annotated[Amount, Field(ge=1e-6, le=1e6)]] = 1.0
    # By column of a table: what is known of it without looking at the rows.
    ranges: Annotated[dict[str, Range] | None, Trait.OPEN] = None
    categories: Annotated[dict[str, Names] | None, Trait.OPEN] = None
