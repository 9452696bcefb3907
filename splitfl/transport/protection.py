"""How a link to another process is protected."""

from splitfl.job.names import PROVIDER
from splitfl.job.schema import Config
from splitfl.job.topology import Topology
from splitfl.transport.security import is_loopback

PLAINTEXT, LOOPBACK, TLS = "plaintext", "loopback", "tls"


def protection_of(config: Config, topology: Topology, name: str, peer: str) -> str:
    """As the process `name` sees it. `LOOPBACK` is plaintext that stays on this machine."""
    if config.provider and topology.site_of(peer) == PROVIDER:
        is_encrypted, address = bool(config.provider.kit), config.provider.address
    else:
        is_encrypted = bool(config.node(name).tls)
        address = config.address(peer) if peer in topology.dialled_by(name) else config.bound_address(name)
    if is_encrypted:
        return TLS
    return LOOPBACK if is_loopback(address) else PLAINTEXT
