"""A stored run whose pictures or boxes are corrected is told so, although no digest shows it."""

import pytest

from splitfl.runs.checkpoints import migrations
from tests.support.labelled import SAMPLES, dataset_for
from tests.support.releases import RELEASE_2


@pytest.mark.parametrize(
    ("path", "corrected"),
    [(SAMPLES / "resized-coco", ["data.train"]), (RELEASE_2 / "detection" / "train" / "annotations.json", [])],
)
def test_only_resized_boxes_count_as_a_correction(tmp_path, path, corrected):
    dataset = dataset_for("detection", path, tmp_path, state={"data.eval": "none"})
    today = dataset.data_state()
    stored = {"data.train": today["data.train"]}
    assert list(migrations.corrections(stored, today, dataset.readings(), dataset.job.config, tmp_path)) == corrected
