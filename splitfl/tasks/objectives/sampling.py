"""Writes a batch's answers together, a token at a time."""

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from splitfl.core import seeds
from splitfl.data.text.sequences import Example, Tokens
from splitfl.engines.sequence import Run
from splitfl.tasks.objectives.task import ObjectiveTask

# Takes some runs' tokens through the whole model. Gives the logits after each run that has any.
GoRound = Callable[[Sequence[Run], list[int]], np.ndarray]


class _Answer:
    def __init__(self, prompt: np.ndarray, draws: np.ndarray | None, limit: int) -> None:
        """It has one of `draws` for each token. Without them, it takes the likeliest."""
        self.context, self.past, self.is_done = prompt.tolist(), 0, False
        self.longest, self._start, self._draws = len(prompt) + limit, len(prompt), draws

    @property
    def ids(self) -> np.ndarray:
        return np.array(self.context[self._start :], np.int32)

    def add(self, logits: np.ndarray, ends: Collection[int]) -> None:
        if self._draws is None:
            token = int(logits.argmax())
        else:
            masses = np.cumsum(np.exp(logits - logits.max()), dtype=np.float64)
            token = int(np.searchsorted(masses, self._draws[len(self.context) - self._start] * masses[-1]))
        self.context.append(token)
        self.is_done = token in ends or len(self.context) == self.longest


class Sampler:
    def __init__(self, task: ObjectiveTask, go_round: GoRound, tokens_a_round: int, cached_tokens: int) -> None:
        self._task, self._go_round = task, go_round
        self._tokens_a_round, self._cached_tokens = tokens_a_round, cached_tokens
        # Some logits were not finite, so the answers are worthless.
        self.overflowed = False

    def answers(self, prompts: Sequence[Example], count: int, step: int | None) -> list[np.ndarray]:
        """That many for each prompt. They are a function of the seed and the `step`, or without one the likeliest."""
        task, answers = self._task, []
        for place, (prompt, _) in enumerate(example.sequences[0] for example in prompts):
            limit = min(task.objective.new_tokens, task.config.data.seq_length + 1 - len(prompt))
            draws = seeds.generator(task.spec.seed, "answers", task.party.owner, step, place).random((count, limit))
            answers += [_Answer(prompt, None if step is None else own, limit) for own in draws]
        for wave in self._waves(answers):
            self._write(dict(enumerate(wave)))
        return [answer.ids for answer in answers]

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

    def _write(self, answers: dict[int, _Answer]) -> None:
        while answers:
            runs, ids = [Run(number, 0, 0) for number, answer in answers.items() if answer.is_done], list[int]()
            answers = {number: answer for number, answer in answers.items() if not answer.is_done}
            # The prompts go first, so that all the answers then take their rounds together.
            unread = {number: answer for number, answer in answers.items() if answer.past + 1 < len(answer.context)}
            for number, answer in (unread or answers).items():
                stop = min(answer.past + self._tokens_a_round - len(ids), len(answer.context) - bool(unread))
                if more := answer.context[answer.past : stop]:
                    runs.append(Run(number, answer.past, len(more)))
                    ids += more
            for run, logits in zip((run for run in runs if run.count), self._go_round(runs, ids), strict=True):
                answer = answers[run.text]
                answer.past += run.count
                if not unread:
                    self._add(answer, logits)

    def _add(self, answer: _Answer, logits: np.ndarray) -> None:
        is_sound = bool(np.isfinite(logits).all())
        answer.add(logits if is_sound else np.zeros_like(logits), self._task.ends)
        answer.is_done |= not is_sound
        self.overflowed |= not is_sound


def completed(prompts: Sequence[Example], answers: Sequence[np.ndarray], count: int) -> list[Example]:
    groups = (answers[start : start + count] for start in range(0, len(answers), count))
    return [
        prompt._replace(sequences=[Tokens.of(prompt.sequences[0].ids, answer) for answer in group])
        for prompt, group in zip(prompts, groups, strict=True)
    ]
