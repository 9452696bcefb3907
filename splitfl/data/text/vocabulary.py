"""The characters that a labelled task's tokenizer turns into its unknown token."""

import functools
from collections.abc import Sequence
from typing import Any


class Unknown:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._id = tokenizer, tokenizer.unk_token_id
        self.lacks = functools.cache(self._lacks)

    def characters_in(self, encoding: Any, texts: Sequence[str]) -> frozenset[str]:
        """Of a text, a pair of texts, or a text's words."""
        ids = encoding.ids
        if self._id not in ids:
            return frozenset()
        owners = encoding.word_ids if isinstance(texts, list) else encoding.sequence_ids
        tokens = zip(ids, owners, encoding.offsets, strict=True)
        spans = (texts[at][start:stop] for id_, at, (start, stop) in tokens if id_ == self._id and at is not None)
        return frozenset(filter(self.lacks, set("".join(spans))))

    def _lacks(self, character: str) -> bool:
        """One such character can make a whole word unknown."""
        return self._id in self._tokenizer(character, add_special_tokens=False).input_ids
