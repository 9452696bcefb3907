"""One text that the head is writing: from its request to its prompt's ids, and from logits to its next piece."""

import json
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.text.encoding import Encoder
from splitfl.data.text.spellings import Spellings
from splitfl.data.text.tokenizer import Tokenizer, open_tokenizer
from splitfl.engines.picking import Choice, Pick, is_finite, pick
from splitfl.job.schema import Config
from splitfl.models import config_json, export_text
from splitfl.models.spec import ModelSpec
from splitfl.runtime.party.answers import Answer
from splitfl.runtime.party.drafts import Drafter
from splitfl.runtime.party.grammars import Constraint
from splitfl.runtime.party.logits import Penalties, pick_for, scored
from splitfl.transport.wire import splitfl_pb2 as pb

if TYPE_CHECKING:
    from splitfl.privacy.masking.detectors import Document
    from splitfl.privacy.masking.structured import RequestMask

MAX_PROMPT_BYTES = 1 << 19
# The most tokens that a party keeps the keys and values of, in all its texts together.
MAX_CACHED_TOKENS = 1 << 17
# The `finish` of a refusal that is no fault of the request, and of one for a prompt that is too long.
FAILED, OVERFLOW = "failed", "overflow"
# How much of a long prompt is tokenised first, and how many more tokens the cut through its last word may give.
_START_CHARACTERS, _CUT_TOKENS = 1 << 15, 256


class Overflow(InputError):
    """A prompt is longer than the model's context."""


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
        self.spellings = Spellings(tokenizer, self.size)
        self._unmasked = Encoder(self.encoder.tokenizer, data, data.eod_id)

    def transaction(self) -> AbstractContextManager[None]:
        """A request that is refused within it leaves no stand-in in the table."""
        return self.encoder.masker.table.transaction() if self.encoder.masker else nullcontext()

    def new_mask(self) -> "RequestMask | None":
        if not self.encoder.masker:
            return None
        from splitfl.privacy.masking.structured import RequestMask

        return RequestMask(self.encoder.masker)

    def prompt(self, request: pb.Generate, document: "Document | None" = None) -> list[int]:
        """Its ids. `document` notes what is masked."""
        self._check_start(request)
        written = self._encoded(request, self._unmasked)
        if not self.encoder.masker:
            return self._checked(written, request)
        # Masking is slow, and all the other texts wait for it. So the prompt must fit as it was written too.
        self._check_length(written, request)
        with self.transaction():
            masked = self._checked(self._encoded(request, self.encoder, document), request)
            if _scores_prompt(request) and masked != written:
                raise InputError(
                    "privacy.mask replaces an identifier in the prompt, so the model does not score the prompt's own"
                    " tokens; leave out echo or logprobs"
                )
            return masked

    def _encoded(self, request: pb.Generate, encoder: Encoder, document: "Document | None" = None) -> list[int]:
        if request.prompt_ids:
            return encoder.token_prompt(self._checked(list(request.prompt_ids), request), document)
        messages = _messages(request)
        if messages:
            return encoder.chat_prompt(messages, _keywords(request), document) or self.ends[:1]
        return encoder.prompt(request.prompt, document) or self.ends[:1]

    def _checked(self, prompt: list[int], request: pb.Generate) -> list[int]:
        if not prompt or max(prompt) >= self.size:
            raise InputError("the prompt is empty, or holds a token that is outside the model's vocabulary")
        self._check_length(prompt, request)
        return prompt

    def _check_length(self, prompt: list[int], request: pb.Generate) -> None:
        limit = self._limit(request)
        if limit and len(prompt) >= limit:
            raise Overflow(f"the prompt has {len(prompt):,} tokens, and the limit is {limit - 1:,}")

    def _check_start(self, request: pb.Generate) -> None:
        """Even tokenising all of a huge prompt would keep the other texts waiting."""
        limit = self._limit(request)
        if not limit or request.ByteSize() <= _START_CHARACTERS:
            return
        messages = _messages(request)
        text = self._unmasked.template.prompt(messages, _keywords(request)) if messages else request.prompt
        if len(self._unmasked.prompt(text[:_START_CHARACTERS])) >= limit + _CUT_TOKENS:
            raise Overflow(f"the prompt has more than {limit:,} tokens, and the limit is {limit - 1:,}")

    def _limit(self, request: pb.Generate) -> int:
        """A model that was trained from nothing on short rows goes by the end of a prompt, as it does of a text."""
        if self.is_pretrained or _scores_prompt(request):
            return min(request.max_context, self.positions)
        return request.max_context


def _messages(request: pb.Generate) -> list[dict[str, Any]]:
    messages = [
        {"role": message.role, "content": message.content} | json.loads(message.others or "{}")
        for message in request.messages
    ]
    for message in messages:
        if message.get("tool_calls") and not message["content"]:
            del message["content"]  # It then gets the form that the template wants, as in training.
    if request.chat:
        messages.append({"role": "user", "content": request.prompt})
    return messages


def _keywords(request: pb.Generate) -> dict[str, Any]:
    return json.loads(request.keywords or "{}")


def _scores_prompt(request: pb.Generate) -> bool:
    return request.echo and request.HasField("logprobs")


class Text:
    def __init__(
        self, request: pb.Generate, vocabulary: Vocabulary, number: int, scope: int, drafter: Drafter | None
    ) -> None:
        """The parties' caches know it by `number`. It shares a prefix only with texts of the same `scope`."""
        if not (0 <= request.temperature < math.inf and 0 < request.top_p <= 1):
            raise InputError("the temperature should be 0 or more, and top-p above 0 and at most 1")
        self._request, self._vocabulary, spellings = request, vocabulary, vocabulary.spellings
        with vocabulary.transaction():
            mask = vocabulary.new_mask()
            prompt = vocabulary.prompt(request, mask.document if mask else None)
            self._penalties = Penalties(request, prompt, vocabulary.size)
            self._answer = Answer(request, vocabulary.encoder, vocabulary.ends, mask)
            self._hidden = spellings.special - self._answer.markers
            self._constraint: Constraint | None = None
            if self._answer.grammars:
                self._constraint = Constraint(self._answer.grammars, spellings, vocabulary.ends, self._hidden)
            self._spellings = spellings.tokens if request.HasField("logprobs") else None
        self._max_tokens, self._prompt_tokens, self._added = request.max_tokens, len(prompt), 0
        if request.max_context:
            self._max_tokens = min(self._max_tokens, request.max_context - len(prompt))
        self._stream = _Stream(vocabulary.encoder.tokenizer, prompt, self._hidden)
        # The tokens that the model goes by. It has kept the keys and values of the first `past`.
        self.context, self.past = prompt[-vocabulary.positions :], 0
        self.number, self.scope, self._drafter = number, scope, drafter
        # What the next piece starts with.
        self._echo, self._tokens = self._echoed() if request.echo else "", list[pb.Token]()
        # How many of the prompt's last tokens still need their log-probabilities.
        self.unscored = 0
        if self._spellings and request.echo:
            self._tokens.append(pb.Token(spelling=self._spellings[prompt[0]], hidden=self._is_unwritten(prompt[0])))
            self.unscored = len(prompt) - 1

    def draft(self, limit: int) -> list[int]:
        """At most that many guesses at the tokens after its last, if the parties have all the others."""
        limit = min(limit, self._max_tokens - self._added - 1, self._vocabulary.positions - len(self.context))
        if not self._drafter or self.unscored or self.past != len(self.context) - 1 or limit <= 0:
            return []
        return self._drafter(self.context, limit)

    def picks(self, count: int) -> list[Pick]:
        """Of its next tokens. There are none if it needs to see the logits."""
        if self._constraint or self._spellings or not self._penalties.are_off:
            return []
        return [pick_for(self._request, self._added + later) for later in range(count)]

    def take_drafted(self, draft: list[int], choices: Sequence[Choice]) -> Iterator[pb.Text]:
        """`choices` follow its last token and each of the draft's. They count while the draft has what is picked."""
        for choice, drafted in zip(choices, [*draft, None], strict=True):
            piece = self.take(1, [choice])
            assert piece
            yield piece
            if piece.last or not self.past or self.context[-1] != drafted:
                return

    def take(self, count: int, choices: Sequence[Choice]) -> pb.Text | None:
        """The parties have kept `count` more tokens, and `choices` follow the last of these, one for each."""
        if not all(map(is_finite, choices)):
            raise InputError("the model's output is not finite; try fp32, or an earlier --step")
        self.past += count
        for place, choice in enumerate(choices, self.past - len(choices) + 1):
            if self.unscored and place == self._prompt_tokens - self.unscored:
                self._score(self.context[place], choice, self._is_unwritten(self.context[place]))
                self.unscored -= 1
        if self.past == len(self.context):
            return self._advance(choices[-1])
        return self._piece("", "") if self._tokens else None

    def _advance(self, choice: Choice) -> pb.Text:
        """`choice` follows the whole context."""
        if not self._max_tokens:
            return self._piece("", "length")
        token = pick(self._adjusted(choice), pick_for(self._request, self._added))
        is_end = token in self._vocabulary.ends
        self._score(token, choice, is_end or token in self._hidden)
        if is_end:
            return self._piece(self._stream.rest(), "stop")
        self.context.append(token)
        self._penalties.add(token)
        self._added += 1
        if len(self.context) > (positions := self._vocabulary.positions):  # Start again from the later half.
            self.context, self.past = self.context[-max(1, positions // 2) :], 0
        added = self._stream.add(token)
        if self._constraint:
            self._constraint.add(token)
            if self._constraint.is_complete:
                return self._piece(added + self._stream.rest(), "stop")
        if self._added < self._max_tokens:
            return self._piece(added, "")
        return self._piece(added + self._stream.rest(), "length")

    def _adjusted(self, choice: Choice) -> Choice:
        if isinstance(choice, int):
            return choice
        logits = self._penalties.applied_to(choice)
        return self._constraint.applied_to(logits) if self._constraint else logits

    def _score(self, token: int, logits: Choice, is_hidden: bool) -> None:
        if self._spellings:
            assert isinstance(logits, np.ndarray)
            self._tokens.append(scored(token, logits, self._request.logprobs, self._spellings))
            self._tokens[-1].hidden = is_hidden

    def _echoed(self) -> str:
        request = self._request
        return self._vocabulary.encoder.tokenizer.decode(request.prompt_ids) if request.prompt_ids else request.prompt

    def _is_unwritten(self, token: int) -> bool:
        """Of the prompt's: whether its echo leaves it out, as it does the token that opens a document."""
        added = self._vocabulary.encoder.tokenizer.added_tokens
        return token in self._hidden and added[token] not in self._request.prompt

    def _piece(self, added: str, finish: str) -> pb.Text:
        piece = self._answer.add(added, finish)
        piece.text, piece.text_id = self._echo + piece.text, self._request.text_id
        piece.prompt_tokens, piece.completion_tokens = self._prompt_tokens, self._added
        piece.tokens.extend(self._tokens)
        self._echo, self._tokens = "", []
        return piece


class _Stream:
    """Ids to text. A token's text can depend on those before it, and a character can take several tokens."""

    def __init__(self, tokenizer: Tokenizer, context: list[int], hidden: Collection[int] = ()) -> None:
        """The text leaves out the tokens `hidden`."""
        self._tokenizer, self._shown, self._pending, self._hidden = tokenizer, context[-8:], list[int](), hidden

    def add(self, token: int) -> str:
        self._pending.append(token)
        unfinished = len(self._pending) < 4 and self._decode(self._pending).endswith("\ufffd")
        return "" if unfinished else self.rest()

    def rest(self) -> str:
        before, ids = self._decode(self._shown), self._shown + self._pending
        self._shown, self._pending = ids[-8:], []
        return self._decode(ids)[len(before) :]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode([id_ for id_ in ids if id_ not in self._hidden], special=True)
