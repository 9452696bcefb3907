"""A labelled task's dataset on any files, with a tiny stored model."""

import json
import shutil

from splitfl.job.load import build
from splitfl.job.resolved import Mode, resolve
from splitfl.tasks.registry import open_dataset
from tests.support.releases import RELEASE_2
from tests.support.text import FIELD_INPUTS

SAMPLES = FIELD_INPUTS / "labelled"
TEXT, TAGS, SEQ2SEQ = "text-classification", "token-classification", "seq2seq"


def settings_for(task, path, **data):
    found = {"model.pretrained": str(RELEASE_2 / task / "model"), "train.batch_size": 1, "data.shuffle": False}
    given = {key if "." in key else f"data.{key}": value for key, value in ({"train": path} | data).items()}
    return found | json.loads(json.dumps(given, default=str))


def dataset_for(task, path, run, mode=Mode.TRAIN, state=None, **data):
    """A key of `data` without a dot is one of the job's `data`."""
    return open_dataset(resolve(build(settings_for(task, path, **data)), "head", mode), run, state)


def model_with_classes(folder, names):
    """The tiny classifier, as if its head had been trained for those two."""
    shutil.copytree(RELEASE_2 / TEXT / "model", folder)
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"id2label": dict(enumerate(names)), "label2id": {name: n for n, name in enumerate(names)}}
    (folder / "config.json").write_text(json.dumps(settings))
    return {"model.pretrained": str(folder)}


def contents(dataset, key="data.train"):
    return [example.content for example in dataset.examples_of[key]]


def classes(dataset, key="data.train"):
    """Each row's, by name."""
    return [[dataset.classes.names[n] for n in dataset.numbers(example)] for example in dataset.examples_of[key]]


def written(folder, name, text):
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name
