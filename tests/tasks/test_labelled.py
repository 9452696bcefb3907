"""The tasks of `model.task`, on tiny models, against plain transformers."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import splitfl
from splitfl.core.tensors import floating
from splitfl.data.classes import Classes
from splitfl.data.vision.augmentation import augmented
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.tasks.registry import load_task
from splitfl.tasks.token_classification import entities
from splitfl.transport.mailbox import Mailbox
from tests.support.columns import read_csv
from tests.support.jobs import PARTIES, TINY, assert_same_run, train
from tests.support.tasks import MODELS, Plain, make_job, plain_predictions, predicted, write_data
from tests.support.unsplit import optimise

TEXT, CHAIN = "text-classification", {"model.backbones": 2, "model.embedding_blocks": 1}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return functools.cache(lambda task: make_job(tmp_path_factory.mktemp(task), task))


@pytest.mark.parametrize(
    "task", [TEXT, *(pytest.param(task, marks=pytest.mark.slow) for task in MODELS if task != TEXT)]
)
def test_a_chain_trains_evaluates_predicts_and_exports_as_transformers_does(jobs, task, tmp_path, monkeypatch):
    sent, send = [], Mailbox.send_tensors

    def watched(self, peer, body, step, micro_batch, tensors, *rest):
        sent.extend([tensors] if peer.startswith("backbone") else [])
        send(self, peer, body, step, micro_batch, tensors, *rest)

    monkeypatch.setattr(Mailbox, "send_tensors", watched)
    job, held_out = jobs(task), Path(jobs(task)["data.eval"])
    run, plain = train(job | CHAIN, tmp_path / "run"), Plain(job["model.pretrained"], task)
    assert {name for one in sent for name in one.keys() - floating(one).keys()} == {"extents"}
    assert {one["hidden"].shape[-1] for one in sent if one} == {32}
    assert run.column("loss", "eval")[0] == pytest.approx(plain.evaluation_loss(held_out, 4), abs=1e-5)
    rows, rates = (
        plain.rows(Path(job["data.train"])),
        [TINY[f"optimizer.{key}"] for key in ("lr", "warmup_steps", "decay_steps")],
    )
    weights = [weight for weight in plain.model.parameters() if weight.requires_grad]
    losses, norms = optimise(
        weights, lambda some: plain.model(**plain.batch(some)).loss, [rows[at : at + 4] for at in (0, 4, 8)], *rates
    )
    assert run.losses == pytest.approx(losses, rel=1e-4) and run.column("grad_norm") == pytest.approx(norms, rel=1e-3)
    splitfl.Run(run.path).export(tmp_path / "export")
    exported, last = Plain(tmp_path / "export", task), run.lines("eval")[-1]
    assert exported.evaluation_loss(held_out, 4) == pytest.approx(last["loss"], abs=1e-5)
    assert last["rows"] == 6 and last.keys() >= {"map" if task == "detection" else "accuracy"}
    monkeypatch.setattr("splitfl.tasks.detection.THRESHOLD", 0)  # A tiny model is sure of nothing.
    ours = [row["prediction"] for row in predicted(run.path, held_out, tmp_path / "out.csv")]
    assert len(ours) == 6
    if task == "detection":
        assert_detects_as(exported, held_out, list(map(json.loads, ours)))
    else:
        assert ours == plain_predictions(exported, held_out)


def assert_detects_as(plain, data, ours):
    images, expected = [Image.open(path) for path, _ in plain.rows(data)], []
    for batch in (images[:4], images[4:]):  # As the run's: a convolution sees an image's padding.
        with torch.no_grad():
            outputs = plain.model(**plain.processor(batch, return_tensors="pt"))
        expected += plain.processor.post_process_object_detection(outputs, 0, [image.size[::-1] for image in batch])
    for found, theirs in zip(ours, expected, strict=True):
        order = theirs["scores"].argsort(descending=True)
        assert len(found) == plain.model.config.num_queries
        assert [one["label"] for one in found] == [plain.model.config.id2label[int(n)] for n in theirs["labels"][order]]
        assert [one["score"] for one in found] == pytest.approx(theirs["scores"][order].tolist(), abs=1e-5)
        assert np.array([one["box"] for one in found]) == pytest.approx(theirs["boxes"][order].numpy(), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["seq2seq", "image-classification"])
def test_lora_with_dropout_and_a_codec_resumes_to_the_bit_and_peft_loads_its_adapter(jobs, task, tmp_path):
    from peft import PeftModel

    job = jobs(task) | {"lora.rank": 2, "model.dropout": 0.1, "wire.gradients": "q8", "train.micro_batches": 2}
    job |= {"data.augment": True, "parties.backbone.recompute": True, "train.eval_every": 2, "optimizer.lr": 0.03}
    train(job | {"train.steps": 2}, tmp_path / "resumed")
    assert_same_run(train(job, tmp_path / "resumed"), run := train(job, tmp_path / "straight"))
    splitfl.Run(run.path).export(tmp_path / "adapter", adapter=True)
    splitfl.Run(run.path).export(tmp_path / "merged")
    adapted, losses = Plain(job["model.pretrained"], task), run.column("loss", "eval")
    adapted.model = PeftModel.from_pretrained(adapted.model, tmp_path / "adapter")
    for plain in (adapted, Plain(tmp_path / "merged", task)):
        assert plain.evaluation_loss(Path(job["data.eval"]), 2) == pytest.approx(losses[-1], abs=1e-5) != losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["seq2seq", "image-classification", "detection"])
def test_frozen_weights_in_bf16_change_the_loss_by_their_rounding_alone(jobs, task, tmp_path):
    job = jobs(task) | {"lora.rank": 2, "train.steps": 1}
    run = train(job | {f"parties.{role}.frozen_precision": "bf16" for role in PARTIES}, tmp_path / "run")
    plain = Plain(job["model.pretrained"], task)
    trained = run.weights()
    for name, weight in plain.model.named_parameters():
        if weight.ndim > 1 and name not in trained:
            weight.data = weight.data.bfloat16().float()
    assert run.column("loss", "eval")[0] == pytest.approx(plain.evaluation_loss(Path(job["data.eval"]), 4), abs=1e-5)


def test_two_owners_get_the_model_of_their_rows_together(jobs, tmp_path):
    job = jobs("token-classification") | {"train.steps": 1, "optimizer.warmup_steps": 0}
    lines = Path(job["data.train"]).read_text().splitlines(True)
    for name, part in (("north", lines[:2]), ("south", lines[2:4])):
        (tmp_path / f"{name}.jsonl").write_text("".join(part))
    owners = {f"owners.{name}.train": str(tmp_path / f"{name}.jsonl") for name in ("north", "south")}
    shared, pooled = (
        train(job | owners | {"data.train": None, "train.batch_size": 2}, tmp_path / "shared"),
        train(job, tmp_path / "pooled"),
    )
    for name, kind in (("loss", "train"), ("grad_norm", "train"), ("loss", "eval")):
        assert shared.column(name, kind) == pytest.approx(pooled.column(name, kind), rel=1e-4)


def test_a_new_head_gets_the_datas_classes_from_a_csv_file_with_its_own_columns(jobs, tmp_path):
    (data := tmp_path / "rows.csv").write_text(
        "\ufeffText,Topic\r\n\r\n" + "anna,person\r\nparis,Place\r\nrome,place \r\nred,colour\r\n"
    )
    job = jobs(TEXT) | {"data.train": str(data), "data.eval": str(data), "train.steps": 25, "optimizer.lr": 0.01}
    with pytest.raises(splitfl.InputError, match=r"has no column label, only text, topic; .* data\.columns"):
        splitfl.train(job, out=tmp_path / "run")
    splitfl.train(job, {"data.columns": {"label": "Topic"}}, out=tmp_path / "run").export(tmp_path / "export")
    pipeline = transformers.pipeline(TEXT, str(tmp_path / "export"))
    ours = [row["prediction"] for row in predicted(tmp_path / "run", data, tmp_path / "out.csv")]
    assert (
        ours
        == [one["label"] for one in pipeline(["anna", "paris", "rome", "red"])]
        == ["person", "Place", "Place", "colour"]
    )


@pytest.mark.slow
def test_a_causal_model_classifies_texts_though_it_has_no_padding_token(jobs, pretrained, tmp_path):
    shutil.copytree(pretrained("gpt2")["model.pretrained"], folder := tmp_path / "model")
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"eos_token_id": 0})
    )
    job = jobs(TEXT) | {
        "model.pretrained": str(folder),
        "model.task": TEXT,
        "data.tokenizer": jobs(TEXT)["model.pretrained"],
    }
    (run := splitfl.train(job, out=tmp_path / "run")).export(tmp_path / "export")
    expected = Plain(tmp_path / "export", TEXT).evaluation_loss(Path(job["data.eval"]), 1)
    assert run.evaluations[-1]["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("task", "rows", "change", "message"),
    [
        (TEXT, [{"text": "a", "label": {"name": "good"}}], {}, "line 1: a label should be a class's name or number"),
        (
            TEXT,
            [{"text": "a", "label": "fair"}] * 4,
            {"model.classes": ["good", "bad"]},
            "'fair' is none of the model's",
        ),
        (TEXT, [{"text": "a", "label": "good"}], {}, "fewer rows than train.batch_size"),
        (TEXT, None, {"model.options.hidden_size": 64}, "only a switch or a fraction"),
        (TEXT, None, {"model.task": "detection"}, "give it annotations in COCO's format"),
        (TEXT, None, {"model.head_blocks": 3}, "has 3 blocks"),
        (TEXT, None, {"model.pretrained": None, "model.task": TEXT}, "needs model.pretrained"),
        (TEXT, None, {"lora.rank": 2, "lora.targets": "q_proj"}, "bert has no q_proj, only query"),
        ("token-classification", [{"tokens": ["a", "b"], "tags": ["O"]}], {}, "2 words and 1 tags"),
        ("image-classification", [{"file_name": "absent.png", "label": "red"}], {}, "there is no image"),
    ],
)
def test_a_mistake_is_named(jobs, tmp_path, task, rows, change, message):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows or ())))
    settings = jobs(task) | change | ({"data.train": str(tmp_path / "rows.jsonl")} if rows else {})
    with pytest.raises(splitfl.InputError, match=message):
        load_task(resolve(build(settings), "head"), tmp_path)


@pytest.mark.slow
@pytest.mark.extended
def test_the_commands_work_in_a_process_that_has_not_imported_transformers(jobs, tmp_path):
    job = jobs(TEXT)
    for command in (
        ["init", "--model", job["model.pretrained"], "--data", job["data.train"], "--set", "train.steps=2"],
        ["simulate", "-c", "job.yaml", "--out", "run"],
        ["predict", "run", "--data", job["data.eval"], "--to", "out.csv"],
    ):
        subprocess.run([sys.executable, "-m", "splitfl", *command], cwd=tmp_path, check=True)
    assert [row["id"] for row in read_csv(tmp_path / "out.csv")] == [f"row-{number}" for number in range(6)]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["roberta", "bart"])
def test_peft_loads_the_adapter_of_a_classifier_with_a_head_of_several_layers(jobs, family, tmp_path):
    from peft import PeftModel

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "decoder_layers": 1}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=24, pad_token_id=0, eos_token_id=3, num_labels=2, **sizes
    )
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "model")
    job = jobs(TEXT) | {"model.pretrained": tmp_path / "model", "data.tokenizer": jobs(TEXT)["model.pretrained"]}
    (run := splitfl.train(job, {"lora.rank": 2}, out=tmp_path / "run")).export(tmp_path / "adapter", adapter=True)
    run.export(tmp_path / "merged")
    plain = Plain(tmp_path / "merged", TEXT)
    plain.processor.model_input_names = ["input_ids", "attention_mask"]
    start = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model", num_labels=2)
    plain.model = PeftModel.from_pretrained(start, tmp_path / "adapter")
    assert plain.evaluation_loss(Path(job["data.eval"]), 4) == pytest.approx(run.evaluations[-1]["loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("labels", "known", "classes"),
    [("1234", "abcde", "1234"), ("01", "ab", "ab"), ("12", "0123", "0123"), ("Ba", "cab", "cab"), ("bd", "ab", "bd")],
)
def test_a_pretrained_head_is_kept_only_where_the_labels_are_surely_its_classes(labels, known, classes):
    assert Classes.fitting(labels, known).names == list(classes)


def test_every_word_gets_its_own_tag_though_the_tokenizer_drops_it(jobs, tmp_path):
    (tmp_path / "rows.jsonl").write_text(
        json.dumps({"tokens": ["a", "\u200b", "bob", "the"], "tags": ["O", "B-LOC", "B-PER", -100]})
    )
    task = load_task(
        resolve(build(jobs("token-classification") | {"data.eval": str(tmp_path / "rows.jsonl")}), "head"), tmp_path
    )
    assert task.dataset.evaluation_batch(0, 1).targets(range(1), 1)["labels"][0, :6].tolist() == [
        -100,
        0,
        2,
        1,
        -100,
        -100,
    ]


def test_an_entity_is_a_run_of_words_of_one_type():
    tags = ["B-PER", "I-PER", "B-PER", "O", "I-LOC", "I-LOC", "I-ORG", "S-ORG", "NOUN"]
    assert entities(tags) == {("PER", 0, 1), ("PER", 2, 2), ("LOC", 4, 5), ("ORG", 6, 6), ("ORG", 7, 7), ("NOUN", 8, 8)}


def test_a_box_follows_its_object_through_augmentation():
    pixels = np.zeros((30, 40, 3), np.uint8)
    pixels[5:20, 8:19] = 255
    for seed in range(20):
        image, ((left, top, right, bottom),) = augmented(
            Image.fromarray(pixels), np.array([[8, 5, 19, 20]]), ["crop", "flip"], np.random.default_rng(seed)
        )
        assert image.getbbox() == (left, top, right, bottom) and image.size != (40, 30)


def test_the_map_is_1_for_the_true_boxes_and_falls_with_a_wrong_class(jobs, tmp_path):
    job = jobs("detection") | {"data.eval": str(write_data(tmp_path / "more", "detection", 3))}
    task = load_task(resolve(build(job), "head"), tmp_path)
    targets, figures = task.dataset.evaluation_batch(0, 3).targets(range(3), 1), []
    for labels in (targets["labels"], np.array([[0], [1], [1]])):
        (metrics := task.metrics()).observe(
            {"scores": 9 * torch.eye(4).numpy()[labels], "boxes": targets["boxes"]}, targets
        )
        figures.append(metrics.figures()["map"])
    assert figures[0] == 1 and 0.3 < figures[1] < 0.7
    (found,) = json.loads(
        metrics.predictions({"scores": 9 * np.eye(4)[labels], "boxes": targets["boxes"]}, targets)["prediction"][0]
    )
    left, top, width, height = json.loads(Path(job["data.eval"]).read_text())["annotations"][0]["bbox"]
    assert found["label"] == "red" and found["box"] == [left, top, left + width, top + height]
