"""Labelled texts, tagged words and pairs of texts, through the model's own tokenizer."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import EXTENTS, IDS, LABELS, NO_LABEL, SEGMENTS, Tensors
from splitfl.data.classes import Classes, name_of
from splitfl.data.dataset import digest
from splitfl.data.files.discovery import File
from splitfl.data.files.schema import Row
from splitfl.data.labelled import Example, Labelled
from splitfl.data.text.tokenizer import open_auto_tokenizer
from splitfl.job.fingerprint import Fingerprint
from splitfl.job.resolved import ResolvedJob
from splitfl.privacy import masking
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.data_state import DataState

if TYPE_CHECKING:
    from splitfl.privacy.masking.masker import Masker

_CHUNK = 1024


class Encoded(NamedTuple):
    ids: np.ndarray
    segments: np.ndarray | None
    # For each token that the loss counts, in a task that counts tokens. Any other has `NO_LABEL`.
    labels: np.ndarray


class Texts(Labelled):
    """Text classification."""

    fields = {  # noqa: RUF012
        "text": ("text", "sentence", "sentence1", "premise"),
        "text_pair": ("text_pair", "sentence2", "hypothesis"),
        "label": ("label", "labels"),
    }

    def __init__(
        self,
        job: ResolvedJob,
        run: Path,
        data_state: DataState | None,
        known: Sequence[str],
        base: Path,
        masker: "Masker | None",
    ) -> None:
        """`base` holds the model's own tokenizer."""
        self.masker = masker
        # By key: what the masker did.
        self._tallies: dict[str, Any] = {}
        super().__init__(job, run, data_state, known)
        config = job.config
        options = config.model.transformers_settings
        self.tokenizer = self._open(config.data.tokenizer, base)
        padding = options.get("pad_token_id")
        self._padding = padding if isinstance(padding, int) else self.tokenizer.pad_token_id or 0
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.convert_ids_to_tokens(self._padding)
        limits = (options.get("max_position_embeddings"), options.get("n_positions"), self.tokenizer.model_max_length)
        self._width = config.data.seq_length
        self._longest = min([self._width, *(limit for limit in limits if isinstance(limit, int))])
        if self._longest == limits[0] != self.tokenizer.model_max_length:
            self._longest -= 2  # RoBERTa and its kin do not use their first two positions, and no config says so.
        self.encoded = {key: self._encode_all(key, examples) for key, examples in self.examples_of.items()}
        largest = max((int(one.ids.max()) for rows in self.encoded.values() for one in rows), default=0)
        size = options.get("vocab_size")
        if isinstance(size, int) and largest >= size:
            raise InputError(f"the tokenizer gives the id {largest}, and the model has {size}; check data.tokenizer")

    def inputs(self, key: str, places: list[int], step: int | None) -> Tensors:
        rows = [self.encoded[key][place] for place in places]
        width = max(len(row.ids) for row in rows)
        found = {IDS: _padded([row.ids for row in rows], width, self._padding)}
        if rows[0].segments is not None:
            found[SEGMENTS] = _padded([row.segments for row in rows], width, 0)
        return found | {EXTENTS: np.array([(len(row.ids), width) for row in rows], np.int32)}

    def targets(self, key: str, places: list[int], step: int | None) -> Tensors:
        return self.inputs(key, places, step) | {LABELS: self.encode_labels(key, places)}

    def save(self, folder: Path) -> None:
        try:
            self.tokenizer.save_pretrained(folder)
        except Exception as error:
            if type(error) is not Exception:
                raise
            raise OSError(str(error)) from None  # tokenizers has no class of its own for a write that fails.

    def data_state(self) -> DataState:
        mask = self.masker.data_state() if self.masker else {}
        return mask | super().data_state() | {"data.tokenizer": self._vocabulary}

    def readings(self) -> dict[str, migrations.Reading]:
        return {
            key: reading._replace(is_masked_by_context=masking.JUDGED in self._tallies.get(key, ()))
            for key, reading in super().readings().items()
        }

    def describe(self, examples: int) -> dict[str, dict[str, Any]]:
        found = super().describe(examples)
        if self.masker:
            for key, tally in self._tallies.items():
                found[key]["masked"] = self.masker.with_values(tally)
        return found

    def common_fingerprint(self) -> Fingerprint:
        return super().common_fingerprint() | {"data.tokenizer": self._vocabulary}

    @functools.cached_property
    def _vocabulary(self) -> str:
        return digest([repr(sorted(self.tokenizer.get_vocab().items()))])

    def _example(self, row: Row, path: Path) -> Example:
        cells = [row["text"], row["text_pair"]] if "text_pair" in row else [row["text"]]
        return Example(tuple(_text(cell, row.place) for cell in cells), None, row.place)

    def _prepare(self) -> None:
        if self.masker:
            for key, examples in self.contents.items():
                examples[:] = [self._masked(example, self.masker) for example in examples]
                self._tallies[key] = self.masker.take_tally()

    def _masked(self, example: Example, masker: "Masker") -> Example:
        """The labels stay as they are."""
        return example._replace(content=tuple(map(masker.mask, example.content)))

    def _shown(self, example: Example) -> str:
        return super()._shown(example._replace(content=" | ".join(example.content)))

    def _open(self, name: str | None, base: Path) -> Any:
        return open_auto_tokenizer(name, base)

    def _encode_all(self, key: str, examples: list[Example]) -> list[Encoded]:
        found, cut = list[Encoded](), list[Example]()
        for start in range(0, len(examples), _CHUNK):
            chunk = examples[start : start + _CHUNK]
            for example, (encoded, is_cut) in zip(chunk, self._encode(chunk), strict=True):
                if not len(encoded.ids):
                    raise InputError(f"{example.place} has no token")
                found.append(encoded)
                if is_cut:
                    cut.append(example)
        if cut:
            limit = " (data.seq_length)" if self._longest == self._width else ""
            self.note(
                f"{self.job.key(key)}: {len(cut):,} of {len(examples):,} examples are cut to {self._longest} tokens"
                f"{limit} (first: {cut[0].place})"
            )
        return found

    def _encode(self, examples: list[Example]) -> list[tuple[Encoded, bool]]:
        """With whether each was cut short."""
        return [
            (self._encoded(one, []), bool(one.overflowing))
            for one in self._tokenised([e.content if e.content[1:] else e.content[0] for e in examples])
        ]

    def _tokenised(self, texts: list[Any], **options: Any) -> list[Any]:
        key = "text_target" if options.pop("as_target", False) else "text"
        batch = self.tokenizer(**{key: texts}, truncation=True, max_length=self._longest, **options)
        if batch.encodings is None:
            raise InputError(
                f"{type(self.tokenizer).__name__} has no fast version; set data.tokenizer to a tokenizer.json"
            )
        return batch.encodings

    def _encoded(self, encoding: Any, labels: Sequence[int]) -> Encoded:
        has_segments = SEGMENTS in self.tokenizer.model_input_names
        segments = np.array(encoding.type_ids, np.int8) if has_segments else None
        return Encoded(np.array(encoding.ids, np.int32), segments, np.array(labels, np.int32))


class _ByToken(Texts):
    """Its labels are as wide as `data.seq_length`, so that all owners divide their losses by the same number."""

    def encode_labels(self, key: str, places: list[int]) -> np.ndarray:
        return _padded([self.encoded[key][place].labels for place in places], self._width, NO_LABEL)

    def _counted(self, key: str, places: list[int]) -> np.ndarray:
        return self.encode_labels(key, places) != NO_LABEL


class Tagged(_ByToken):
    """Token classification. A word's tag goes to its first token."""

    fields = {"tokens": ("tokens", "words", "text"), "label": ("ner_tags", "tags", "labels", "label")}  # noqa: RUF012

    def read(self, files: list[File], key: str) -> list[Example]:
        examples = super().read(files, key)
        for words, tags, place, _ in examples:
            if tags is not None and len(tags) != len(words):
                raise InputError(f"{place} has {len(words)} words and {len(tags)} tags")
        return examples

    def read_labels(self, cell: Any, place: str) -> list[str]:
        return [name_of(tag, place) for tag in _listed(cell, place)]

    def _example(self, row: Row, path: Path) -> Example:
        return Example([_text(word, row.place) for word in _listed(row["tokens"], row.place)], None, row.place)

    def _masked(self, example: Example, masker: "Masker") -> Example:
        return example._replace(content=masker.mask_words(example.content))

    def _shown(self, example: Example) -> str:
        return " ".join(map("/".join, zip(example.content, example.labels or (), strict=False)))[:1000]

    def _open(self, name: str | None, base: Path) -> Any:
        """A tokenizer of bytes needs to be told that a word follows a space."""
        opened = open_auto_tokenizer(name, base)
        is_joining = getattr(opened, "add_prefix_space", None) is False
        return open_auto_tokenizer(name, base, add_prefix_space=True) if is_joining else opened

    def _encode(self, examples: list[Example]) -> list[tuple[Encoded, bool]]:
        found = []
        for example, encoding in zip(
            examples, self._tokenised([one.content for one in examples], is_split_into_words=True), strict=True
        ):
            # A word of which the tokenizer leaves nothing, such as a soft hyphen, would move all later tags.
            if lost := set(range(len(example.content))) - set(encoding.word_ids):
                words = [self._visible(word) if at in lost else word for at, word in enumerate(example.content)]
                (encoding,) = self._tokenised([words], is_split_into_words=True)
            tags, places = self.numbers(example) or [0] * len(example.content), encoding.word_ids
            labels = [
                NO_LABEL if at in (None, before) else tags[at]
                for before, at in zip([None, *places], places, strict=False)
            ]
            found.append((self._encoded(encoding, labels), bool(encoding.overflowing)))
        return found

    def _visible(self, word: str) -> str:
        return word if self.tokenizer.tokenize(word) else self.tokenizer.unk_token or "?"

    def numbers(self, example: Example) -> list[int]:
        return [
            NO_LABEL if tag == str(NO_LABEL) else self.classes.number(tag, example.place)
            for tag in example.labels or ()
        ]

    def _fit_classes(self, examples: list[Example], known: Sequence[str]) -> Classes:
        tags = {tag for example in examples for tag in example.labels or ()} - {str(NO_LABEL)}
        if all(map(str.isdecimal, tags)):
            self.note(
                "The tags are numbers. Name them in order, as in model.classes: [O, B-PER, I-PER], for a true F1."
            )
        return Classes.fitting(tags, known)


class Pairs(_ByToken):
    """Sequence to sequence."""

    fields = {  # noqa: RUF012
        "text": ("text", "source", "input", "prompt", "document", "article"),
        "label": ("target", "output", "completion", "summary", "label", "labels"),
    }
    has_classes = False

    def read_labels(self, cell: Any, place: str) -> list[str]:
        return [_text(cell, place)]

    def _masked(self, example: Example, masker: "Masker") -> Example:
        labels = masker.mask_json(example.labels)
        return super()._masked(example, masker)._replace(labels=labels)

    def _encode(self, examples: list[Example]) -> list[tuple[Encoded, bool]]:
        sources = self._tokenised([example.content[0] for example in examples])
        targets = self._tokenised([(example.labels or ["?"])[0] for example in examples], as_target=True)
        pairs = zip(sources, targets, strict=True)
        return [(self._encoded(one, other.ids), bool(one.overflowing or other.overflowing)) for one, other in pairs]


def _text(cell: Any, place: str) -> str:
    if not isinstance(cell, str | int | float):
        raise InputError(f"{place} should have a text, not {cell!r:.60}")
    return str(cell)


def _listed(cell: Any, place: str) -> list[Any]:
    """A CSV file has them with spaces between."""
    if not isinstance(cell, str | list):
        raise InputError(f"{place} should have a list, or a text with spaces between its words, not {cell!r:.60}")
    return cell.split() if isinstance(cell, str) else cell


def _padded(rows: Sequence[Any], width: int, value: int) -> np.ndarray:
    return np.stack([np.pad(row.astype(np.int32), (0, width - len(row)), constant_values=value) for row in rows])
