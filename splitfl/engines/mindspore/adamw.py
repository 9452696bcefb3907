"""AdamW with FP32 moments, on MindSpore's fused kernel."""

import math

from mindspore import Tensor, ops

from splitfl.config.schema import Optimizer
from splitfl.engines.stage import Update

_kernel = ops.AdamWeightDecay()


class AdamW:
    def __init__(self, settings: Optimizer) -> None:
        self._settings = settings
        # "m.NAME" and "v.NAME", from the first update on.
        self.state: dict[str, Tensor] = {}

    def update(self, name: str, weight: Tensor, gradient: Tensor, decay: bool, update: Update) -> None:
        settings = self._settings
        beta1, beta2 = settings.betas
        # The kernel has no bias correction, so it is folded into the rate, epsilon and decay.
        first = 1 - beta1**update.number if settings.bias_correction else 1.0
        second = math.sqrt(1 - beta2**update.number) if settings.bias_correction else 1.0
        for moment in (f"m.{name}", f"v.{name}"):
            if moment not in self.state:
                self.state[moment] = ops.zeros(weight.shape, weight.dtype)
        _kernel(
            weight,
            self.state[f"m.{name}"],
            self.state[f"v.{name}"],
            update.lr * second / first,
            beta1,
            beta2,
            settings.eps * second,
            settings.weight_decay * first / second if decay else 0.0,
            gradient,
        )
