"""A table's labels mean what their author meant."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from splitfl.core.errors import InputError
from splitfl.job.resolved import Mode
from tests.data.table_support import FIELD_INPUTS, inputs, open_table, state_of, write_csv


def labelled(path, labels):
    rows = range(len(labels))
    return write_csv(path, {"id": [f"{path.stem}{n}" for n in rows], "x": rows, "default": labels})


def test_a_stray_spelling_is_refused_with_its_line():
    with pytest.raises(InputError, match=r"the label 'Y' in .*labels-one-y\.csv, line 2 seems to stand for 'yes'"):
        open_table(FIELD_INPUTS / "labels-one-y.csv", "head")


def test_a_typo_in_a_held_out_file_is_refused_with_its_line(tmp_path):
    train, held_out = labelled(tmp_path / "t.csv", ["yes", "no"]), labelled(tmp_path / "e.csv", ["no", "yes", "yse"])
    with pytest.raises(InputError, match=r"'yse' in .*e\.csv, line 4 seems to stand for 'yes'"):
        open_table(train, "head", eval=held_out)


def test_a_held_out_file_with_other_names_for_the_classes_is_refused(tmp_path):
    train, held_out = labelled(tmp_path / "t.csv", ["bad", "good"]), labelled(tmp_path / "e.csv", [0, 1])
    with pytest.raises(InputError, match=r"2 cells of default, .* none of the classes \(bad, good\)"):
        open_table(train, "head", eval=held_out)


@pytest.mark.parametrize(
    ("labels", "kind", "classes"),
    [
        (["0", "1", "2"] * 4 + ["-1"], None, ("0", "1", "2")),
        (["0.0", "1.0"] * 6 + ["-1.0", ""], None, ("0", "1")),
        (["-1", "1"] * 4, None, ("-1", "1")),
        (["-1", "0", "1"] * 4, None, ("-1", "0", "1")),
        (["0", "1", "2"] * 4 + ["-1"], "category", ("-1", "0", "1", "2")),
        (["yes", "no"] * 4 + ["NA", "\\N", "?"], None, ("no", "yes")),
        (["yes", "no"] * 4 + ["Y"], "category", ("no", "Y", "yes")),
        (["NA", "EU", "APAC"] * 2, None, ("APAC", "EU", "NA")),
        (["None", "Mild"] * 2, None, ("Mild", "None")),
        (["007", "7", "010"] * 2, None, ("007", "7", "010")),
        (["250.1", "250.10", "401.9"] * 2, None, ("250.1", "250.10", "401.9")),
    ],
)
def test_rows_without_a_label_are_told_from_classes_at_both_ends(tmp_path, labels, kind, classes):
    path, types = labelled(tmp_path / "t.csv", labels), kind and {"default": kind}
    head, embedding = (open_table(path, party, types=types) for party in ("head", "embedding"))
    kept = [label.removesuffix(".0") for label in labels if label.removesuffix(".0") in classes]
    assert head.labels.classes == classes and [classes[number] for number in inputs(head)] == kept
    assert embedding.rows("data.train") == len(kept)


@pytest.mark.parametrize("party", ["embedding", "head"])
@pytest.mark.parametrize(("trained", "rows"), [([0, 1] * 3, [1, 2]), ([-1, 0, 1] * 2, [0, 1, 2])])
def test_minus_one_in_a_held_out_file_means_what_it_did_in_training(tmp_path, party, trained, rows):
    train, held_out = labelled(tmp_path / "t.csv", trained), labelled(tmp_path / "e.csv", [-1, 0, 1])
    dataset = open_table(train, party, Mode.EVALUATE, state_of(open_table(train, party)), eval=held_out)
    assert dataset.kept["data.eval"].tolist() == rows


def test_each_parquet_file_names_its_own_classes(tmp_path):
    for name, classes, labels in (("a", ["good", "bad"], [0, 1, -1]), ("b", ["bad", "good"], [0, 0, 1])):
        stated = {"info": {"features": {"default": {"_type": "ClassLabel", "names": classes}}}}
        table = pa.table({"id": [f"{name}{n}" for n in range(3)], "default": labels})
        pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(stated)}), tmp_path / f"{name}.parquet")
    head = open_table(tmp_path, "head")
    assert head.labels.classes == ("good", "bad") and inputs(head) == [0, 1, 1, 1, 0]
