"""Builds one stage, and watches or disturbs those of a simulated run."""

from collections import Counter

import numpy as np

from splitfl.core.tensors import WEIGHTS, Lazy
from splitfl.engines.stage import build_stage
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.tasks.registry import load_task


def task_of(settings, role):
    return load_task(resolve(build(settings), role), None)


def stage_of(settings, role="backbone"):
    task = task_of(settings, role)
    stage = build_stage(task.spec)
    stage.load(task.first_weights(), Lazy.of({}))
    return stage


class Probe:
    """Stands in for `build_stage`. `overflows` maps a step to the role, and the pass, that overflows in it."""

    def __init__(self, monkeypatch, overflows=None):
        self.overflows = overflows or {}
        self.fired = []
        self.calls = Counter()
        self.most_in_flight = Counter()
        monkeypatch.setattr("splitfl.launch.ranks.build_stage", lambda spec: _Watch(self, spec).stage)


class _Watch:
    """Replaces some methods of a real stage, which so keeps its optional interfaces."""

    def __init__(self, probe, spec):
        self._probe, self._role, self._step = probe, spec.party.name, 0
        self.stage = stage = build_stage(spec)
        self._forward, self._backward = stage.forward, stage.backward
        stage.forward, stage.backward = self.forward, self.backward
        if getattr(stage, "streams", False):
            forward, backward = stage.start_forward, stage.start_backward
            stage.start_forward = lambda micro, inputs, coding: forward(micro, self._inputs(micro, inputs), coding)
            stage.start_backward = lambda index, found, coding: backward(
                index, self._counted("backward", found), coding
            )

    def forward(self, micro, inputs):
        return self._forward(micro, self._inputs(micro, inputs))

    def _inputs(self, micro, inputs):
        self._step = micro.step if micro.training else None
        # The head's backward starts from the weights that its forward is given.
        weights = self._disturbed("backward", {WEIGHTS: inputs[WEIGHTS]}) if WEIGHTS in inputs else {}
        return self._counted("forward", inputs) | weights

    def backward(self, index, gradients):
        return self._backward(index, self._counted("backward", gradients))

    def _counted(self, phase, tensors):
        if self._step is not None:
            calls, most = self._probe.calls, self._probe.most_in_flight
            calls[self._role, phase] += 1
            most[self._role] = max(most[self._role], calls[self._role, "forward"] - calls[self._role, "backward"])
        return self._disturbed(phase, tensors)

    def _disturbed(self, phase, tensors):
        if not tensors or self._probe.overflows.get(self._step) != (self._role, phase):
            return tensors
        self._probe.fired.append(self._step)
        return {name: np.full(a.shape, np.inf, a.dtype) if a.dtype.kind == "f" else a for name, a in tensors.items()}
