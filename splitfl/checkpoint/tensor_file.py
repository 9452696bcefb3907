"""safetensors files of NumPy arrays."""

import errno
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from splitfl.tensors import Tensors


def write_tensors(path: Path, tensors: Tensors) -> None:
    """Fails as any other write does, with `OSError`."""
    try:
        save_file({name: np.require(array, requirements="C") for name, array in tensors.items()}, path)
    except SafetensorError as error:
        raise OSError(errno.EIO, str(error)) from None
