"""Loopback ports for the processes that one command starts."""

import socket
import sys
from collections.abc import Collection
from contextlib import ExitStack

from splitfl.job.load import Settings
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of


def private_addresses(config: Config, names: Collection[str], stack: ExitStack) -> Settings:
    """A process that only its neighbours dial needs no address that anyone knows."""
    topology = topology_of(config)
    listening = [name for name in names if topology.callers_of(name)]
    private = [name for name in listening if set(topology.callers_of(name)) <= set(names)]
    return {f"parties.{name}.address": reserve_port(stack) for name in private if not config.node(name).address}


def reserve_port(stack: ExitStack) -> str:
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{holder.getsockname()[1]}"
    # Linux lets a child listen on a port that is held like this, and gives it to nobody else meanwhile.
    if sys.platform != "linux":
        holder.close()
    return address
