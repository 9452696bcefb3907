"""For each labelled task: a tiny random model, generated data, and what plain transformers makes of them."""

import json

import numpy as np
import torch
import transformers
from PIL import Image

from examples.task_data import rectangles
from splitfl.inference.session import Session
from splitfl.runs.stored import StoredRun
from tests.support.columns import read_csv
from tests.support.jobs import TINY

WORDS = ["the", "a", "saw", "met", "red", "blue", "anna", "bob", "paris", "rome", "##s", "good", "bad"]
TAGS = {"anna": "B-PER", "bob": "B-PER", "paris": "B-LOC", "romes": "B-LOC"}
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}
_BLOCKS = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}
_RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
MODELS = {
    "text-classification": ("bert", "AutoModelForSequenceClassification", _BLOCKS | {"vocab_size": 24}),
    "token-classification": ("bert", "AutoModelForTokenClassification", _BLOCKS | {"vocab_size": 24}),
    "seq2seq": (
        "t5",
        "AutoModelForSeq2SeqLM",
        {"vocab_size": 24, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 3, "num_decoder_layers": 1}
        | {"num_heads": 4, "decoder_start_token_id": 0, "eos_token_id": 3},
    ),
    "image-classification": ("vit", "AutoModelForImageClassification", _BLOCKS | {"image_size": 16, "patch_size": 8}),
    "detection": (
        "detr",
        "AutoModelForObjectDetection",
        {"d_model": 32, "encoder_layers": 3, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
        | {"num_queries": 5, "backbone_config": _RESNET},
    ),
}
CLASSES = {
    "text-classification": ["Good", "Bad"],
    "token-classification": ["O", "B-PER", "B-LOC"],
    "image-classification": list(COLOURS),
    "detection": list(COLOURS),
}


def make_job(folder, task):
    """The checkpoint has a head for the data's classes, so that transformers can be compared from the first step."""
    family, auto, sizes = MODELS[task]
    torch.manual_seed(0)
    names = {"id2label": dict(enumerate(CLASSES[task]))} if task in CLASSES else {}
    model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(family, **sizes, **names))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder / "model")
    _preprocessor(task).save_pretrained(folder / "model")
    kept = {key: value for key, value in TINY.items() if key.startswith(("train.", "optimizer.", "timeouts."))}
    data = {f"data.{key}": str(write_data(folder / key, task, count)) for key, count in (("train", 12), ("eval", 6))}
    kept["train.micro_batches"] = 1
    return kept | data | {"model.pretrained": str(folder / "model"), "data.shuffle": False, "train.steps": 3}


def write_data(folder, task, count):
    folder.mkdir()
    rng = np.random.default_rng(count)
    if task in ("image-classification", "detection"):
        return rectangles(folder, COLOURS, count, 24, task == "detection")
    vocabulary = [*WORDS[:9], "romes"]
    with (folder / "rows.jsonl").open("w") as file:
        for number in range(count):
            words = [str(word) for word in rng.choice(vocabulary, rng.integers(2, 8))]
            row = {
                "text-classification": {"text": " ".join(words), "label": "good" if len(words) % 2 else "BAD"},
                "token-classification": {"tokens": words, "ner_tags": [TAGS.get(word, "O") for word in words]},
                "seq2seq": {"source": " ".join(words), "target": " ".join(words[::-2])},
            }[task]
            print(json.dumps(row | {"id": f"row-{number}"}), file=file)
    return folder / "rows.jsonl"


def _preprocessor(task):
    if task == "detection":
        return transformers.DetrImageProcessorPil(size={"shortest_edge": 24, "longest_edge": 40})
    if task == "image-classification":
        return transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    inputs = ["input_ids", "attention_mask"] + ["token_type_ids"] * (task != "seq2seq")
    return transformers.BertTokenizer(vocab=vocabulary, model_input_names=inputs)


class Plain:
    """A folder's model, and batches for it, as transformers' own examples make them."""

    def __init__(self, folder, task, **processing):
        self.task, self.model = task, getattr(transformers, MODELS[task][1]).from_pretrained(folder)
        if task in ("image-classification", "detection"):
            from transformers.models.auto.image_processing_auto import AutoImageProcessor

            self.processor = AutoImageProcessor.from_pretrained(folder, backend="pil", **processing)
        else:
            self.processor = transformers.AutoTokenizer.from_pretrained(folder)
        self.numbers = {name.lower(): number for number, name in self.model.config.id2label.items()}

    def rows(self, path):
        if self.task == "image-classification":
            return sorted(path.rglob("*.png"))
        if self.task != "detection":
            return list(map(json.loads, path.read_text().splitlines()))
        coco = json.loads(path.read_text())
        numbers = {one["id"]: self.numbers[one["name"]] for one in coco["categories"]}
        return [
            (path.parent / image["file_name"], one | {"category_id": numbers[one["category_id"]]})
            for image, one in zip(coco["images"], coco["annotations"], strict=True)
        ]

    def batch(self, rows):
        process, numbers, padded = self.processor, self.numbers, {"padding": True, "return_tensors": "pt"}
        if self.task == "detection":
            notes = [{"image_id": one["image_id"], "annotations": [one]} for _, one in rows]
            images = [Image.open(path) for path, _ in rows]
            # One at a time, or a box would be a share of the padded image, which the model does not predict.
            labels = [
                process(x, annotations=note, return_tensors="pt")["labels"][0]
                for x, note in zip(images, notes, strict=True)
            ]
            return {**process(images, return_tensors="pt"), "labels": labels}
        if self.task == "image-classification":
            batch = process(list(map(Image.open, rows)), return_tensors="pt")
            labels = [numbers[path.parent.name] for path in rows]
        elif self.task == "text-classification":
            batch, labels = (
                process([row["text"] for row in rows], **padded),
                [numbers[r["label"].lower()] for r in rows],
            )
        elif self.task == "seq2seq":
            batch, targets = (process([row[key] for row in rows], **padded) for key in ("source", "target"))
            labels = targets.input_ids.masked_fill(targets.attention_mask == 0, -100).tolist()
        else:
            batch, labels = process([row["tokens"] for row in rows], is_split_into_words=True, **padded), []
            for index, row in enumerate(rows):
                labels.append([-100] * batch.input_ids.shape[1])
                for word, tag in enumerate(row["ner_tags"]):
                    labels[-1][batch.word_to_tokens(index, word).start] = numbers[tag.lower()]
        return {**batch, "labels": torch.tensor(labels)}

    @torch.no_grad()
    def evaluation_loss(self, path, size):
        rows, total, count = self.rows(path), 0.0, 0
        for start in range(0, len(rows), size):
            labels = (batch := self.batch(rows[start : start + size]))["labels"]
            counted = len(labels) if self.task == "detection" else int((labels != -100).sum())
            total, count = total + counted * float(self.model(**batch).loss), count + counted
        return total / count


def predicted(run, data, path):
    Session.to_predict(StoredRun(run), [str(data)]).predict(path)
    return read_csv(path)


def plain_predictions(plain, data):
    """As `splitfl predict` writes them."""
    rows, names = plain.rows(data), plain.model.config.id2label
    batches = [plain.batch(rows[start : start + 4]) for start in range(0, len(rows), 4)]
    if plain.task == "seq2seq":
        written = [
            plain.model.generate(one["input_ids"], attention_mask=one["attention_mask"], max_new_tokens=32)
            for one in batches
        ]
        return [text for ids in written for text in plain.processor.batch_decode(ids, skip_special_tokens=True)]
    pairs = [pair for one in batches for pair in zip(plain.model(**one).logits.argmax(-1), one["labels"], strict=True)]
    return [" ".join(names[int(number)] for number in best[labels != -100].reshape(-1)) for best, labels in pairs]
