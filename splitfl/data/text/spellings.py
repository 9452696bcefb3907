"""The bytes that each token stands for, and a tokenizer as llguidance takes it."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from splitfl.core.errors import InputError
from splitfl.data.text.tokenizer import ByteTokenizer, Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class _Table(NamedTuple):
    """What llguidance's `TokenizerWrapper` reads."""

    tokens: list[bytes]
    encode: Callable[[bytes], Sequence[int]]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> Sequence[int]:
        return self.encode(text)


class Spellings:
    """Of a model's `size` tokens. It takes up to a few seconds, so each part is worked out when it is first needed."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer, self._size = tokenizer, size

    @functools.cached_property
    def tokens(self) -> list[bytes]:
        """By id. An id that the tokenizer lacks has none."""
        if isinstance(self._tokenizer, ByteTokenizer):
            return [bytes([id_]) if id_ < 256 else b"" for id_ in range(self._size)]
        known, added = self._subwords, self._tokenizer.added_tokens
        found = [known.decode_bytes([id_]) if id_ < known.vocab_size else b"" for id_ in range(self._size)]
        return [added[id_].encode() if id_ in added else spelling for id_, spelling in enumerate(found)]

    @functools.cached_property
    def special(self) -> frozenset[int]:
        """The tokens that a decoded text leaves out."""
        return frozenset(id_ for id_ in self._tokenizer.added_tokens if not self._tokenizer.decode([id_]))

    @functools.cached_property
    def for_grammars(self) -> "LLTokenizer":
        """Special tokens are plain text here, as they are in a chat template. One more token ends a text."""
        from llguidance import LLTokenizer, TokenizerWrapper

        def encode(text: bytes) -> Sequence[int]:
            return list(text) if isinstance(self._tokenizer, ByteTokenizer) else self._subwords.tokenize_bytes(text)

        return LLTokenizer(TokenizerWrapper(_Table([*self.tokens, b""], encode, self._size)))

    @functools.cached_property
    def _subwords(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        assert not isinstance(self._tokenizer, ByteTokenizer)
        try:
            return LLTokenizer(self._tokenizer.to_json(), eos_token=self._tokenizer.eod_id or 0, slices=[])
        except ValueError:
            raise InputError(
                "logprobs, JSON and forced tool calls need a byte-level or SentencePiece tokenizer; leave them out"
            ) from None
