"""A row for each document, for a model that cannot keep apart the documents that are packed into one row."""

import numpy as np
import torch
from torch import Tensor

from splitfl.engines.torch.device import to_device


class Unpacking:
    def __init__(self, starts: Tensor, device: torch.device) -> None:
        self._shape, flags = starts.shape, starts.numpy().astype(bool)
        flags[:, 0] = True
        firsts = np.flatnonzero(flags)
        lengths = np.diff(firsts, append=flags.size)
        # Each document's row, and the column at which it starts.
        self.origins = [divmod(int(first), flags.shape[1]) for first in firsts]
        columns = np.arange(lengths.max())
        # A short document repeats its last token, which no earlier one sees.
        self._spread = to_device(firsts[:, None] + np.minimum(columns, lengths[:, None] - 1), device)
        self._packed = to_device(np.flatnonzero(columns < lengths[:, None]), device)
        # Of the rows once they are spread.
        self.starts = torch.zeros(self._spread.shape, dtype=starts.dtype)

    def spread(self, tensor: Tensor) -> Tensor:
        """From (rows, length, ...) to (documents, longest, ...)."""
        return tensor.flatten(0, 1)[self._spread]

    def pack(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(0, 1)[self._packed].unflatten(0, self._shape)
