"""The TensorFlow engine, for Keras layers of the user's own and for the tabular family."""

import functools
import importlib.util
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from splitfl.core.errors import InputError
from splitfl.engines.stage import Contents, CustomStageSpec, Stage, StageSpec
from splitfl.job.schema import PartyConfig
from splitfl.job.topology import Party

# Keras has one seed and one type policy for a process, so one module is built or called at a time.
LOCK = threading.Lock()


def build(spec: StageSpec) -> Stage:
    if not isinstance(spec, CustomStageSpec):
        raise InputError(
            f"parties.{spec.party.name}.engine: tensorflow runs tabular models and your own; use mindspore or torch"
        )
    from splitfl.engines.tensorflow.stage import TensorFlowStage

    return TensorFlowStage(spec)


def build_module(party: Party, local: PartyConfig, factory: Callable[[], Any], seed: int) -> Contents:
    with LOCK:
        _start(local, f"parties.{party.name}")
        from splitfl.engines.tensorflow import layers

        return layers.build(party, local, factory, seed)


def _start(local: PartyConfig, key: str) -> None:
    if not importlib.util.find_spec("tensorflow"):
        raise InputError(
            f"{key}.engine: the tensorflow engine is not installed; run: pip install 'splitfl[tensorflow]'"
        )
    tf = _tensorflow()
    if local.device == "ascend" or (local.device == "gpu" and not tf.config.list_physical_devices("GPU")):
        raise InputError(f"{key}.device: this TensorFlow installation cannot use '{local.device}'")
    if local.device == "gpu" and local.deterministic is not False:  # So that a replayed step gives the same bits.
        tf.config.experimental.enable_op_determinism()
    with suppress(RuntimeError):  # A process keeps the number of threads of its first stage.
        tf.config.threading.set_intra_op_parallelism_threads(local.threads or 0)


@functools.cache
def _tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # oneDNN's kernels announce themselves, and may add in another order from one run to the next.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    import tensorflow

    return tensorflow
