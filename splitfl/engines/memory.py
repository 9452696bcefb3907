"""Recognises that a device has run out of memory, without importing any framework."""

# PyTorch's and TensorFlow's.
_TYPES = ("OutOfMemoryError", "ResourceExhaustedError")
# CUDA's own, where the memory is not for a tensor.
_ALLOCATION_FAILED = 2


def is_out_of_memory(error: BaseException | None) -> bool:
    """Or whether it arose from that, as when the recording of a CUDA graph cannot be finished."""
    while error:
        name = type(error).__name__
        if name in _TYPES or (name == "AcceleratorError" and getattr(error, "error_code", 0) == _ALLOCATION_FAILED):
            return True
        error = None if error.__suppress_context__ and not error.__cause__ else error.__context__
    return False
