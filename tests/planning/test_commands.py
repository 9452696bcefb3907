"""`splitfl init` and `splitfl data`."""

import json

import pytest
from typer.testing import CliRunner

import splitfl
from splitfl.cli.commands import app
from splitfl.core.errors import InputError
from splitfl.job.load import load
from tests.support.hub import make_model
from tests.support.text import TEMPLATES, VOCAB, make_tokenizer, write_records


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("model"), "llama", vocab_size=VOCAB, max_position_embeddings=256)
    return make_tokenizer(folder, TEMPLATES["chatml"])


def test_init_writes_a_job_that_fits_the_data_and_learns_without_a_warning(model, tmp_path, caplog):
    records = [{"instruction": f"{n} van " * (1 + n % 9), "output": "It left the depot."} for n in range(20)]
    data, job = write_records(tmp_path / "my data: #1.jsonl", records), tmp_path / "job.yaml"
    command("init", "--model", model, "--data", data, "--out", job, "--set", "lora.rank=4")
    config = load([job])
    assert (config.lora.rank, config.optimizer.decay_steps) == (4, config.train.steps)
    found = json.loads(command("data", "-c", job, "--out", tmp_path / "run", "--json").stdout)
    assert [found["train"][key] for key in ("documents", "truncated", "dropped")] == [18, 0, 0]
    first, *_, last = splitfl.train(job, out=tmp_path / "run").evaluations
    assert last["loss"] < first["loss"] and first["tokens"] == found["eval"]["counted"]
    assert {record.name for record in caplog.records if record.levelname == "WARNING"} == {"splitfl.launch.consent"}
    with pytest.raises(InputError, match="exists already"):
        command("init", "--model", model, "--data", data, "--out", job)


def test_init_without_a_provider_writes_nothing_for_one(model, tmp_path):
    data = write_records(tmp_path / "a.jsonl", [{"text": f"{n} vans"} for n in range(20)])
    command("init", "--model", model, "--data", data, "--out", tmp_path / "job.yaml", "--set", "model.backbones=0")
    text = (tmp_path / "job.yaml").read_text()
    assert not any(word in text for word in ("backbone:", "head_blocks", "provider's")) and "device: gpu" in text


def test_data_marks_what_the_loss_counts_and_counts_what_is_cut(tmp_path):
    records = [
        {"prompt": "1+1=", "completion": "2\x1b"},
        {"prompt": "long", "completion": "x" * 20},
        {"prompt": "x" * 20, "completion": "y"},
    ]
    path = write_records(tmp_path / "a.jsonl", records)
    result = command("data", "--set", f"data.train={path}", "--set", "data.seq_length=10", "--out", tmp_path)
    for line in (
        "documents  3",
        "tokens     16",
        "counted    10 (62.5% of",
        "padding    20.0%",
        "truncated  1",
        "dropped    1",
    ):
        assert line in result.stdout
    assert "1+1=⟦2\\x1b\\x00⟧" in result.stdout
    assert "a.jsonl, line 3" in result.stderr
