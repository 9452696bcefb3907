"""One AdamW update, reduced to the form that every kernel takes."""

import math
from typing import NamedTuple

from splitfl.config.schema import Optimizer
from splitfl.engines.stage import Update
from splitfl.models.spec import Parameter


class AdamStep(NamedTuple):
    """With g = factor * gradient, and m and v its running moments: w -= lr * (m / (sqrt(v) + eps) + decay * w)."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    decay: float
    factor: float

    @classmethod
    def of(cls, settings: Optimizer, update: Update, parameter: Parameter) -> "AdamStep":
        """Bias correction is folded into the rate, epsilon and decay."""
        beta1, beta2 = settings.betas
        first = 1 - beta1**update.number if settings.bias_correction else 1.0
        second = math.sqrt(1 - beta2**update.number) if settings.bias_correction else 1.0
        decay = settings.weight_decay * first / second if parameter.decay else 0.0
        factor = update.factors[parameter.group]
        return cls(update.lr * second / first, beta1, beta2, settings.eps * second, decay, factor)
