"""For the tasks that are one of transformers' `problem_type`s: a job, and its comparison with plain transformers."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import splitfl
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.tasks.registry import load_task
from tests.support.jobs import train
from tests.support.tasks import Plain, make_job, predicted
from tests.support.unsplit import optimise

TEXT = "text-classification"


def job_of(folder, label_of, **settings):
    """A text classifier's job, whose model has those `settings`, and whose rows are labelled by their words."""
    job = make_job(folder, TEXT)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        job["model.pretrained"], ignore_mismatched_sizes=True, **settings
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model.pretrained"])
    inputs = tokenizer([row["text"] for row in rows_in(job["data.eval"])], padding=True, return_tensors="pt")
    with torch.no_grad():  # The first output is then positive, and the others' signs depend on the text.
        model.classifier.weight.normal_(generator=torch.Generator().manual_seed(0))
        model.classifier.bias -= model(**inputs).logits.mean(0)
        model.classifier.bias[0] += 1
    model.save_pretrained(job["model.pretrained"])
    for path in (Path(job["data.train"]), Path(job["data.eval"])):
        rows = [row | {"label": label_of(row["text"].split())} for row in rows_in(path)]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return job


def rows_in(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def head_of(job, folder, labels, suffix=".jsonl"):
    """The head's task, on a file with those labels, which are a CSV file's cells as they are written."""
    lines = [json.dumps({"text": "anna", "label": label}) for label in labels]
    if suffix == ".csv":
        lines = ["text,label", *(f"anna,{label}" for label in labels)]
    (path := folder / f"rows{suffix}").write_text("\n".join(lines))
    settings = {"data.train": str(path), "data.eval": str(path), "train.batch_size": 1}
    return load_task(resolve(build(job | settings), "head"), folder)


def labels_of(head):
    count = head.dataset.rows("data.eval")
    return head.dataset.evaluation_batch(0, count).targets(range(count), 1)["labels"].tolist()


def compare_with_transformers(job, vector_of, folder):
    """Returns the last evaluation, the predictions, and the export's logits with the labels of the held-out rows."""

    def output(plain, rows):
        inputs = plain.processor([row["text"] for row in rows], padding=True, return_tensors="pt")
        return plain.model(**inputs, labels=torch.tensor([vector_of(row["label"]) for row in rows]))

    run, plain = train(job | {"model.backbones": 2}, folder / "run"), Plain(job["model.pretrained"], TEXT)
    rows, held_out = rows_in(job["data.train"]), rows_in(job["data.eval"])
    rates = [job[f"optimizer.{key}"] for key in ("lr", "warmup_steps", "decay_steps")]
    batches = [rows[start : start + 4] for start in (0, 4, 8)]
    losses, norms = optimise(list(plain.model.parameters()), lambda some: output(plain, some).loss, batches, *rates)
    assert run.losses == pytest.approx(losses, rel=1e-4)
    assert run.column("grad_norm") == pytest.approx(norms, rel=1e-3)

    splitfl.Run(run.path).export(folder / "export")
    exported, last = Plain(folder / "export", TEXT), run.lines("eval")[-1]
    stated = exported.model.config.problem_type
    with torch.no_grad():
        result = output(exported, held_out)
    assert stated and stated == plain.model.config.problem_type
    assert last["loss"] == pytest.approx(float(result.loss), rel=1e-4)
    predictions = [row["prediction"] for row in predicted(run.path, job["data.eval"], folder / "out.csv")]
    return last, predictions, result.logits.numpy(), [vector_of(row["label"]) for row in held_out]
