"""A party's dynamic loss scale."""

from splitfl.job.schema import LossScale, PartyConfig

_LARGEST = 2.0**127


class LossScaleCell:
    """On under fp16, or where the site file asks for it. When off, the scale is always 1."""

    def __init__(self, local: PartyConfig, scale: float | None = None, good_steps: int = 0) -> None:
        self._rule = local.loss_scale or (LossScale() if local.precision == "fp16" else None)
        self.scale = ((self._rule.dynamic and scale) or self._rule.initial) if self._rule else 1.0
        self.good_steps = good_steps

    @property
    def stored_scale(self) -> float | None:
        return self.scale if self._rule else None

    @property
    def is_fixed(self) -> bool:
        """No overflow will lower it."""
        return not (self._rule and self._rule.dynamic and self.scale > 1)

    def update(self, applied: bool, overflowed_here: bool) -> None:
        """A step that was skipped for another party's overflow says nothing of this scale."""
        if self._rule is None or not self._rule.dynamic:
            return
        if overflowed_here:
            self.scale, self.good_steps = max(1.0, self.scale / self._rule.factor), 0
        elif applied:
            self.good_steps += 1
            if self.good_steps >= self._rule.window:
                self.scale, self.good_steps = min(_LARGEST, self.scale * self._rule.factor), 0
