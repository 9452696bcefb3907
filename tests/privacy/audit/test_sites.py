"""By columns, each site audits what it sends, from what it holds."""

import json

import numpy as np
import pytest

from splitfl.privacy import columns
from tests.support.columns import by_columns, split_into_sites
from tests.support.commands import command
from tests.support.jobs import train


def test_each_site_finds_its_own_leak_without_the_others_table(tmp_path):
    job = by_columns(tmp_path) | {"privacy.labels": False}
    bank, insurer = split_into_sites(train(job, tmp_path / "run").path, tmp_path)
    found = {}
    for site, other in (bank, "insurer"), (insurer, "bank"):
        aside = (tmp_path / f"{other}.csv").rename(tmp_path / "aside")
        command("audit", site), command("report", site)
        found[site] = json.loads((site / "audit.json").read_text())
        aside.rename(tmp_path / f"{other}.csv")
    assert found[bank]["label_leak_auc"] > 0.95 and found[bank]["partners"] == {}
    own = found[insurer]["partners"]["insurer"]
    assert own["columns_recovered"] > 0.8 and own["without_known_rows"] > 0.4
    assert found[insurer]["label_leak_auc"] is None and list(own["by_column"]) == ["late payments", "policy", "premium"]


def test_the_attacks_rebuild_mixed_columns_and_nothing_from_noise():
    rng = np.random.default_rng(0)
    bins, ordered = rng.integers(0, 16, (4000, 3)), [True, True, False]
    mixed, noise = bins @ rng.normal(size=(3, 3)), rng.normal(size=(4000, 3))
    assert (
        min(columns.without_known_rows(mixed, bins)) > 0.95 and min(columns.from_known_rows(mixed, bins, ordered)) > 0.6
    )
    for found in (columns.without_known_rows(noise, bins), columns.from_known_rows(noise, bins, ordered)):
        assert found == pytest.approx(0, abs=0.02)
