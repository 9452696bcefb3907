"""Scoring checks its input against training."""

import json
from datetime import date, timedelta

import numpy as np
import pytest

from splitfl.core.errors import InputError
from tests.data.table_support import FIELD_INPUTS, column_of, open_table, scored

SCORING = FIELD_INPUTS / "scoring"
AMOUNTS = {
    "narrow": lambda rng, count: rng.lognormal(10.5, 0.5, count),
    "long tail": lambda rng, count: rng.lognormal(7, 2, count),
    "from zero": lambda rng, count: rng.uniform(0, 9000, count),
    "mostly zero": lambda rng, count: rng.lognormal(7, 1, count) * (rng.random(count) < 0.3),
    "both signs": lambda rng, count: rng.normal(500, 2000, count),
    "with a sentinel": lambda rng, count: np.where(rng.random(count) < 0.002, 9_999_999, rng.gamma(4, 150, count)),
}


def score(folder, trained, new, **data):
    return scored(column_of(folder, list(trained)), column_of(folder, list(new), "new.csv"), **data)


@pytest.mark.parametrize(
    ("name", "column"), [("excel-serial", "opened"), ("income-cents", "income"), ("no-percent-sign", "util")]
)
def test_a_column_in_another_form_is_refused_by_name_in_predict_and_in_a_held_out_file(tmp_path, name, column):
    assert len(scored(SCORING / "train.csv", SCORING / "new.csv")) == 200
    with pytest.raises(InputError, match=rf"new-{name}\.csv: the column {column} ") as refusal:
        scored(SCORING / "train.csv", SCORING / f"new-{name}.csv")
    assert column not in refusal.value.for_peers("") and not any(map(str.isdigit, refusal.value.for_peers("")))
    header, *lines = (SCORING / f"new-{name}.csv").read_text().splitlines()
    (tmp_path / "eval.csv").write_text("\n".join([f"{header},default", *(f"{line},no" for line in lines)]))
    with pytest.raises(InputError, match=f"the column {column} "):
        open_table(SCORING / "train.csv", eval=tmp_path / "eval.csv")


def test_a_column_whose_values_are_meant_is_scored_once_the_job_lists_it(tmp_path):
    summer, winter = list(range(2, 26)), list(range(-30, -5))
    with pytest.raises(InputError, match=r"list it in data\.unchecked"):
        score(tmp_path, summer, winter)
    assert len(score(tmp_path, summer, winter, unchecked="X")) == len(winter)


@pytest.mark.parametrize("draw", AMOUNTS.values(), ids=AMOUNTS)
@pytest.mark.parametrize("unit", [100, 0.01, 1000, 0.001])
def test_amounts_in_another_unit_are_refused(tmp_path, draw, unit):
    rng = np.random.default_rng(0)
    with pytest.raises(InputError, match="the column x lies far from the training values"):
        score(tmp_path, draw(rng, 1000).round(2), (draw(rng, 200) * unit).round(5))


@pytest.mark.parametrize("draw", AMOUNTS.values(), ids=AMOUNTS)
def test_drift_a_part_of_the_population_and_one_unusual_row_are_scored(tmp_path, draw):
    rng = np.random.default_rng(0)
    trained, new = draw(rng, 1000).round(2), np.sort(draw(rng, 1000)).round(2)
    for cells in (new * 2, new / 2, new[-50:], new[:100], new[-5:], [1e9], [1e9, new[500]], [0.001, *new[500:503]]):
        assert len(score(tmp_path, trained, cells)) == len(cells)


@pytest.mark.parametrize(
    ("trained", "new", "fault"),
    [
        (range(1, 100), ["62%"], "has lost or gained a per cent sign"),
        ([f"{n}%" for n in range(100)], ["62"], "has lost or gained a per cent sign"),
        (["2024-01-01", "2024-06-01"], ["45300"], "holds values such as '45300', where training had dates"),
        (["2024-01-01", "2024-06-01"], ["1924-01-01", "1924-02-01"], "lies far from the training dates"),
        (range(100), ["low", "high", "low"], "holds values such as 'low', where training had numbers"),
        (range(100), range(-90, -40), "lies far from the training values"),
        (["owner", "tenant"] * 9, ["O", "T", "O"], "holds categories that training lacks, such as 'O'"),
        (["02134", "10001"] * 9, ["2134", "10001"] * 2, "has lost its leading zeros: '2134' was '02134'"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, trained, new, fault):
    with pytest.raises(InputError, match=f"the column x {fault}"):
        score(tmp_path, trained, new)


@pytest.mark.parametrize(
    ("trained", "new"),
    [
        ([date(2024, 1, 1) + timedelta(n) for n in range(30)], [date(2026, 6, 1) + timedelta(n) for n in range(30)]),
        ([2022, 2023], [2027] * 30),
        (range(1, 120), [0] * 30),
        ([f"{n}%" for n in range(100)], ["900%"]),
        (["owner", "tenant"] * 9, ["boat"]),
        (range(100), ["unknown"]),
    ],
    ids=["later dates", "a later year", "new customers", "a per cent", "a new category", "a word"],
)
def test_what_is_merely_new_is_scored(tmp_path, trained, new):
    assert len(score(tmp_path, trained, new)) == len(new)


def test_a_per_cent_and_its_fraction_are_the_same(tmp_path):
    trained = [f"{n}%" for n in range(100)]
    assert score(tmp_path, trained, ["0.62", "0.01"]) == score(tmp_path, trained, ["62%", "1%"])


def test_the_order_of_day_and_month_is_kept_from_training(tmp_path):
    trained = [f"{month}/25/2024" for month in range(1, 13)]
    assert score(tmp_path, trained, ["03/08/24"]) == score(tmp_path, trained, ["2024-03-08"])
    assert score(tmp_path, trained, ["03/08/24"], date_order="dmy") == score(tmp_path, trained, ["2024-08-03"])


def test_a_key_may_be_left_out_of_one_record_but_not_of_all(tmp_path):
    train, path = column_of(tmp_path, range(100)), tmp_path / "new.json"
    path.write_text(json.dumps([{"id": 1}]))
    assert not np.any(scored(train, path))
    path.write_text(json.dumps([{"id": n, "renamed": n} for n in range(9)]))
    with pytest.raises(InputError, match=r"new\.json has no column x; the model was trained on it"):
        scored(train, path)
