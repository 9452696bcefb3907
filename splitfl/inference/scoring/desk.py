"""Stands between any number of requests and the parties, which score all the rows that are waiting together."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from splitfl.data.labelled import Labelled
from splitfl.data.tabular.dataset import Tabular
from splitfl.federation.vertical.lookup import MAX_OFFER, Asker, Directory, LookUp
from splitfl.inference.prediction import Predictions
from splitfl.inference.session import Session
from splitfl.job.resolved import Mode
from splitfl.runtime.party.extension import PartyExtension
from splitfl.runtime.party.worker import Worker
from splitfl.runtime.scheduler.explanation import Explanation
from splitfl.runtime.scheduler.quorum import Quorum
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb

# Why a row has no joint prediction.
UNKNOWN_ID, RATE_LIMIT, UNAVAILABLE = "unknown_id", "rate_limit", "partner_unavailable"
MAX_ROWS = 1000
# Without requests, the parties are asked this often whether they are there.
_IDLE_SECONDS = 1.0
# While requests may be waiting, a partner enrols this many new ids at a time.
_OFFER_WHILE_SERVING = 64

# For each row: its prediction's fields, or why it has none.
Outcomes = list[dict[str, Any] | str]

log = logging.getLogger(__name__)


class _Request(NamedTuple):
    # As the dataset has parsed them.
    rows: Sequence[Any]
    reasons: int
    outcomes: Future[Outcomes]


class Desk:
    def __init__(
        self, stop: threading.Event, on_ready: Callable[[], None], directories: Mapping[str, Directory]
    ) -> None:
        """`directories` are those of the partners that run in this process."""
        self.stop, self._on_ready, self._directories = stop, on_ready, directories
        self._queue, self._lock = queue.SimpleQueue[_Request](), threading.Lock()
        self._is_open, self._batch = False, list[_Request]()
        self._askers: dict[str, Asker] = {}
        # When the parties were asked, and about how many rows, if they have not answered yet.
        self.asked: tuple[float, int] | None = None

    def run(self, session: Session) -> None:
        self._predictions, self._size = Predictions(), session.config.train.evaluation_size
        self._askers = self._askers or {name: Asker(name) for name in session.topology.partners}
        session.stand(Mode.PREDICT, self._serve, self, self._predictions, self._extend)

    def submit(self, rows: Sequence[Any], reasons: int) -> Future[Outcomes]:
        """On any thread."""
        request = _Request(rows, reasons, Future())
        with self._lock:
            if self._is_open:
                self._queue.put(request)
            else:
                request.outcomes.set_result([UNAVAILABLE] * len(rows))
        return request.outcomes

    def interrupted(self, reason: str) -> None:
        log.warning("Interrupted: %s.", reason)
        with self._lock:
            self._is_open, self.asked = False, None
        while self._batch:
            for request in self._batch:
                request.outcomes.set_result([UNAVAILABLE] * len(request.rows))
            self._batch = self._take(0)

    def _extend(self, worker: Worker) -> list[PartyExtension]:
        dataset, name = worker.task.dataset, worker.task.party.name
        if name in self._directories:
            assert isinstance(dataset, Tabular)
            return [LookUp(self._directories[name], dataset)]
        return [_WaitingRows(self, dataset)] if isinstance(dataset, Tabular | Labelled) else []

    @property
    def rows(self) -> list[Any]:
        return [row for request in self._batch for row in request.rows]

    def _serve(self, quorum: Quorum, _: Mailbox, step: int) -> None:
        """On the scheduler's thread, until it is told to stop."""
        for asker in self._askers.values():
            asker.begin()
        self._ask(quorum, step, MAX_OFFER)
        while self._is_enrolling and not self.stop.is_set():
            self._ask(quorum, step, MAX_OFFER)
        self._is_open = True
        if self._askers:
            log.info("Every partner is connected.")
        self._on_ready()
        while not self.stop.is_set():
            self._batch = self._take(0 if self._is_enrolling else _IDLE_SECONDS)
            outcomes = iter(self._ask(quorum, step, _OFFER_WHILE_SERVING))
            for request in self._batch:
                request.outcomes.set_result([_with_reasons(next(outcomes), request.reasons) for _ in request.rows])
            self._batch = []

    @property
    def _is_enrolling(self) -> bool:
        return any(asker.is_enrolling for asker in self._askers.values())

    def _take(self, patience: float) -> list[_Request]:
        """Those whose askers have given up are left out."""
        taken: list[_Request] = []
        with suppress(queue.Empty):
            while sum(len(request.rows) for request in taken) < MAX_ROWS:
                request = self._queue.get(timeout=0 if taken else patience)
                if request.outcomes.set_running_or_notify_cancel():
                    taken.append(request)
        return taken

    def _ask(self, quorum: Quorum, step: int, room: int) -> Outcomes:
        """About the batch's rows, if it has any."""
        rows = self.rows
        self._predictions.reasons = max((request.reasons for request in self._batch), default=0)
        details, factor = Explanation.of(quorum) if self._predictions.reasons else ({}, 1)
        details = {name: details.get(name, pb.Evaluate()) for name in quorum.topology.present}
        for name, asker in self._askers.items():
            details[name].lookup.CopyFrom(asker.lookup([row.id for row in rows], room))
        self.asked = time.monotonic(), len(rows) * factor
        if rows:
            quorum.evaluate(step, self._size, dict.fromkeys(quorum.heads, len(rows) * factor), details)
        scores = quorum.first_scores if rows else quorum.ask_each(step, "score", "evaluate", details)
        self.asked = None
        outcomes: Outcomes = list(self._predictions.as_json()) if rows else []
        for name, asker in self._askers.items():
            found = scores[name].found
            asker.heard(found)
            for row in (row for row in found.unknown if row < len(rows)):
                outcomes[row] = UNKNOWN_ID if row < found.looked_up else RATE_LIMIT
        return outcomes


class _WaitingRows(PartyExtension):
    """At an end that runs in the desk's process."""

    def __init__(self, desk: Desk, dataset: Tabular | Labelled) -> None:
        self._desk, self._dataset = desk, dataset

    def before_evaluation(self, command: pb.Evaluate) -> None:
        if not command.first:
            self._dataset.use(self._desk.rows)


def _with_reasons(outcome: dict[str, Any] | str, count: int) -> dict[str, Any] | str:
    """Another request of its batch may have asked for more."""
    if isinstance(outcome, str):
        return outcome
    ranks = {key: key.partition("_")[2] for key in outcome if key.startswith(("reason_", "effect_"))}
    return {key: value for key, value in outcome.items() if int(ranks.get(key, 0)) <= count}
