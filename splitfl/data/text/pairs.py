"""Sequence to sequence: a source, and the target that it is rewritten as."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.classes import is_empty
from splitfl.data.files.schema import Row
from splitfl.data.labelled import Example
from splitfl.data.text import truncation
from splitfl.data.text.labelled import Encoded, LabelledByToken, text_in
from splitfl.data.text.tokenizer import open_auto_tokenizer

if TYPE_CHECKING:
    from splitfl.privacy.masking.masker import Masker

GENERATION_SETTINGS = "generation_config.json"
# Of a model's generation settings: all that decide a text that is not sampled, but for its greatest length.
_WRITING = re.compile(
    r"num_beams|early_stopping|min_length|min_new_tokens|.*(penalty|ngram_size|token_id|_ids|suppress_tokens)"
)
# With these alone, it writes the likeliest token each time.
_GREEDY = {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"}
_LANGUAGES = {"src_lang": "source_language", "tgt_lang": "target_language"}


class Pairs(LabelledByToken):
    fields = {  # noqa: RUF012
        "instruction": ("instruction",),
        "text": ("text", "source", "input", "prompt", "document", "article", "question", "dialogue"),
        "context": ("context",),
        "label": ("target", "output", "completion", "summary", "label", "labels", "response", "answer", "highlights"),
    }
    further_fields = ("instruction", "context")
    pairs = ()
    telling_columns = ("label", "chosen", "rejected", "input", "prompt", "question", "system", "history", "text_pair")
    has_classes = False

    def read_labels(self, cell: Any, place: str) -> list[str] | None:
        return None if is_empty(cell) and not self.began_earlier else [text_in(cell, place)]

    def text_of(self, ids: Sequence[int] | np.ndarray) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=True)

    def generation(self) -> dict[str, Any] | None:
        """The model's own way of writing, but never by chance. An evaluation needs none if that is greedy."""
        kept = {key: value for key, value in self._generation_settings().items() if _WRITING.fullmatch(key)}
        if not self.job.predicts and {key for key, value in kept.items() if value is not None} <= _GREEDY:
            return None
        return kept | {"do_sample": False, "max_new_tokens": self.job.data.seq_length}

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self._language_token is not None:
            (folder / GENERATION_SETTINGS).write_text(json.dumps(self._generation_settings(), indent=2))

    def data_state(self) -> dict[str, str]:
        return super().data_state() | self._languages

    def _generation_settings(self) -> dict[str, Any]:
        """A multilingual model is told the language by its target's first token, or by the one before that."""
        path = self._base / GENERATION_SETTINGS
        try:
            own = dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"cannot read {path}: {error}") from None
        if self._language_token is None:
            return own
        is_first = self.tokenizer(text_target="a").input_ids[0] == self._language_token
        return own | {"forced_bos_token_id" if is_first else "decoder_start_token_id": self._language_token}

    def _open(self, name: str | None, base: Path) -> Any:
        self._base, tokenizer = base, open_auto_tokenizer(name, base)
        self._language_token, self._languages = None, dict[str, str]()
        given = {own: getattr(self.job.data, key) for own, key in _LANGUAGES.items()}
        if not all(hasattr(tokenizer, own) for own in _LANGUAGES):
            if any(given.values()):
                raise InputError(
                    "this model's tokenizer has no language codes; remove data.source_language and data.target_language"
                )
            return tokenizer
        if self.began_earlier and not any(given.values()):
            return tokenizer
        # A tokenizer that was saved after fine-tuning has both. One that was not says English for the source.
        codes = {own: code or (tokenizer.tgt_lang and getattr(tokenizer, own)) for own, code in given.items()}
        known = [token for token in tokenizer.all_special_tokens if re.fullmatch(r"[a-z]{2,3}_\w{2,4}", token)]
        for own, code in codes.items():
            if not code or code not in tokenizer.get_vocab() or (known and code not in known):
                alike = [one for one in known if one[:2] == str(code).lower()[:2]] or known
                raise InputError(
                    "this model translates between many languages; set data.source_language and data.target_language"
                    f" to its codes for yours, such as {', '.join(alike[:6]) or 'eng_Latn'}"
                    + (f" (it has no {code!r:.40})" if code else "")
                )
            self._languages[f"data.{_LANGUAGES[own]}"] = code
        tokenizer = open_auto_tokenizer(name, base, **codes)
        self._language_token = tokenizer.convert_tokens_to_ids(codes["tgt_lang"])
        return tokenizer

    def _example(self, row: Row, path: Path) -> Example:
        """An empty line parts the texts of a source, as in Alpaca's prompts."""
        texts = [text_in(row[field], row.place) for field in ("instruction", "text", "context") if field in row]
        if texts[1:]:
            texts = [text for text in texts if text.strip()]
        return Example(("\n\n".join(texts),), None, row.place)

    def _masked(self, example: Example, masker: "Masker") -> Example:
        labels = masker.mask_json(example.labels)
        return super()._masked(example, masker)._replace(labels=labels)

    def _encode(self, examples: list[Example]) -> list[Encoded]:
        sources = super()._encode(examples)
        if self.job.predicts:
            return [source._replace(labels=source.ids[-1:]) for source in sources]
        whole = [(example.labels or [""])[0] for example in examples]
        texts = [truncation.capped(text, self.tokenizer, self._longest) for text in whole]
        found = []
        for source, text, encoding in zip(sources, texts, self._tokenised(texts, as_target=True), strict=True):
            target = self._encoded(encoding, (text,), [], False)
            lost = target.lost if target.is_cut else target.lost | _dropped(text, self.text_of(encoding.ids))
            found.append(
                source._replace(labels=target.ids, is_cut=source.is_cut or target.is_cut, lost=source.lost | lost)
            )
        return found


def _dropped(target: str, written: str) -> set[str]:
    """The characters that do not come back from a target's ids, such as T5's line breaks."""
    return set(target.strip()) - set(written) - {" "}
