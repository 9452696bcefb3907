"""What a model's labels mean. The head keeps this with its checkpoints, to turn scores into predictions."""

from collections.abc import Mapping
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from splitfl.core.errors import InputError

T = TypeVar("T", bound="Fitted")


class Fitted(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """What a party has worked out from its training rows. Its class's name is its key in the data state."""

    def stored(self) -> dict[str, str]:
        return {type(self).__name__.lower(): self.model_dump_json()}

    @classmethod
    def kept_in(cls: type[T], data_state: Mapping[str, str] | None) -> T | None:
        name = cls.__name__.lower()
        text = (data_state or {}).get(name)
        try:
            return None if text is None else cls.model_validate_json(text)
        except ValidationError:
            raise InputError(f"the {name} that this run's checkpoint keeps is damaged; restore it") from None


class Labels(Fitted, frozen=True):
    is_regression: bool = False
    # In the order of their numbers. Without names, a class goes by its number.
    classes: tuple[str, ...] = ()
    # A model that is trained on (label - mean) / deviation gives its scores in those units.
    mean: float = 0.0
    deviation: float = 1.0
    # They have more than two values, so a model that gives one score is a regression too.
    are_many: bool = False
    # Of a table without ids: its columns, by which the header of a file without labels is found.
    header: tuple[str, ...] = ()
    # The type and shape of one row of each array that the head takes.
    layout: dict[str, tuple[str, tuple[int, ...]]] = {"labels": ("int64", ())}

    def regress(self, scores_a_row: int) -> bool:
        return self.is_regression or (self.are_many and scores_a_row == 1)
