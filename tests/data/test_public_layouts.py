"""Files laid out as public data sets are: none is misread, and no good one is refused."""

import pytest

from splitfl.core.errors import InputError
from splitfl.data import label_checks
from splitfl.data.problem_type import MULTI_LABEL, SINGLE_LABEL, problem_type_of
from splitfl.job.resolved import Mode
from tests.data.table_support import column_of, features, inputs, open_table
from tests.support.labelled import SEQ2SEQ, TAGS, TEXT, classes, contents, dataset_for, written
from tests.support.text import write_records


def classes_of(folder, counts):
    labels = [label for label, count in counts.items() for _ in range(count)]
    path = write_records(folder / "a.jsonl", [{"text": f"anna {n}", "label": one} for n, one in enumerate(labels)])
    return set(dataset_for(TEXT, path, folder).classes.names)


@pytest.mark.parametrize("mark", ["-", "NA", "#VALUE!"])
def test_a_rare_mark_among_words_is_no_class(tmp_path, mark):
    assert classes_of(tmp_path, {"entailment": 9, "neutral": 9, mark: 2}) == {"entailment", "neutral"}


@pytest.mark.parametrize(
    "counts", [{"+1": 4, "-1": 4}, {"+": 9, "o": 9, "-": 2}, {"up": 4, "down": 4, "-": 4}, {"EU": 9, "SA": 9, "NA": 2}]
)
def test_signs_and_codes_are_classes(tmp_path, counts):
    assert classes_of(tmp_path, counts) == set(counts)


@pytest.mark.parametrize(
    ("common", "rare"),
    [(["pos", "neg"], "neu"), (["ham", "spam"], "scam"), (["A", "B", "O"], "AB"), (["Java", "Go"], "JavaScript")],
)
def test_a_small_class_may_resemble_a_large_one(common, rare):
    assert label_checks.stray(dict.fromkeys(common, 50) | {rare: 5}) is None


@pytest.mark.parametrize(
    ("common", "rare"),
    [(["pos", "neg"], "positive"), (["M", "F"], "Male"), (["spam", "ham"], "spamm"), (["yes", "no"], "yse")],
)
def test_a_misspelling_may_have_several_rows(common, rare):
    assert label_checks.stray(dict.fromkeys(common, 50) | {rare: 5}) == (rare, common[0])


@pytest.mark.parametrize(
    "labels",
    [
        ["Payday loan, title loan, or personal loan", "Payday loan", "Mortgage"],
        ["Yes, definitely", "Yes, somewhat", "No"],
        ["Austin, TX", "Dallas, TX"],
        ["$0-$10,000", "$10,000-$1,000,000", "$1,000,000+"],
        ["038.9", "250.10", "401.9"],
    ],
)
def test_names_with_commas_and_codes_are_one_class_each(labels):
    assert problem_type_of(labels * 2, None) == SINGLE_LABEL


@pytest.mark.parametrize(
    "labels", [["card, fee", "card"], ["card, fee", "fee, loan", "loan, card"], ["a; b", "a; c"], ["101,205,307", "4"]]
)
def test_joined_names_are_lists(labels):
    assert problem_type_of(labels, None) == MULTI_LABEL


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("conll-2003.txt", "anna NNP B-NP B-PER\nred JJ O O\n\n1 CD I-NP B-PER\n2 CD I-NP O\n", ["1", "2"]),
        ("mit.bio", "B-PER\tanna\nO\tred\n\nB-PER\tO\nO\tblue\n", ["O", "blue"]),
        (
            "germeval.tsv",
            "#\tn-tv.de\t[2005-02-26]\n1\tanna\tB-PER\tO\n2\tred\tO\tO\n\n1\tbob\tB-PER\tO\n2\tblue\tO\tO\n",
            ["bob", "blue"],
        ),
        ("a-word-like-a-header.tsv", "anna\tB-PER\nred\tO\n\nbob\tB-PER\ntext\tO\n", ["bob", "text"]),
    ],
)
def test_a_conll_file_has_one_layout_for_all_its_sentences(tmp_path, name, text, words):
    dataset = dataset_for(TAGS, written(tmp_path, name, text), tmp_path)
    assert (contents(dataset), classes(dataset)) == ([["anna", "red"], words], [["B-PER", "O"]] * 2)


def test_rows_of_sentences_without_a_header_are_not_taken_for_words(tmp_path):
    with pytest.raises(InputError, match="has no header"):
        dataset_for(TAGS, written(tmp_path, "a.tsv", "anna red\tB-PER O\nred bob\tO B-PER\n"), tmp_path)


@pytest.mark.parametrize("more", [{}, {"input": ""}])
def test_alpacas_text_is_no_source_in_training_or_in_predict(tmp_path, more):
    record = {"instruction": "anna", "output": "red", "text": "### Instruction:\nanna\n### Response:\nred"} | more
    path = write_records(tmp_path / "a.jsonl", [record])
    trained = dataset_for(SEQ2SEQ, path, tmp_path)
    scored = dataset_for(SEQ2SEQ, None, tmp_path, Mode.PREDICT, trained.data_state(), eval=path)
    assert contents(trained) == contents(scored, "data.eval") == [("anna",)]
    assert f"{path}: this column is not used: text" in trained.warnings


def test_a_text_that_holds_its_answer_and_not_its_instruction_is_the_source(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"instruction": "who", "text": "anna red", "output": "anna"}])
    assert contents(dataset_for(SEQ2SEQ, path, tmp_path)) == [("who\n\nanna red",)]


@pytest.mark.parametrize("column", ["instruction", "question", "article"])
def test_a_source_that_names_each_records_origin_is_not_read(tmp_path, column):
    path = write_records(tmp_path / "a.jsonl", [{"source": "wiki", column: f"{n}", "output": "a"} for n in range(10)])
    assert contents(dataset_for(SEQ2SEQ, path, tmp_path)) == [(f"{n}",) for n in range(10)]


def test_amounts_typed_with_and_without_a_last_zero_are_numbers(tmp_path):
    cells = ["120.5", "120.50", *(f"{n}.25" for n in range(130, 170))]
    assert features(open_table(column_of(tmp_path, cells)))["x"]["is_number"]


def test_a_time_in_the_basic_form_of_iso_8601_is_a_date(tmp_path):
    basic = inputs(open_table(column_of(tmp_path, [f"201410{day}T093000" for day in range(10, 20)])))
    assert basic == inputs(open_table(column_of(tmp_path, [f"2014-10-{day} 09:30" for day in range(10, 20)])))


def test_held_out_labels_that_are_spelled_otherwise_are_no_further_classes(tmp_path):
    train = written(tmp_path, "train.csv", "text,label\nanna,ham\nbob,spam\n")
    test = written(tmp_path, "test.csv", "text,label\nred,0\nblue,1\n")
    with pytest.raises(InputError, match=r"data\.eval has none of the training classes \(ham, spam\), only 0, 1"):
        dataset_for(TEXT, train, tmp_path, eval=test)
