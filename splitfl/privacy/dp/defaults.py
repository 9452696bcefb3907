"""What suits DP-SGD where keys are unset: few steps on large batches, whose sums stand out of the noise."""

import math

# For data that is not seen.
USUAL_BATCH_SIZE = 128
_BATCHES_AN_EPOCH, _SMALLEST_BATCH, _LARGEST_BATCH = 25, 32, 1024
_STEPS, _MIN_EPOCHS, _MAX_EPOCHS = 150, 3, 10


def batch_size(records: int) -> int:
    return min(records, _LARGEST_BATCH, max(_SMALLEST_BATCH, records // _BATCHES_AN_EPOCH))


def steps(records: int, size: int) -> int:
    epoch = math.ceil(records / size)
    return min(max(_MIN_EPOCHS * epoch, _STEPS), _MAX_EPOCHS * epoch)


def learning_rate(has_adapters: bool) -> float:
    return 3e-3 if has_adapters else 5e-4
