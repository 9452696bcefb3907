"""One text that the head is writing: from its request to its prompt's ids, and from logits to its next piece."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from splitfl.core import seeds
from splitfl.core.errors import InputError
from splitfl.data.text.encoding import Encoder
from splitfl.data.text.tokenizer import Tokenizer, open_tokenizer
from splitfl.job.schema import Config
from splitfl.models import config_json, export_text
from splitfl.models.spec import ModelSpec
from splitfl.privacy import masking
from splitfl.transport.wire import splitfl_pb2 as pb

MAX_PROMPT_BYTES = 1 << 19
# The most tokens that a party keeps the keys and values of, in all its texts together.
MAX_CACHED_TOKENS = 1 << 17
# The `finish` of a refusal that is no fault of the request.
FAILED = "failed"
# How much of a long prompt is tokenised first, and how many more tokens the cut through its last word may give.
_START_CHARACTERS, _CUT_TOKENS = 1 << 15, 256


def pick(logits: np.ndarray, request: pb.Generate, place: int) -> int:
    """At a temperature of 0, the likeliest token."""
    if not request.temperature:
        return int(logits.argmax())
    order = _likeliest_first(logits)[: request.top_k or None]
    with np.errstate(over="ignore"):
        masses = np.cumsum(np.exp((logits[order].astype(np.float64) - logits[order[0]]) / request.temperature))
    masses = masses[: np.searchsorted(masses, request.top_p * masses[-1]) + 1]
    return int(order[np.searchsorted(masses, seeds.generator(request.seed, "sample", place).random() * masses[-1])])


def _likeliest_first(logits: np.ndarray) -> np.ndarray:
    """A stable sort, as one of 64-bit keys that hold the value above the index. That is several times as fast."""
    bits = (np.float32(0) - logits.astype(np.float32)).view(np.int32).astype(np.int64)
    return np.sort(np.where(bits < 0, -(bits & 0x7FFFFFFF), bits) << 32 | np.arange(len(logits))) & 0xFFFFFFFF


class Vocabulary:
    """What all of a head's texts share."""

    def __init__(self, config: Config, model: ModelSpec, base: Path) -> None:
        data, masker = config.data, None
        if not data.tokenizer:
            raise InputError("this run was trained on ids, and has no tokenizer; add --set data.tokenizer=NAME")
        if config.privacy.mask:
            from splitfl.privacy.masking.masker import Masker  # Its libraries take a moment to import.

            masker = Masker(config.privacy.mask, base.parent, may_create=False)
        tokenizer = open_tokenizer(data.tokenizer, data.chat_template, model.vocab_size)
        self.encoder = Encoder(tokenizer, data, data.eod_id, masker=masker)
        self.ends = export_text.end_ids(base, data.eod_id, self.encoder.template.end_of_turn)
        self.size, self.positions = model.vocab_size, min(model.positions or MAX_CACHED_TOKENS, MAX_CACHED_TOKENS)
        self.is_pretrained = (base / config_json.FILE).exists()
        self._unmasked = Encoder(self.encoder.tokenizer, data, data.eod_id)

    def prompt(self, request: pb.Generate) -> list[int]:
        """Its ids. A prompt that is refused leaves no stand-in in the table."""
        self._check_start(request)
        if not self.encoder.masker:
            return self._checked(self._encoded(request, self.encoder), request)
        # Masking is slow, and all the other texts wait for it. So the prompt must fit as it was written too.
        self._check_length(self._encoded(request, self._unmasked), request)
        with self.encoder.masker.table.transaction():
            return self._checked(self._encoded(request, self.encoder), request)

    def _encoded(self, request: pb.Generate, encoder: Encoder) -> list[int]:
        messages = _messages(request)
        return (encoder.chat_prompt(messages) if messages else encoder.prompt(request.prompt)) or self.ends[:1]

    def _checked(self, prompt: list[int], request: pb.Generate) -> list[int]:
        if not prompt or max(prompt) >= self.size:
            raise InputError("the prompt is empty, or holds a token that is outside the model's vocabulary")
        self._check_length(prompt, request)
        return prompt

    def _check_length(self, prompt: list[int], request: pb.Generate) -> None:
        limit = self._limit(request)
        if limit and len(prompt) >= limit:
            raise InputError(f"the prompt has {len(prompt):,} tokens, and the limit is {limit - 1:,}")

    def _check_start(self, request: pb.Generate) -> None:
        """Even tokenising all of a huge prompt would keep the other texts waiting."""
        limit = self._limit(request)
        if not limit or request.ByteSize() <= _START_CHARACTERS:
            return
        messages = _messages(request)
        text = self._unmasked.template.prompt(messages) if messages else request.prompt
        if len(self._unmasked.prompt(text[:_START_CHARACTERS])) >= limit + _CUT_TOKENS:
            raise InputError(f"the prompt has more than {limit:,} tokens, and the limit is {limit - 1:,}")

    def _limit(self, request: pb.Generate) -> int:
        """A model that was trained from nothing on short rows goes by the end of a prompt, as it does of a text."""
        return min(request.max_context, self.positions) if self.is_pretrained else request.max_context


def _messages(request: pb.Generate) -> list[dict[str, Any]]:
    messages = [{"role": message.role, "content": message.content} for message in request.messages]
    if request.chat:
        messages.append({"role": "user", "content": request.prompt})
    return messages


class Text:
    def __init__(self, request: pb.Generate, vocabulary: Vocabulary) -> None:
        if not (0 <= request.temperature < math.inf and 0 < request.top_p <= 1):
            raise InputError("the temperature should be 0 or more, and top-p above 0 and at most 1")
        self._request, self._vocabulary, encoder = request, vocabulary, vocabulary.encoder
        prompt = vocabulary.prompt(request)
        self._max_tokens, self._prompt_tokens, self._added = request.max_tokens, len(prompt), 0
        if request.max_context:
            self._max_tokens = min(self._max_tokens, request.max_context - len(prompt))
        self._stream, self._held = _Stream(encoder.tokenizer, prompt), ""
        # Under a mask: the end of what the model has written and was passed on, and what is held back after it.
        self._passed = self._unrestored = ""
        # The tokens that the model goes by. It has kept the keys and values of the first `past`.
        self.context, self.past = prompt[-vocabulary.positions :], 0

    def advance(self, logits: np.ndarray) -> pb.Text:
        """`logits` follow the whole context."""
        if not np.isfinite(logits).all():
            raise InputError("the model's output is not finite; try fp32, or an earlier --step")
        if not self._max_tokens:
            return self._piece("", "length")
        if (token := pick(logits, self._request, self._added)) in self._vocabulary.ends:
            return self._piece(self._stream.rest(), "stop")
        self.context.append(token)
        self._added += 1
        if len(self.context) > (positions := self._vocabulary.positions):  # Start again from the later half.
            self.context, self.past = self.context[-max(1, positions // 2) :], 0
        if self._added < self._max_tokens:
            return self._piece(self._stream.add(token), "")
        return self._piece(self._stream.add(token) + self._stream.rest(), "length")

    def _piece(self, added: str, finish: str) -> pb.Text:
        """What may be the start of a stand-in or of a stop string is held back."""
        if masker := self._vocabulary.encoder.masker:
            written = self._unrestored + added
            added, self._unrestored = masker.restore_so_far(written, goes_on=not finish, before=self._passed)
            self._passed = (self._passed + written.removesuffix(self._unrestored))[-masking.CONTEXT :]
        text, stops = self._held + added, self._request.stop
        if found := [text.index(stop) for stop in stops if stop in text]:
            text, finish = text[: min(found)], "stop"
        shown = len(text) if finish else _before_a_start(text, stops)
        self._held = text[shown:]
        usage: dict[str, Any] = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self._added}
        return pb.Text(text=text[:shown], last=bool(finish), finish=finish, text_id=self._request.text_id, **usage)


def _before_a_start(text: str, stops: Sequence[str]) -> int:
    return next((at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops)), len(text))


class _Stream:
    """Ids to text. A token's text can depend on those before it, and a character can take several tokens."""

    def __init__(self, tokenizer: Tokenizer, context: list[int]) -> None:
        self._tokenizer, self._shown, self._pending = tokenizer, context[-8:], list[int]()

    def add(self, token: int) -> str:
        self._pending.append(token)
        unfinished = len(self._pending) < 4 and self._tokenizer.decode(self._pending).endswith("\ufffd")
        return "" if unfinished else self.rest()

    def rest(self) -> str:
        before, ids = self._tokenizer.decode(self._shown), self._shown + self._pending
        self._shown, self._pending = ids[-8:], []
        return self._tokenizer.decode(ids)[len(before) :]
