"""Four real tables: the network and the scorecard beside pooled trees, owners by rows, and online scoring."""

import csv
import gzip
import http.client
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from safetensors.numpy import load_file
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import splitfl
from benchmarks import running
from benchmarks.owners import SHARED
from examples import customers
from splitfl.launch.ports import reserve_port


class Table(NamedTuple):
    path: str
    label: str
    # The columns of the labels' owner.
    own: tuple[str, ...]
    is_regression: bool = False
    has_categories: bool = False


CREDIT = Table(
    "credit-default/credit", "default.payment.next.month", ("LIMIT_BAL", "SEX", "EDUCATION", "MARRIAGE", "AGE")
)
TABLES = {
    "credit default": CREDIT,
    "mammography": Table("tables/mammography", "calcified", ("a", "b", "c")),
    "access requests": Table(
        "tables/access-requests", "ACTION", ("RESOURCE", "ROLE_ROLLUP_1", "ROLE_TITLE"), False, True
    ),
    "power plant": Table("tables/power-plant", "EP", ("V", "AP"), True),
}
_SHARES_OF_ROWS = {"north": 0.55, "south": 0.3, "east": 0.12, "west": 0.03}
_REQUESTS_A_SECOND, _SECONDS = 100, 10


class Rows:
    """Every fourth is held out. With more `copies` of the table, each row has an id of its own."""

    def __init__(self, table: Table, copies: int = 1) -> None:
        with gzip.open(SHARED / f"{table.path}.csv.gz", "rt") as file:
            names, *rows = csv.reader(file)
        self.table, self.cells = table, dict(zip(names, np.array(rows * copies).T, strict=True))
        self.cells.pop("ID", None)
        self.labels = self.cells[table.label].astype(float)
        self.ids = np.char.add("C", np.arange(len(self.labels)).astype(str))
        self.is_held_out = np.arange(len(self.labels)) % 4 == 0
        self.partners = [name for name in self.cells if name not in (*table.own, table.label)]

    def write(self, path: Path, names: Any, rows: np.ndarray) -> str:
        path.parent.mkdir(exist_ok=True)
        customers.write(path, {"id": self.ids} | {name: self.cells[name] for name in names}, np.flatnonzero(rows))
        return str(path)

    def by_columns(self, folder: Path, family: str) -> dict[str, Any]:
        job: dict[str, Any] = {"model.family": family, "federation.by": "columns", "data.id": "id"}
        for owner, names in ("bank", (*self.table.own, self.table.label)), ("insurer", self.partners):
            for key, rows in ("train", ~self.is_held_out), ("eval", self.is_held_out):
                job[f"owners.{owner}.{key}"] = self.write(folder / f"{owner}-{key}.csv", names, rows)
        return job | {"owners.bank.labels": self.table.label}

    def values(self, names: Any) -> np.ndarray:
        return np.column_stack([self.cells[name].astype(float) for name in names])

    def trees(self, names: Any) -> float:
        """Untuned. A table of categories has them as numbers, as it does in its reference figures."""
        values, held = self.values(names), self.is_held_out
        if self.table.is_regression:
            guesses = (
                HistGradientBoostingRegressor(random_state=0)
                .fit(values[~held], self.labels[~held])
                .predict(values[held])
            )
            return float(np.sqrt(np.mean(np.square(guesses - self.labels[held]))))
        model = HistGradientBoostingClassifier(random_state=0).fit(values[~held], self.labels[~held])
        return roc_auc_score(self.labels[held], model.predict_proba(values[held])[:, 1])


def _command(*arguments: Any, **options: Any) -> str:
    return subprocess.check_output([sys.executable, "-m", "splitfl", *map(str, arguments)], text=True, **options)


def _figure(record: dict[str, Any]) -> float:
    return record.get("rmse") or record["auc"]


def _shown(rows: Rows, value: float) -> str:
    return f"{value:.2f}" if rows.table.is_regression else f"{value:.3f}"


def _slope(rows: Rows, job: dict[str, Any], run: Path) -> str:
    """Of a logistic regression of the held-out labels on the predicted log-odds."""
    if rows.table.is_regression:
        return ""
    data = [f"--data={owner}={job[f'owners.{owner}.eval']}" for owner in ("bank", "insurer")]
    _command("predict", run, *data, "--to", run / "scores.csv", stderr=subprocess.DEVNULL)
    with (run / "scores.csv").open() as file:
        scores = np.array([float(row["score"]) for row in csv.DictReader(file)]).clip(1e-7, 1 - 1e-7)
    line = LogisticRegression(C=1e6).fit(np.log(scores / (1 - scores))[:, None], rows.labels[rows.is_held_out])
    return f"{line.coef_[0, 0]:.2f}"


def network(_: Path | None) -> str:
    found = []
    with running.scratch() as folder:
        for name, table in TABLES.items():
            rows = Rows(table)
            job = rows.by_columns(folder / name, "tabular")
            default = splitfl.train(job, out=folder / name / "default")
            run = splitfl.train(job, {"privacy.labels": False}, out=folder / name / "gradients")
            alone = json.loads((run.path / "comparison.json").read_text())["alone"]
            figures = (
                *map(_figure, (alone, default.evaluations[-1], run.evaluations[-1])),
                rows.trees([*table.own, *rows.partners]),
            )
            kind = "RMSE" if table.is_regression else "AUC"
            found.append([f"{name}, {kind}", *(_shown(rows, one) for one in figures), _slope(rows, job, run.path)])
    header = (
        "table",
        "the bank alone",
        "no gradients (the default)",
        "with gradients",
        "pooled trees",
        "slope, with gradients",
    )
    return running.table(header, found)


def _rebuilt(rows: Rows, run: Path) -> str:
    """By trees on the bank's columns and on all that it has decrypted, and in brackets on its columns alone."""
    history = load_file(max(run.glob("backbone/step-*")) / "optimizer.safetensors")
    order = np.flatnonzero(~rows.is_held_out)[np.argsort(np.char.lower(rows.ids[~rows.is_held_out]))]
    own, hidden = rows.values(rows.table.own)[order], rows.values(rows.partners)[order]
    known = np.column_stack([own, history["numbers.insurer"].T])
    return f"{_explained(known, hidden):.2f} ({_explained(own, hidden):.2f})"


def _explained(known: np.ndarray, hidden: np.ndarray) -> float:
    """The mean R² of trees that are given the hidden columns of three rows in four."""
    is_attacked, shares = np.random.default_rng(0).random(len(known)) < 0.25, []
    for column in hidden.T:
        trees = HistGradientBoostingRegressor(random_state=0).fit(known[~is_attacked], column[~is_attacked])
        shares.append(max(0.0, trees.score(known[is_attacked], column[is_attacked])))
    return statistics.mean(shares)


def scorecard(_: Path | None) -> str:
    found = []
    with running.scratch() as folder:
        for name, table in TABLES.items():
            rows, run, began = Rows(table), folder / name / "run", time.monotonic()
            running.launch(run, rows.by_columns(folder / name, "scorecard"))
            seconds, ours = time.monotonic() - began, _figure(splitfl.Run(run).evaluations[-1])
            alone, pooled = rows.trees(table.own), rows.trees([*table.own, *rows.partners])
            state = json.loads((max(run.glob("insurer-embedding/step-*")) / "state.json").read_text())
            leakage = json.loads(state["progress"]["data_terms"]["leakage"])
            rounds = f"{leakage['rounds']}" + (", needs trust" if leakage["shares"][0] > 0.4 else "")
            figures = [_shown(rows, one) for one in (alone, pooled, ours)]
            leaks = f"{leakage['shares'][leakage['rounds'] - 1]:.2f}", _rebuilt(rows, run)
            found.append([name, *figures, f"{(ours - alone) / (pooled - alone):.0%}", rounds, *leaks, f"{seconds:.0f}"])
    header = "table", "trees, alone", "trees, pooled", "scorecard", "gain kept", "rounds", "rebuilt, rehearsal"
    return running.table((*header, "rebuilt, trees (without the scores)", "seconds"), found)


def scorecard_growth(_: Path | None) -> str:
    seconds = {}
    with running.scratch() as folder:
        for copies in (1, 10):
            rows = Rows(CREDIT, copies)
            job, began = rows.by_columns(folder / str(copies), "scorecard"), time.monotonic()
            running.launch(folder / str(copies) / "run", job)
            seconds[len(rows.labels)] = time.monotonic() - began
    least = min(seconds.values())
    return running.table(
        ("rows", "seconds", "ratio"), [[f"{n:,}", f"{s:.0f}", f"{s / least:.1f}"] for n, s in seconds.items()]
    )


def by_rows(_: Path | None) -> str:
    found = []
    with running.scratch() as folder:
        for name in ("credit default", "mammography", "access requests"):
            rows, own = Rows(TABLES[name]), folder / name
            job = {"model.family": "tabular", "model.backbones": 0, "data.id": "id", "data.labels": rows.table.label}
            job |= running.on("torch") | {"data.eval": rows.write(own / "eval.csv", rows.cells, rows.is_held_out)}
            pooled = splitfl.train(
                job, {"data.train": rows.write(own / "all.csv", rows.cells, ~rows.is_held_out)}, out=own / "pooled"
            )
            owners = np.random.default_rng(0).choice(
                list(_SHARES_OF_ROWS), len(rows.labels), p=list(_SHARES_OF_ROWS.values())
            )
            for owner in _SHARES_OF_ROWS:
                job[f"owners.{owner}.train"] = rows.write(
                    own / f"{owner}.csv", rows.cells, (owners == owner) & ~rows.is_held_out
                )
            review = json.loads((splitfl.train(job, out=own / "run").path / "comparison.json").read_text())
            alone = [review["alone"]["owners"][owner]["auc"] for owner in _SHARES_OF_ROWS]
            figures = pooled.evaluations[-1]["auc"], review["joint"]["owners"]["north"]["auc"], *alone
            found.append([name, *(f"{one:.3f}" for one in figures)])
    return running.table(
        ("table", "pooled", "four owners", *(f"{share:.0%} alone" for share in _SHARES_OF_ROWS.values())), found
    )


def online(_: Path | None) -> str:
    rows = Rows(CREDIT)
    with running.scratch() as folder:
        found = [_online(rows, folder / family, family) for family in ("scorecard", "tabular")]
    header = "model", "one at a time: median, ms", "99th percentile", "100 a second: median, ms", "99th percentile"
    return running.table((*header, "answered a second", "largest difference from `predict`"), found)


def _online(rows: Rows, folder: Path, family: str) -> list[str]:
    job = rows.by_columns(folder, family) | {"privacy.trust": ["bank"] if family == "tabular" else []}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    quiet: dict[str, Any] = {"cwd": folder, "stderr": subprocess.DEVNULL}
    with ExitStack() as stack:
        backbone, scheduler, address = (reserve_port(stack) for _ in range(3))

        def start(*arguments: Any) -> subprocess.Popen:
            process = subprocess.Popen(
                [sys.executable, "-m", "splitfl", *map(str, arguments)], stdout=subprocess.DEVNULL, **quiet
            )
            stack.callback(process.kill)
            return process

        sites = {site: ("-c", f"kits/{site}/site.yaml") for site in ("bank", "insurer")}
        for site in sites:
            _command("request", site, **quiet)
        addresses = "--backbone", backbone, "--scheduler", scheduler
        _command("sign", *(f"kits/{site}.csr" for site in sites), "-c", "job.yaml", *addresses, **quiet)
        tables = {site: f"--data={site}={job[f'owners.{site}.eval']}" for site in sites}
        for process in [
            start("launch", "--site", site, "-c", "job.yaml", *kit, "--out", site) for site, kit in sites.items()
        ]:
            process.wait()
        partner = start("predict", "insurer", "--live", tables["insurer"])
        _command("predict", "bank", "--live", tables["bank"], "--to", "scores.csv", **quiet)
        partner.wait()
        with (folder / "scores.csv").open() as file:
            expected = {row["id"]: float(row["score"]) for row in csv.DictReader(file)}
        start("serve", "insurer", tables["insurer"])
        start("serve", "bank", "--http", address)
        places, differences = np.flatnonzero(rows.is_held_out), [0.0]

        def ask(number: int, due: float) -> float:
            """Seconds from when it was due."""
            time.sleep(max(0.0, due - time.monotonic()))
            place, connection = places[number], http.client.HTTPConnection(address)
            row = {"id": rows.ids[place]} | {name: rows.cells[name][place] for name in rows.table.own}
            connection.request("POST", "/v1/predict", json.dumps({"rows": [row]}))
            (answer,) = json.load(connection.getresponse())["predictions"]
            connection.close()
            if answer["model"] != "joint":
                raise ConnectionError(answer["why"])
            differences.append(abs(answer["score"] - expected[answer["id"]]))
            return time.monotonic() - due

        for _ in range(120):
            try:
                ask(0, time.monotonic() + 0.5)
                break
            except ConnectionError:
                continue
        single, count = [ask(number, time.monotonic()) for number in range(300)], _REQUESTS_A_SECOND * _SECONDS
        began = time.monotonic()
        with ThreadPoolExecutor(64) as pool:
            loaded = list(pool.map(ask, range(count), began + np.arange(count) / _REQUESTS_A_SECOND))
        rate = count / (time.monotonic() - began)
    times = [f"{1000 * np.quantile(one, share):.0f}" for one in (single, loaded) for share in (0.5, 0.99)]
    return [family, *times, f"{rate:.0f}", f"{max(differences):.1g}"]
