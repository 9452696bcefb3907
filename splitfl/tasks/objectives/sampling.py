"""Writes a batch's answers together, a token at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from splitfl.core import seeds
from splitfl.data.text.sequences import Example, Tokens
from splitfl.engines.picking import Choice, Pick, is_finite, pick
from splitfl.engines.sequence import Run
from splitfl.tasks.objectives.task import ObjectiveTask

# Takes some runs' tokens through the whole model. Gives a choice after each run that has any.
GoRound = Callable[[Sequence[Run], list[int]], list[Choice]]


@dataclass
class _Text:
    """Its first `past` tokens are in the parties' caches, perhaps as those of the text `prefix`."""

    number: int
    ids: list[int]
    past: int = 0
    prefix: int = 0

    def next_run(self, stop: int, how: Pick) -> tuple[Run, list[int]]:
        run = Run(self.number, self.past, stop - self.past, prefix=self.prefix, picks=[how])
        ids = self.ids[self.past : stop]
        self.past, self.prefix = stop, 0
        return run, ids


@dataclass(kw_only=True)
class _Answer(_Text):
    """With its prompt."""

    start: int
    # A number from 0 to 1 for each token that it may have.
    draws: np.ndarray
    is_done: bool = False

    @property
    def longest(self) -> int:
        return self.start + len(self.draws)

    def next_pick(self, is_greedy: bool) -> Pick:
        return Pick() if is_greedy else Pick(1.0, self.draws[len(self.ids) - self.start])


class Sampler:
    def __init__(self, task: ObjectiveTask, go_round: GoRound, tokens_a_round: int, cached_tokens: int) -> None:
        self._task, self._go_round = task, go_round
        self._tokens_a_round, self._cached_tokens = tokens_a_round, cached_tokens
        self._numbers = itertools.count(1)
        # Some logits were not finite, so the answers are worthless.
        self.overflowed = False

    def answers(self, prompts: Sequence[Example], count: int, step: int | None) -> list[np.ndarray]:
        """That many for each prompt. They are a function of the seed and the `step`, or without one the likeliest."""
        task, answers = self._task, []
        for place, (prompt, _) in enumerate(example.sequences[0] for example in prompts):
            limit = min(task.objective.new_tokens, task.config.data.seq_length + 1 - len(prompt))
            draws = seeds.generator(task.spec.seed, "answers", task.party.owner, step, place).random((count, limit))
            answers += [_Answer(next(self._numbers), prompt.tolist(), start=len(prompt), draws=own) for own in draws]
        for wave in self._waves(answers):
            shared = self._share_prompts(wave) if task.shares_prompts else []
            self._read([*shared, *wave])
            self._write(wave, is_greedy=step is None)
            if shared:
                self._go_round([Run(text.number, 0, 0) for text in shared], [])
        return [np.array(answer.ids[answer.start :], np.int32) for answer in answers]

    def _waves(self, answers: list[_Answer]) -> Iterator[list[_Answer]]:
        """As many at a time as the parties' caches are sure to hold."""
        wave, total = list[_Answer](), 0
        for answer in answers:
            if wave and (total + answer.longest > self._cached_tokens or len(wave) == self._tokens_a_round):
                yield wave
                wave, total = [], 0
            wave.append(answer)
            total += answer.longest
        yield wave

    def _share_prompts(self, answers: list[_Answer]) -> list[_Text]:
        """A prompt is read once, as a text of its own that its answers continue."""
        prompts: dict[tuple[int, ...], _Text] = {}
        for answer in (answer for answer in answers if answer.start > 1):
            prompt = prompts.setdefault(tuple(answer.ids), _Text(next(self._numbers), list(answer.ids)))
            answer.prefix, answer.past = prompt.number, answer.start - 1
        return list(prompts.values())

    def _read(self, texts: list[_Text]) -> None:
        """All but each one's last token, whose logits are the first that are needed."""
        while unread := [text for text in texts if text.past < len(text.ids) - 1]:
            runs, ids = list[Run](), list[int]()
            for text in unread:
                if room := self._tokens_a_round - len(ids):
                    run, more = text.next_run(min(text.past + room, len(text.ids) - 1), Pick())
                    runs.append(run)
                    ids += more
            self._go_round(runs, ids)

    def _write(self, answers: list[_Answer], is_greedy: bool) -> None:
        while answers:
            ended = [Run(answer.number, 0, 0) for answer in answers if answer.is_done]
            answers = [answer for answer in answers if not answer.is_done]
            runs = [answer.next_run(len(answer.ids), answer.next_pick(is_greedy))[0] for answer in answers]
            choices = self._go_round([*ended, *runs], [answer.ids[-1] for answer in answers])
            self.overflowed |= not all(map(is_finite, choices))
            for answer, run, choice in zip(answers, runs, choices, strict=True):
                token = 0 if self.overflowed else pick(choice, run.picks[0])
                answer.ids.append(token)
                answer.is_done = self.overflowed or token in self._task.ends or len(answer.ids) == answer.longest


def completed(prompts: Sequence[Example], answers: Sequence[np.ndarray], count: int) -> list[Example]:
    groups = (answers[start : start + count] for start in range(0, len(answers), count))
    return [
        prompt._replace(sequences=[Tokens.of(prompt.sequences[0].ids, answer) for answer in group])
        for prompt, group in zip(prompts, groups, strict=True)
    ]
