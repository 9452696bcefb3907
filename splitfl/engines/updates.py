"""One update of a weight, reduced to the form that every kernel takes."""

import math
from typing import NamedTuple

from splitfl.engines.stage import Update
from splitfl.job.schema import Optimizer
from splitfl.models.spec import Parameter


class AdamStep(NamedTuple):
    """With g = factor * gradient, and m and v its running moments: w -= lr * (m / (sqrt(v) + eps) + decay * w)."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    decay: float
    factor: float


class SgdStep(NamedTuple):
    """With g = factor * gradient + decay * w: m = momentum * m + g, and w -= lr * m, or Nesterov's g + momentum * m."""

    lr: float
    momentum: float
    nesterov: bool
    decay: float
    factor: float


def average_decay(settings: Optimizer, update: Update) -> float:
    """With bias correction, the weights after each update so far have shares that add up to 1."""
    if not settings.ema_bias_correction:
        return settings.ema_decay
    return 1 - (1 - settings.ema_decay) / (1 - settings.ema_decay**update.number)


def step_of(settings: Optimizer, update: Update, parameter: Parameter) -> AdamStep | SgdStep:
    lr, factor = update.lr * parameter.lr_factor, update.factors[parameter.group]
    decay = settings.decay if parameter.decay else 0.0
    if settings.type != "adamw":
        return SgdStep(lr, settings.momentum, settings.nesterov, decay, factor)
    # Bias correction is folded into the rate, epsilon and decay.
    beta1, beta2 = settings.betas
    first = 1 - beta1**update.number if settings.bias_correction else 1.0
    second = math.sqrt(1 - beta2**update.number) if settings.bias_correction else 1.0
    return AdamStep(lr * second / first, beta1, beta2, settings.eps * second, decay * first / second, factor)
