"""A record is the unit, nothing that is exported is fitted to the records, and what cannot be sound is refused."""

import json

import pytest

import splitfl
from splitfl.core.errors import InputError, SplitflError
from splitfl.data.vision import copies
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.tasks.registry import load_task, open_dataset
from tests.privacy.dp.support import table_job, write_lines, write_table
from tests.support import labelled
from tests.support.hub import on
from tests.support.jobs import train

DP = {"privacy.dp.epsilon": 8}


def dataset_of(job, folder, party="head"):
    return open_dataset(resolve(build(job), party), folder, None)


def test_a_language_models_record_has_one_row_to_itself_and_its_copies_have_none(tmp_path):
    records = [{"text": text} for text in ("ab", "cd", "ab", "e" * 99)]
    dataset = dataset_of(
        DP | {"data.train": write_lines(tmp_path / "a.jsonl", records), "data.seq_length": 8}, tmp_path
    )
    batch = dataset.batch("data.train", [0, 1, 2], 3)
    assert dataset.rows("data.train") == 3 and batch.counted.sum(1).tolist() == [2, 2, 8]


def test_one_record_more_moves_no_other_text_in_or_out_of_training(tmp_path):
    def trained_on(name, texts):
        job = DP | {"data.seq_length": 8, "data.eval_fraction": 0.2}
        path = write_lines(tmp_path / name, [{"text": text} for text in texts])
        dataset = dataset_of(job | {"data.train": path}, tmp_path)
        rows = dataset.rows("data.train")
        return {row.tobytes() for row in dataset.corpora["data.train"].read(list(range(rows)), rows)}

    texts = [str(number) for number in range(200)]
    without = trained_on("a.jsonl", texts)
    assert 140 < len(without) < 180
    for place in (0, 7):
        assert len(trained_on(f"{place}.jsonl", [*texts[:place], "new", *texts[place:]]) ^ without) <= 1


def test_one_record_more_moves_no_other_row_in_or_out_of_training_at_either_end(tmp_path):
    job = table_job(tmp_path, rows=200) | {"data.eval_fraction": 0.2}
    without = dataset_of(job, tmp_path, "head").kept["data.train"]
    header, first, *lines = (tmp_path / "rows.csv").read_text().splitlines()
    (tmp_path / "rows.csv").write_text("\n".join([header, first, "30,york,no", *lines]))
    with_it = dataset_of(job, tmp_path, "embedding").kept["data.train"]
    assert 140 < len(without) < 180 and with_it[with_it > 1].tolist() == (without + 1).tolist()


def test_an_images_identity_can_be_free_of_the_other_files(tmp_path):
    first, second = tmp_path / "a", tmp_path / "b"
    first.write_bytes(b"a")
    second.write_bytes(b"b")
    assert copies.identities([first], whole=True)[first] == copies.identities([first, second], whole=True)[first]


def test_running_text_has_no_records(tmp_path):
    (tmp_path / "a.txt").write_text("words " * 99)
    with pytest.raises(InputError, match=r"a\.txt is one long run of text"):
        dataset_of(DP | {"data.train": str(tmp_path / "a.txt")}, tmp_path)


def test_a_tables_copies_count_once_unless_they_have_ids(tmp_path):
    job = table_job(tmp_path) | {"data.train": write_table(tmp_path / "a.csv", 80, more=[(30, "york", "no")] * 5)}
    assert [dataset_of(job, tmp_path, party).rows("data.train") for party in ("embedding", "head")] == [81, 81]
    header, *lines = (tmp_path / "a.csv").read_text().splitlines()
    (tmp_path / "a.csv").write_text("\n".join([f"id,{header}", *(f"{n},{line}" for n, line in enumerate(lines))]))
    assert dataset_of(job | {"data.id": "id"}, tmp_path).rows("data.train") == 85


@pytest.mark.parametrize(
    "stated", [{}, {"privacy.dp.ranges": {"Age": [18, 90]}, "privacy.dp.categories": {"town": ["Leeds", "York"]}}]
)
def test_a_tables_preprocessing_is_the_same_whatever_its_rows(stated, tmp_path):
    job = table_job(tmp_path) | stated
    other = job | {"data.train": write_table(tmp_path / "other.csv", 60, 1, [(1e6, "atlantis", "no")] * 2)}
    for party in ("embedding", "head"):
        ours, theirs = (dataset_of(one, tmp_path, party).kept_data_state() for one in (job, other))
        assert ours == theirs and "atlantis" not in json.dumps(theirs)


def test_a_tables_rare_class_must_be_listed(tmp_path):
    job = table_job(tmp_path) | {"data.train": write_table(tmp_path / "a.csv", 80, more=[(30, "york", "measles")])}
    with pytest.raises(InputError, match=r"'measles' has too few records \(1\).*privacy\.dp\.categories"):
        dataset_of(job, tmp_path)
    with pytest.raises(InputError, match="hold none of the classes"):
        dataset_of(job | {"privacy.dp.categories": {"labels": ["no", "yes"]}}, tmp_path)
    classes = ["no", "yes", "measles", "mumps"]
    assert list(dataset_of(job | {"privacy.dp.categories": {"labels": classes}}, tmp_path).labels.classes) == classes


def test_a_regressions_scale_comes_from_the_job(tmp_path):
    job = table_job(tmp_path) | {"data.labels": "age"}
    with pytest.raises(InputError, match=r"privacy\.dp\.ranges: \{age"):
        dataset_of(job, tmp_path)
    labels = dataset_of(job | {"privacy.dp.ranges": {"age": [0, 100]}}, tmp_path).labels
    assert (labels.mean, labels.deviation) == (50, 25)


@pytest.mark.slow
def test_a_classifiers_rare_class_must_be_listed(tmp_path):
    records = [{"text": f"good {n}", "label": "flu" if n % 2 else "cold"} for n in range(30)]
    path = write_lines(tmp_path / "a.jsonl", [*records, {"text": "bad", "label": "measles"}])
    job = labelled.settings_for(labelled.TEXT, path) | DP
    with pytest.raises(InputError, match=r"'measles' has too few records \(1\).*model\.classes"):
        load_task(resolve(build(job), "head"), tmp_path)
    assert load_task(resolve(build(job | {"model.classes": ["flu", "cold", "measles"]}), "head"), tmp_path).dataset


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"privacy.warmup_steps": 5}, "outside its budget"),
        ({"privacy.narrow": 8}, "mixes the records"),
        ({"train.frozen": ["embedding"]}, "fitted to the rows"),
        ({"parties.embedding.precision": "fp16"}, "a loss scale would react"),
        ({"privacy.dp.ranges": {"height": [0, 1]}}, "height, which is no column"),
        ({"privacy.dp.ranges": {"age": [5, 1]}}, "a lowest number and a higher one"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_task(resolve(build(table_job(tmp_path) | settings), "embedding"), tmp_path)


def test_the_training_rows_cannot_be_evaluated(tmp_path):
    text = DP | {"data.train": write_lines(tmp_path / "a.jsonl", [{"text": "words"}])}
    for job in (text, table_job(tmp_path)):
        with pytest.raises(InputError, match="cannot be the training data"):
            dataset_of(job | {"data.eval": job["data.train"]}, tmp_path)


def test_by_columns_is_refused(tmp_path):
    job = table_job(tmp_path, owners=("bank", "shop")) | {"federation.by": "columns", "owners.bank.labels": "labels"}
    with pytest.raises(InputError, match="by columns every owner knows"):
        load_task(resolve(build(job), "bank-head"), tmp_path)


def with_batch_norm(role):
    import torch

    from splitfl.engines.torch.tabular import Head

    first = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    return {"embedding": first, "backbone": torch.nn.Identity(), "head": Head([4, 2])}[role]


@pytest.mark.slow
def test_a_batch_norm_is_refused(tmp_path):
    import numpy as np

    np.savez(tmp_path / "a.npz", input=np.eye(3, dtype=np.float32), labels=np.arange(3) % 2)
    job = on("torch") | DP | {"model.family": f"{__name__}:with_batch_norm", "data.train": str(tmp_path / "a.npz")}
    with pytest.raises(SplitflError, match="running_mean keeps statistics of the records"):
        train(job, tmp_path / "run")


@pytest.mark.slow
def test_a_table_learns_with_nothing_else_set(tmp_path):
    job = on("torch") | DP | {"model.family": "tabular", "data.train": write_table(tmp_path / "a.csv", 2000)}
    run = train(job | {"data.eval": write_table(tmp_path / "b.csv", 400, 1)}, tmp_path / "run")
    assert run.column("accuracy", "eval")[-1] > 0.85 and 7.9 < run.column("epsilon")[-1] <= 8
    again = splitfl.Run(run.path).evaluate(tmp_path / "b.csv")
    assert again["accuracy"] == run.column("accuracy", "eval")[-1]
