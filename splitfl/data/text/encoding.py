"""Documents to ids, a batch at a time so that the tokenizer has work for every core."""

import itertools
from collections.abc import Callable, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any

import numpy as np

from splitfl.core import seeds
from splitfl.data.text.chat_template import ChatTemplate, Rendered
from splitfl.data.text.messages import Message
from splitfl.data.text.records import Chat, Pair
from splitfl.data.text.tokenizer import PART_CHARACTERS, Piece, Tokenizer, in_parts
from splitfl.job.schema import Data

if TYPE_CHECKING:
    from splitfl.privacy.masking.detectors import Document
    from splitfl.privacy.masking.masker import Masker

Example = Pair | Chat
# An example's ids, and whether the loss counts each.
Encoded = tuple[np.ndarray, np.ndarray]
# Is told something about an example, and its place.
OnNote = Callable[[str, str], None]
# Is given each text that has been tokenised, with its ids and its place.
OnText = Callable[[str, Sequence[int], str], None]

# The last tokens of a text that is cut may differ from those of the whole text, but not this many.
_SPARE_TOKENS = 256
# A first guess, which is rarely too low.
_CHARACTERS_A_TOKEN = 8


class Encoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        data: Data,
        eod_id: int | None,
        day: date | None = None,
        masker: "Masker | None" = None,
        limits_turns: bool = True,
    ) -> None:
        self.tokenizer, self.eod_id, self.masker = tokenizer, eod_id, masker
        self.template = ChatTemplate(tokenizer, data.chat_template_kwargs, day, limits_turns)
        self._needed_tokens = data.seq_length + _SPARE_TOKENS
        chats = tokenizer.chat_templates, data.chat_template_kwargs, self.template.uses_the_date and day
        mask = [masker.identity] if masker else []
        self.identity = seeds.digest(tokenizer.identity, eod_id, *chats, *mask).hex()

    def masked(self, document: Any) -> Any:
        """A text, a long text in parts or an example, with stand-ins for its identifiers."""
        if not self.masker:
            return document
        if isinstance(document, Example):
            fields = {
                name: value for name, value in document._asdict().items() if name not in ("place", "first_answer")
            }
            return document._replace(**self.masker.mask_json(fields))
        if not isinstance(document, str):
            return self.masker.mask_parts(document)
        return self.masker.mask(document) if len(document) <= PART_CHARACTERS else self.masked(in_parts(document))

    def texts(self, pieces: Sequence[Piece]) -> tuple[list[Sequence[int]], int]:
        """With the tokens that open and end a document. Also counts the pieces that held such a token already."""
        found, marked = [], 0
        opening, ending = len(self.tokenizer.prefix), int(self.eod_id is not None)
        for piece, ids in zip(pieces, self.tokenizer.encode(pieces), strict=True):
            found.append(self._framed(ids, not piece.before, not piece.after))
            marks = (0 if piece.before else opening) + (0 if piece.after else ending)
            if len(found[-1]) < len(ids) + marks:
                marked += 1
        return found, marked

    def examples(self, examples: Sequence[Example], on_note: OnNote, on_text: OnText) -> list[Encoded]:
        """One that is far longer than a row is cut, but keeps more tokens than the row holds."""
        found: list[Encoded] = []
        for kind, run in itertools.groupby(examples, type):
            batch: list = list(run)
            found += self._pairs(batch, on_note, on_text) if kind is Pair else self._chats(batch, on_note, on_text)
        return found

    def prompt(self, text: str, document: "Document | None" = None) -> list[int]:
        """What a model continues: the ids that the same prompt has in training. `document` notes what is masked."""
        masked = self.masker.mask_json(text, document) if self.masker else text
        return list(self._framed(self._ids([masked])[0], opens=True, ends=False))

    def chat_prompt(
        self, messages: list[Message], keywords: dict[str, Any] | None = None, document: "Document | None" = None
    ) -> list[int]:
        """Likewise, up to where the assistant's next answer starts. `keywords` are for the template."""
        chat: dict[str, Any] = {"messages": messages, "keywords": keywords or {}}
        return self._ids([self.template.prompt(**self.masker.mask_json(chat, document) if self.masker else chat)])[0]

    def token_prompt(self, ids: list[int], document: "Document | None" = None) -> list[int]:
        """The same ids, unless their text has identifiers to mask."""
        if not self.masker:
            return ids
        text = self.tokenizer.decode(ids, special=True)
        masked = self.masker.mask_json(text, document)
        return ids if masked == text else self._ids([masked])[0]

    def prompts(self, asked: Sequence[Example], on_text: OnText) -> list[Encoded]:
        """Of examples that are masked and have no answer. No token counts."""
        found = []
        for one in asked:
            text = self._needed(
                one.prompt if isinstance(one, Pair) else self.template.prompt(one.messages, one.keywords)
            )
            (ids,) = self._ids([text])
            on_text(text, ids, one.place)
            framed = self._framed(ids, opens=isinstance(one, Pair), ends=False)
            found.append((np.array(framed, np.int64), np.zeros(len(framed), bool)))
        return found

    def _pairs(self, pairs: list[Pair], on_note: OnNote, on_text: OnText) -> list[Encoded]:
        found, pairs = [], list(map(self._needed_pair, pairs))
        prompts = self._ids([pair.prompt for pair in pairs])
        wholes = self._ids([pair.prompt + pair.completion for pair in pairs])
        for pair, prompt, whole in zip(pairs, prompts, wholes, strict=True):
            on_text(pair.prompt + pair.completion, whole, pair.place)
            if not pair.completion:
                on_note("have an empty completion, and teach the model to stop at once", pair.place)
            # One token can span the join, as after a prompt that ends in a space. No prompt could ever lead to that.
            answer = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._continuation(pair.completion)
            opened, closed = self._framed(prompt, True, False), self._framed(answer, False, True)
            found.append((np.array([*opened, *closed], np.int64), np.arange(len(opened) + len(closed)) >= len(opened)))
        return found

    def _chats(self, chats: list[Chat], on_note: OnNote, on_text: OnText) -> list[Encoded]:
        rendered = [self._rendered(chat, on_note) for chat in chats]
        encoded = self.tokenizer.encode_with_offsets([one.text for one in rendered])
        found = []
        for chat, one, (ids, offsets) in zip(chats, rendered, encoded, strict=True):
            on_text(one.text, ids.tolist(), chat.place)
            counted = np.zeros(len(ids), bool)
            for start, stop in one.answers:
                counted |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
                if stop > len(one.text):  # The last token stands for what is cut off.
                    counted[-1] = True
            found.append((ids, counted))
        return found

    def _rendered(self, chat: Chat, on_note: OnNote) -> Rendered:
        return self.template.render(chat, lambda note: on_note(note, chat.place), self._needed)

    def _needed_pair(self, pair: Pair) -> Pair:
        text = self._needed(pair.prompt + pair.completion)
        prompt, completion = text[: len(pair.prompt)], text[len(pair.prompt) :]
        return Pair(prompt, completion or pair.completion[:1], pair.place)

    def _needed(self, text: str) -> str:
        """A start of it that more than fills a row. Tokenising takes some hundred bytes for each character."""
        length = _CHARACTERS_A_TOKEN * self._needed_tokens
        while length < len(text) and len(self._ids([text[:length]])[0]) <= self._needed_tokens:
            length *= 2
        return text[:length]

    def _continuation(self, text: str) -> list[int]:
        """Some tokenizers put a space before a text that stands alone."""
        lead, led, alone = self._ids(["\n", "\n" + text, text])
        return led[len(lead) :] if led[: len(lead)] == lead else alone

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return list(map(list, self.tokenizer.encode([Piece("", text, "") for text in texts])))

    def _framed(self, ids: Sequence[int], opens: bool, ends: bool) -> Sequence[int]:
        """A text may hold either mark itself, and then gets no second one."""
        prefix, eod_id = self.tokenizer.prefix, self.eod_id
        before = prefix if opens and prefix and ids[: len(prefix)] != prefix else []
        after = [eod_id] if ends and eod_id is not None and (not ids or ids[-1] != eod_id) else []
        return [*before, *ids, *after] if before or after else ids
