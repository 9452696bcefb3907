"""How a partner finds the customer that it is asked about, without being told the ids of those that it lacks.

The partner first enrols its ids: it sends them under its own secret, and gets back a tag of each under both secrets. A
request's id comes under the asker's secret. The partner adds its own, and looks the tag up.
"""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from splitfl.core.errors import InputError, ProtocolError
from splitfl.data import ids
from splitfl.data.files import discovery
from splitfl.data.files.discovery import EVAL
from splitfl.data.tabular.dataset import Asked, Tabular
from splitfl.federation.vertical.blinding import POINT_BYTES, TAG_BYTES, Blinder
from splitfl.job.names import SCHEDULER
from splitfl.job.resolved import ResolvedJob
from splitfl.runs.checkpoints.data_state import DataState
from splitfl.runtime.party.extension import PartyExtension
from splitfl.transport.wire import splitfl_pb2 as pb

DEFAULT_RATE = 1000.0
MAX_OFFER = 8192
_WATCH_SECONDS = 2.0

log = logging.getLogger(__name__)


class Asker:
    """The labels' owner's side, for one partner."""

    def __init__(self, partner: str) -> None:
        self._partner, self._blinder, self._key, self._offer = partner, Blinder(), secrets.token_hex(16), b""

    def begin(self) -> None:
        """In each quorum, the partner offers again what was not answered."""
        self._offer = b""

    @property
    def is_enrolling(self) -> bool:
        return bool(self._offer)

    def lookup(self, written_ids: Sequence[str], room: int) -> pb.Lookup:
        try:
            tags = self._blinder.tags(self._offer)
        except ValueError:
            raise ProtocolError(self._partner, "a blinded id that is no point of the group") from None
        asked = self._blinder.blind([ids.normalised(id_.split("\t")) for id_ in written_ids])
        return pb.Lookup(key=self._key, ids=asked, tags=tags, room=room)

    def heard(self, found: pb.Found) -> None:
        if len(found.offer) % POINT_BYTES or len(found.offer) > MAX_OFFER * POINT_BYTES:
            raise ProtocolError(self._partner, "an offer of ids that has an impossible length")
        self._offer = found.offer


class _Table(NamedTuple):
    dataset: Tabular
    # By normalised id.
    places: dict[str, int]


class Directory:
    """A partner's table, which it reads again when its files change, and the ids that it has enrolled."""

    def __init__(self, job: ResolvedJob, run: Path, data_state: DataState | None, rate: float) -> None:
        """`job` holds out the table. It answers for up to `rate` rows a second."""
        self._job, self._run, self._data_state = job, run, data_state
        self._seen = self._stamps()
        self.table = self._read()
        self._blinder, self._key, self._enrolling = Blinder(), "", self.table
        self._ids: dict[bytes, str] = {}
        self._waiting, self._offered = deque[str](), list[str]()
        self._rate, self._allowance, self._allowed_at = rate, max(1.0, rate), time.monotonic()

    def watch(self, stop: threading.Event) -> None:
        """A file is read once it has stayed the same for a while. One that cannot be read changes nothing."""
        before = self._seen
        while not stop.wait(_WATCH_SECONDS):
            now = self._stamps()
            if now == before != self._seen:
                self._seen = now
                try:
                    self.table = self._read()
                except InputError as error:
                    log.warning("The table has changed, but the earlier one stays in use: %s", error)
            before = now

    def begin(self) -> None:
        self._waiting.extend(self._offered)
        self._offered = []

    def answer(self, lookup: pb.Lookup) -> tuple[list[Asked], pb.Found]:
        """A row that it cannot give is empty."""
        table, count = self.table, len(lookup.ids) // POINT_BYTES
        found = pb.Found(looked_up=self._allowed(count), offer=self._enrol(lookup, table))
        try:
            tags = _split(self._blinder.tags(lookup.ids[: found.looked_up * POINT_BYTES]))
        except ValueError:
            raise ProtocolError(SCHEDULER, "a blinded id that is no point of the group") from None
        places = [table.places.get(self._ids.get(tag, "")) for tag in tags] + [None] * (count - len(tags))
        found.unknown.extend(row for row, place in enumerate(places) if place is None)
        known = iter(table.dataset.asked([place for place in places if place is not None]))
        nobody = Asked("", np.full(len(table.dataset.preprocessing.encoded), np.nan))
        return [nobody if place is None else next(known) for place in places], found

    def _enrol(self, lookup: pb.Lookup, table: _Table) -> bytes:
        """Takes the tags of the last offer, and returns the next."""
        is_new_key = lookup.key != self._key
        if is_new_key:
            self._key, self._ids, self._offered = lookup.key, {}, []
        if len(lookup.tags) != TAG_BYTES * len(self._offered):
            raise ProtocolError(SCHEDULER, "tags that are not those of the ids that were offered")
        self._ids |= zip(_split(lookup.tags), self._offered, strict=True)
        if is_new_key or table is not self._enrolling:
            self._enrolling, self._waiting = table, deque(table.places.keys() - self._ids.values())
        self._offered = [self._waiting.pop() for _ in range(min(lookup.room, MAX_OFFER, len(self._waiting)))]
        return self._blinder.blind(self._offered)

    def _allowed(self, rows: int) -> int:
        """How many of them. It saves up for one second."""
        now = time.monotonic()
        self._allowance = min(max(1.0, self._rate), self._allowance + self._rate * (now - self._allowed_at))
        self._allowed_at = now
        rows = min(rows, int(self._allowance))
        self._allowance -= rows
        return rows

    def _stamps(self) -> list[tuple[Path, int, int]]:
        try:
            paths = [path for pattern in self._job.data.eval or () for path in discovery.matches(pattern)]
            paths += [inner for path in paths for inner in sorted(path.rglob("*"))]
            return [(path, path.stat().st_mtime_ns, path.stat().st_size) for path in paths]
        except OSError:
            return []

    def _read(self) -> _Table:
        dataset = Tabular(self._job, self._run, self._data_state)
        dataset.keep()
        for warning in dataset.warnings:
            log.warning("%s", warning)
        log.info("%s has read its table, of %s customers.", self._job.party.owner, f"{dataset.rows(EVAL):,}")
        return _Table(dataset, {id_: place for place, id_ in enumerate(dataset.ids[EVAL])})


class LookUp(PartyExtension):
    """At a partner that waits for requests."""

    def __init__(self, directory: Directory, dataset: Tabular) -> None:
        self._directory, self._dataset = directory, dataset

    def after_load(self, begin: pb.Begin, ready: pb.Ready) -> None:
        self._directory.begin()
        log.info("The labels' owner is connected.")

    def before_evaluation(self, command: pb.Evaluate) -> None:
        self._found = pb.Found()
        if not command.first:
            rows, self._found = self._directory.answer(command.lookup)
            self._dataset.use(rows)

    def after_evaluation(self, score: pb.Score) -> None:
        score.found.CopyFrom(self._found)


def _split(tags: bytes) -> list[bytes]:
    return [tags[start : start + TAG_BYTES] for start in range(0, len(tags), TAG_BYTES)]
