"""Frames to bytes and back."""

from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError

from splitfl.core.errors import ProtocolError
from splitfl.transport.wire import splitfl_pb2 as pb

CHUNK_BYTES = 1 << 20
MAX_FRAME_BYTES = CHUNK_BYTES + 1024
# The most micro-batches that one `Evaluate` asks for.
MAX_EVAL_BATCHES = 64
# The most that a vote carries, so that it fits a frame.
MAX_SPANS = 8000
# The scheduler's questions, and what a process is doing until they are answered. Any other changes nothing.
ACTIVITIES = {
    "invite": "joining",
    "begin": "loading weights",
    "train": "training",
    "evaluate": "evaluating",
    "save": "saving",
    "release": "saving",
    "generate": "generating",
}


def encode(**fields: Any) -> bytes:
    return pb.Frame(**fields).SerializeToString()


PING = encode(ping=pb.Empty())
PONG = encode(pong=pb.Empty())
# What comes between a frame's other fields and a chunk of the full size. protobuf would copy that chunk several times.
_FULL_CHUNK = encode(chunk=bytes(CHUNK_BYTES))[:-CHUNK_BYTES]

Chunk = bytes | memoryview


def encode_chunk(chunk: Chunk, **fields: Any) -> bytes:
    if len(chunk) < CHUNK_BYTES:
        return encode(**fields, chunk=bytes(chunk))
    return b"".join([encode(**fields), _FULL_CHUNK, chunk])


def decode_with_chunk(data: bytes, peer: str) -> tuple[pb.Frame, Chunk]:
    """A frame, and its chunk if it has one. That is not to be read from the frame."""
    start = len(data) - CHUNK_BYTES
    if len(data) <= MAX_FRAME_BYTES and start > 0 and data.endswith(_FULL_CHUNK, 0, start):
        with suppress(ProtocolError):  # Those bytes are within another field, then.
            return decode(data[: start - len(_FULL_CHUNK)] + encode(chunk=b""), peer), memoryview(data)[start:]
    frame = decode(data, peer)
    return frame, frame.chunk


def decode(data: bytes, peer: str) -> pb.Frame:
    if len(data) > MAX_FRAME_BYTES:
        raise ProtocolError(peer, f"a frame of {len(data):,} bytes; the limit is {MAX_FRAME_BYTES:,}")
    try:
        frame = pb.Frame.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise ProtocolError(peer, "bytes that are not a frame") from None
    if frame.WhichOneof("body") is None:
        raise ProtocolError(peer, "a frame with no known body")
    return frame


def kind(frame: pb.Frame) -> str:
    return str(frame.WhichOneof("body"))


def expect(frame: pb.Frame, peer: str, body: str, step: int, micro_batch: int = 0) -> pb.Frame:
    if (kind(frame), frame.step, frame.micro_batch) != (body, step, micro_batch):
        raise ProtocolError(
            peer,
            f"{kind(frame)} for step {frame.step}, micro-batch {frame.micro_batch},"
            f" in place of {body} for step {step}, micro-batch {micro_batch}",
        )
    return frame
