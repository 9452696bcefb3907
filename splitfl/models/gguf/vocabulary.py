"""A tokenizer in llama.cpp's terms. It has a fixed set of rules for splitting text, so any other rule is refused."""

import logging
import re
from typing import Any, NamedTuple

import gguf
from gguf import TokenType

from splitfl.data.text.tokenizer import SubwordTokenizer
from splitfl.models.gguf import refusal

log = logging.getLogger(__name__)

_SPACE = "\u2581"
_BYTE = re.compile("<0x[0-9A-F]{2}>")
# Of a step in tokenizer.json: what does not change the ids.
_IGNORED = ("trim_offsets",)


class Rules(NamedTuple):
    # llama.cpp's name for how byte-level BPE splits text into words. None: it is SentencePiece's BPE.
    pre_tokenizer: str | None = None
    # Where a space is put: before "each" text between added tokens, or before the "first" character of all.
    space: str | None = None


def _words(numbers: str) -> list[dict[str, Any]]:
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{numbers}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, _GPT2 | {"use_regex": False}]


_GPT2 = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_NFC = {"type": "NFC"}
_ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_METASPACE = {"type": "Metaspace", "replacement": _SPACE, "split": False}
# The steps of the normalizer and the pre-tokenizer, and whether a word that is a token skips the merges.
_KNOWN: list[tuple[list[dict[str, Any]], bool, Rules]] = [
    ([_GPT2], False, Rules("gpt-2")),
    ([{"type": "Digits", "individual_digits": True}, _GPT2], False, Rules("smollm")),
    (_words(r"\p{N}{1,3}"), True, Rules("llama-bpe")),
    (_words(r"\p{N}{1,3}"), False, Rules("dbrx")),
    (_words(r"\p{N}"), False, Rules("qwen2")),
    ([_NFC, *_words(r"\p{N}")], False, Rules("qwen2")),
    ([_ESCAPE], False, Rules()),
    ([_ESCAPE, _AT_SPACES], False, Rules()),
    ([_METASPACE | {"prepend_scheme": "never"}], False, Rules()),
    ([_METASPACE | {"prepend_scheme": "first"}], False, Rules(space="first")),
    ([{"type": "Prepend", "prepend": _SPACE}, _ESCAPE], False, Rules(space="each")),
]


class Vocabulary:
    def __init__(self, tokenizer: SubwordTokenizer, rows: int) -> None:
        """There is a token for each of the embedding table's `rows`."""
        described = tokenizer.description()
        model, steps = described["model"], _steps(described["normalizer"]) + _steps(described["pre_tokenizer"])
        self.rules, self._unknown_id = _rules_of(model, steps), tokenizer.unknown_id
        self._merges: list[list[str]] = model["merges"]
        self.tokens, self._types = [f"[PAD{id_}]" for id_ in range(rows)], [TokenType.UNUSED] * rows
        for text, id_ in model["vocab"].items():
            is_byte = not self.rules.pre_tokenizer and _BYTE.fullmatch(text)
            self._put(id_, text, TokenType.BYTE if is_byte else TokenType.NORMAL)
        for token in described["added_tokens"]:
            self._put(token["id"], *self._added(token, _ESCAPE in steps))
        if len(set(self.tokens)) < rows:
            raise refusal("llama.cpp cannot hold a tokenizer in which two tokens have the same text")
        if not self.rules.pre_tokenizer:
            self._check_sentencepiece(model)
        if _NFC in steps:
            log.warning("llama.cpp does not normalise text as this tokenizer does, so give it prompts in Unicode NFC.")

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_vocab_size(len(self.tokens))
        writer.add_token_list(self.tokens)
        writer.add_token_types(self._types)
        if self._unknown_id is not None:
            writer.add_unk_token_id(self._unknown_id)
        if self.rules.pre_tokenizer:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self.rules.pre_tokenizer)
            writer.add_token_merges([" ".join(pair) for pair in self._merges])
            return
        # Of all the neighbours that make a token, llama.cpp joins those whose token has the highest score.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(self._merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(text, len(self._merges))) for text in self.tokens])
        writer.add_add_space_prefix(self.rules.space == "each")

    def _put(self, id_: int, text: str, type_: TokenType) -> None:
        if id_ < len(self.tokens):
            self.tokens[id_], self._types[id_] = text, type_

    def _added(self, token: dict[str, Any], escapes_spaces: bool) -> tuple[str, TokenType]:
        """llama.cpp looks for an added token in the text as it was written."""
        text, options = token["content"], ["lstrip", "rstrip", "single_word"]
        if self.rules.space == "each":
            options.append("normalized")
        if option := next((option for option in options if token[option]), None):
            raise refusal(f"llama.cpp cannot match the added token {text!r:.60}, which has {option} set")
        if token["special"]:
            return text, TokenType.CONTROL
        if escapes_spaces and token["normalized"]:
            return text.replace(_SPACE, " "), TokenType.USER_DEFINED
        if not self.rules.pre_tokenizer and _SPACE in text:  # Only merges lead to it, as to Gemma's runs of spaces.
            return text, TokenType.NORMAL
        return text, TokenType.USER_DEFINED

    def _check_sentencepiece(self, model: dict[str, Any]) -> None:
        """llama.cpp falls back on bytes, and joins any two pieces that make a token, as SentencePiece does."""
        known = set(self.tokens)
        has_bytes = all(f"<0x{byte:02X}>" in known or (byte < 128 and chr(byte) in known) for byte in range(256))
        if not (model["byte_fallback"] and has_bytes):
            raise refusal("llama.cpp needs a token for every byte, and this tokenizer lacks some")
        pieces = {text for text, type_ in zip(self.tokens, self._types, strict=True) if type_ == TokenType.NORMAL}
        merges = {(left, right) for left, right in self._merges}
        for text in sorted(pieces):
            for left, right in ((text[:cut], text[cut:]) for cut in range(1, len(text))):
                if left in pieces and right in pieces and (left, right) not in merges:
                    raise refusal(f"llama.cpp would join {left!r:.40} and {right!r:.40}, and this tokenizer does not")


def _steps(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step is None:
        return []
    if step["type"] == "Sequence":
        parts = step["normalizers"] if "normalizers" in step else step["pretokenizers"]
        return [one for part in parts for one in _steps(part)]
    return [{key: value for key, value in step.items() if key not in _IGNORED}]


def _rules_of(model: dict[str, Any], steps: list[dict[str, Any]]) -> Rules:
    has_options = any(model.get(key) for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"))
    if model["type"] == "BPE" and not has_options:
        for known, ignores_merges, rules in _KNOWN:
            if (known, ignores_merges) == (steps, model["ignore_merges"]):
                return rules
    raise refusal("splitfl knows no rule of llama.cpp that splits text as this run's tokenizer does")
