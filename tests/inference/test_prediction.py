"""`splitfl predict`: what it costs, and what its file holds."""

import numpy as np
import pytest

import splitfl
from splitfl.data.labels import Labels
from splitfl.engines.sequence import CacheIndex
from splitfl.inference.prediction import Predicted
from splitfl.runtime.party import texts
from splitfl.tasks.metrics import Metrics
from tests.support.columns import read_csv
from tests.support.hub import on
from tests.support.jobs import LENGTH
from tests.support.tasks import predicted


def test_prompts_share_one_tokenizer_and_go_round_in_whole_batches(pretrained, tmp_path, monkeypatch):
    settings = on("torch") | {"data.tokenizer": "bytes", "train.steps": 0, "generation.drafts": "none"}
    run = splitfl.train(pretrained("gpt2"), settings, out=tmp_path / "run")
    prompts = ["AB", "C", "DEF", "0", "12"]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    expected = [run.generate(prompt, max_tokens=LENGTH) for prompt in prompts[::2]]

    opened, open_tokenizer = [], texts.open_tokenizer
    sizes, advance = set(), CacheIndex.advance

    def counted(*arguments):
        opened.append(arguments)
        return open_tokenizer(*arguments)

    def watched(index, runs, fresh):
        sizes.add(sum(run.count > 0 for run in runs))
        return advance(index, runs, fresh)

    monkeypatch.setattr(texts, "open_tokenizer", counted)
    monkeypatch.setattr(CacheIndex, "advance", watched)
    monkeypatch.setattr("splitfl.inference.generation.MAX_TEXTS", 3)
    rows = predicted(run.path, tmp_path / "prompts.txt", tmp_path / "out.csv")
    assert [row["prediction"].lstrip("'") for row in rows[::2]] == expected and len(set(expected)) == 3
    assert len(opened) == 1 and sizes - {0} == {3, 2}


@pytest.mark.parametrize(
    ("scores", "written"), [([-1.5], "-1.5"), ([-1.5, 2, -1e-9], "-1.5 2 -1e-09"), ([-np.inf], "-inf")]
)
def test_a_regression_writes_plain_numbers(tmp_path, scores, written):
    columns = Metrics(labels=Labels(is_regression=True)).predictions({"scores": np.array([scores])}, {})
    Predicted(None, columns, [0]).write(tmp_path / "out.csv")
    assert read_csv(tmp_path / "out.csv") == [{"prediction": written}]


@pytest.mark.parametrize(
    ("text", "written"),
    [("=1+1", "'=1+1"), (" @A1", "' @A1"), ("-1.5 2", "'-1.5 2"), ("-inf", "'-inf"), ("-1", "-1"), ("a-b", "a-b")],
)
def test_a_text_that_begins_like_a_formula_stays_text(tmp_path, text, written):
    Predicted([text], {"prediction": [text]}, [0]).write(tmp_path / "out.csv")
    assert read_csv(tmp_path / "out.csv") == [{"id": written, "prediction": written}]
