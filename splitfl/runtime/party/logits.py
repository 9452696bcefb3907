"""What a request makes of the logits, how it picks a token, and what it is told of them."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from splitfl.core import seeds
from splitfl.core.errors import InputError
from splitfl.engines.picking import Pick
from splitfl.transport.wire import splitfl_pb2 as pb


class Penalties:
    """OpenAI's count the answer's tokens. The repetition penalty is transformers', and counts the prompt's too."""

    def __init__(self, request: pb.Generate, prompt: Sequence[int], vocabulary_size: int) -> None:
        if max(request.logit_bias, default=0) >= vocabulary_size:
            raise InputError(f"logit_bias should name only tokens from 0 to {vocabulary_size - 1:,}")
        self._request, self._prompt, self._counts = request, set(prompt), Counter[int]()
        self._repetition = request.repetition_penalty if request.HasField("repetition_penalty") else 1.0

    @property
    def are_off(self) -> bool:
        request = self._request
        return self._repetition == 1 and not (
            request.frequency_penalty or request.presence_penalty or request.logit_bias
        )

    def add(self, token: int) -> None:
        self._counts[token] += 1

    def applied_to(self, logits: np.ndarray) -> np.ndarray:
        request, logits = self._request, logits.astype(np.float32)
        if self._repetition != 1:
            seen = list(self._prompt | self._counts.keys())
            logits[seen] *= np.where(logits[seen] < 0, self._repetition, 1 / self._repetition)
        if request.frequency_penalty or request.presence_penalty:
            counts = np.array(list(self._counts.values()))
            logits[list(self._counts)] -= request.frequency_penalty * counts + request.presence_penalty
        for token, bias in request.logit_bias.items():
            logits[token] += bias
        return logits


def pick_for(request: pb.Generate, place: int) -> Pick:
    """Of the answer's token at that place."""
    draw = seeds.generator(request.seed, "sample", place).random()
    return Pick(request.temperature, draw, request.top_k, request.top_p)


def scored(token: int, logits: np.ndarray, count: int, spellings: Sequence[bytes]) -> pb.Token:
    """With the `count` likeliest in its place. These are the model's own log-probabilities, before any sampling."""
    shifted = logits.astype(np.float32) - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    count = min(count, len(logprobs))
    top = sorted(np.argpartition(-logprobs, count - 1)[:count], key=lambda id_: -logprobs[id_]) if count else []
    likeliest = [pb.Token(spelling=spellings[id_], logprob=logprobs[id_]) for id_ in top]
    return pb.Token(spelling=spellings[token], logprob=logprobs[token], likeliest=likeliest)
