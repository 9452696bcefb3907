"""Shortens long texts before a tokenizer truncates them. It keeps all that overflows: for a pair, each combination."""

from collections.abc import Sequence
from typing import Any

# No real text takes more characters for a token. A text of up to the least length is tokenised whole.
_CHARACTERS_A_TOKEN, _LEAST_CHARACTERS = 64, 1 << 15
# These tokens are kept past the limit, since those next to a cut may differ from the whole text's.
_SPARE_TOKENS = 16

Texts = tuple[str, ...]


def shortened(rows: Sequence[Texts], tokenizer: Any, longest: int) -> list[Texts]:
    """Truncated to `longest` tokens, each row gives the ids that it would have given whole."""
    found = [tuple(capped(text, tokenizer, longest) for text in texts) for texts in rows]
    long_pairs = [row for row, texts in enumerate(found) if texts[1:] and min(map(len, texts)) > longest // 2]
    if not long_pairs:
        return found
    alone = [text for row in long_pairs for text in found[row]]
    encodings = iter(tokenizer(alone, add_special_tokens=False, verbose=False).encodings)
    for row in long_pairs:
        first, second = next(encodings), next(encodings)
        # Of an odd number of tokens, the longer text gets one more, so it must stay the longer one.
        found[row] = tuple(
            _cut(text, own, longest + _SPARE_TOKENS * (1 + (len(own) > len(other))), tokenizer)
            for text, own, other in zip(found[row], (first, second), (second, first), strict=True)
        )
    return found


def capped(text: str, tokenizer: Any, longest: int) -> str:
    most = max(_LEAST_CHARACTERS, _CHARACTERS_A_TOKEN * longest)
    return text[-most:] if tokenizer.truncation_side == "left" else text[:most]


def _cut(text: str, encoding: Any, tokens: int, tokenizer: Any) -> str:
    if len(encoding) <= tokens:
        return text
    if tokenizer.truncation_side == "left":
        return text[encoding.token_to_chars(len(encoding) - tokens)[0] :]
    return text[: encoding.token_to_chars(tokens - 1)[1]]
