"""The head's pieces of a text, as a choice of the OpenAI API: whole, or a piece at a time for a stream."""

import codecs
import secrets
import string
from collections.abc import Sequence
from typing import Any

from splitfl.transport.wire import splitfl_pb2 as pb

# Mistral's templates take only ids of nine letters and digits. An id comes back in the next request, where
# `privacy.mask` would take mixed case for a password, and letters alone for a name.
_ID_CHARACTERS = [string.ascii_lowercase] * 4 + [string.digits] + [string.ascii_lowercase] * 4


class CompletionChoice:
    WHOLE = PIECE = "text_completion"

    def __init__(self, index: int, has_logprobs: bool) -> None:
        self._index, self._has_logprobs = index, has_logprobs
        self._offset, self._decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def whole(self, text: pb.Text) -> dict[str, Any]:
        logprobs = self._logprobs(text.tokens) if self._has_logprobs else None
        return {"index": self._index, "text": text.text, "logprobs": logprobs, "finish_reason": text.finish or None}

    piece = whole

    def _logprobs(self, tokens: Sequence[pb.Token]) -> dict[str, Any]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            if not token.hidden:
                self._offset += len(self._decoder.decode(token.spelling))
        return {
            "tokens": list(map(_name, tokens)),
            "token_logprobs": [token.logprob if token.HasField("logprob") else None for token in tokens],
            "top_logprobs": [_by_name(token) if token.HasField("logprob") else None for token in tokens],
            "text_offset": offsets,
        }


class ChatChoice:
    WHOLE, PIECE = "chat.completion", "chat.completion.chunk"

    def __init__(self, index: int, has_logprobs: bool) -> None:
        self._index, self._has_logprobs, self._has_begun = index, has_logprobs, False

    def whole(self, text: pb.Text) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": text.text}
        if text.calls:
            message |= {"content": text.text or None, "tool_calls": list(map(_call, text.calls))}
        return self._choice(text) | {"message": message}

    def piece(self, text: pb.Text) -> dict[str, Any]:
        delta: dict[str, Any] = {"content": text.text}
        if not self._has_begun:
            delta["role"], self._has_begun = "assistant", True
        if text.calls:
            delta["tool_calls"] = [{"index": index} | _call(call) for index, call in enumerate(text.calls)]
        return self._choice(text) | {"delta": delta}

    def _choice(self, text: pb.Text) -> dict[str, Any]:
        shown = [token for token in text.tokens if not token.hidden]
        content = [_entry(token) | {"top_logprobs": list(map(_entry, token.likeliest))} for token in shown]
        logprobs = {"content": content, "refusal": None} if self._has_logprobs else None
        return {"index": self._index, "logprobs": logprobs, "finish_reason": text.finish or None}


def joined(pieces: Sequence[pb.Text]) -> pb.Text:
    whole = pb.Text()
    for piece in pieces:
        whole.MergeFrom(piece)
    whole.text = "".join(piece.text for piece in pieces)
    return whole


def _call(call: pb.ToolCall) -> dict[str, Any]:
    id_ = "".join(map(secrets.choice, _ID_CHARACTERS))
    return {"id": id_, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _name(token: pb.Token) -> str:
    """A part of a character is named by its bytes."""
    try:
        return token.spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.spelling)


def _entry(token: pb.Token) -> dict[str, Any]:
    return {"token": _name(token), "logprob": token.logprob, "bytes": list(token.spelling)}


def _by_name(token: pb.Token) -> dict[str, float]:
    """The likeliest tokens, and the one that is there. Of two that are spelt alike, the likelier counts."""
    found: dict[str, float] = {}
    for one in (*token.likeliest, token):
        found.setdefault(_name(one), one.logprob)
    return found
