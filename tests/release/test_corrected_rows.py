"""A run whose rows the first release made goes on with today's rows, unless its user has changed the data."""

import hashlib
import json
import shutil

import numpy as np
import pytest

import splitfl
from splitfl.core.errors import InputError
from splitfl.data.examples import Examples
from splitfl.data.text.dataset import Base, TextDataset
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.reporting.page import render
from splitfl.runs.checkpoints import migrations
from tests.release import record
from tests.support.jobs import snapshot
from tests.support.releases import RELEASE_1
from tests.support.text import make_tokenizer, write_records

FIRST_STATE = {"data.eod_id": "1", "data.eval": "none", "data.train": "a hash of other rows"}


@pytest.fixture
def folder(tmp_path):
    """Its run has chats with reasoning, a prompt that ends in a space, a text with its own mark, and a .gz file."""
    return record.unpack(RELEASE_1, tmp_path / "copy", "chats")


def go_on(folder, steps, name="chats", **data):
    changes = {f"data.{key}": value for key, value in data.items()}
    return splitfl.train(record.jobs_in(folder)[name], changes, {"train.steps": steps}, out=folder / "runs" / name)


def notices(caplog):
    return [text for text in caplog.messages if "corrected rows" in text]


def test_it_exports_the_weights_that_its_release_exports(folder):
    found = record.use_run("chats", folder)
    expected = json.loads((folder / "expected.json").read_text())["chats"]
    assert found["stored"] == expected["stored"]
    assert found["export"] == pytest.approx(expected["export"], rel=1e-6)


def test_it_goes_on_from_its_weights_with_the_rows_of_a_new_run(folder, tmp_path):
    stored = splitfl.Run(folder / "runs" / "chats").weights()
    unchanged = go_on(folder, record.STORED_STEPS).weights()
    assert all(np.array_equal(stored[name], unchanged[name]) for name in stored)
    run = go_on(folder, 6)
    new = splitfl.train(record.jobs_in(folder)["chats"], {"train.steps": 6}, out=tmp_path / "new")
    assert [line["tokens"] for line in run.steps[4:]] == [line["tokens"] for line in new.steps[4:]]
    assert run.evaluations[-1]["tokens"] == new.evaluations[-1]["tokens"] != run.evaluations[0]["tokens"]


def test_it_says_so_once_even_if_the_first_start_takes_no_step(folder, caplog):
    states = {path: text for path, text in snapshot(folder).items() if path.name == "state.json"}
    go_on(folder, record.STORED_STEPS)
    assert len(notices(caplog)) == 1 and "data.eval and data.train" in notices(caplog)[0]
    assert {path: path.read_bytes() for path in states} == states
    go_on(folder, 5)
    go_on(folder, 6)
    assert len(notices(caplog)) == 1


def test_losses_on_the_earlier_rows_decide_neither_the_best_step_nor_an_early_stop(folder):
    path = folder / "runs" / "chats"
    stored = json.loads((path / "manifest.json").read_text())
    lowest = repr(stored["checkpoints"][-1]["eval_loss"])
    for name in ("manifest.json", "metrics.jsonl"):  # As if the earlier rows had been far easier.
        (path / name).write_text((path / name).read_text().replace(lowest, "0.001"))
    job = record.jobs_in(folder)["chats"] | {"train.eval_every": 1, "train.early_stopping": 1}
    for steps in (record.STORED_STEPS, 6, 7):
        run = splitfl.train(job, {"train.steps": steps}, out=path)
        assert len(run.steps) == steps
    assert run.evaluate(step="best")["step"] == min(run.evaluations[2:], key=lambda line: line["loss"])["step"] == 7
    assert run.evaluate(step=record.STORED_STEPS)["step"] == record.STORED_STEPS


def test_a_run_whose_rows_are_unchanged_says_nothing(tmp_path, caplog):
    go_on(record.unpack(RELEASE_1, tmp_path / "copy", "ema"), 5, "ema")
    assert notices(caplog) == []


def test_after_that_start_an_edit_is_refused(folder):
    go_on(folder, record.STORED_STEPS)
    write_records(folder / "chats" / "c.jsonl", [{"text": "One more."}])
    with pytest.raises(InputError, match="started with another data"):
        go_on(folder, 5)


def test_edited_ids_are_refused_since_no_correction_concerns_them(tmp_path):
    folder = record.unpack(RELEASE_1, tmp_path / "copy", "ema")
    np.save(folder / "train.npy", np.load(folder / "train.npy")[::-1])
    with pytest.raises(InputError, match=r"started with another data\.train"):
        go_on(folder, 5, "ema")


def test_other_files_are_refused_and_a_copy_of_the_same_is_not(folder):
    copy = shutil.copytree(folder / "chats", folder / "elsewhere" / "chats")
    extra = write_records(copy / "c.jsonl", [{"text": "One more."}])
    with pytest.raises(InputError, match=r"started with another data\.train"):
        go_on(folder, 5, train=str(copy))
    extra.unlink()
    assert len(go_on(folder, 5, train=str(copy)).steps) == 5


def test_files_that_have_moved_are_accepted(folder):
    (folder / "elsewhere").mkdir()
    moved = str((folder / "chats").rename(folder / "elsewhere" / "chats"))
    assert len(go_on(folder, 5, train=moved, eval=moved).steps) == 5


@pytest.mark.parametrize("data", [{"eval": None}, {"eod_id": 1}, {"chat_template_kwargs": {"thinks": False}}])
def test_other_data_keys_are_refused(folder, data):
    with pytest.raises(InputError, match="started with another data"):
        go_on(folder, 5, **data)


def test_an_edited_template_is_refused_and_leaves_no_trace(folder):
    path = folder / "tokenizer" / "tokenizer_config.json"
    path.write_text((original := path.read_text()).replace("{{ m.role }}", "{{ m.role }}:"))
    with pytest.raises(InputError, match="or another tokenizer"):
        go_on(folder, 5)
    path.write_text(original)
    assert len(go_on(folder, 5).steps) == 5


@pytest.mark.parametrize(
    ("text", "corrected"), [("Plain text.", []), ("<s>An opening.", ["data.train"]), ("An end.</s>", ["data.train"])]
)
def test_of_plain_texts_only_those_with_their_own_marks_are_read_differently(tmp_path, text, corrected):
    settings = {"data.train": str(write_records(tmp_path / "a.jsonl", [{"text": text}]))}
    settings["data.tokenizer"] = str(make_tokenizer(tmp_path / "tokenizer"))
    (tmp_path / "config.yaml").write_text(json.dumps(settings))
    config = build(settings)
    dataset = TextDataset(resolve(config, "head"), tmp_path)
    assert (
        list(migrations.corrections(FIRST_STATE, dataset.data_state(), dataset.readings(), config, tmp_path))
        == corrected
    )


def test_added_tokens_never_change_the_shape_of_such_a_run(tmp_path):
    settings = {"data.train": str(write_records(tmp_path / "a.jsonl", [{"text": "Plain text."}]))}
    config, base = build(settings), Base(str(make_tokenizer(tmp_path / "tokenizer") / "tokenizer.json"), None)
    assert TextDataset(resolve(config, "head"), tmp_path, base).added_tokens(rows=9) == [9, 10]
    first = TextDataset(resolve(config, "head"), tmp_path, base, FIRST_STATE)
    assert (
        first.added_tokens(rows=9)
        == TextDataset(resolve(config, "head"), tmp_path, base, first.data_state()).added_tokens(rows=9)
        == []
    )


def test_repeated_ids_are_accepted_only_in_a_run_that_began_with_them(tmp_path):
    folder = record.unpack(RELEASE_1, tmp_path / "copy", "own")
    rows, config = dict(np.load(folder / "rows.npz")), build(record.jobs_in(folder)["own"])
    np.savez(folder / "rows.npz", **rows, ids=np.arange(22) // 2)
    names = repr([str(number // 2) for number in range(22)]).encode()
    began = {f"data.{key}.row_ids": hashlib.sha256(names).hexdigest() for key in ("train", "eval")}
    head = resolve(config, "head")
    assert len(Examples(head, tmp_path, began).ids["data.train"]) == 22
    with pytest.raises(InputError, match="11 ids name more than one row"):
        Examples(head, tmp_path, dict.fromkeys(began, "a hash of other ids"))


def test_tokens_that_only_the_settings_list_do_not_widen_its_table(folder):
    path = folder / "tokenizer" / "tokenizer_config.json"
    listed = {"added_tokens_decoder": {"330": {"content": "<new>", "special": True}}}
    for one in (path, folder / "runs" / "chats" / "head" / "base" / path.name):
        one.write_text(json.dumps(json.loads(one.read_text()) | listed))
    assert len(go_on(folder, 5).steps) == 5


def test_a_listed_token_that_its_table_has_no_row_for_stays_text(folder):
    path = folder / "tokenizer" / "tokenizer_config.json"
    listed = {"added_tokens_decoder": {"330": {"content": "assist", "special": True}}}
    for one in (path, folder / "runs" / "chats" / "head" / "base" / path.name):
        one.write_text(json.dumps(json.loads(one.read_text()) | listed))
    run = go_on(folder, 5)
    assert len(run.steps) == 5
    assert run.evaluate()["loss"] == pytest.approx(run.evaluations[-1]["loss"])
    assert isinstance(run.generate("assist", max_tokens=1), str)


@pytest.mark.parametrize("spare_rows", [0, 1, 2])
def test_a_pretrained_table_of_such_a_run_takes_the_listed_tokens_that_it_has_rows_for(tmp_path, spare_rows):
    path = make_tokenizer(tmp_path / "tokenizer") / "tokenizer_config.json"
    config = build({"data.train": str(write_records(tmp_path / "a.jsonl", [{"text": "Plain <a> and <b>."}]))})
    base = Base(str(path.with_name("tokenizer.json")), None)
    size = TextDataset(resolve(config, "head"), tmp_path, base).tokenizer.vocab_size
    listed = {str(size): {"content": "<a>"}, str(size + 1): {"content": "<b>"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": listed}))
    dataset = TextDataset(resolve(config, "head"), tmp_path, base._replace(vocab_size=size + spare_rows), FIRST_STATE)
    dataset.check_vocabulary(size + spare_rows)
    assert dataset.tokenizer.vocab_size == size + spare_rows


def test_the_report_shows_an_audit_of_that_release(folder):
    found = {"step": 4, "tokens": 80, "tokens_recovered": 0.625, "strongest": "look-up", "blind_guess": 0.1}
    found |= {"attacks": {"look-up": 0.625}, "samples": [], "epsilons": {}, "delta": 1e-5, "note": ""}
    (folder / "runs" / "chats" / "audit.json").write_text(json.dumps(found))
    assert "recovers <b>62.5%</b> of the tokens" in render([folder / "runs" / "chats"])
