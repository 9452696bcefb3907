"""What `predict` writes beside a class, and figures that are those of what it writes."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import splitfl
from splitfl.inference.session import Session
from splitfl.runs.stored import StoredRun
from tests.support.columns import read_csv
from tests.support.labelled import SAMPLES, SEQ2SEQ, TAGS, TEXT, dataset_for, settings_for, written
from tests.support.tasks import Plain, make_job, predicted
from tests.support.text import write_records

WORDS = ["anna", "bob", "rome"]


def trained(folder, task, rows, **settings):
    path = write_records(folder / "rows.jsonl", rows)
    job = settings_for(task, path, eval=path) | {"train.steps": 1, "train.eval_every": 0} | settings
    return splitfl.train(job, out=folder / "run"), path


@pytest.mark.parametrize(("names", "positive"), [(["no", "yes"], "NO"), (["a", "b", "c"], "b")])
def test_score_is_that_of_the_positive_class_and_more_classes_get_one_each(tmp_path, names, positive):
    rows = [{"text": text, "label": name} for text, name in zip(WORDS, names, strict=False)]
    run, path = trained(tmp_path, TEXT, rows, **{"data.positive": positive})
    run.export(tmp_path / "export")
    plain = Plain(tmp_path / "export", TEXT)
    expected = plain.model(**plain.batch(rows)).logits.softmax(1).detach().numpy()
    predicted(run.path, path, tmp_path / "out.csv")
    found = predicted(run.path, path, tmp_path / "out.csv")  # It replaces its own file.
    columns = {"score": names.index(positive.lower())}
    if len(names) > 2:
        columns |= {f"score_{name}": number for number, name in enumerate(names)}
    assert list(found[0]) == ["prediction", *columns]
    scores = [[float(row[name]) for name in columns] for row in found]
    np.testing.assert_allclose(scores, expected[:, list(columns.values())], atol=1e-6)


def test_a_table_can_be_scored_for_its_other_class(tmp_path):
    path = written(tmp_path, "a.csv", "age,labels\n" + "".join(f"{age},{age > 4}\n" for age in range(10)))
    job = {"model.family": "tabular", "data.train": str(path), "train.steps": 5, "train.batch_size": 8}
    run = splitfl.train(
        job | {f"parties.{role}.engine": "torch" for role in ("embedding", "backbone", "head")}, out=tmp_path / "run"
    )
    usual = predicted(run.path, path, tmp_path / "usual.csv")
    Session.to_predict(StoredRun(run.path), [str(path)], pairs=["data.positive=false"]).predict(tmp_path / "other.csv")
    other = read_csv(tmp_path / "other.csv")
    assert [1 - float(row["score"]) for row in other] == pytest.approx([float(row["score"]) for row in usual], abs=1e-6)
    assert float(usual[-1]["score"]) > 0.5


def test_a_positive_class_that_the_model_lacks_is_refused_before_training(tmp_path):
    rows = [{"text": "anna", "label": "no"}, {"text": "bob", "label": "yes"}]
    with pytest.raises(splitfl.InputError, match=r"data\.positive: 'fraud' is none of the model's classes \(no, yes\)"):
        trained(tmp_path, TEXT, rows, **{"data.positive": "fraud"})


LEARNS = {
    "train.steps": 40,
    "train.batch_size": 3,
    "optimizer.lr": 1e-2,
    "optimizer.warmup_steps": 1,
    "optimizer.schedule": "constant",
}


@pytest.mark.parametrize("generation", [{}, {"no_repeat_ngram_size": 1}], ids=["greedy", "no repeats"])
@pytest.mark.slow
def test_exact_match_is_that_of_the_texts_that_predict_writes(tmp_path, generation):
    model = Path(make_job(tmp_path, SEQ2SEQ)["model.pretrained"])
    path = model / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | generation))
    targets = ["red blue", "red < blue", "paris met paris"]
    rows = [{"source": source, "target": target} for source, target in zip(WORDS, targets, strict=True)]
    run, path = trained(tmp_path, SEQ2SEQ, rows, **LEARNS, **{"model.pretrained": str(model)})
    texts = [row["prediction"] for row in predicted(run.path, path, tmp_path / "out.csv")]
    assert run.evaluations[-1]["accuracy"] == 1
    assert [text == target for text, target in zip(texts, targets, strict=True)] == [True, False, not generation]
    assert run.evaluations[-1]["exact_match"] == pytest.approx(1 / 3 if generation else 2 / 3)


@pytest.mark.slow
def test_an_entity_past_the_cut_counts_as_missed(tmp_path):
    rows = [
        {"tokens": [name, "saw", "the", "the", "rome"], "tags": ["B-PER", "O", "O", "O", "B-LOC"]} for name in WORDS
    ]
    model = {"model.pretrained": make_job(tmp_path, TAGS)["model.pretrained"]}
    run, _ = trained(tmp_path, TAGS, rows, **LEARNS | model | {"data.seq_length": 5})
    assert run.evaluations[-1]["f1"] == pytest.approx(2 * 1 * 0.5 / (1 + 0.5))


@pytest.mark.slow
def test_the_characters_that_t5_lacks_are_named(tmp_path):
    dataset = dataset_for(SEQ2SEQ, SAMPLES / "rules.jsonl", tmp_path, **{"model.pretrained": "google-t5/t5-small"})
    (warning,) = dataset.warnings
    assert "4 of 4 examples have characters that the tokenizer lacks" in warning
    assert "'<' '{' '}'" in warning


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    """A tiny NLLB."""
    folder = tmp_path_factory.mktemp("nllb")
    vocabulary = {token: n for n, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuy"])}
    codes = ["eng_Latn", "fra_Latn", "deu_Latn"]
    transformers.NllbTokenizer(vocabulary, [], extra_special_tokens=codes).save_pretrained(folder)
    sizes = {"d_model": 16, "encoder_layers": 3, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    config = transformers.M2M100Config(vocab_size=40, encoder_attention_heads=2, decoder_attention_heads=2, **sizes)
    torch.manual_seed(0)
    transformers.M2M100ForConditionalGeneration(config).save_pretrained(folder)
    return {"model.pretrained": str(folder)}


@pytest.mark.parametrize("languages", [{}, {"source_language": "eng_Latn", "target_language": "fr"}])
def test_a_multilingual_translator_asks_for_its_languages(tmp_path, translator, languages):
    with pytest.raises(splitfl.InputError, match=r"set data\.source_language and data\.target_language .*fra_Latn"):
        dataset_for(SEQ2SEQ, SAMPLES / "french.jsonl", tmp_path, **translator, **languages)


def test_a_translator_learns_and_writes_the_language_that_the_job_names(tmp_path, translator):
    path, languages = SAMPLES / "french.jsonl", {"source_language": "deu_Latn", "target_language": "fra_Latn"}
    job = settings_for(SEQ2SEQ, path, eval=path, seq_length=12, **translator, **languages)
    run = splitfl.train(job | {"train.steps": 1, "train.batch_size": 2}, out=tmp_path / "run")
    run.export(tmp_path / "export")
    plain = Plain(tmp_path / "export", SEQ2SEQ)
    batch = plain.processor(["good day", "thanks"], text_target=["bonjour", "merci"], padding=True, return_tensors="pt")
    firsts = [int(batch[name][0, 0]) for name in ("input_ids", "labels")]
    assert plain.processor.convert_ids_to_tokens(firsts) == ["deu_Latn", "fra_Latn"]
    labels = batch.pop("labels")
    loss = plain.model(**batch, labels=labels.masked_fill(labels == 1, -100)).loss
    assert run.evaluations[-1]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    ids = plain.model.generate(**batch, max_new_tokens=12)
    assert ids[0, 1] == firsts[1]
    texts = [row["prediction"] for row in predicted(run.path, path, tmp_path / "out.csv")]
    assert texts == plain.processor.batch_decode(ids, skip_special_tokens=True)
