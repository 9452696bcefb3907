"""How a party's links to other sites were protected, at each start of its run. The report tells of the weakest."""

import json
from collections.abc import Mapping
from pathlib import Path

from splitfl.core import files
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.reporting import findings
from splitfl.runs.checkpoints.store import Store, writing
from splitfl.transport.protection import ATTESTED, LOOPBACK, PLAINTEXT, TLS, protection_of

FILE = "links.json"
UNKNOWN, MEMORY = "unknown", "memory"
# From the weakest.
KINDS = PLAINTEXT, UNKNOWN, LOOPBACK, TLS, ATTESTED, MEMORY


def of(config: Config | None, job: Config, name: str) -> dict[str, str]:
    """By site. `config` has the addresses that are in use, and is None where all parties share one process."""
    topology, found = topology_of(job), dict[str, str]()
    for peer in topology.peers(name):
        if (site := topology.site_of(peer)) == topology.site_of(name):
            continue
        kind = protection_of(config, topology, name, peer) if config else MEMORY
        found = weakest(found, {site: kind})
    return found


def weakest(*records: Mapping[str, str]) -> dict[str, str]:
    pairs = sorted(
        (pair for one in records for pair in one.items() if pair[1] in KINDS), key=lambda p: KINDS.index(p[1])
    )
    return dict(reversed(pairs))


def read(folder: Path) -> dict[str, str]:
    return findings.read(folder / FILE) or {}


def record(folder: Path, links: Mapping[str, str]) -> None:
    known = read(folder)
    # Of checkpoints that have no record beside them, nothing is known.
    earlier = dict.fromkeys(links, UNKNOWN) if links and not known and Store(folder).data_state() is not None else known
    if (merged := weakest(earlier, links)) != known:
        with writing(folder / FILE):
            files.replace_text(folder / FILE, json.dumps(merged) + "\n")
