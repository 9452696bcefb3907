"""MLflow. Its client is used without the fluent API, which would add the script, the user and the Git commit."""

import os
import re
import time
from collections.abc import Sequence

from splitfl.reporting.trackers.tracker import BEFORE_ALL, Point, Subject, position_of

# The library reads these as it is imported. A failure is tried again by the caller, which can be told to give up.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

_TAG = "splitfl.run"
# Every point has one of these. It is sent last, so where it is, the rest of its point is.
_MARKS = {False: "train/tokens", True: "eval/tokens"}
_MAX_BATCH = 1000


class Tracker:
    def __init__(self, subject: Subject) -> None:
        self._client = client = MlflowClient()
        experiment = self._experiment()
        found = client.search_runs([experiment], f"tags.`{_TAG}` = '{subject.id}'", max_results=1)
        run = found[0] if found else client.create_run(experiment, tags={_TAG: subject.id}, run_name=subject.name)
        self._id = run.info.run_id
        client.update_run(self._id, status="RUNNING")
        if not run.data.params:  # MLflow never changes one.
            client.log_batch(self._id, params=[Param(key, str(one)) for key, one in subject.hyperparameters.items()])
        sent = (
            position_of(metric.step, is_evaluation)
            for is_evaluation, mark in _MARKS.items()
            if mark in run.data.metrics
            for metric in client.get_metric_history(self._id, mark)
        )
        self.reached = max(sent, default=BEFORE_ALL)

    def send(self, points: Sequence[Point]) -> None:
        batch: list[Metric] = []
        for point in points:
            if len(batch) + len(point.numbers) > _MAX_BATCH:
                self._log(batch)
                batch = []
            now = time.time_ns() // 1_000_000
            for name in sorted(point.numbers, key=lambda name: name in _MARKS.values()):
                batch.append(Metric(re.sub(r"[^\w/-]", "_", name), point.numbers[name], now, point.step))
        self._log(batch)

    def close(self) -> None:
        self._client.update_run(self._id, status="FINISHED")

    def _log(self, batch: list[Metric]) -> None:
        self._client.log_batch(self._id, metrics=batch, synchronous=True)

    def _experiment(self) -> str:
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "splitfl"
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)
