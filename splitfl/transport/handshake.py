"""The first frame on a link, and whether two processes that have exchanged it can run one job."""

import secrets
from collections.abc import Mapping

from splitfl.core.errors import ProtocolError
from splitfl.job import fingerprint
from splitfl.transport import version
from splitfl.transport.wire import frames
from splitfl.transport.wire import splitfl_pb2 as pb


def hello(name: str, role: str, topology: Mapping[str, str]) -> pb.Hello:
    return pb.Hello(protocol=version.PROTOCOL, role=role, name=name, instance=secrets.randbits(64), topology=topology)


def read(data: bytes) -> pb.Hello:
    return frames.expect(frames.decode(data, "peer"), "peer", "hello", 0).hello


def check_name(theirs: pb.Hello, allowed: tuple[str, ...]) -> None:
    if theirs.name not in allowed:
        raise ProtocolError("peer", f"the name {theirs.name!r:.40} in place of {' or '.join(allowed):.400}")


def conflict(ours: pb.Hello, theirs: pb.Hello) -> str | None:
    """The rest of the job is compared once all have joined. These keys decide who must join, so they cannot wait."""
    if mismatch := version.mismatch(f"the {ours.name}", f"the {theirs.name:.80}", theirs.protocol):
        return mismatch
    key = fingerprint.first_difference(dict(sorted(ours.topology.items())), theirs.topology)
    if key is None:
        return None
    return fingerprint.difference(key, (ours.name, ours.topology[key]), (theirs.name, theirs.topology[key]))
