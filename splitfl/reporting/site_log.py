"""What a site that does not see the scheduler's output is told of a run."""

import logging
import time

from splitfl.core.control import SITE_LOGGER
from splitfl.reporting.comparison import Comparison
from splitfl.reporting.console import describe_evaluation
from splitfl.reporting.records import EvalRecord, StepRecord

_STEP_LINE_SECONDS = 5.0

log = logging.getLogger(SITE_LOGGER)


class SiteLog:
    def __init__(self, name: str) -> None:
        self._name = name
        self._last_line = -_STEP_LINE_SECONDS
        self._checkpoint = 0

    def began(self, step: int) -> None:
        self._checkpoint = step
        log.info("%s: all have joined. The run %s.", self._name, f"goes on from step {step}" if step else "starts")

    def stepped(self, step: int, total: int) -> None:
        """`total` is 0 if the scheduler does not say."""
        if time.monotonic() - self._last_line >= _STEP_LINE_SECONDS or step == total:
            self._last_line = time.monotonic()
            log.info("%s: step %s", self._name, f"{step}/{total}" if total else step)

    def recorded(self, record: StepRecord | EvalRecord) -> None:
        if isinstance(record, EvalRecord):
            log.info("%s", describe_evaluation(record, is_progress=True))

    def compared(self, review: Comparison) -> None:
        for text in review.by_owner().values():
            log.info("%s: %s.", self._name, text)

    def committed(self, step: int, kept: set[int]) -> None:
        if step in kept and step != self._checkpoint:
            self._checkpoint = step
            log.info("%s: the checkpoint of step %d is committed.", self._name, step)

    def interrupted(self, reason: str) -> None:
        log.info("Interrupted: %s.", reason)
