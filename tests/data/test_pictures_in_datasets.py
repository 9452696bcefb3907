"""Which pictures a folder gives, with which classes and boxes."""

import hashlib
import json
import shutil
import zlib

import numpy as np
import pytest
from PIL import Image

from splitfl.core.errors import InputError
from splitfl.data.examples import Examples
from splitfl.data.vision.images import upright
from splitfl.job.load import build
from splitfl.job.resolved import Mode, resolve
from splitfl.tasks.detection import Detections
from splitfl.tasks.registry import open_dataset
from tests.data.test_pictures import FIELD, exif_with
from tests.support.releases import RELEASE_2

# Any data state without today's marks is that of an earlier release.
EARLIER = {"data.eval_fraction": "0"}
SPLIT = ["train/cat/1.png", "train/dog/2.png", "test/cat/3.png", "test/dog/4.png"]


def write(folder, names):
    """Each picture is another."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 6), zlib.crc32(name.encode()) % 2**24).save(folder / name)
    return folder


def opened(task, train, state=None, mode=None, party="head", **data):
    settings = {f"data.{key}": value for key, value in data.items()} | {"data.train": str(train)}
    settings |= {"train.batch_size": 1, "train.micro_batches": 1}
    if task == "custom":
        dataset = Examples(resolve(build(settings), party, mode), train, state)
        dataset.keep()
        return dataset
    settings |= {"model.pretrained": str(RELEASE_2 / task / "model")}
    return open_dataset(resolve(build(settings), party, mode), train, state)


def labelled(dataset, key):
    """Each file's class, by its stem."""
    if isinstance(dataset, Examples):
        rows = dataset.kept[key]
        numbers = dataset.encode(key, np.arange(len(rows)), None).arrays["labels"]
        names = [dataset.written_ids(key)[row].partition(".")[0] for row in rows]
        return dict(zip(names, [dataset.labels.classes[number] for number in numbers], strict=True))
    return {one.content.path.stem: one.labels[0] for one in dataset.examples_of[key]}


@pytest.fixture(params=["image-classification", "custom"])
def task(request):
    return request.param


@pytest.mark.parametrize(
    ("train", "held_out"),
    [("train", "test"), ("Train", "VAL"), ("Training", "valid"), ("set/train", "set/validation"),
     ("seg_train/seg_train", "seg_test/seg_test")],
)  # fmt: skip
def test_a_folder_of_splits_gives_each_key_its_own(task, tmp_path, train, held_out):
    write(tmp_path, [name.replace("train", train).replace("test", held_out) for name in SPLIT])
    write(tmp_path, ["__MACOSX/train/cat/._1.png"])
    dataset = opened(task, tmp_path, eval=str(tmp_path))
    assert labelled(dataset, "data.train") == {"1": "cat", "2": "dog"}
    assert labelled(dataset, "data.eval") == {"3": "cat", "4": "dog"}


def test_the_other_splits_are_named_as_unread(task, tmp_path):
    write(tmp_path, [*SPLIT, "val/cat/5.png", "samples/6.png"])
    others = ", ".join(str(tmp_path / name) for name in ("samples", "test", "val"))
    assert opened(task, tmp_path).warnings == [f"data.train: not read: {others}"]


@pytest.mark.parametrize(
    "classes",
    [["bus", "car", "train"], ["car", "train"], ["invalid", "valid"], ["bus", "test", "train"],
     ["bus/red", "car/old", "train/steam"], ["freight_train", "test_tube"]],
)  # fmt: skip
def test_a_class_may_have_the_name_of_a_split(task, tmp_path, classes):
    write(tmp_path, [f"{name}/{number}.png" for number, name in enumerate(classes)])
    assert sorted(labelled(opened(task, tmp_path), "data.train").values()) == [one.split("/")[0] for one in classes]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (SPLIT[:2], "has no held-out split, only train"),
        (SPLIT[2:], "has no training split, only test"),
        ([*SPLIT[:2], "holdout/cat/3.png"], "could be splits or classes"),
        (["train/1.png", "test/2.png"], "no label"),
    ],
)
def test_splits_that_leave_a_doubt_are_refused(task, tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        opened(task, write(tmp_path, names), eval=str(tmp_path))


def test_every_image_is_read_or_named(task, tmp_path):
    folder = write(tmp_path / "data", ["cat/1.TIF", "cat/2.gif", ".ipynb_checkpoints/3.png", "cat/.4.png"])
    (folder / "dog").symlink_to(write(tmp_path / "dogs", ["5.jfif"]))
    (folder / "cat" / "loop").symlink_to(folder)
    (folder / "cat" / "6.heic").touch()
    dataset = opened(task, folder)
    assert labelled(dataset, "data.train") == {"1": "cat", "2": "cat", "5": "dog"}
    assert all(name in dataset.warnings[0] for name in ("3.png", ".4.png", "6.heic"))


def test_each_split_may_have_its_table(tmp_path):
    write(tmp_path, ["train/1.png", "train/in/2.png", "train/9.png", "test/3.png"])
    (tmp_path / "train" / "metadata.csv").write_text("file_name,label\n1.png,cat\nin\\2.png,dog\n")
    (tmp_path / "test" / "metadata.csv").write_text("file_name,label\n3.png,dog\n")
    dataset = opened("image-classification", tmp_path, eval=str(tmp_path))
    assert labelled(dataset, "data.train") == {"1": "cat", "2": "dog"}
    assert labelled(dataset, "data.eval") == {"3": "dog"}
    assert any("9.png" in warning for warning in dataset.warnings)


def test_predict_reads_every_split(task, tmp_path):
    dataset = opened(task, write(tmp_path, SPLIT), mode=Mode.PREDICT, eval=str(tmp_path))
    assert sorted(dataset.examples()[1]) == sorted(SPLIT)


def test_a_copy_of_a_held_out_picture_is_not_trained_on(task, tmp_path):
    write(tmp_path, SPLIT)
    shutil.copy(tmp_path / SPLIT[2], tmp_path / "train" / "cat" / "copy.png")
    assert labelled(opened(task, tmp_path, eval=str(tmp_path)), "data.train") == {"1": "cat", "2": "dog"}


def test_copies_are_held_out_together(task, tmp_path):
    names = [f"{kind}/{kind}{number}.png" for kind in ("cat", "dog") for number in range(6)]
    for name in names:
        shutil.copy(write(tmp_path, [name]) / name, tmp_path / name.replace(".", "-copy."))
    dataset = opened(task, tmp_path, eval_fraction=0.25)
    trained, held = ({name.removesuffix("-copy") for name in labelled(dataset, key)} for key in dataset.kept)
    assert sorted([len(trained), len(held)]) == [3, 9]


def test_an_earlier_run_keeps_its_classes_and_its_files(task, tmp_path):
    dataset = opened(task, write(tmp_path, [*SPLIT, "train/cat/5.tif"]), EARLIER)
    assert labelled(dataset, "data.train") == {"1": "train", "2": "train", "3": "test", "4": "test"}
    assert "5.tif" in dataset.warnings[0]


def test_the_preview_gives_a_pictures_size_and_mode(task, tmp_path):
    write(tmp_path, ["dog/b.png"])
    (tmp_path / "cat").mkdir()
    shutil.copy(FIELD / "sixteen-bit.png", tmp_path / "cat" / "a.png")
    assert "a.png (32 x 32, I;16)" in opened(task, tmp_path).describe(1)["data.train"]["examples"][0]


def test_a_portrait_among_landscapes_is_not_cropped_unasked(tmp_path):
    Image.new("RGB", (6, 8)).save(write(tmp_path, ["cat/1.png", "dog/2.png"]) / "dog" / "3.png")
    with pytest.raises(InputError, match=r"3\.png and 1\.png differ in size"):
        opened("custom", tmp_path, party="embedding")


def coco(folder, boxes, stated=(100, 60), stored=(100, 60), orientation=1, **more):
    """One picture. Its stored pixels are white from (10, 20) to (40, 50), and black elsewhere."""
    folder.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", stored)
    image.paste("white", (10, 20, 40, 50))
    image.save(folder / "0.png", exif=exif_with(orientation))
    file = {"images": [{"id": 0, "file_name": "0.png", "width": stated[0], "height": stated[1]}]}
    file["annotations"] = [{"image_id": 0, "category_id": 1, "bbox": box} | more for box in boxes]
    file["categories"] = [{"id": 1, "name": "red"}]
    (folder / "_annotations.coco.json").write_text(json.dumps(file))
    return folder


def boxes_of(dataset):
    return dataset.examples_of["data.train"][0].content.boxes.tolist()


def test_the_boxes_of_the_resized_sample_follow_its_pictures():
    targets = opened("detection", FIELD / "resized-coco").targets("data.train", [0, 1], None)
    assert targets["labels"].tolist() == [[0], [0]]
    assert targets["boxes"][:, 0] == pytest.approx(np.array([[0.3, 1 / 3, 0.2, 1 / 3], [0.7, 2 / 3, 0.2, 1 / 3]]))


@pytest.mark.parametrize(
    ("stated", "box"),
    [((60, 100), [10, 70, 30, 20]), ((100, 60), [10, 70, 30, 20]), ((200, 120), [20, 140, 60, 40]),
     ((120, 200), [20, 140, 60, 40]), ((None, 0), [10, 70, 30, 20])],
)  # fmt: skip
def test_boxes_drawn_on_the_upright_picture_stay_whichever_size_is_listed(tmp_path, stated, box):
    assert boxes_of(opened("detection", coco(tmp_path, [box], stated, orientation=6))) == [[10, 70, 40, 90]]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_that_fit_only_the_stored_pixels_are_turned_with_them(tmp_path, orientation):
    dataset = opened("detection", coco(tmp_path, [[10, 20, 30, 30], [80, 5, 15, 10]], orientation=orientation))
    assert tuple(boxes_of(dataset)[0]) == upright(tmp_path / "0.png").getbbox()


@pytest.mark.parametrize(
    ("boxes", "more", "message"),
    [
        ([[0.25, 0.58, 0.3, 0.5]], {}, "between 0 and 1"),
        ([[10, 5, 40, 20], [60, 20, 95, 50]], {}, "two corners"),
        ([[10, 5, 40, 20]], {"area": 450}, "two corners"),
        ([[300, 200, 40, 40], [90, 50, 40, 40]], {}, "2 of its 2 boxes lie mostly outside"),
        ([[10, 20, 30, 30]], {"stated": (60, 100)}, r"0\.png is 100 x 60, but is listed as 60 x 100"),
    ],
)
def test_boxes_in_another_convention_are_refused_unless_the_run_began_earlier(tmp_path, boxes, more, message):
    with pytest.raises(InputError, match=rf"coco\.json: .*{message}"):
        opened("detection", coco(tmp_path, boxes, **more))
    assert opened("detection", tmp_path, EARLIER).rows("data.train") == 1


def test_dropped_boxes_are_counted_and_shown(tmp_path):
    dataset = opened("detection", coco(tmp_path, [[10, 20, 30, 30], [5, 5, 0, 9], [150, 20, 9, 9]]))
    assert [warning.partition(": ")[2] for warning in dataset.warnings] == [
        "1 boxes have no area, and are dropped",
        "1 boxes lie outside their pictures, and are dropped",
    ]
    assert dataset.show("data.train", range(1))[0].splitlines()[1:] == [
        "-> red from (10, 20) to (40, 50)",
        "-> red from (150, 20) to (159, 29), which is dropped",
    ]


def test_the_map_and_the_predictions_are_of_the_picture_on_disk(tmp_path):
    path = coco(tmp_path, [[120, 10, 70, 100], [20, 40, 60, 60], [300, 0, 9, 9]], (200, 120)) / "_annotations.coco.json"
    file = json.loads(path.read_text())
    file["annotations"][0]["iscrowd"] = 1
    path.write_text(json.dumps(file))
    dataset = opened("detection", tmp_path, mode=Mode.EVALUATE, eval=str(tmp_path))
    metrics, targets = Detections(dataset), dataset.evaluation_batch(0, 1).targets(range(1), 1)
    # The likelier one lies in the crowd, and so is not held against the model.
    outputs = {"scores": np.array([[[9.0, 0, 0, 0], [5, 0, 0, 0]]])}
    outputs["boxes"] = np.array([[[0.75, 0.5, 0.1, 0.2], [0.25, 35 / 60, 0.3, 0.5]]])
    metrics.observe(outputs, targets)
    assert metrics.figures() == {"map": pytest.approx(1)}
    assert json.loads(metrics.predictions(outputs, targets)["prediction"][0])[1]["box"] == [10, 20, 40, 50]


def test_each_split_may_have_its_annotations(tmp_path):
    for name, width in (("train", 100), ("valid", 101), ("test", 102)):
        coco(tmp_path / name, [[10, 20, 30, 30]], (width, 60), (width, 60))
    (tmp_path / "README.roboflow.txt").touch()
    dataset = opened("detection", tmp_path, eval=str(tmp_path))
    folders = {key: examples[0].content.path.parent.name for key, examples in dataset.examples_of.items()}
    assert folders == {"data.train": "train", "data.eval": "valid"}


def test_an_earlier_run_on_resized_pictures_keeps_its_digest_and_gets_the_right_boxes(tmp_path):
    dataset = opened("detection", coco(tmp_path, [[20, 40, 60, 60]], (200, 120)), EARLIER)
    hashed = repr((("0.png", (tmp_path / "0.png").stat().st_size, [[20.0, 40.0, 80.0, 100.0]]), ["red"]))
    assert dataset.data_state()["data.train"] == hashlib.sha256(hashed.encode()).hexdigest()
    assert boxes_of(dataset) == [[10, 20, 40, 50]]
