"""`splitfl serve RUN --data OWNER=FILE`: a partner stands by to score the customers that it is asked about."""

import logging
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from splitfl.core.errors import InputError, PeerError, RunError
from splitfl.data.tabular.dataset import Tabular
from splitfl.federation.vertical.lookup import Directory, LookUp
from splitfl.inference import prediction
from splitfl.inference.session import Session
from splitfl.job import saved
from splitfl.job.load import override
from splitfl.job.resolved import Mode, resolve
from splitfl.runs.checkpoints.store import Store
from splitfl.runtime.party.extension import PartyExtension
from splitfl.runtime.party.worker import Worker

# After a failure at another site.
PAUSE_SECONDS = 1.0

log = logging.getLogger(__name__)


def directories(session: Session, data: Sequence[str], rate: float, stop: threading.Event) -> dict[str, Directory]:
    """By party, of the partners that `data` names. Each watches its files until `stop` is set."""
    settings, named = prediction.data_settings(session.config, data)
    config, topology, found = override(session.config, settings), session.topology, {}
    partners = {topology.site_of(name): name for name in topology.partners}
    if data and not (named and set(named) <= partners.keys() and config.model.is_tabular):
        raise InputError("--data is for a partner's table; the owner's own rows come with each request")
    for name in map(partners.__getitem__, named):
        if name not in session.folders:
            raise InputError(f"{session.run} has no folder {name}; give that table at its own site")
        data_state = Store(session.folders[name]).data_state()
        found[name] = Directory(resolve(config, name, Mode.PREDICT), session.run, data_state, rate)
        threading.Thread(target=found[name].watch, args=(stop,), daemon=True).start()
    return found


def for_requests(session: Session, partners_here: Mapping[str, Directory]) -> Session:
    """It reads no file. The other partners are at their own sites, even if their folders are here."""
    away = set(session.topology.partners) - partners_here.keys()
    config = override(session.config, prediction.data_settings(session.config, ())[0])
    return replace(
        session, config=config, folders={name: one for name, one in session.folders.items() if name not in away}
    )


class _Standing:
    def __init__(self, stop: threading.Event) -> None:
        self.stop = stop

    def interrupted(self, reason: str) -> None:
        log.warning("Interrupted: %s.", reason)


def stand_by(session: Session, data: Sequence[str], rate: float, stop: threading.Event) -> None:
    """Until `stop` is set, however often the labels' owner comes and goes."""
    found = directories(session, data, rate, stop)
    session, standing = for_requests(session, found), _Standing(stop)
    ((name, directory),) = found.items()

    def extend(worker: Worker) -> list[PartyExtension]:
        assert isinstance(worker.task.dataset, Tabular)
        worker.mailbox.expected_absent = set(worker.mailbox.peers)
        log.info("The %s is waiting for the labels' owner. Ctrl-C stops it.", name)
        return [LookUp(directory, worker.task.dataset)]

    with ExitStack() as stack:
        with suppress(RunError):  # The folder may be read-only.
            stack.enter_context(saved.advertising(None, session.folders[name] / saved.SERVING_FILE))
        while not stop.is_set():
            try:
                session.stand(Mode.PREDICT, lambda *_: None, standing, extend=extend)
            except PeerError as error:
                standing.interrupted(str(error))
                stop.wait(PAUSE_SECONDS)
