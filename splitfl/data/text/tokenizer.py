"""Text to ids, many texts at once and a long one in pieces. And ids to text.

Every tokenizer runs on the library `tokenizers`. A language model takes tokenizer.json as it is, and imports neither
transformers nor torch. `open_auto_tokenizer` rebuilds it by the rules of the model's class, which can give other ids.
Stored runs depend on both.
"""

import itertools
import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from splitfl.core import files, hub, seeds
from splitfl.core.errors import InputError, reason

BYTES = "bytes"
FILE = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_TOKEN_MAP = "special_tokens_map.json"
FILES = [FILE, SETTINGS, TEMPLATE, _TOKEN_MAP, "added_tokens.json", TOOL_TEMPLATE]
# A model's class can also build its tokenizer from these.
AUTO_FILES = [*FILES, "vocab.txt", "vocab.json", "merges.txt", "*.model", "*.spm"]
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eod>", "<eot>", "<eos>", "[SEP]")
# Each piece is encoded with this many characters of its neighbours, so that no word is cut in two.
_CONTEXT = 2048
# A longer text is handled in parts.
PART_CHARACTERS = 1 << 17


class Piece(NamedTuple):
    """A part of a document, with some of the text on either side."""

    before: str
    body: str
    after: str


def in_parts(text: str) -> Iterator[str]:
    return (text[start : start + PART_CHARACTERS] for start in range(0, len(text), PART_CHARACTERS))


def pieces_of(parts: Iterable[str]) -> Iterator[Piece]:
    """Of the document that is `parts` joined. Only the first has nothing before it, and the last nothing after it."""
    before, text = "", ""
    for part in parts:
        if len(text) > _CONTEXT:
            body, text = text[:-_CONTEXT], text[-_CONTEXT:]
            yield Piece(before, body, text)
            before = (before + body)[-_CONTEXT:]
        text += part
    yield Piece(before, text, "")


class ByteTokenizer:
    """A token for each byte. It is used as a `SubwordTokenizer` is."""

    def __init__(self) -> None:
        self.identity, self.vocab_size = BYTES, 256
        self.eod_id: int | None = 0  # NUL, which text does not hold.
        self.prefix: list[int] = []
        self.prefix_text, self.chat_templates = "", dict[str, str]()
        self.named_tokens, self.added_tokens = {"eos_token": "\0"}, {0: "\0"}

    def encode(self, pieces: Sequence[Piece]) -> list[Sequence[int]]:
        return [piece.body.encode() for piece in pieces]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        encoded = [np.frombuffer(text.encode(), np.uint8) for text in texts]
        return [(ids, np.cumsum(ids & 0xC0 != 0x80)[:, None] - [1, 0]) for ids in encoded]

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return bytes(id_ for id_ in ids if (special or id_) and id_ < 256).decode(errors="replace")

    def save(self, folder: Path) -> None:
        import tokenizers

        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        twin = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
        twin.decoder = tokenizers.decoders.ByteFallback()
        (folder / FILE).write_text(twin.to_str(), encoding="utf-8")
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<0x00>"}
        (folder / SETTINGS).write_text(json.dumps(settings), encoding="utf-8")


class SubwordTokenizer:
    def __init__(self, path: Path, rows: int | None = None) -> None:
        """A token that only the settings list stays plain text, if it would be past a model's table of `rows`."""
        import tokenizers

        self.path = path

        def read(name: str) -> str:
            return (path.parent / name).read_text(encoding="utf-8-sig") if (path.parent / name).exists() else ""

        try:
            self._inner = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
            settings: dict[str, Any] = json.loads(read(_TOKEN_MAP) or "{}") | json.loads(read(SETTINGS) or "{}")
            listed = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
            new = [token for _, token in listed if self._inner.token_to_id(token["content"]) is None]
            if rows is not None:
                new = new[: max(0, rows - self._inner.get_vocab_size())]
            self._inner.add_tokens([tokenizers.AddedToken(**token) for token in new])
            stated = None if read(TEMPLATE) else settings.get("chat_template")
            templates = {one["name"]: one["template"] for one in stated} if isinstance(stated, list) else {}
            templates["default"] = read(TEMPLATE) or (stated if isinstance(stated, str) else templates.get("default"))
            templates["tool_use"] = read(TOOL_TEMPLATE) or templates.get("tool_use")
            named = {
                key: token["content"] if isinstance(token, dict) else token
                for key, token in settings.items()
                if key.endswith("_token")
            }
        except Exception as error:  # tokenizers raises plain Exception.
            raise InputError(f"data.tokenizer: cannot read {path}: {error}") from None
        # How many tokens its settings list that `path` lacks. They take the last ids.
        self.listed_tokens = len(new)
        self._inner.no_truncation()
        self._inner.no_padding()
        # By name: "default", and "tool_use" if it has another for chats with tools.
        self.chat_templates: dict[str, str] = {name: text for name, text in templates.items() if text}
        # Such as "eos_token", to its text.
        self.named_tokens = {key: token for key, token in named.items() if isinstance(token, str)}
        vocabulary = self._inner.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.eod_id: int | None = None
        if ends := [token for token in (self.named_tokens.get("eos_token"), *_END_TOKENS) if token in vocabulary]:
            if ends[0] == _END_TOKENS[0] and not {"bos_token", "eos_token"} & named.keys():
                # GPT-2's files leave both to its class in transformers.
                self.named_tokens["bos_token"] = _END_TOKENS[0]
            self.named_tokens["eos_token"], self.eod_id = str(ends[0]), vocabulary[ends[0]]
        self.unknown_id: int | None = vocabulary.get(getattr(self._inner.model, "unk_token", None))
        if isinstance(self._inner.model, tokenizers.models.Unigram):  # It shows the id only in its file.
            self.unknown_id = json.loads(self._inner.to_str())["model"]["unk_id"]
        added = self._inner.get_added_tokens_decoder()
        # By id: the tokens that are matched as a whole, before the text is split.
        self.added_tokens: dict[int, str] = {id_: token.content for id_, token in added.items()}
        sample = self._inner.encode("a")
        # The ids with which it opens a document, and their text.
        self.prefix: list[int] = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]
        self.prefix_text = "".join(sample.tokens[: len(self.prefix)])
        self.identity = seeds.digest(files.sha256(path), self.named_tokens, sorted(self.added_tokens.items())).hex()

    def encode(self, pieces: Sequence[Piece]) -> list[Sequence[int]]:
        """For each, the ids of the tokens that start in its body."""
        encodings = self._inner.encode_batch_fast(list(map("".join, pieces)), add_special_tokens=False)
        return [self._in_body(piece, one.ids) for piece, one in zip(pieces, encodings, strict=True)]

    def _in_body(self, piece: Piece, ids: list[int]) -> list[int]:
        """Of the `ids` of the whole piece. Offsets are slow to find, so they are found for its two edges alone."""
        before, body, after = piece
        if not (before or after):
            return ids
        (opening, starts), (closing, ends) = self.encode_with_offsets(
            [before + body[:_CONTEXT], body[-_CONTEXT:] + after]
        )
        first, cut = int((starts[:, 0] < len(before)).sum()), int((ends[:, 0] >= len(body[-_CONTEXT:])).sum())
        if opening[: first + 1].tolist() != ids[: first + 1] or closing[-cut - 1 :].tolist() != ids[-cut - 1 :]:
            ((_, offsets),) = self.encode_with_offsets(["".join(piece)])
            first, cut = (offsets[:, 0] < len(before)).sum(), (offsets[:, 0] >= len(before + body)).sum()
        return ids[first : len(ids) - cut if after else None]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each, its ids, and the characters at which each token starts and stops, as (tokens, 2)."""
        return [
            (np.array(one.ids, np.int32), np.fromiter(itertools.chain(*one.offsets), np.int64).reshape(-1, 2))
            for one in self._inner.encode_batch(list(texts), add_special_tokens=False)
        ]

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """Special tokens are left out, unless `special`."""
        return self._inner.decode(list(ids), skip_special_tokens=not special)

    def description(self) -> dict[str, Any]:
        """As tokenizer.json has it today, with the tokens that only the settings list."""
        return dict(json.loads(self._inner.to_str()))

    @property
    def is_qwen2s(self) -> bool:
        """Whether it normalises and splits text as the tokenizers of that family do."""
        rules = self.description()
        return rules["normalizer"] == {"type": "NFC"} and r"\\p{L}+|\\p{N}| ?" in json.dumps(rules["pre_tokenizer"])

    def to_json(self) -> str:
        """As a tokenizer.json, with the tokens that only its settings list."""
        return self._inner.to_str()

    def token(self, id_: int) -> str | None:
        return self._inner.id_to_token(id_)

    def save(self, folder: Path) -> None:
        """As files that transformers reads."""
        shutil.copyfile(self.path, folder / FILE)
        for name in FILES[1:]:
            if (self.path.parent / name).exists():
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(self.path.parent / name, folder / name)


Tokenizer = ByteTokenizer | SubwordTokenizer


def open_tokenizer(name: str, template: str | None = None, rows: int | None = None) -> Tokenizer:
    """`template` is a file that holds a chat template, to use in place of the tokenizer's own.

    See `SubwordTokenizer` for `rows`.
    """
    path = Path(name).expanduser()
    if name.lower() != BYTES and not path.is_file() and path.suffix.lower() != ".json":
        path = hub.folder(name, FILES, "data.tokenizer") / FILE
    found = ByteTokenizer() if name.lower() == BYTES else SubwordTokenizer(path, rows)
    if template:
        try:
            found.chat_templates = {"default": Path(template).expanduser().read_text(encoding="utf-8-sig")}
        except OSError as error:
            raise InputError(f"data.chat_template: cannot read the file {template:.200}: {reason(error)}") from None
        except UnicodeDecodeError:
            raise InputError(f"{template} is not UTF-8 text; save it as UTF-8") from None
    return found


def open_auto_tokenizer(name: str | None, base: Path, **options: Any) -> Any:
    """That of a labelled task, as transformers opens it. `base` holds the model's own, and `name` is another."""
    from transformers import AutoTokenizer

    if name:
        path = Path(name).expanduser()
        base = path.parent if path.is_file() else hub.folder(name, [*AUTO_FILES, "config.json"], "data.tokenizer")
    try:
        opened = AutoTokenizer.from_pretrained(base, trust_remote_code=False, **options)
    except Exception as error:  # Each tokenizer's class fails in its own way.
        raise InputError(f"cannot open the tokenizer in {base}; set data.tokenizer: {error!s:.300}") from None
    if len(opened) <= len(opened.all_special_ids) + 1:
        raise InputError(f"{base} holds no tokenizer; set data.tokenizer to the one that the model needs")
    return opened
