"""Cells as spreadsheets and databases write them: codes, accounting numbers and dates."""

import csv
import json
import math
from datetime import UTC, date, datetime, timedelta

import openpyxl
import pytest

from splitfl.core.errors import InputError
from splitfl.data.tabular import numbers
from splitfl.data.tabular.dates import Dates
from tests.data.table_support import FIELD_INPUTS, column_of, features, inputs, open_table


def days(*moment):
    return datetime(*moment, tzinfo=UTC).timestamp() / 86_400


def feature_of(folder, cells, **data):
    return features(open_table(column_of(folder, cells), **data))["x"]


@pytest.mark.parametrize("types", [None, {"code": "category"}])
@pytest.mark.parametrize(
    ("name", "codes"),
    [("codes-007", ["007", "010", "07", "10", "7"]), ("codes-icd-v", ["250.1", "250.10", "401.9", "e850", "v45.1"])],
)
def test_codes_stay_as_they_were_typed(name, codes, types):
    assert features(open_table(FIELD_INPUTS / f"{name}.csv", types=types))["code"]["categories"] == codes


@pytest.mark.parametrize(
    "codes",
    [
        ["02134", "10001", "94105"],
        ["001", "002", "120"],
        ["250.1", "250.10", "401.9"],
        ["038.9", "250.01", "401"],
        ["02134-1234", *(f"0{2100 + n}" for n in range(12))],
        ["v45.1", *(f"{400 + n}.9" for n in range(30))],
    ],
    ids=["zip", "padded", "last zero", "padded diagnosis", "zip+4", "one letter"],
)
def test_codes_are_known_although_most_look_like_numbers(tmp_path, codes):
    assert feature_of(tmp_path, codes * 3)["categories"] == sorted(codes)


@pytest.mark.parametrize(
    "cells",
    [
        [f"{month:02}" for month in range(1, 13)] * 3,
        [f"{n * 37:08}" for n in range(1, 50)],
        [f"{n * 37.5:09.2f}" for n in range(1, 50)] * 3,
        ["1.5", "1.50", "12.25", "1000"],
        ["1", "1.0", "2.0", "3"],
    ],
    ids=["months", "amounts", "fractions", "typed by hand", "pandas"],
)
def test_padded_months_and_amounts_are_numbers(tmp_path, cells):
    edges = feature_of(tmp_path, cells)["edges"]
    assert [edges[0], edges[-1]] == [min(map(float, cells)), max(map(float, cells))]


def test_categories_that_are_no_codes_are_one_however_they_are_spelt(tmp_path):
    found = feature_of(tmp_path, ["1", "1.0", "2", "2.0", "Yes", "yes"], types={"x": "category"})
    assert found["categories"] == ["1", "2", "yes"]


def test_unicodes_forms_a_full_stop_and_padding_make_no_other_category(tmp_path):
    cells = ["caf\u00e9", "cafe\u0301", "\uff43af\u00e9", "caf\u00e9.", "caf\u00e9\0", "tea", "tea"]
    found = feature_of(tmp_path, cells)
    assert found["categories"] == ["caf\u00e9", "tea"] and found["known"] == 1


def test_na_is_a_country_among_countries():
    country = features(open_table(FIELD_INPUTS / "country-na.csv"))["country"]
    assert country["categories"] == ["", "bw", "na", "za"] and country["empty"] == pytest.approx(0.25)


@pytest.mark.parametrize("types", [None, {"x": "category"}])
def test_na_is_empty_among_numbers(tmp_path, types):
    assert feature_of(tmp_path, ["1", "2", "NA", ""] * 2, types=types)["empty"] == 0.5


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("dash-zero", lambda cell: cell.strip(" $").replace(",", "").replace("-", "0")),
        ("missing-sql-n", lambda cell: cell.replace("\\N", "")),
        ("trailing-minus", lambda cell: f"-{cell[:-1]}" if cell.endswith("-") else cell),
        ("us-date", lambda cell: datetime.strptime(cell, "%m/%d/%Y").date()),
        ("sas-date", lambda cell: datetime.strptime(cell, "%d%b%Y").date()),
    ],
)
def test_an_exports_cells_give_the_inputs_of_what_they_mean(tmp_path, name, meant):
    header, *rows = csv.reader((FIELD_INPUTS / f"{name}.csv").read_text().splitlines())
    with (tmp_path / "plain.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *([*row[:2], meant(row[2]), row[3]] for row in rows)])
    found = open_table(FIELD_INPUTS / f"{name}.csv")
    assert len(features(found)[header[2]]["edges"]) == 17
    assert inputs(found) == inputs(open_table(tmp_path / "plain.csv"))


@pytest.mark.parametrize(
    ("text", "mark", "value"),
    [
        ("$ -", ".", 0),
        ("-   €", ",", 0),
        ("1.000,50-", ",", -1000.5),
        ("1000.50+", ".", 1000.5),
        ("$ (1,000.50)", ".", -1000.5),
        ("1,000.50 cr", ".", -1000.5),
        ("1000.50dr", ".", 1000.5),
        ("usd 1,200", ".", 1200),
        ("-12,50 eur", ",", -12.5),
        ("r$ 1.200,00", ",", 1200),
        ("chf 1'200.50", ".", 1200.5),
        ("\u20135", ".", -5),
        ("\uff11\uff12\uff0e\uff15", ".", 12.5),
    ],
)
def test_accounting_numbers_are_read(text, mark, value):
    assert numbers.parse(text, mark) == value


@pytest.mark.parametrize("text", ["65+", "abc 100", "-5-", "usd", "1-2", "dr"])
def test_what_only_resembles_an_amount_is_none(text):
    assert math.isnan(numbers.parse(text, "."))


def test_debits_are_negative_where_they_alone_are_marked(tmp_path):
    assert feature_of(tmp_path, ["10.00", "25.00 DR", "40.00"])["edges"] == [-25, 10, 40]


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%m/%d/%Y", "%-m/%-d/%y", "%d/%m/%Y", "%d.%m.%Y", "%d.%m.%y", "%d-%m-%Y"),
        *("%d%b%Y", "%d%b%y", "%d-%b-%y", "%-d %B %Y", "%B %-d, %Y", "%b. %d %Y", "%A, %B %d, %Y", "%Y-%b-%d"),
    ],
)
def test_dates_are_read_in_their_usual_spellings(tmp_path, spelling):
    meant = [date(1985, 1, 2) + timedelta(997 * n) for n in range(16)]
    found = feature_of(tmp_path, [one.strftime(spelling) for one in meant])
    assert found["edges"] == [days(one.year, one.month, one.day) for one in meant]


@pytest.mark.parametrize(
    "text",
    [
        *("2024-01-15T22:30:00Z", "2024-01-15 23:30:00.123456+01:00", "1/15/2024 10:30 PM", "15JAN2024:22:30:00"),
        *("Jan 15, 2024 at 5:30 p.m. EST", "Mon Jan 15 22:30:00 UTC 2024", "Mon, 15 Jan 2024 17:30:00 -0500"),
        *(
            "15-JAN-24 10.30.00.000000 PM",
            "2024-01-15-22.30.00.000000",
            "15. Januar 2024, 22:30",
            "15th Jan 2024 22:30",
        ),
    ],
)
def test_times_and_zones_are_read(text):
    assert Dates([text]).days("mdy", 1950) == pytest.approx([days(2024, 1, 15, 22, 30)], abs=1e-9)


@pytest.mark.parametrize(
    "text", ["May", "MAR01", "1.2.10", "10:30", "13/13/2024", "2026-13-01", "A1", "3-5", "Jan 5 x"]
)
def test_other_text_is_no_date(text):
    assert not Dates([text]).are_dates[0]


@pytest.mark.parametrize("years", [range(1932, 2006), range(2022, 2052)], ids=["births", "maturities"])
def test_years_of_two_digits_stay_together(tmp_path, years):
    edges = feature_of(tmp_path, [f"15-Jan-{year % 100:02}" for year in years])["edges"]
    assert [edges[0], edges[-1]] == [days(years[0], 1, 15), days(years[-1], 1, 15)]


def test_an_order_that_nothing_shows_is_asked_for(tmp_path):
    cells = ["01/02/2024", "03/04/2024"]
    with pytest.raises(InputError, match=r"column x, '01/02/2024' in .*line 2 may have .* set data\.date_order"):
        feature_of(tmp_path, cells)
    assert feature_of(tmp_path, cells, date_order="dmy")["edges"] == [days(2024, 2, 1), days(2024, 4, 3)]
    assert feature_of(tmp_path, cells, date_order="mdy")["edges"] == [days(2024, 1, 2), days(2024, 3, 4)]


@pytest.mark.parametrize(
    ("cells", "data", "message"),
    [
        (["13/01/2024", "01/14/2024"], {}, "line 2 has the day first, but '01/14/2024' in .*line 3 has the month"),
        (["13/01/2024", "02/01/2024"], {"date_order": "mdy"}, r"has the day first, but data\.date_order is mdy"),
        (["24-01-15", "24-02-01", "23-12-31"], {}, "may have the year first"),
        (["45001", "45002"], {"types": {"x": "date"}}, "x holds dates, but '45001' in .*line 2 is none"),
    ],
)
def test_dates_that_contradict_each_other_or_the_job_are_refused(tmp_path, cells, data, message):
    with pytest.raises(InputError, match=message):
        feature_of(tmp_path, cells, **data)


def test_dates_are_shown_as_dates():
    assert "date from 2024-01-01 to 2024-" in open_table(FIELD_INPUTS / "sas-date.csv").columns()[1]


def test_a_workbook_gives_the_inputs_of_its_cells(tmp_path):
    header, *rows = openpyxl.load_workbook(FIELD_INPUTS / "excel.xlsx").active.values
    (tmp_path / "same.json").write_text(json.dumps([dict(zip(header, row, strict=True)) for row in rows], default=str))
    found = open_table(FIELD_INPUTS / "excel.xlsx")
    assert inputs(found) == inputs(open_table(tmp_path / "same.json"))
    assert not any("not used" in line for line in found.columns())


def test_another_encoding_is_read_with_the_key_that_the_refusal_names():
    with pytest.raises(InputError, match=r"cp1252\.csv is not UTF-8 text; set data\.encoding"):
        open_table(FIELD_INPUTS / "cp1252.csv")
    found = features(open_table(FIELD_INPUTS / "cp1252.csv", encoding="cp1252"))
    assert found["city"]["categories"] == ["besançon", "köln", "zürich"]
