"""`history.json`, in the folder of an owner's party: what held at any start of its run, whatever the job says now."""

from collections.abc import Iterable
from datetime import date
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError

from splitfl.core import files
from splitfl.core.errors import InputError
from splitfl.job import saved
from splitfl.job.load import read_file
from splitfl.job.names import PROVIDER
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.privacy.exposure import Exposure, exposures, without_limit
from splitfl.reporting import findings
from splitfl.reporting.gate_record import defences_of
from splitfl.runs.checkpoints.store import writing

FILE = "history.json"


class History(BaseModel):
    # When a party of the run was at work.
    days: list[date] = []
    mirrors: list[str] = []
    trusted: list[str] = []
    providers: list[str] = []
    defences: list[str] = []
    # Without regard to `privacy.max_recovered`, which has a record of its own.
    exposures: list[Exposure] = []

    @classmethod
    def of(cls, config: Config) -> "History":
        topology = topology_of(config)
        backbones = [name for name, party in topology.parties.items() if party.site == PROVIDER]
        addresses = [config.provider.address] if config.provider else map(config.address, backbones)
        return cls(
            mirrors=[_without_login(config.mirror)] if config.mirror else [],
            trusted=list(config.privacy.trust),
            providers=list(dict.fromkeys(address.rpartition(":")[0] or address for address in addresses)),
            defences=[defences_of(config)],
            exposures=exposures(without_limit(config)),
        )


def merged(histories: Iterable[History]) -> History:
    lists = [dict(one) for one in histories]
    return History(**{key: [*dict.fromkeys(item for one in lists for item in one[key])] for key in lists[0]})


def read(folder: Path) -> History:
    try:
        return History.model_validate(findings.read(folder / FILE) or {})
    except ValidationError:
        raise InputError(f"{folder / FILE} is damaged; restore it from a backup, or delete it") from None


def record(folder: Path, config: Config) -> None:
    """Call it before the folder's saved job is replaced, since that may be all that tells of an earlier mirror."""
    known, today = read(folder), History(days=[date.today()])
    if not known.days and (folder / saved.FILE).exists() and (mirror := read_file(folder / saved.FILE).get("mirror")):
        today.mirrors = [_without_login(str(mirror))]
    if (history := merged([known, today, History.of(config)])) != known:
        with writing(folder / FILE):
            files.replace_text(folder / FILE, history.model_dump_json() + "\n")


def _without_login(mirror: str) -> str:
    place = urlsplit(mirror)
    return f"{place.scheme}://{place.netloc.rpartition('@')[2]}{place.path}" if place.scheme else mirror
