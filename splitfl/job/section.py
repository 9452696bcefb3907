"""What the schema is made of: sections, the traits of their keys, and the usual types of values."""

from enum import Enum, auto
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def short_for(key: str) -> BeforeValidator:
    """A section may be given as the value of its main key."""
    return BeforeValidator(lambda value: value if isinstance(value, dict | BaseModel | None) else {key: value})


class Trait(Enum):
    """What a key says of itself, in its annotation. `splitfl.job.keys` looks these up."""

    # Other sites are told only the keys that are marked so, in sections that are marked too. All others are private.
    SHARED = auto()
    # It may change between two starts of one run.
    ADJUSTABLE = auto()
    # It settles which processes the job has.
    TOPOLOGY = auto()
    # It settles the model that a checkpoint holds, so inference cannot change it.
    MODEL = auto()
    # It comes with the data, so a backbone may never learn it.
    FROM_DATA = auto()
    # It says where a job runs, or with whom. A run never keeps it from an earlier start.
    WIRING = auto()
    # When it is unset, the scheduler's folder has the last word on its value, and not a party's.
    SCHEDULER = auto()
    # Its default is None, but a run keeps what was fitted. Other such keys are read from the model at every start.
    KEPT = auto()
    # When it is unset, it is fitted to the data. Every party needs the batch's shape; only the scheduler the schedule.
    SHAPE = auto()
    SCHEDULE = auto()
    # It holds keys of the user's choosing, and counts as one value.
    OPEN = auto()


T = TypeVar("T")
Shared = Annotated[T, Trait.SHARED]
Adjustable = Annotated[T, Trait.SHARED, Trait.ADJUSTABLE]
AnyCase = BeforeValidator(lower)
Whole = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_number)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
Paths = Annotated[list[str], Field(min_length=1), BeforeValidator(listed)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    def shared(self) -> dict[str, Any]:
        """What other sites may be told of it, as JSON values."""
        names = [name for name, field in type(self).model_fields.items() if Trait.SHARED in field.metadata]
        values = {name: getattr(self, name) for name in names}
        sections = {name: value.shared() for name, value in values.items() if isinstance(value, Section)}
        return self.model_dump(mode="json", include=set(names)) | sections
