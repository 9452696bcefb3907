"""A custom model's .npz files: what is held out, what is read, and what may be scored."""

import numpy as np
import pytest

from splitfl.core.errors import InputError
from splitfl.data.examples import Examples
from splitfl.job.load import build
from splitfl.job.resolved import Mode, resolve

X = np.random.default_rng(0).random((40, 6), np.float32)
LABELS = np.arange(40) % 3


def saved(path, **arrays):
    np.savez(path, **arrays)
    return str(path)


def opened(party, tmp_path, state=None, mode=None, more=None, **data):
    settings = {f"data.{key}": value for key, value in data.items()} | {"train.batch_size": 2} | (more or {})
    dataset = Examples(resolve(build(settings), party, mode), tmp_path, state)
    dataset.keep()
    return dataset


def trained_rows(tmp_path, state=None, **data):
    """On which both ends agree."""
    embedding, head = (opened(party, tmp_path, state, **data) for party in ("embedding", "head"))
    assert embedding.kept["data.train"].tolist() == head.kept["data.train"].tolist()
    return head.kept["data.train"].tolist()


def test_copies_of_a_row_are_held_out_together(tmp_path):
    train = saved(tmp_path / "a.npz", x=np.tile(X, (2, 1)), labels=np.arange(80) % 3)
    rows = trained_rows(tmp_path, train=train, eval_fraction=0.25)
    assert len(rows) == 60 and len({row % 40 for row in rows}) == 30


def test_rows_with_different_ids_are_different_rows(tmp_path):
    train = saved(tmp_path / "a.npz", x=np.ones((40, 6)), labels=LABELS, ids=np.arange(40))
    assert len(trained_rows(tmp_path, train=train, eval_fraction=0.25)) == 30


@pytest.mark.parametrize("has_ids", [False, True])
def test_a_row_that_the_held_out_file_repeats_is_not_trained_on(tmp_path, has_ids):
    def write(name, rows, dtype):
        ids = {"ids": rows} if has_ids else {}
        return saved(tmp_path / name, x=X[rows].astype(dtype), labels=LABELS[rows], **ids)

    files = {"train": write("a.npz", np.arange(30), "f4"), "eval": write("b.npz", np.arange(25, 40), "f8")}
    assert trained_rows(tmp_path, **files) == list(range(25))
    assert trained_rows(tmp_path, {"data.eval_fraction": "0"}, **files) == list(range(30))


def apart(tmp_path, name, rows, ids):
    inputs = saved(tmp_path / f"{name}-inputs.npz", x=X[rows], ids=ids)
    return [inputs, saved(tmp_path / f"{name}-labels.npz", labels=LABELS[rows], ids=ids)]


def test_files_that_each_number_their_rows_from_0_hold_different_rows(tmp_path):
    train, held = apart(tmp_path, "a", range(30), range(30)), apart(tmp_path, "b", range(30, 40), range(10))
    assert len(trained_rows(tmp_path, train=train, eval=held)) == 30
    for party, own in (("embedding", 0), ("head", 1)):
        assert opened(party, tmp_path, train=train[own], eval=held[own]).rows("data.train") == 30


def test_repeats_that_only_the_embedding_can_see_are_refused(tmp_path):
    train, held = apart(tmp_path, "a", range(30), range(30)), apart(tmp_path, "b", range(25, 40), range(25, 40))
    assert trained_rows(tmp_path, train=train, eval=held) == list(range(25))
    with pytest.raises(InputError, match="5 rows are also held out, such as '25'"):
        opened("embedding", tmp_path, train=train[0], eval=held[0])


def test_by_columns_a_row_is_its_id_and_a_partners_labels_are_named_as_unused(tmp_path):
    train = saved(tmp_path / "a.npz", x=X[:4], labels=LABELS[:4], ids=list("abcd"))
    held = saved(tmp_path / "b.npz", x=X[4:6], labels=LABELS[:2], ids=list("De"))
    owners = {"bank": {"train": train, "eval": held, "labels": "labels"}, "shop": {"train": train, "eval": held}}
    job = {"federation.by": "columns", "owners": owners, "model.family": "tests.support.own:joined"}
    dataset = opened("shop-embedding", tmp_path, more=job)
    assert dataset.kept["data.train"].tolist() == [0, 1, 2]
    assert f"{train}: this column is not used: labels" in dataset.warnings


def test_a_folder_gives_each_key_the_files_of_its_split(tmp_path):
    apart(tmp_path, "train", range(30), range(30)), apart(tmp_path, "test", range(30, 40), range(30, 40))
    dataset = opened("head", tmp_path, train=str(tmp_path), eval=str(tmp_path))
    assert (dataset.rows("data.train"), dataset.rows("data.eval")) == (30, 10)


def test_the_preview_says_where_each_array_goes(tmp_path):
    train = saved(tmp_path / "a.npz", x=np.eye(2), mask=np.array([4, 5]), labels=np.array([7, 8]), ids=[1, 2])
    shown = opened("head", tmp_path, train=train).describe(2)["data.train"]
    assert shown["columns"] == ["mask: an input", "x: an input", "labels: a label", "ids: the rows' ids"]
    assert shown["examples"][1] == "mask []: [5]\nx [2]: [0. 1.]\nlabels []: [8]"


@pytest.mark.parametrize(
    ("party", "arrays", "labels", "message"),
    [
        ("head", {"x": X, "y": LABELS}, "labels", "its arrays are x, y"),
        ("embedding", {"x": X, "y": LABELS}, "labels", r"its arrays are x, y, and the labels are labels \(data"),
        ("head", {"x": X, "y": LABELS}, ["y", "weights"], "has no array weights"),
        ("embedding", {"x": X, "labels": LABELS, "z_names": list("abc")}, "labels", "z_names should be numbers"),
        ("embedding", {"x": X, "labels": LABELS, "mean": X.mean(0)}, "labels", "mean has 6, x has 40"),
        ("embedding", {"x": X.astype(float) * 1e300, "labels": LABELS}, "labels", "x holds a value that is not fin"),
    ],
)
def test_an_array_that_has_no_place_is_named(tmp_path, party, arrays, labels, message):
    with pytest.raises(InputError, match=message):
        opened(party, tmp_path, train=saved(tmp_path / "a.npz", **arrays), labels=labels)


def scored(tmp_path, trained, **arrays):
    training = opened("embedding", tmp_path, train=saved(tmp_path / "a.npz", x=trained, labels=LABELS))
    state = training.data_state() | training.kept_data_state()
    return opened("embedding", tmp_path, state, Mode.PREDICT, eval=saved(tmp_path / "new.npz", **arrays))


@pytest.mark.parametrize(
    ("trained", "arrays", "message"),
    [
        (X, {"x": X * 255}, "x reaches about"),
        (X, {"x": (X * 255).astype(np.uint8)}, "x reaches about"),
        (X * 255, {"x": X}, "x reaches about"),
        (X * [900, 1, 1, 1, 1, 1], {"x": X * [900, 1, 100, 1, 1, 1]}, r"x\[:, 2\] reaches about"),
        (X, {"x": X > 0.2}, r"x is bool \[6\], but was floating-point"),
        (X, {"x": X.reshape(40, 2, 3)}, r"shape \[2, 3\], but had \[6\]"),
        (X, {"features": X}, "has the inputs features, but the model was trained on x"),
        (X, {"x": X, "y": LABELS}, "has the inputs x, y"),
    ],
)
def test_arrays_unlike_those_of_training_are_not_scored(tmp_path, trained, arrays, message):
    with pytest.raises(InputError, match=rf"new\.npz.*{message}"):
        scored(tmp_path, trained, **arrays)


@pytest.mark.parametrize("rows", [1, 2, 40])
def test_a_single_unusual_row_is_scored(tmp_path, rows):
    new = X[:rows].copy()
    new[0] *= 1000
    dataset = scored(tmp_path, X, x=new)
    assert dataset.rows("data.eval") == rows and len(dataset.warnings) == (rows == 1)


@pytest.mark.parametrize("draw", ["standard_normal", "standard_cauchy", "lognormal", "random"])
@pytest.mark.parametrize("rows", [2, 3, 50])
def test_new_rows_like_those_of_training_are_scored(tmp_path, draw, rows):
    values = getattr(np.random.default_rng(rows), draw)(size=(40 + rows, 100))
    assert scored(tmp_path, values[:40], x=values[40:]).rows("data.eval") == rows
