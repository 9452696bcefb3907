"""`POST /v1/predict`. By columns, a row that a partner cannot score is given to its owner's own model."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from splitfl.core import prometheus
from splitfl.core.errors import InputError
from splitfl.data.files.record import Record
from splitfl.data.labelled import Labelled
from splitfl.data.tabular.dataset import Tabular
from splitfl.inference import web
from splitfl.inference.prediction import Predictions
from splitfl.inference.scoring.desk import MAX_ROWS, UNAVAILABLE, Desk, Outcomes
from splitfl.inference.session import Session
from splitfl.job.names import PROVIDER
from splitfl.job.resolved import Mode, resolve
from splitfl.privacy.exposure import limit_of
from splitfl.runs.checkpoints.store import Store
from splitfl.runtime.own_model import OwnModel, stored_step
from splitfl.tasks.registry import open_dataset

MAX_BYTES, MAX_REASONS = 1 << 24, 100
# Partners that take longer than this count as down.
_PATIENCE_SECONDS, _SECONDS_A_ROW = 1.0, 0.005

T = TypeVar("T")

log = logging.getLogger(__name__)


class _Body(BaseModel, extra="forbid"):
    rows: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_ROWS)]
    reasons: Annotated[int, Field(ge=0, le=MAX_REASONS, strict=True)] = 0


class _Api:
    def __init__(self, session: Session, desk: Desk, api_key: str | None) -> None:
        self._desk, self._api_key, config, topology = desk, api_key, session.config, session.topology
        (route,) = topology.present_routes.values()
        reader = route.tie.reader if route.tie else route.last
        data_state = Store(session.folders[reader]).data_state()
        dataset = open_dataset(resolve(config, reader, Mode.PREDICT), session.run, data_state)
        assert isinstance(dataset, Tabular | Labelled)
        self._dataset, self._has_partners = dataset, bool(topology.partners)
        # No audit has covered a row's variants, so a limit does not stand in for trust.
        self._may_explain = config.is_explainable and (limit_of(config) is None or PROVIDER in config.privacy.trust)
        self._own_model = _own_model(session, route.last) if self._has_partners and route.tie else None
        self._own_predictions = Predictions().of(self._own_model.head) if self._own_model else Predictions()
        # A tokenizer and the own model each take one request at a time.
        self._thread = ThreadPoolExecutor(1)

    async def predict(self, request: Request) -> Response:
        web.authorise(request, self._api_key)
        began, body = time.monotonic(), await web.read(request, _Body, MAX_BYTES)
        if body.reasons and not self._may_explain:
            raise HTTPException(400, "reasons are for the model of a table, if its rows are sent without a defence")
        records = [Record(row, "row", number) for number, row in enumerate(body.rows, 1)]
        rows = await self._on_thread(self._dataset.parse, records)
        outcomes = await self._outcomes(rows, body.reasons)
        failed = [number for number, outcome in enumerate(outcomes) if isinstance(outcome, str)]
        if failed and not self._has_partners:
            prometheus.REQUESTS.labels("unavailable").observe(0)
            raise web.unavailable()
        own = iter(await self._on_thread(self._alone, [records[at] for at in failed], body.reasons) if failed else ())
        found = []
        for row, outcome in zip(rows, outcomes, strict=True):
            if isinstance(outcome, str):
                outcome = next(own) | {"why": outcome}
            elif self._has_partners:
                outcome = outcome | {"model": "joint"}
            found.append(_id_of(row) | outcome)
        prometheus.REQUESTS.labels("own_model" if failed else "answered").observe(time.monotonic() - began)
        return JSONResponse({"predictions": found})

    async def _on_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        except InputError as error:
            raise HTTPException(400, str(error)) from None

    async def _outcomes(self, rows: Sequence[Any], reasons: int) -> Outcomes:
        """No request waits for a partner that hangs, once it has kept one waiting for too long."""
        late: Outcomes = [UNAVAILABLE] * len(rows)
        if self._is_overdue():
            return late
        waiting = asyncio.wrap_future(self._desk.submit(rows, reasons))
        while not (await asyncio.wait([waiting], timeout=_PATIENCE_SECONDS / 10))[0]:
            if self._is_overdue():
                waiting.cancel()
                return late
        return waiting.result()

    def _is_overdue(self) -> bool:
        asked = self._desk.asked
        if not (asked and self._has_partners):
            return False
        return time.monotonic() > asked[0] + _PATIENCE_SECONDS + _SECONDS_A_ROW * asked[1]

    def _alone(self, records: Sequence[Record], reasons: int) -> list[dict[str, Any]]:
        if not self._own_model:
            return [{"prediction": None, "model": "none"} for _ in records]
        self._own_predictions.reasons = reasons
        self._own_model.score(records, bool(reasons), self._own_predictions)
        return [fields | {"model": "own"} for fields in self._own_predictions.as_json()]


def application(session: Session, desk: Desk, api_key: str | None) -> Starlette:
    return web.application([Route("/v1/predict", _Api(session, desk, api_key).predict, methods=["POST"])])


def _own_model(session: Session, head: str) -> OwnModel | None:
    folder = session.folders[head]
    if stored_step(folder) is None:
        log.warning(
            "This run has no model of its owner's columns alone, so a row that a partner cannot score gets no"
            " prediction. The training command makes that model when it ends."
        )
        return None
    return OwnModel.kept_in(folder, session.config, head, session.run)


def _id_of(row: Any) -> dict[str, str]:
    """As the first column of `splitfl predict` has it."""
    return {"id": row.id.replace("\t", "|")} if row.id else {}
