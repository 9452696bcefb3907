"""transformers reads, answers and stops with an export as training taught it to."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import splitfl
from splitfl.core import hub
from splitfl.core.errors import InputError
from splitfl.core.tensors import Lazy
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.models.export import narrowed
from splitfl.runs.stored import StoredRun
from splitfl.tasks.registry import load_task
from tests.support.chats import CHAT, JOB, base_model, with_added_token
from tests.support.hub import on
from tests.support.jobs import train
from tests.support.text import FIELD_INPUTS, TEMPLATES, VOCAB, dataset_of, write_records


def test_an_export_answers_what_it_learnt_and_stops_at_the_end_of_the_turn(tmp_path):
    from transformers import AutoTokenizer, pipeline

    (template := tmp_path / "mine.jinja").write_text("{{ greeting }}" + TEMPLATES["chatml"].replace("Be helpful.", ""))
    data = {"data.train": [CHAT, FIELD_INPUTS / "trailing-space.jsonl"], "data.chat_template": template}
    data |= {"data.chat_template_kwargs": {"greeting": "12 "}, "train.steps": 40, "train.batch_size": 3}
    run = splitfl.train(base_model(tmp_path / "base", "qwen2", None), JOB, data, out=tmp_path / "run")
    template.unlink()
    assert run.generate("The first van is ") == "turquoise"
    assert run.generate("Where is my parcel?", chat=True) == "It left the depot this morning."

    run.export(tmp_path / "export")
    question = [{"role": "user", "content": "Where is my parcel?"}]
    (answer,) = pipeline("text-generation", tmp_path / "export")(question, do_sample=False, max_new_tokens=30)
    assert answer["generated_text"][-1]["content"] == "It left the depot this morning."
    # Left to itself, transformers gives every qwen2 model a tokenizer that splits digits and composes accents.
    text = "12 12 e\u0301 van's"
    dataset = dataset_of(write_records(tmp_path / "a.jsonl", [text]), tmp_path, tokenizer=tmp_path / "base")
    ids = AutoTokenizer.from_pretrained(tmp_path / "export")(text)["input_ids"]
    assert dataset.training_batch(1).inputs[0, : len(ids) + 1].tolist() == [*ids, 1]


@pytest.mark.parametrize(
    ("family", "dtype", "name"),
    [
        ("llama", "bf16", "bfloat16"),
        pytest.param("llama", "fp16", "float16", marks=pytest.mark.extended),
        pytest.param("gemma2", "bf16", "bfloat16", marks=pytest.mark.extended),
    ],
)
def test_transformers_loads_a_16_bit_export_in_that_type(pretrained, tmp_path, family, dtype, name):
    from transformers import AutoModelForCausalLM

    stored = StoredRun(train(pretrained(family) | on("torch") | {"train.steps": 1}, tmp_path / "run").path)
    wide, narrow = stored.export(tmp_path / "wide"), stored.export(tmp_path / "narrow", dtype=dtype)
    assert narrow.stat().st_size < 0.55 * wide.stat().st_size
    assert json.loads((narrow.parent / "config.json").read_text())["dtype"] == name
    exact, rounded = (AutoModelForCausalLM.from_pretrained(path.parent).state_dict() for path in (wide, narrow))
    torch.testing.assert_close(rounded, {key: x.to(getattr(torch, name)) for key, x in exact.items()}, rtol=0, atol=0)


def test_rounding_keeps_integers_and_refuses_an_overflow():
    weights = narrowed(Lazy.of({"count": np.array(70_000), "scale": np.array([7e4], np.float32)}), "fp16")
    assert weights["count"] == 70_000
    with pytest.raises(InputError, match="scale holds a value that is too large for fp16"):
        weights["scale"]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_added_tokens_that_are_frozen_are_said_to_be(tmp_path, caplog, family):
    base = base_model(tmp_path / "base", family)
    train(JOB | base | with_added_token(base, tmp_path / "t") | {"train.frozen": ["head"]}, tmp_path / "run")
    assert "1 added tokens, whose rows are not trained" in caplog.text


def rows_of_table(settings, run, data_state=None):
    return load_task(resolve(build(JOB | settings), "head"), run, data_state).model.vocab_size


def test_a_run_that_began_without_rows_for_added_tokens_keeps_its_shape(tmp_path):
    base = base_model(tmp_path / "base", "gemma2")
    (tmp_path / "plain.txt").write_text("No added token is in this text.")
    job = base | with_added_token(base, tmp_path / "t")
    job |= {"data.train": str(tmp_path / "plain.txt"), "data.eval": None}
    new = load_task(resolve(build(JOB | job), "head"), tmp_path)
    assert new.model.vocab_size == rows_of_table(job, tmp_path, new.dataset.data_state() | new.data_state) == VOCAB + 1
    assert rows_of_table(job, tmp_path, new.dataset.data_state()) == VOCAB


def test_a_token_that_a_models_own_tokenizer_lists_gets_a_row_only_if_the_data_has_it(tmp_path):
    base = base_model(tmp_path / "base", "gemma2")
    job = base | with_added_token(base, tmp_path / "base") | {"data.tokenizer": None, "data.eval": None}
    (tmp_path / "plain.txt").write_text("No added token is in this text.")
    assert rows_of_table(job, tmp_path) == VOCAB + 1
    assert rows_of_table(job | {"data.train": str(tmp_path / "plain.txt")}, tmp_path) == VOCAB


def test_the_hubs_reason_is_kept(monkeypatch):
    def gated(*_, **__):
        error = OSError("401 Client Error.\n\nCannot access gated repo.\nAsk for access, and log in.")
        error.response = SimpleNamespace(status_code=401)
        raise error

    monkeypatch.setattr("huggingface_hub.snapshot_download", gated)
    with pytest.raises(InputError, match=r"401 Client Error\. Cannot access gated repo\. Ask for access"):
        hub.folder("someone/model", [], "model.pretrained")


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_from_init_a_real_chat_model_learns_and_its_export_answers_and_stops(tmp_path, shell):
    from transformers import pipeline

    def chat(number):
        question, answer = f"Where is parcel {number}?", f"Parcel {number} is on the van."
        return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}

    write_records(shell.cwd / "chats.jsonl", map(chat, range(100, 120)))
    shell.run("init", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--data", "chats.jsonl")
    shell.run("simulate", "-c", "job.yaml")
    first, *_, last = (run := splitfl.Run(shell.cwd / "runs" / "job")).evaluations
    assert last["loss"] < first["loss"] / 2
    run.export(tmp_path / "export")
    assert json.loads((tmp_path / "export" / "generation_config.json").read_text())["eos_token_id"] == [2]
    (answer,) = pipeline("text-generation", tmp_path / "export")(chat(347)["messages"][:1], do_sample=False)
    assert answer["generated_text"][-1]["content"] == "Parcel 347 is on the van."
