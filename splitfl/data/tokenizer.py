"""Text to ids, a piece at a time, so that a document's length is no limit."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from splitfl import files, hub
from splitfl.errors import InputError

BYTES = "bytes"
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eod>", "<eot>", "<eos>", "[SEP]")
# Each piece is encoded with this many characters of its neighbours, so that no word is cut in two.
_CONTEXT = 2048


class Tokenizer(Protocol):
    identity: str
    vocab_size: int
    eod_id: int | None

    def encode(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        """The ids of one document, which is the pieces joined."""


class ByteTokenizer:
    identity = BYTES
    vocab_size = 256
    eod_id: int | None = 0  # NUL, which text does not hold.

    def encode(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        for piece in pieces:
            yield np.frombuffer(piece.encode(), np.uint8)


class SubwordTokenizer:
    def __init__(self, path: Path) -> None:
        import tokenizers

        self.path = path
        settings = path.with_name("tokenizer_config.json")
        try:
            self._inner = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
            end = json.loads(settings.read_text(encoding="utf-8-sig")).get("eos_token") if settings.exists() else None
        except Exception as error:  # tokenizers raises plain Exception.
            raise InputError(f"data.tokenizer: cannot read {path}: {error}") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        self.identity = files.sha256(path)
        vocabulary = self._inner.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        candidates = (end.get("content") if isinstance(end, dict) else end, *_END_TOKENS)
        self.eod_id: int | None = next((vocabulary[token] for token in candidates if token in vocabulary), None)

    def encode(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        before, text = "", ""
        for piece in pieces:
            if len(text) > _CONTEXT:
                body, text = text[:-_CONTEXT], text[-_CONTEXT:]
                yield self._between(before, body, text)
                before = (before + body)[-_CONTEXT:]
            text += piece
        yield self._between(before, text, "")

    def _between(self, before: str, body: str, after: str) -> np.ndarray:
        """The tokens that start within `body`."""
        encoding = self._inner.encode(before + body + after, add_special_tokens=False)
        starts = np.array([start for start, _ in encoding.offsets], np.int64) - len(before)
        return np.array(encoding.ids, np.int32)[(starts >= 0) & ((starts < len(body)) | (not after))]


def open_tokenizer(name: str) -> Tokenizer:
    if name.lower() == BYTES:
        return ByteTokenizer()
    path = Path(name).expanduser()
    if not path.is_file() and path.suffix.lower() != ".json":
        path = hub.folder(name, ["tokenizer.json", "tokenizer_config.json"], "data.tokenizer") / "tokenizer.json"
    return SubwordTokenizer(path)
