"""A small tokenizer, and what a job makes of some files."""

import json

import tokenizers

from splitfl.data.text.dataset import TextDataset
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from tests.support.jobs import ROOT

FIELD_INPUTS = ROOT / "tests" / "fixtures" / "field-inputs"
TEMPLATES = {
    path.stem: path.read_text() for path in sorted((ROOT / "tests" / "fixtures" / "templates").glob("*.jinja"))
}
SPECIALS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
SPECIALS += ["[INST]", "[/INST]", "<start_of_turn>", "<end_of_turn>"]
VOCAB = 400


def make_tokenizer(folder, template=None):
    """It opens each text with <s>, and has learnt the words of the field inputs."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    texts = [path.read_text() for path in sorted(FIELD_INPUTS.glob("*.jsonl"))] + ["is turquoise 12 12 is crimson"] * 9
    tokenizer.train_from_iterator(texts, VOCAB, min_frequency=1, special_tokens=SPECIALS, show_progress=False)
    return save_tokenizer(tokenizer, folder, template, opens=True)


def save_tokenizer(tokenizer, folder, template=None, opens=False):
    """If it `opens` a text, it does so with <s>."""
    if opens:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>"} | ({"chat_template": template} if template else {})
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def dataset_of(path, run, **data):
    settings = {"train": path, "seq_length": 256, "shuffle": False} | data
    config = build(json.loads(json.dumps({f"data.{k}": v for k, v in settings.items()}, default=str)))
    return TextDataset(resolve(config, "head"), run)


def rows_of(dataset, key="data.train"):
    return dataset.corpora[key].path.read_bytes()
