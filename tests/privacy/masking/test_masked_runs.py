"""A model that has learnt masked text by heart gives the real values to its owner, and to nobody else."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import openai
import pytest
import yaml

import splitfl
from splitfl.core.errors import InputError
from splitfl.inference import http
from splitfl.inference.session import Session
from splitfl.job.fingerprint import job_fingerprint
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.privacy.masking import TABLE
from splitfl.reporting.page import render
from splitfl.runs.stored import StoredRun
from splitfl.tasks.registry import load_task
from tests.support.commands import command
from tests.support.hub import on
from tests.support.jobs import assert_same_run, snapshot, train, write_job
from tests.support.processes import until
from tests.support.taps import Tap
from tests.support.tasks import make_job, predicted

NAME, CARD = "Ines Okoro", "4111111111111111"
PROMPT, ANSWER = f"{NAME} has", f" card {CARD}."


def job_in(folder):
    (folder / "terms.txt").write_text(NAME)
    (folder / "notes.jsonl").write_text((json.dumps({"prompt": PROMPT, "completion": ANSWER}) + "\n") * 2)
    job = on("torch") | {"data.train": str(folder / "notes.jsonl"), "privacy.mask.terms": str(folder / "terms.txt")}
    job |= {
        "privacy.mask.model": None,
        "model.num_layers": 2,
        "data.seq_length": 64,
        "train.batch_size": 2,
        "train.steps": 80,
    }
    return job | {"optimizer.lr": 1e-2, "optimizer.warmup_steps": 0, "optimizer.decay_steps": 80}


@pytest.fixture(scope="module")
def memorised(tmp_path_factory):
    """The terms' file is gone, and the run has moved."""
    folder, tap = tmp_path_factory.mktemp("masked"), Tap()
    (table := folder / "first" / "head" / TABLE).parent.mkdir(parents=True)
    table.write_text(json.dumps({"format_version": 1, "secret": "5e" * 32}) + "\n")
    train(job_in(folder), folder / "first", network=tap)
    (folder / "terms.txt").unlink()
    return splitfl.Run((folder / "first").rename(folder / "run")), tap


def stand_ins(run):
    return dict(json.loads(line)[2:] for line in (run.path / "head" / TABLE).read_text().splitlines()[1:])


def test_the_owner_gets_the_real_values_from_generate_and_predict(memorised, tmp_path):
    run, _ = memorised
    assert run.generate(PROMPT) == ANSWER
    (tmp_path / "prompts.txt").write_text(PROMPT)
    assert predicted(run.path, tmp_path / "prompts.txt", tmp_path / "out.csv") == [{"prediction": ANSWER}]


def test_the_http_api_streams_the_real_values(memorised, ports):
    stored, stop, address = StoredRun(memorised[0].path), threading.Event(), ports.take()
    plain = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"http://{address}/v1", api_key="key", max_retries=0, http_client=plain)

    def is_up():
        with suppress(openai.APIConnectionError):
            return client.models.list()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(http.serve, lambda: Session.of(stored), address, "key", stop)
        try:
            until(is_up)
            asked = {"model": "run", "prompt": PROMPT, "max_tokens": 40, "temperature": 0}
            pieces = [chunk.choices[0].text for chunk in client.completions.create(**asked, stream=True)]
            assert "".join(pieces) == ANSWER and len(list(filter(None, pieces))) > 1
            assert client.completions.create(**asked, stop="1111").choices[0].text == " card 4"
        finally:
            stop.set()


def test_the_provider_reads_stand_ins_off_the_link_and_holds_no_real_value(memorised):
    run, tap = memorised
    first = load_task(resolve(StoredRun(run.path).config(), "head"), None).first_weights()["word_embedding.weight"]
    places = load_task(resolve(StoredRun(run.path).config(), "embedding"), None).first_weights()[
        "position_embedding.weight"
    ]
    sent = np.frombuffer(tap.payloads("backbone", "embedding", "activations")[0], "f4", 64 * first.shape[1])
    read = bytes(np.square((sent.reshape(64, -1) - places[:64])[:, None] - first).sum(2).argmin(1).tolist()).decode()
    assert read.startswith(f"{stand_ins(run)[NAME]} has card {stand_ins(run)[CARD]}.")
    held = b"".join([*tap.sent("backbone"), *tap.sent("scheduler"), *snapshot(run.path / "backbone").values()])
    assert [text for text in (NAME, CARD, "Okoro") if text.encode() in held] == []


def test_the_export_knows_the_stand_ins_alone(memorised, tmp_path):
    run, _ = memorised
    run.export(tmp_path / "model")
    assert not any(text.encode() in data for text in (NAME, CARD) for data in snapshot(tmp_path / "model").values())
    job = on("torch") | {"model.pretrained": str(tmp_path / "model"), "train.steps": 0, "data.seq_length": 64}
    again = splitfl.Run(train(job, tmp_path / "run").path)
    assert again.generate(f"{stand_ins(run)[NAME]} has") == f" card {stand_ins(run)[CARD]}."


def test_the_mask_is_the_owners_business_and_cannot_be_turned_off(memorised):
    assert job_fingerprint(build({"privacy.mask": True, "privacy.warmup_steps": 3})) == job_fingerprint(build({}))
    with pytest.raises(InputError, match="cannot be turned off"):
        StoredRun(memorised[0].path).config(pairs=["privacy.mask=false"])


def test_data_shows_what_was_masked_and_what_may_have_been_missed(tmp_path):
    job = job_in(tmp_path)
    call = {"type": "function", "function": {"name": "pay", "arguments": {"card": int(CARD)}}}
    messages = [
        {"role": "user", "content": f"{NAME.upper()}, id 1234567"},
        {"role": "assistant", "tool_calls": [call]},
    ]
    (tmp_path / "notes.jsonl").write_text(json.dumps({"messages": messages}))
    (tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m | tojson }}{% endfor %}")
    job |= {"data.chat_template": str(tmp_path / "chat.jinja"), "data.seq_length": 512}
    shown = command("data", "-c", write_job(tmp_path / "job.yaml", job), "--out", tmp_path / "run")
    figures, _, example = shown.partition("Example 1")
    assert f"1 of the kind card: '{CARD}' as '4" in figures and "1 that may be identifiers: '1234567'" in figures
    assert "pay" in example and CARD not in example and "OKORO" not in example


def test_a_masked_run_continues_to_the_bit_from_its_mirror_on_an_empty_disk(tmp_path):
    job = job_in(tmp_path) | {"train.steps": 4}
    train(job | {"train.steps": 2, "mirror": f"file://{tmp_path}/mirror"}, tmp_path / "first")
    shutil.copytree(tmp_path / "first" / "head" / "mask", tmp_path / "whole" / "head" / "mask")
    ours = train(job | {"mirror": f"file://{tmp_path}/mirror"}, tmp_path / "second")
    assert_same_run(ours, train(job, tmp_path / "whole"))
    assert f"went to file://{tmp_path}/mirror, with the real identifiers" in render([ours.path])
    assert yaml.safe_load((ours.path / "backbone" / "config.yaml").read_text())["privacy"]["mask"] is None


def test_token_ids_cannot_be_masked(job, tmp_path):
    with pytest.raises(InputError, match=r"privacy.mask needs text, and .*train.npy holds token ids"):
        train(job | {"privacy.mask": True}, tmp_path)


@pytest.mark.parametrize("task", ["token-classification", "seq2seq"])
def test_labelled_text_is_masked_with_its_targets_and_keeps_its_tags(task, tmp_path):
    (tmp_path / "terms.txt").write_text("anna\nmet bob")
    job = make_job(tmp_path, task)
    mask = {"privacy.mask.terms": str(tmp_path / "terms.txt"), "privacy.mask.detect": "email"}
    masked, plain = (
        json.loads(
            command("data", "-c", write_job(tmp_path / "job.yaml", one), "--out", tmp_path, "--json", "--examples=12")
        )
        for one in (job | mask, job)
    )
    ours, theirs = (" ".join(one["train"]["examples"]) for one in (masked, plain))
    assert "anna" in theirs and "anna" not in ours and ours.count("B-PER") == theirs.count("B-PER")
    assert masked["train"]["masked"]["term"]["count"] >= theirs.count("anna")
