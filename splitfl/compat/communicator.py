"""Dicts of tensors between named parties, over splitfl's gRPC links. Of two parties, the earlier name listens."""

import atexit
import json
import queue
import time
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import numpy as np
from mindspore import Tensor

from splitfl.core.errors import ProtocolError
from splitfl.job.schema import NodeConfig, PartyConfig, Timeouts
from splitfl.transport import handshake
from splitfl.transport.grpc_common import Node
from splitfl.transport.grpc_network import connected
from splitfl.transport.link import Endpoint, Event
from splitfl.transport.security import Identity
from splitfl.transport.wire import chunks, frames
from splitfl.transport.wire import splitfl_pb2 as pb

_TIMEOUTS, _MAX_BYTES = Timeouts(), PartyConfig().max_cut_bytes
_FLOATS = {name: np.dtype(name) for name in ("float16", "float32", "float64")}


@dataclass
class ServerConfig:
    server_name: str
    server_address: str

    def __post_init__(self) -> None:
        NodeConfig(address=self.server_address)


@dataclass
class CompressConfig:
    """`min_max` rounds. `bit_pack` packs a tensor of small whole numbers, and leaves any other as it is."""

    compress_type: str
    bit_num: int = 8

    def __post_init__(self) -> None:
        if self.compress_type not in ("min_max", "bit_pack") or self.bit_num not in range(1, 9):
            raise ValueError("compress_type should be min_max or bit_pack, and bit_num from 1 to 8")


class SSLConfig:
    """Scripts build one whether or not they enable it."""

    def __init__(self, *_: object, **__: object) -> None:
        pass


class VerticalFederatedCommunicator:
    def __init__(
        self,
        http_server_config: ServerConfig,
        remote_server_config: ServerConfig | list[ServerConfig],
        enable_ssl: bool = False,
        ssl_config: SSLConfig | None = None,
        compress_configs: Mapping[str, CompressConfig] | None = None,
        *,
        tls: Mapping[str, str] | None = None,
        allow_plaintext: bool = False,
    ) -> None:
        """`tls` has the PEM files "ca", "cert" and "key". A certificate carries its party's name."""
        if enable_ssl and not tls:
            raise NotImplementedError("upstream's HTTPS is not offered; pass tls={'ca': ..., 'cert': ..., 'key': ...}")
        self._own, self._remote, self._compress = http_server_config, remote_server_config, compress_configs or {}
        others = remote_server_config if isinstance(remote_server_config, list) else [remote_server_config]
        self._peers = {other.server_name: other.server_address for other in others}
        self._site = NodeConfig.model_validate({"tls": tls, "allow_plaintext": allow_plaintext})
        self._stack, self._endpoint = ExitStack(), cast(Endpoint | None, None)
        self._unread: dict[str, deque[Event]] = defaultdict(deque)
        self._sent, self._received = Counter[str](), Counter[str]()

    def launch(self) -> None:
        name = self._own.server_name
        callers = tuple(peer for peer in self._peers if peer > name)
        dialled = {peer: address for peer, address in self._peers.items() if peer < name}
        identity = Identity(name, self._site, str.lower)
        node = Node(
            handshake.hello(name, name, {}), identity, self._own.server_address, callers, dialled, _TIMEOUTS.liveness
        )
        self._endpoint = self._stack.enter_context(connected(node))
        atexit.register(self._stack.close)

    def send_tensors(self, target_server_name: str, tensor_dict: Mapping[str, Any]) -> bool:
        endpoint, peer, began = *self._reach(target_server_name), time.monotonic()
        data = []
        stamp, end = {"step": self._sent[peer]}, chunks.Packed(pb.Tensors(scale=1), [])
        for packed in [*(self._pack(path, tensor.asnumpy()) for path, tensor in _leaves(tensor_dict, [])), end]:
            data += [frames.encode(**stamp, activations=packed.header)]
            data += [frames.encode_chunk(chunk, **stamp) for chunk in packed.chunks()]
        while not (link := endpoint.links.get(peer)):
            self._wait(endpoint, peer, began)
        link.send(data)
        self._sent[peer] += 1
        return True

    def receive(self, target_server_name: str) -> OrderedDict[str, Any]:
        endpoint, peer = self._reach(target_server_name)

        def next_body(kind: str) -> Any:
            began = time.monotonic()
            while not self._unread[peer]:
                self._wait(endpoint, peer, began)
            event = self._unread[peer].popleft()
            if event.kind == "down":
                raise ConnectionError(f"the link to {peer} has ended")
            event.link.release(len(event.data))
            return getattr(frames.expect(frames.decode(event.data, peer), peer, kind, self._received[peer]), kind)

        tree: OrderedDict[str, Any] = OrderedDict()
        while (head := next_body("activations")).tensors:
            try:
                (*branches, leaf), shape, dtype, method = json.loads(head.tensors[0].name)
                layout = chunks.within(head, _MAX_BYTES, peer, bool)
                coding = chunks.Coding(f"min_max:{CompressConfig(*method).bit_num}") if method else chunks.Coding()
                packed = chunks.assemble(head, layout, coding, lambda: next_body("chunk"), peer)
                (array,) = chunks.unpack(packed, coding).values()
                place = tree
                for branch in branches:
                    place = place.setdefault(branch, OrderedDict())
                array = np.rint(array) if method and method[0] == "bit_pack" else array
                place[leaf] = Tensor(array.astype(_FLOATS[dtype] if method else array.dtype).reshape(shape))
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
                raise ProtocolError(peer, "a tensor that it does not describe") from None
        self._received[peer] += 1
        return tree

    def http_server_config(self) -> ServerConfig:
        return self._own

    def remote_server_config(self) -> ServerConfig | list[ServerConfig]:
        return self._remote

    def send_register(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("splitfl.compat has no such step in a data join; FLDataWorker does all of it")

    data_join_wait_for_start = send_register

    def _pack(self, path: list[str], array: np.ndarray) -> chunks.Packed:
        method = self._compress.get(path[-1]) if array.dtype.name in _FLOATS and array.size else None
        if method and method.compress_type == "bit_pack":
            whole = (array == np.rint(array)).all() and np.abs(array).max() < 2**15
            method = method if whole and np.ptp(array) < 2**method.bit_num else None
        name = json.dumps([path, array.shape, array.dtype.name, method and [method.compress_type, method.bit_num]])
        if method:
            return chunks.pack(
                {name: array.astype(np.float32).reshape(1, -1)}, 1, chunks.Coding(f"min_max:{method.bit_num}")
            )
        return chunks.pack({name: array}, 1, chunks.Coding())

    def _reach(self, name: str) -> tuple[Endpoint, str]:
        if self._endpoint is None or name not in self._peers:
            raise ValueError(f"{name} should be one of {', '.join(self._peers)}, and launch() should come first")
        return self._endpoint, name

    def _wait(self, endpoint: Endpoint, peer: str, began: float) -> None:
        try:
            if (event := endpoint.events.get(timeout=0.1)).kind != "up":
                self._unread[event.link.peer].append(event)
        except queue.Empty:
            trouble = endpoint.trouble.get(peer)
            if (trouble and trouble.refusal) or (
                peer not in endpoint.links and time.monotonic() - began > _TIMEOUTS.wait
            ):
                raise ConnectionError(f"cannot reach {peer}" + (f": {trouble.reason}" if trouble else "")) from None


def _leaves(tree: Mapping[str, Any], path: list[str]) -> Iterator[tuple[Any, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, [*path, name])
        elif isinstance(value, Tensor):
            yield [*path, name], value
        else:
            raise ValueError(f"{name} should be a Tensor or a dict of them, not a {type(value).__name__}")
