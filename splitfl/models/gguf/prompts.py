"""How llama.cpp is to open a prompt, render a chat and end an answer, so that it does so as training did."""

import logging
from contextlib import suppress
from typing import Any

import gguf

from splitfl.core.errors import InputError
from splitfl.data.text.chat_template import ChatTemplate, with_defaults
from splitfl.data.text.tokenizer import SubwordTokenizer
from splitfl.models.gguf import refusal
from splitfl.models.gguf.vocabulary import Vocabulary

log = logging.getLogger(__name__)


class Prompts:
    def __init__(
        self, tokenizer: SubwordTokenizer, vocabulary: Vocabulary, keywords: dict[str, Any], ends: list[int]
    ) -> None:
        """`keywords` are the chat template's, and `ends` the ids at which a text ends.

        llama.cpp opens a chat and a plain prompt alike. Where the tokenizer does not, the file is made right for chats.
        """
        if not 1 <= len(ends) <= 3:
            raise refusal(f"llama.cpp takes one to three tokens that end a text, and this model has {len(ends)}")
        self._tokenizer, self._keywords, self._ends = tokenizer, keywords, ends
        self._template, self._tokens = ChatTemplate(tokenizer, keywords), vocabulary.tokens
        chat = tokenizer.prefix_text
        with suppress(InputError):
            chat = self._template.prompt([{"role": "user", "content": "?"}])
        self._adds_bos = len(tokenizer.prefix) == 1 and chat.startswith(tokenizer.prefix_text)
        named = tokenizer.named_tokens.get("bos_token")
        if self._adds_bos:
            self._bos = tokenizer.prefix[0]
        else:
            self._bos = self._tokens.index(named) if named in self._tokens else ends[0]
        lacks_space = vocabulary.rules.space == "first"
        # What a chat must start with, beside the template's own text.
        self._lead = " " if lacks_space and not chat.startswith((" ", *tokenizer.added_tokens.values())) else ""
        opening = ("" if self._adds_bos else tokenizer.prefix_text) + (" " if lacks_space else "")
        if opening:
            log.warning(
                f"In llama.cpp, start a plain prompt with {opening!r}, as this tokenizer does. A chat needs nothing."
            )

    @property
    def stops(self) -> list[str]:
        """The texts of the added tokens that end an answer."""
        return [self._tokens[id_] for id_ in self._ends if id_ in self._tokenizer.added_tokens]

    def chat(self, messages: list[dict[str, Any]]) -> str:
        """The text to give llama.cpp for that chat, to which it adds the first token itself."""
        text = self._lead + self._template.prompt(messages)
        return text.removeprefix(self._tokenizer.prefix_text) if self._adds_bos else text

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_bos_token_id(self._bos)
        writer.add_add_bos_token(self._adds_bos)
        writer.add_add_eos_token(False)
        adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
        for add, id_ in zip(adders, self._ends, strict=False):
            add(id_)
        writer.add_array("tokenizer.ggml.eos_token_ids", self._ends)  # Ollama reads them here.
        sources = self._tokenizer.chat_templates | {"default": self._template.source}
        writer.add_chat_template([{"name": name, "template": self._stated(source)} for name, source in sources.items()])

    def _stated(self, source: str) -> str:
        """With the values that llama.cpp does not pass, and with ours in place of those that it always passes."""
        passed = {"bos_token": self._tokens[self._bos], "eos_token": self._tokens[self._ends[0]]}
        named = dict.fromkeys(passed, "") | self._tokenizer.named_tokens
        values = {key: text for key, text in named.items() if key in source and text != passed.get(key)}
        values |= self._keywords
        fixed = [key for key in values if key in (*passed, "enable_thinking")]
        lines = [f"{{%- set {key} = {values.pop(key)!r} %}}" for key in fixed]
        if lines or self._lead:
            lines.append(f"{{{{ {self._lead!r} }}}}")
        return "".join(lines) + with_defaults(source, values)
