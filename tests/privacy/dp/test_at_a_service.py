"""DP-SGD with a backbone that a provider's service runs."""

import pytest

from tests.privacy.dp.support import write_lines
from tests.support.hub import on
from tests.support.service import Provider


@pytest.mark.slow
def test_the_service_admits_the_job_and_the_run_spends_its_budget(tmp_path, ports):
    path = write_lines(tmp_path / "a.jsonl", [{"text": f"van {number}"} for number in range(40)])
    job = on("torch") | {"model.hidden_size": 16, "data.train": str(path), "data.seq_length": 8, "privacy.dp": 8}
    with Provider(tmp_path, ports, tenants=("acme",), from_scratch=True).running() as provider:
        run = provider.train("acme", job | {"train.steps": 2, "train.batch_size": 4}, tmp_path / "run")
    assert run.column("epsilon")[-1] == pytest.approx(8, abs=0.1)
