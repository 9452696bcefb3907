"""What every dataset of a language model knows of its tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from splitfl.core.errors import InputError
from splitfl.data.text.encoding import Encoder
from splitfl.data.text.tokenizer import BYTES, FILE, TEMPLATE, TOOL_TEMPLATE, SubwordTokenizer, open_tokenizer
from splitfl.data.text.writer import Contents
from splitfl.job.fingerprint import Fingerprint
from splitfl.job.resolved import ResolvedJob
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.data_state import CHAT_DATE, DataState

if TYPE_CHECKING:
    from splitfl.privacy.masking.masker import Masker


class Base(NamedTuple):
    """What a pretrained model says about its text."""

    tokenizer: str | None
    eod_id: int | None
    vocab_size: int | None = None


class Tokenised(ABC):
    def __init__(
        self,
        job: ResolvedJob,
        base: Base | None,
        data_state: Mapping[str, str] | None,
        masker: "Masker | None",
        has_text: bool,
    ) -> None:
        """`data_state` is what `data_state()` gave for the run's checkpoints, if it has any."""
        config, data = job.config, job.data
        self._config, self._base, self.masker, self._has_text = config, base, masker, has_text
        self._lasting = migrations.lasting_state(data_state or {}) | migrations.reader_marks(data_state)
        self._day = date.today()
        if data_state and CHAT_DATE in data_state:
            self._day = date.fromisoformat(data_state[CHAT_DATE])
        self.tokenizer_name = data.tokenizer or (base and base.tokenizer) or None
        if has_text and base and not self.tokenizer_name:
            raise InputError(f"{config.model.pretrained} has no {FILE}; set data.tokenizer to the one that it needs")
        self.tokenizer = open_tokenizer(self.tokenizer_name or BYTES, data.chat_template, self._fixed_rows())
        self.tokenizer_name = self.tokenizer_name or (BYTES if has_text else None)
        candidates = (data.eod_id, self.tokenizer.eod_id if self.tokenizer_name else None, base and base.eod_id)
        self.eod_id = next((id_ for id_ in candidates if isinstance(id_, int)), None)
        limits_turns = not migrations.began_earlier(data_state)
        self.encoder = Encoder(self.tokenizer, data, self.eod_id, self._day, masker, limits_turns)

    @property
    @abstractmethod
    def tallies(self) -> list[Contents]:
        """Of all that it has read."""

    @property
    def has_chats(self) -> bool:
        return any(tally.chats for tally in self.tallies)

    @property
    def max_id(self) -> int:
        return max((tally.max_id for tally in self.tallies), default=-1)

    def tokenizer_warnings(self) -> list[str]:
        found = []
        if self.eod_id is None and self._has_text:
            found.append("The tokenizer has no end-of-document token, so documents run together. Set data.eod_id.")
        if self.has_chats and self.encoder.template.end_of_turn is None:
            found.append(
                "The chat template ends an answer with no token of its own, so generation will not stop there."
                " End each answer with {{ eos_token }} in data.chat_template, or add its marker to the tokenizer."
            )
        return found

    def state_with(self, digests: DataState) -> DataState:
        """The data state, given its rows' digests. A pretraining's key depends on the order."""
        day = {CHAT_DATE: self._day.isoformat()} if self.has_chats and self.encoder.template.uses_the_date else {}
        mask = self.masker.data_state() if self.masker else {}
        return mask | {"data.eod_id": str(self.eod_id), "data.eval": "none"} | digests | self._lasting | day

    def check_vocabulary(self, size: int) -> None:
        if self.eod_id is not None and self.eod_id >= size:
            raise InputError(f"data.eod_id {self.eod_id} is outside the vocabulary (model.vocab_size is {size})")
        for tally in self.tallies:
            if tally.max_id >= size:
                raise InputError(
                    f"{tally.max_id_source} holds the id {tally.max_id}, which is outside the"
                    f" vocabulary (model.vocab_size is {size}); check data.tokenizer, or raise model.vocab_size"
                )

    def added_tokens(self, rows: int) -> list[int]:
        """The ids of the tokenizer's added tokens that a pretrained model, whose table has `rows`, has not learnt."""
        if migrations.NO_ADDED_TOKENS in self._lasting or not self.tokenizer_name:
            return []
        theirs = self._base and self._base.tokenizer
        own = SubwordTokenizer(Path(theirs)) if theirs and theirs != self.tokenizer_name else None
        return [
            id_
            for id_, text in sorted(self.tokenizer.added_tokens.items())
            if id_ >= rows or (own and not own.token(id_))
        ]

    def save_tokenizer(self, folder: Path) -> None:
        """With the chat template that training used."""
        self.tokenizer.save(folder)
        if self._config.data.chat_template or (self.has_chats and not self.tokenizer.chat_templates):
            (folder / TOOL_TEMPLATE).unlink(missing_ok=True)
            (folder / TEMPLATE).write_text(self.encoder.template.source, encoding="utf-8")

    def common_fingerprint(self) -> Fingerprint:
        return {"data.tokenizer": self.tokenizer.identity, "data.eod_id": str(self.eod_id)}

    def _fixed_rows(self) -> int | None:
        """Of an embedding table that cannot grow for added tokens. Zero if it has only those of tokenizer.json."""
        if migrations.NO_ADDED_TOKENS not in self._lasting:
            return None
        return self._config.model.vocab_size or (self._base and self._base.vocab_size) or 0
