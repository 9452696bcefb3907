"""How a party's links to other sites were protected, at each start of its run. The report tells of the weakest."""

import json
from collections.abc import Mapping
from pathlib import Path

from splitfl.checkpoint.store import Store, writing
from splitfl.config.names import PROVIDER
from splitfl.config.schema import Config
from splitfl.reporting import findings
from splitfl.storage import files
from splitfl.topology.graph import topology_of
from splitfl.transport.security import is_loopback

FILE = "links.json"
# From the weakest.
KINDS = PLAINTEXT, UNKNOWN, LOOPBACK, TLS, MEMORY = "plaintext", "unknown", "loopback", "tls", "memory"


def of(config: Config | None, job: Config, name: str) -> dict[str, str]:
    """By site. `config` has the addresses that are in use, and is None where all parties share one process."""
    topology, found = topology_of(job), dict[str, str]()
    for peer in topology.peers(name):
        if (site := topology.site_of(peer)) == topology.site_of(name):
            continue
        if not config:
            kind = MEMORY
        elif config.provider and site == PROVIDER:
            kind = TLS if config.provider.kit else LOOPBACK
        else:
            address = config.address(peer) if peer in topology.dialled_by(name) else config.bound_address(name)
            kind = TLS if config.node(name).tls else LOOPBACK if is_loopback(address) else PLAINTEXT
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
    earlier = dict.fromkeys(links, UNKNOWN) if links and not known and Store(folder).data_terms() is not None else known
    if (merged := weakest(earlier, links)) != known:
        with writing(folder / FILE):
            files.replace_text(folder / FILE, json.dumps(merged) + "\n")
