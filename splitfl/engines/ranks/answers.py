"""The ranks' answers to an order. Their tensors go to rank 0 alone, which is the only one to use them."""

import numpy as np

from splitfl.core.tensors import TensorType, layout_of
from splitfl.engines.group import Group
from splitfl.engines.messages import Message, collect

# A whole number of words, and of values of any type.
_ALIGNMENT = 8


def gather(group: Group, own: Message) -> list[Message]:
    """At rank 0, each rank's message. Its own tensors are not copied. At any other rank, nothing."""
    sent = {} if group.rank == 0 else own.tensors
    headers = [one.fields for one in collect(group, Message({"fields": own.fields, "layout": layout_of(sent)}, {}))]
    layouts = [{name: TensorType(*kind) for name, kind in header["layout"].items()} for header in headers]
    answers = [own, *(Message(header["fields"], {}) for header in headers[1:])]
    for name in dict.fromkeys(name for layout in layouts for name in layout):
        longest = max(layout[name].size for layout in layouts if name in layout)
        rows = group.gather(_words(sent.get(name), longest))
        for rank, row in enumerate(rows):
            if kind := layouts[rank].get(name):
                answers[rank].tensors[name] = row.view(np.uint8)[: kind.size].view(kind.dtype).reshape(kind.shape)
    return answers if group.rank == 0 else []


def _words(array: np.ndarray | None, size: int) -> np.ndarray:
    """At least `size` bytes, and never none, since not every backend can gather an empty vector."""
    data = np.zeros(size + _ALIGNMENT - size % _ALIGNMENT, np.uint8)
    if array is not None:
        data[: array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return data.view(np.int32)
