"""Each column of a labelled table is read or named, and the rows of its file are those that its author wrote."""

import csv
import datetime

import openpyxl
import pytest

from splitfl.core.errors import InputError
from splitfl.job.resolved import Mode
from tests.support.labelled import SAMPLES, SEQ2SEQ, TAGS, TEXT, classes, contents, dataset_for, written
from tests.support.text import FIELD_INPUTS, write_records

SENTENCES = [["Ada", "Quill", "visited", "New", "York"], ["She", "liked", "Leeds"]]
THEIR_TAGS = [["B-PER", "I-PER", "O", "B-LOC", "I-LOC"], ["O", "O", "B-LOC"]]


def by_word(line, between="\n", top=""):
    """`line` takes a word's sentence, its place in it, the word and its tag."""
    blocks = []
    for sentence, (words, tags) in enumerate(zip(SENTENCES, THEIR_TAGS, strict=True)):
        pairs = enumerate(zip(words, tags, strict=True), 1)
        blocks.append("".join(line.format(sentence, place, *pair) + "\n" for place, pair in pairs))
    return top + between.join(blocks)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tagged.conll", None),
        ("tagged.tsv", None),
        ("train.txt", by_word("{2} NNP I-NP {3}", top="-DOCSTART- -X- -X- O\n\n")),
        ("headless.tsv", by_word("{2}\t{3}")),
        ("a.conllu", by_word("{1}\t{2}\t_\t{3}" + "\t_" * 6, "\n# text = She liked Leeds\n", "# sent_id = 1\n")),
        ("numbered.csv", by_word("{0},{2},{3}", "", "Sentence #,Word,Tag\n")),
        ("pandas.csv", "tokens,ner_tags\n" + "".join(map('"{}","{}"\n'.format, SENTENCES, THEIR_TAGS))),
    ],
)
def test_tagged_words_are_read_as_their_sentences(tmp_path, name, text):
    dataset = dataset_for(TAGS, written(tmp_path, name, text) if text else SAMPLES / name, tmp_path)
    assert (contents(dataset), classes(dataset)) == (SENTENCES, THEIR_TAGS)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.tsv", by_word("{2}\t{3}", "", "tokens\ttags\n"), "does not show where its sentences end"),
        ("a.conll", "Ada B-PER\nQuill\n", "line 2 should have a word and its tag"),
        ("a.conll", "Ada B-PER\nsaw 0\nit O\n", "the tag '0' looks like a spelling of 'O'"),
    ],
)
def test_tagged_words_that_are_unclear_are_refused(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        dataset_for(TAGS, written(tmp_path, name, text), tmp_path)


@pytest.mark.parametrize("name", ["quote-pair.tsv", "quote-first.tsv"])
def test_a_bare_quote_in_a_tsv_file_is_text(tmp_path, name):
    lines = (SAMPLES / name).read_text().splitlines()[1:]
    assert contents(dataset_for(TEXT, SAMPLES / name, tmp_path)) == [(line.split("\t")[1],) for line in lines]


def test_the_quotes_that_a_spreadsheet_puts_in_a_tsv_file_are_not(tmp_path):
    texts = ['"Late" is what he said', "two\nlines", "a\ttab", 'an open " quote']
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, csv.excel_tab).writerows([("label", "text"), *zip("abab", texts, strict=True)])
    assert contents(dataset_for(TEXT, tmp_path / "a.tsv", tmp_path)) == [(text,) for text in texts]


def test_a_question_and_its_sentence_are_both_read(tmp_path):
    dataset = dataset_for(TEXT, SAMPLES / "two-texts.jsonl", tmp_path)
    assert contents(dataset)[1] == ("Who drives the van?", "The depot is in Leeds.")


def test_an_instruction_is_part_of_the_source(tmp_path):
    dataset = dataset_for(SEQ2SEQ, SAMPLES / "instructions.jsonl", tmp_path)
    assert contents(dataset) == [("Translate to French.\n\ncat",), ("Name a colour.",)]


def test_a_column_that_is_not_read_is_named_whichever_record_has_it(tmp_path):
    rows = [{"text": "anna", "label": "good"}, {"text": "bob", "label": "bad", "shift": 2, "Note": "seen by the clerk"}]
    path = write_records(tmp_path / "a.jsonl", rows)
    assert dataset_for(TEXT, path, tmp_path).warnings == [f"{path}: these columns are not used: note, shift"]


@pytest.fixture
def with_a_reply(tmp_path):
    return written(tmp_path, "a.csv", "text,reply,label\nanna,bob saw the red,good\nbob,anna met the blue,bad\n")


def test_a_second_text_of_any_name_is_refused_with_both_remedies(tmp_path, with_a_reply):
    with pytest.raises(InputError, match=r"column reply .*\{text_pair: reply\}.*\{reply: null\}"):
        dataset_for(TEXT, with_a_reply, tmp_path)


@pytest.mark.parametrize(
    ("columns", "first"), [({"text_pair": "reply"}, ("anna", "bob saw the red")), ({"reply": None}, ("anna",))]
)
def test_each_remedy_works(tmp_path, with_a_reply, columns, first):
    dataset = dataset_for(TEXT, with_a_reply, tmp_path, columns=columns)
    assert contents(dataset)[0] == first
    assert dataset.warnings == []


def test_feedback_is_not_taken_for_targets(tmp_path):
    with pytest.raises(InputError, match="the column label may change what a record means"):
        dataset_for(SEQ2SEQ, FIELD_INPUTS / "text" / "feedback.jsonl", tmp_path)


def test_a_file_to_predict_must_have_the_second_text_that_training_had(tmp_path):
    state = dataset_for(TEXT, SAMPLES / "two-texts.jsonl", tmp_path).data_state()
    new = written(tmp_path, "new.csv", "sentence\nanna saw\n")
    with pytest.raises(InputError, match=r"new\.csv has no column for text_pair, which the training data has"):
        dataset_for(TEXT, None, tmp_path, Mode.PREDICT, state, eval=new)


def test_a_file_to_predict_is_read_without_a_second_text_that_training_lacked(tmp_path):
    state = dataset_for(TEXT, SAMPLES / "quote-pair.tsv", tmp_path).data_state()
    new = written(tmp_path, "new.csv", "title,text\nred,anna saw\n")
    dataset = dataset_for(TEXT, None, tmp_path, Mode.PREDICT, state, eval=new)
    assert contents(dataset, "data.eval") == [("anna saw",)]
    assert dataset.warnings == [f"{new}: this column is not used: title"]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_a_workbooks_table_is_found_and_its_cells_are_as_excel_shows_them(tmp_path):
    rows = [["Tickets"], [], ["Text", "Label"], [datetime.datetime(2026, 1, 2), 7], [], [12, 10]]
    book = workbook(tmp_path / "a.xlsx", About=[["text", "the ticket"], ["label", "its queue"]], Rows=rows)
    book["Rows"]["B4"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    dataset = dataset_for(TEXT, tmp_path / "a.xlsx", tmp_path)
    assert (contents(dataset), classes(dataset)) == ([("2026-01-02",), ("12",)], [["007"], ["10"]])
    assert "the sheet Rows is read, and not About" in dataset.warnings[0]


def test_a_workbook_with_two_such_tables_is_refused(tmp_path):
    rows = [["text", "label"], ["anna", "good"]]
    workbook(tmp_path / "a.xlsx", May=rows, June=rows)
    with pytest.raises(InputError, match=r"several sheets \(May, June\)"):
        dataset_for(TEXT, tmp_path / "a.xlsx", tmp_path)


def test_a_workbook_beside_its_export_is_not_read_too(tmp_path):
    (folder := tmp_path / "data").mkdir()
    workbook(folder / "a.xlsx", Rows=[["text", "label"], ["anna", "good"], ["bob", "bad"]])
    written(folder, "a.csv", "text,label\nanna,good\nbob,bad\n")
    dataset = dataset_for(TEXT, folder, tmp_path)
    assert len(contents(dataset)) == 2
    assert dataset.warnings == [f"data.train: not read: {folder / 'a.xlsx'}"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "gb18030"])
def test_another_encoding_is_read_with_the_key_that_its_refusal_names(tmp_path, encoding):
    (path := tmp_path / "a.csv").write_text("text,label\ncafé,good\nbob,bad\n", encoding=encoding)
    with pytest.raises(InputError, match=r"is not UTF-8 text; set data\.encoding"):
        dataset_for(TEXT, path, tmp_path)
    assert contents(dataset_for(TEXT, path, tmp_path, encoding=encoding))[0] == ("café",)
