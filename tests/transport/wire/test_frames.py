import pytest

from splitfl.transport.wire import frames
from splitfl.transport.wire import splitfl_pb2 as pb

FULL = bytes(range(256)) * (frames.CHUNK_BYTES // 256)
STAMP = {"quorum_id": 7, "step": 300, "micro_batch": 2}


@pytest.mark.parametrize("size", [1, len(FULL) - 1, len(FULL)])
def test_a_chunk_is_framed_as_protobuf_frames_it(size):
    data = frames.encode_chunk(memoryview(FULL)[:size], **STAMP)
    assert data == pb.Frame(chunk=FULL[:size], **STAMP).SerializeToString()
    frame, chunk = frames.decode_with_chunk(data, "peer")
    assert chunk == FULL[:size] and frames.expect(frame, "peer", "chunk", 300, 2).quorum_id == 7


def test_a_frame_that_only_ends_like_a_full_chunk_is_read_as_what_it_is():
    relayed = pb.Frame(relayed_chunk=pb.Chunk(data=pb.Frame(chunk=FULL).SerializeToString()))
    assert frames.decode_with_chunk(relayed.SerializeToString(), "peer") == (relayed, b"")
