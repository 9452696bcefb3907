"""Owners with different columns train the model of the joined table."""

import itertools
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from sklearn.metrics import roc_auc_score

import splitfl
from examples import customers
from splitfl.job.load import build
from splitfl.launch import verify
from splitfl.launch.training import simulate
from splitfl.reporting.console import describe_summary
from tests.support.columns import BANK, IDS, INSURER, TABLES, by_columns, known_to, read_csv, shared_rows, unseeded
from tests.support.commands import command
from tests.support.hub import on
from tests.support.jobs import train, write_job
from tests.support.own import arrays
from tests.support.taps import Tap


def encoded(table, rows, features):
    """From the exported preprocessing, as docs/tables.md describes it."""
    inputs = []
    for feature in features.values():
        cells = table[feature["name"]][rows].astype(str)
        own = [np.where(np.isin(cells, feature["categories"]), cells == name, np.nan) for name in feature["categories"]]
        if edges := feature["edges"]:
            x = np.where(cells == "", "nan", cells).astype(float)
            own = [np.clip((x - low) / (high - low), 0, 1) for low, high in itertools.pairwise(edges)]
            own += [np.isnan(x)] * (feature["empty"] > 0)
        inputs += [np.nan_to_num(values - mean) for values, mean in zip(own, feature["means"], strict=True)]
    return torch.tensor(np.array(inputs).T, dtype=torch.float32)


def scores_of(folder, weights, owners, rows):
    fitted = json.loads((folder / "preprocessing.json").read_text())

    def dense(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    inputs = {f"{owner}-embedding": TABLES[owner] for owner in owners}
    parts = [
        dense(f"{name}.dense", encoded(table, rows, fitted[name]["features"])).tanh() for name, table in inputs.items()
    ]
    return dense("head.dense", dense("backbone.layers.0", torch.cat(parts, 1)).relu())


def exported(run, folder):
    splitfl.Run(run).export(folder)
    return {
        name: torch.tensor(array, requires_grad=True) for name, array in load_file(folder / "model.safetensors").items()
    }


@pytest.mark.parametrize(
    ("owners", "protected"), [(("bank", "insurer"), True), (("bank", "insurer", "shop"), False)], ids=["two", "three"]
)
def test_the_losses_are_those_of_a_plain_model_on_the_joined_table(tmp_path, engine, owners, protected):
    job = unseeded(by_columns(tmp_path, owners)) | engine | {"data.shuffle": False, "data.eval_fraction": None}
    job |= {} if protected else {"privacy.labels": False}
    job |= {"optimizer.warmup_steps": 0, "optimizer.lr": 0.01, "train.micro_batches": len(owners) - 1}
    weights = exported(train(job | {"train.steps": 0}, tmp_path / "run").path, tmp_path / "first")
    trained = [weight for name, weight in weights.items() if not (protected and name.startswith("insurer"))]
    groups = [[weight for weight in trained if weight.ndim == rank] for rank in (1, 2)]
    adam = torch.optim.AdamW(
        [{"params": own, "weight_decay": 1.5 * n} for n, own in enumerate(groups)], 0.01, (0.9, 0.95)
    )
    losses = []
    for rows in np.resize(shared_rows(owners), (20, 64)):
        scores = scores_of(tmp_path / "first", weights, owners, rows)
        loss = torch.nn.functional.cross_entropy(scores, torch.tensor(BANK["default"][rows] == "yes").long())
        adam.zero_grad(), loss.backward(), adam.step(), losses.append(loss.item())
    assert train(job | {"train.steps": 20}, tmp_path / "run").losses == pytest.approx(losses, abs=1e-5)
    assert losses[-1] < 0.9 * losses[0]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The labels are text that a spreadsheet or a browser would run."""
    folder = tmp_path_factory.mktemp("columns")
    job = by_columns(folder) | {"train.steps": 30, "train.batch_size": 256}
    labels = np.where(BANK["default"] == "yes", "=<b>1+1", "-no")
    customers.write(folder / "bank.csv", BANK | {"default": labels}, known_to("bank"))
    return simulate(build(job), folder / "run")


def test_the_summary_and_the_report_set_the_joint_model_beside_the_labels_owner_alone(trained):
    found, last = json.loads((trained.run / "comparison.json").read_text()), splitfl.Run(trained.run).evaluations[-1]
    assert found["joint"]["auc"] == last["auc"] > found["alone"]["auc"] + 0.05 and "owners" not in last
    assert last["rows"] == found["alone"]["rows"] == pytest.approx(len(shared_rows(["bank", "insurer"])) / 4, abs=1)
    assert np.trapz(found["joint_roc"], dx=0.01) == pytest.approx(last["auc"], abs=0.01)
    assert f"AUC {found['alone']['auc']:.4f} for bank alone" in describe_summary(trained)
    assert splitfl.Run(trained.run).evaluate() == last
    command("audit", trained.run), command("report", trained.run)
    page = (trained.run / "report.html").read_text()
    assert "ROC curve" in page and "bank alone" in page and "labels read at AUC" in page and "<b>1+1" not in page


@pytest.fixture(scope="module")
def new_rows(tmp_path_factory):
    """Without labels. The insurer lacks the bank's last customer."""
    folder = tmp_path_factory.mktemp("new")
    customers.write(folder / "bank.csv", {name: BANK[name] for name in BANK if name != "default"}, np.arange(100))
    customers.write(folder / "insurer.csv", INSURER, np.arange(99)[::-1])
    return {owner: f"--data={owner}={folder / owner}.csv" for owner in ("bank", "insurer")}


def test_predictions_are_the_exported_models_in_the_order_of_the_owners_file(trained, new_rows, tmp_path, caplog):
    assert "Wrote 99 predictions" in command("predict", trained.run, *new_rows.values(), "--to", tmp_path / "out.csv")
    found = read_csv(tmp_path / "out.csv")
    expected = scores_of(tmp_path, exported(trained.run, tmp_path), ["bank", "insurer"], np.arange(99)).softmax(1)[:, 1]
    assert [row["id"] for row in found] == list(IDS[:99]) and "1 rows have no prediction" in caplog.text
    assert [float(row["score"]) for row in found] == pytest.approx(expected.tolist(), abs=1e-5)
    assert [row["prediction"] for row in found] == ["'=<b>1+1" if score > 0.5 else "'-no" for score in expected]
    with pytest.raises(splitfl.InputError, match="add --data insurer=FILE"):
        command("predict", trained.run, new_rows["bank"], "--to", tmp_path / "out.csv")
    with pytest.raises(splitfl.InputError, match="only the labels' owner gets the scores"):
        command("predict", trained.run, new_rows["insurer"], "--live", "--to", tmp_path / "out.csv")


def test_a_partners_column_in_another_unit_is_refused(trained, new_rows, tmp_path):
    customers.write(tmp_path / "cents.csv", INSURER | {"premium": INSURER["premium"] * 100}, np.arange(99))
    cents = f"--data=insurer={tmp_path}/cents.csv"
    with pytest.raises(splitfl.InputError, match="the column premium lies far from the training values"):
        command("predict", trained.run, new_rows["bank"], cents, "--to", tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


@pytest.fixture
def site(trained, tmp_path, ports):
    """The file of addresses. Each owner's folders are under its name."""
    shutil.copytree(trained.run, tmp_path / "bank")
    (tmp_path / "insurer").mkdir()
    shutil.move(tmp_path / "bank" / "insurer-embedding", tmp_path / "insurer")
    addresses = {f"parties.{name}.address": ports.take() for name in ("scheduler", "backbone", "bank-embedding")}
    return write_job(tmp_path / "site.yaml", addresses)


@pytest.mark.slow
def test_sites_predict_live_with_their_own_folders_alone(trained, new_rows, tmp_path, shell, site):
    partner = shell.start("predict", tmp_path / "insurer", "--live", new_rows["insurer"], "-c", site)
    shell.run("predict", tmp_path / "bank", "--live", new_rows["bank"], "-c", site, "--to", tmp_path / "live.csv")
    partner.wait()
    command("predict", trained.run, *new_rows.values(), "--to", tmp_path / "local.csv")
    assert read_csv(tmp_path / "live.csv") == read_csv(tmp_path / "local.csv")


@pytest.mark.slow
def test_only_its_own_site_is_told_which_column_was_refused(new_rows, tmp_path, shell, site):
    customers.write(tmp_path / "cents.csv", INSURER | {"premium": INSURER["premium"] * 100}, np.arange(99))
    partner = shell.start("predict", tmp_path / "insurer", "--live", f"--data=insurer={tmp_path}/cents.csv", "-c", site)
    arguments = "--live", new_rows["bank"], "-c", site, "--to", tmp_path / "live.csv"
    told = shell.run("predict", tmp_path / "bank", *arguments, status=2)
    assert "is not as in training" in told and "premium" not in told and "cents.csv" not in told
    assert "the column premium lies far" in partner.wait(2)


def test_the_audit_reads_the_labels_from_the_gradients_until_none_is_sent(tmp_path):
    job, leaks, sent = by_columns(tmp_path) | {"data.shuffle": False, "data.eval_fraction": None}, [], []
    for defended in (False, True):
        run = train(job | {"privacy.labels": defended}, tmp_path / str(defended), network=(tap := Tap()))
        command("audit", run.path)
        leaks.append(json.loads((run.path / "audit.json").read_text())["label_leak_auc"])
        sent.append(tap.payloads("insurer-embedding", "backbone", "gradients"))
    assert leaks[0] > 0.95 and leaks[1] == 0.5 and sent[1] == [b""] * 7
    gradients = np.frombuffer(sent[0][4], np.float32).reshape(64, -1)
    labels = BANK["default"][np.resize(shared_rows(["bank", "insurer"]), (7, 64))[4]] == "yes"
    assert roc_auc_score(labels, gradients @ gradients[labels.argmax()]) > 0.95


def test_an_evaluation_and_an_audit_refuse_files_that_would_hold_out_other_rows(tmp_path):
    run = train(by_columns(tmp_path) | {"train.steps": 1}, tmp_path / "run")
    customers.write(tmp_path / "insurer.csv", INSURER, shared_rows(["bank", "insurer"])[1:])
    for name in ("eval", "audit"):
        with pytest.raises(splitfl.InputError, match=r"another data\.\w+ \(row ids\); restore"):
            command(name, run.path)


def test_noise_on_the_gradients_is_added_on_the_way_to_the_partner(tmp_path, monkeypatch):
    monkeypatch.setattr("splitfl.privacy.secret.secrets", SimpleNamespace(token_bytes=bytes))  # Seeds the noise.
    job = by_columns(tmp_path) | {"privacy.labels": False, "privacy.gradients": {"clip": 0.01, "noise": 20}}
    run = train(job, tmp_path / "run", network=(tap := Tap()))
    theirs, own = (
        np.frombuffer(tap.payloads(f"{owner}-embedding", "backbone", "gradients")[0], np.float32)
        for owner in ("insurer", "bank")
    )
    # The head starts at 0, so the first true gradients are 0.
    assert theirs.std() == pytest.approx(0.01 * 20 / 64, rel=0.1) and not own.any()
    command("audit", run.path)
    assert json.loads((run.path / "audit.json").read_text())["label_leak_auc"] < 0.65


@pytest.mark.parametrize("label", ["policy", "premium"])
def test_many_classes_and_regression_with_an_owner_that_has_labels_alone(tmp_path, engine, label):
    job = by_columns(tmp_path) | engine | {"train.steps": 60, "owners.bank.features": []}
    customers.write(tmp_path / "bank.csv", {"customer": IDS, "default": INSURER[label]}, known_to("bank"))
    last = train(job, tmp_path / "run").lines("eval")[-1]
    data = [f"--data={owner}={tmp_path / owner}.csv" for owner in ("bank", "insurer")]
    command("predict", tmp_path / "run", *data, "--to", tmp_path / "out.csv")
    found, truth = read_csv(tmp_path / "out.csv"), dict(zip(IDS, INSURER[label], strict=True))
    scores = [f"score_{name}" for name in np.unique(INSURER[label])] if label == "policy" else []
    assert list(found[0]) == ["id", "prediction", *scores]
    if label == "policy":
        assert last["accuracy"] == 1 and all(row["prediction"] == truth[row["id"]] for row in found)
    else:
        error = np.sqrt(np.mean([(float(row["prediction"]) - truth[row["id"]]) ** 2 for row in found]))
        assert max(error, last["rmse"]) < 0.4 * INSURER[label].std() and last["rmse"] == pytest.approx(error, rel=0.5)


def test_one_owner_trains_a_table_with_a_provider(tmp_path):
    customers.write(tmp_path / "all.csv", INSURER | {"default": (dear := INSURER["premium"] > 600)}, np.arange(400))
    job = on("torch") | {"model.family": "tabular", "data.train": str(tmp_path / "all.csv"), "data.labels": "default"}
    run = train(job | {"data.eval_fraction": 0.25, "train.batch_size": 300}, tmp_path / "run")
    assert len(run.losses) == 36 and run.lines("eval")[-1]["auc"] > 0.95
    customers.write(tmp_path / "new.csv", INSURER, np.arange(400))
    command("predict", run.path, "--data", tmp_path / "new.csv", "--to", tmp_path / "out.csv")
    assert roc_auc_score(dear, [float(row["score"]) for row in read_csv(tmp_path / "out.csv")]) > 0.95


def test_a_custom_model_has_several_feature_parties(tmp_path):
    whole, job = arrays(90), on("torch") | {"model.family": "tests.support.own:joined", "federation.by": "columns"}
    np.savez(tmp_path / "new.npz", ids=whole["ids"][20:30], x=whole["x"][20:30, :3])
    np.savez(tmp_path / "shop.npz", ids=np.char.upper(whole["ids"][:9:-1]), x=whole["x"][:9:-1, 3:])
    job |= {"owners.the-shop.train": str(tmp_path / "shop.npz"), "owners.bank.train": str(tmp_path / "bank.npz")}
    np.savez(tmp_path / "bank.npz", ids=whole["ids"][:80], x=whole["x"][:80, :3], labels=whole["labels"][:80])
    job |= {"owners.bank.labels": "labels", "train.batch_size": 16, "train.steps": 80, "optimizer.lr": 0.03}
    job |= {"privacy.labels": False, "parties.the-shop-embedding.seed": 0}
    (tmp_path / "scratch").mkdir()
    assert verify.compare(build(job), 4, tmp_path / "scratch").beyond(1e-5) == []
    assert train(job | {"data.eval_fraction": 0.2}, tmp_path / "run").lines("eval")[-1]["accuracy"] > 0.75
    data = f"--data=bank={tmp_path}/new.npz", f"--data=the-shop={tmp_path}/shop.npz"
    command("predict", tmp_path / "run", *data, "--to", tmp_path / "out.csv")
    found = read_csv(tmp_path / "out.csv")
    assert [row["id"] for row in found] == list(whole["ids"][20:30])
    assert np.mean([int(row["prediction"]) for row in found] == whole["labels"][20:30]) >= 0.8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"owners.bank.labels": None}, "exactly one owner has the labels"),
        ({"federation.min_owners": 1}, "are for federation.by: rows"),
        ({"owners.insurer.id": None}, r"owners\.insurer\.id is not set"),
        ({"owners.insurer.id": "number"}, r"it needs number; check owners\.insurer\.id"),
        ({"lora.rank": 2}, r"lora\.rank does not apply to a tabular model"),
    ],
)
def test_a_job_that_cannot_work_says_why(tmp_path, change, message):
    with pytest.raises(splitfl.InputError, match=message):
        train(by_columns(tmp_path) | change, tmp_path / "run")
