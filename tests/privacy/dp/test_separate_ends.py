"""A custom model whose head has no inputs cannot hold records out by their content."""

import numpy as np
import pytest

from splitfl.core.errors import InputError
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.tasks.registry import open_dataset
from tests.support.own import arrays


def test_a_held_out_share_is_refused_there(tmp_path):
    rows = arrays(40)
    np.savez(tmp_path / "labels.npz", ids=rows["ids"], labels=rows["labels"])
    job = {"model.family": "tests.support.own:on_torch", "data.train": str(tmp_path / "labels.npz"), "privacy.dp": 8}
    with pytest.raises(InputError, match=r"give data\.eval in place of data\.eval_fraction"):
        open_dataset(resolve(build(job | {"data.eval_fraction": 0.2}), "head"), tmp_path, None)
