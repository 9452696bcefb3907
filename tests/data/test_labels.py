"""Labels mean what their author meant."""

import pytest

import splitfl
from splitfl.core.errors import InputError
from splitfl.data import label_checks
from splitfl.job.resolved import Mode
from tests.support.labelled import SAMPLES, TEXT, classes, dataset_for, model_with_classes, settings_for, written
from tests.support.tasks import predicted
from tests.support.text import write_records

SENTIMENTS = ["NEGATIVE", "POSITIVE"]
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.fixture(scope="module")
def sentiment(tmp_path_factory):
    return model_with_classes(tmp_path_factory.mktemp("sentiment") / "model", SENTIMENTS)


def labelled(folder, labels):
    return write_records(folder / "a.jsonl", [{"text": f"anna {n}", "label": one} for n, one in enumerate(labels)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unlabelled-row.csv", "class-names.parquet"])
def test_a_real_classifier_keeps_its_head_and_its_accuracy(tmp_path, name):
    job = {"model.pretrained": SST2, "data.train": str(SAMPLES / name), "data.eval": str(SAMPLES / name)}
    run = splitfl.train(job | {"train.steps": 0}, out=tmp_path)
    assert run.evaluations[-1]["accuracy"] == 1


def test_the_row_marked_minus_one_is_dropped_and_counted_and_the_head_is_kept(tmp_path, sentiment):
    dataset = dataset_for(TEXT, SAMPLES / "unlabelled-row.csv", tmp_path, **sentiment)
    assert classes(dataset) == [["POSITIVE"]] * 4 + [["NEGATIVE"]] * 4
    assert dataset.keeps_head
    assert "1 of 9 rows have no label, and are dropped (first: '-1' in" in dataset.warnings[0]


@pytest.mark.parametrize("mark", [None, "", " ", "NaN", "N/A", "?", -1, -100])
@pytest.mark.parametrize("labels", [[0, 1], ["good", "bad"]])
def test_each_usual_mark_of_an_unlabelled_row_is_no_class(tmp_path, labels, mark):
    dataset = dataset_for(TEXT, labelled(tmp_path, [*labels * 3, mark]), tmp_path)
    assert (dataset.rows("data.train"), len(dataset.classes.names)) == (6, 2)


@pytest.mark.parametrize("labels", [[-1, 1], [-2, -1, 0, 1, 2], ["NA", "EU", "none"]])
def test_classes_that_look_like_such_marks_are_kept(tmp_path, labels):
    dataset = dataset_for(TEXT, labelled(tmp_path, labels * 2), tmp_path)
    assert classes(dataset) == [[str(label)] for label in labels * 2]


def test_a_common_minus_one_beside_a_head_of_two_is_settled_by_model_classes(tmp_path, sentiment):
    path = labelled(tmp_path, [-1, 0, 1] * 3)
    with pytest.raises(InputError, match=r"model\.classes to \[-1, 0, 1\], or to \[NEGATIVE, POSITIVE\]"):
        dataset_for(TEXT, path, tmp_path, **sentiment)
    kept, three = (
        dataset_for(TEXT, path, tmp_path, **sentiment, **{"model.classes": names}) for names in (SENTIMENTS, [-1, 0, 1])
    )
    assert (kept.rows("data.train"), kept.keeps_head, three.rows("data.train")) == (6, True, 9)


def test_a_test_file_without_labels_is_refused_as_such(tmp_path):
    test = written(tmp_path, "test.csv", "text,label\nred,-1\nblue,-1\n")
    with pytest.raises(InputError, match=r"data\.eval: 2 of 2 rows have no label"):
        dataset_for(TEXT, labelled(tmp_path, [0, 1]), tmp_path, eval=test)


def test_classes_are_matched_by_the_names_in_a_parquet_file(tmp_path, sentiment):
    dataset = dataset_for(TEXT, SAMPLES / "class-names.parquet", tmp_path, **sentiment)
    assert classes(dataset) == [["POSITIVE"]] * 4 + [["NEGATIVE"]] * 4
    assert dataset.keeps_head


def test_a_later_file_of_numbers_is_read_by_the_names_that_training_had(tmp_path, sentiment):
    state = dataset_for(TEXT, SAMPLES / "class-names.parquet", tmp_path, **sentiment).data_state()
    later = {"eval": labelled(tmp_path, [0, 1]), "model.classes": SENTIMENTS}
    dataset = dataset_for(TEXT, None, tmp_path, Mode.EVALUATE, state, **sentiment, **later)
    assert classes(dataset, "data.eval") == [["POSITIVE"], ["NEGATIVE"]]


@pytest.mark.parametrize(
    ("head", "names"), [(SENTIMENTS, ["neg", "pos"]), (["LABEL_0", "LABEL_1"], ["pos", "neg"])], ids=["short", "bare"]
)
def test_names_in_a_second_column_keep_a_head_that_calls_them_otherwise(tmp_path, head, names):
    path = written(tmp_path, "a.csv", "text,label,label_text\nanna,0,pos\nbob,1,neg\n")
    dataset = dataset_for(TEXT, path, tmp_path, **model_with_classes(tmp_path / "model", head))
    assert (dataset.classes.names, classes(dataset), dataset.keeps_head) == (names, [["pos"], ["neg"]], True)


def test_a_stray_spelling_is_refused_with_its_line(tmp_path, sentiment):
    path = labelled(tmp_path, [*["positive", "negative"] * 4, "postive"])
    with pytest.raises(InputError, match=r"line 9: the label 'postive' looks like a spelling of 'positive'"):
        dataset_for(TEXT, path, tmp_path, **sentiment)


@pytest.mark.parametrize(
    ("common", "rare", "meant"),
    [
        *((["yes", "no"], rare, "yes") for rare in ("Y", "yes.", "yse", "1", "TRUE")),
        (["card_lost", "fees", "loan", "rates"], "card lost", "card_lost"),
        (["spam", "ham"], "phishing", None),
        (["AAA", "AA", "B"], "A", None),
        (["C", "Java", "Go", "Rust"], "C++", None),
        (["class_1", "class_2"], "class_11", None),
        (["stage II", "stage I"], "stage III", None),
    ],
)
def test_a_rare_label_is_a_stray_one_only_if_it_misspells_a_common_one(common, rare, meant):
    assert label_checks.stray(dict.fromkeys(common, 20) | {rare: 1}) == (meant and (rare, meant))


def test_scores_are_regressed_on_although_the_model_is_a_classifier(tmp_path):
    job = settings_for(TEXT, SAMPLES / "scores.csv", eval=SAMPLES / "scores.csv") | {"model.task": TEXT}
    run = splitfl.train(job | {"train.steps": 1, "train.batch_size": 2}, out=tmp_path / "run")
    rows = predicted(run.path, SAMPLES / "scores.csv", tmp_path / "out.csv")
    errors = [float(row["prediction"]) - label for row, label in zip(rows, (4.8, 0.2, 4.6, 2.5), strict=True)]
    assert run.evaluations[-1]["rmse"] == pytest.approx((sum(error**2 for error in errors) / 4) ** 0.5, rel=1e-5)
    run.export(tmp_path / "export")
    assert '"problem_type": "regression"' in (tmp_path / "export" / "config.json").read_text()


@pytest.mark.parametrize(
    "cells", [("4.8", "(2.5)", "1,234.5", "#DIV/0!"), ("4,8", "-2,5", "1.234,5", ""), ("480%", "2.5-", "$1234.50", "-")]
)
def test_scores_may_be_written_as_spreadsheets_write_numbers(tmp_path, cells):
    path = written(tmp_path, "a.csv", "text;label\n" + "".join(f"anna;{cell}\n" for cell in cells))
    dataset = dataset_for(TEXT, path, tmp_path)
    assert [example.labels for example in dataset.examples_of["data.train"]] == [[4.8], [-2.5], [1234.5]]
    assert dataset.describe(0)["data.train"]["columns"][-1] == "the labels are numbers from -2.5 to 1234.5"


def test_the_job_can_say_that_such_numbers_are_classes(tmp_path):
    single = {"model.problem_type": "single_label_classification"}
    assert dataset_for(TEXT, SAMPLES / "scores.csv", tmp_path, **single).classes.names == ["0.2", "2.5", "4.6", "4.8"]


def test_a_decimal_comma_is_not_taken_for_two_classes(tmp_path):
    path = written(tmp_path, "a.csv", "text;label\nanna;4,8\nbob;0,2\nred;3\n")
    with pytest.raises(InputError, match="'4,8' may be one number or several classes"):
        dataset_for(TEXT, path, tmp_path)
    dataset = dataset_for(TEXT, path, tmp_path, **{"model.problem_type": "regression"})
    assert [example.labels for example in dataset.examples_of["data.train"]] == [[4.8], [0.2], [3]]


@pytest.mark.parametrize("both", ["card,payment", "card; payment", ["card", "payment"], "['card', 'payment']"])
def test_a_row_can_have_several_labels(tmp_path, both):
    dataset = dataset_for(TEXT, labelled(tmp_path, [both, "card", "loan"]), tmp_path)
    assert classes(dataset) == [["card", "payment"], ["card"], ["loan"]]


def test_names_with_spaces_between_them_are_not_taken_for_one_class(tmp_path):
    with pytest.raises(InputError, match=r"'cs\.CL cs\.AI' may be one class or several"):
        dataset_for(TEXT, labelled(tmp_path, ["cs.CL", "cs.AI", "cs.CL cs.AI"]), tmp_path)


def test_a_comma_in_the_name_of_one_class_does_not_part_it(tmp_path):
    dataset = dataset_for(TEXT, labelled(tmp_path, ["Food, drink", "Travel"]), tmp_path)
    assert classes(dataset) == [["Food, drink"], ["Travel"]]
