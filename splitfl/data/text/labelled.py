"""Labelled texts, through the model's own tokenizer."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from splitfl.core import seeds
from splitfl.core.errors import InputError
from splitfl.core.tensors import EXTENTS, IDS, LABELS, NO_LABEL, SEGMENTS, Tensors
from splitfl.data.classes import is_empty
from splitfl.data.dataset import digest
from splitfl.data.files.discovery import EVAL
from splitfl.data.files.record import Record
from splitfl.data.files.schema import Row
from splitfl.data.labelled import Example, Labelled
from splitfl.data.text import truncation
from splitfl.data.text.tokenizer import open_auto_tokenizer
from splitfl.data.text.vocabulary import Unknown
from splitfl.job.fingerprint import Fingerprint
from splitfl.job.resolved import ResolvedJob
from splitfl.privacy import masking
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.data_state import DataState

if TYPE_CHECKING:
    from splitfl.privacy.masking.masker import Masker

_CHUNK_ROWS, _CHUNK_CHARACTERS = 1024, 1 << 19
_CHARACTERS_NAMED = 30


class Encoded(NamedTuple):
    ids: np.ndarray
    segments: np.ndarray | None
    # For each token that the loss counts, in a task that counts tokens. Any other has `NO_LABEL`.
    labels: np.ndarray
    is_cut: bool
    # The characters that the tokenizer has no token for.
    lost: frozenset[str]


class Asked(NamedTuple):
    """A row of a request."""

    id: str | None
    example: Example
    encoded: Encoded


class Texts(Labelled):
    """Text classification."""

    fields = {  # noqa: RUF012
        "text": ("text", "sentence", "sentence1", "premise"),
        "text_pair": ("text_pair", "sentence2", "hypothesis"),
        "label": ("label", "labels"),
    }
    further_fields: ClassVar[tuple[str, ...]] = ("text_pair",)
    pairs: ClassVar[tuple[tuple[str, str], ...]] = (
        *(("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2")),
        *(("text1", "text2"), ("text_a", "text_b"), ("sentence_a", "sentence_b"), ("claim", "evidence")),
        *itertools.product(("question", "query"), ("sentence", "text", "passage", "document", "context", "answer")),
        *itertools.product(("title", "subject"), ("text", "sentence", "body", "content", "description")),
    )
    telling_columns: ClassVar[tuple[str, ...]] = (
        *("label", "labels", "chosen", "rejected", "instruction", "input", "prompt", "context", "question", "query"),
        *("answer", "response", "passage", "claim", "evidence", "premise", "hypothesis", "sentence1", "sentence2"),
        *("text_pair", "text2", "aspect", "target"),
    )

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
        if not self.tokenizer.is_fast:
            name = type(self.tokenizer).__name__
            raise InputError(f"{name} has no fast version; set data.tokenizer to a tokenizer.json")
        self._unknown = Unknown(self.tokenizer)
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

    def parse(self, records: Sequence[Record]) -> list[Asked]:
        examples = super().parse(records)
        encoded = self._encode_all(EVAL, examples)
        return [Asked(example.id, example, one) for example, one in zip(examples, encoded, strict=True)]

    def use(self, rows: Sequence[Asked]) -> None:
        super().use([row.example for row in rows])
        self.encoded[EVAL] = [row.encoded for row in rows]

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

    def identities(self, key: str, rows: np.ndarray) -> list[bytes]:
        """An example is its input, whatever its label. Letter case and spaces make no difference."""
        examples = self.contents[key]
        return [seeds.digest([" ".join(text.casefold().split()) for text in examples[row].content]) for row in rows]

    def _example(self, row: Row, path: Path) -> Example:
        texts = [text_in(row[field], row.place) for field in ("text", "text_pair") if field in row]
        if texts[1:] and not texts[1].strip() and not self.began_earlier:
            del texts[1]
        return Example(tuple(texts), None, row.place)

    def _lacks_text(self, example: Example) -> bool:
        return not (self.began_earlier or any(text.strip() for text in example.content))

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
        found = [encoded for chunk in self._chunks(examples) for encoded in self._encode(chunk)]
        rows, name = list(zip(examples, found, strict=True)), self.job.key(key)
        if empty := [example for example, encoded in rows if not len(encoded.ids)]:
            raise InputError(f"{empty[0].place} has no token")
        if cut := [example for example, encoded in rows if encoded.is_cut]:
            limit = " (data.seq_length)" if self._longest == self._width else ""
            self.note(
                f"{name}: {len(cut):,} of {len(examples):,} examples are cut to {self._longest} tokens{limit}"
                f" (first: {cut[0].place})"
            )
        if harmed := [example for example, encoded in rows if encoded.lost]:
            lost = Counter(character for encoded in found for character in sorted(encoded.lost))
            named = " ".join(repr(character) for character, _ in lost.most_common(_CHARACTERS_NAMED))
            self.note(
                f"{name}: {len(harmed):,} of {len(examples):,} examples have characters that the tokenizer lacks, so"
                f" the model can neither read nor write them: {named} (first: {harmed[0].place})"
            )
        return found

    def _chunks(self, examples: list[Example]) -> Iterator[list[Example]]:
        chunk, characters = list[Example](), 0
        for example in examples:
            chunk.append(example)
            characters += sum(
                len(text) for text in (*example.content, *(example.labels or ())) if isinstance(text, str)
            )
            if len(chunk) == _CHUNK_ROWS or characters > _CHUNK_CHARACTERS:
                yield chunk
                chunk, characters = [], 0
        if chunk:
            yield chunk

    def _encode(self, examples: list[Example]) -> list[Encoded]:
        texts = truncation.shortened([example.content for example in examples], self.tokenizer, self._longest)
        encodings = self._tokenised([one if one[1:] else one[0] for one in texts])
        return [
            self._encoded(encoding, own, [], own != example.content)
            for example, own, encoding in zip(examples, texts, encodings, strict=True)
        ]

    def _tokenised(self, texts: list[Any], **options: Any) -> list[Any]:
        key = "text_target" if options.pop("as_target", False) else "text"
        return self.tokenizer(**{key: texts}, truncation=True, max_length=self._longest, **options).encodings

    def _encoded(self, encoding: Any, texts: Sequence[str], labels: Sequence[int], is_cut: bool) -> Encoded:
        has_segments = SEGMENTS in self.tokenizer.model_input_names
        segments = np.array(encoding.type_ids, np.int8) if has_segments else None
        lost = self._unknown.characters_in(encoding, texts)
        ids = np.array(encoding.ids, np.int32)
        return Encoded(ids, segments, np.array(labels, np.int32), is_cut or bool(encoding.overflowing), lost)


class LabelledByToken(Texts):
    """Its labels are as wide as `data.seq_length`, so that all owners divide their losses by the same number."""

    def encode_labels(self, key: str, places: list[int]) -> np.ndarray:
        return _padded([self.encoded[key][place].labels for place in places], self._width, NO_LABEL)

    def _counted(self, key: str, places: list[int]) -> np.ndarray:
        return self.encode_labels(key, places) != NO_LABEL


def text_in(cell: Any, place: str) -> str:
    if is_empty(cell) and not isinstance(cell, str):
        return ""
    if not isinstance(cell, str | int | float):
        raise InputError(f"{place} should have a text, not {cell!r:.60}")
    return str(cell)


def _padded(rows: Sequence[Any], width: int, value: int) -> np.ndarray:
    return np.stack([np.pad(row.astype(np.int32), (0, width - len(row)), constant_values=value) for row in rows])
