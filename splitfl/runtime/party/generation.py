"""Generating text. The head leads: it picks each text's next token, and sends them round through the other parties."""

import functools
import itertools
import logging
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from splitfl.core.errors import InputError, RunError
from splitfl.engines.sequence import Run, common_length
from splitfl.engines.stage import Stage
from splitfl.job.names import SCHEDULER
from splitfl.privacy.defences import Defences
from splitfl.runtime.party import drafts
from splitfl.runtime.party.decoding import CACHE_BUDGET, MAX_RUN, Decoder
from splitfl.runtime.party.texts import FAILED, OVERFLOW, Overflow, Text, Vocabulary
from splitfl.tasks.task import Task
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb

MAX_TEXTS = 32
# In one round, of all texts together. A large batch keeps the parties busy without them.
_DRAFTED_TOKENS = 24
# A shorter prefix is not worth waiting a round for.
_MIN_PREFIX = 16
# Every token attends over the whole cache. So while texts are being written, those that have ended keep only this many.
_IDLE_TOKENS = 1024

log = logging.getLogger(__name__)


class _Turn(NamedTuple):
    text_id: int
    run: Run
    # The last of the run's tokens.
    draft: list[int]


class Generator:
    """A party's part in writing the texts that the scheduler asks for."""

    def __init__(self, task: Task, stage: Stage, mailbox: Mailbox, defences: Defences, step: int, base: Path) -> None:
        route, *_ = mailbox.topology.routes_through(task.party.name).values()
        self._decoder = Decoder(task, stage, mailbox, defences, step, route)
        self._open_vocabulary = functools.cache(lambda: Vocabulary(task.config, self._decoder.model, base))
        self._mailbox, self._step = mailbox, step
        self._config, self._texts, self._numbers = task.config, dict[int, Text](), itertools.count(1)
        self._new_drafter: Callable[[], drafts.Drafter] | None = None
        wanted = task.config.generation.prefix_cache
        is_allowed = not drafts.hides_patterns(task.config) if wanted is None else wanted
        self._shares_prefixes = is_allowed and self._decoder.can_rewind
        # Between requests, the delay would tell one client how another's prompt starts.
        self._shares_between_requests = bool(wanted) and self._shares_prefixes
        # The number of the last request. Its texts are those that come together.
        self._request = 0
        # By number, from the oldest: the cached ids of the texts that have ended.
        self._ended: dict[int, list[int]] = {}

    def take_part(self) -> None:
        """In all the texts that the scheduler asks for, until the quorum ends."""
        if self._decoder.leads:
            self._lead()
        else:
            self._decoder.follow(lambda _: secrets.token_hex())

    def _lead(self) -> None:
        with self._refusing(0):
            tokenizer = self._open_vocabulary().encoder.tokenizer
            if self._decoder.can_rewind:
                self._new_drafter = drafts.source_of(self._config, tokenizer)
            self._tell(pb.Text(last=True))  # It is ready.
        while True:
            must_wait = self._is_idle
            while must_wait or self._mailbox.has_frame(SCHEDULER):
                request = self._mailbox.receive(SCHEDULER, "generate", self._step)
                self._take(request)
                if not (request.more_follow or request.cancel):
                    self._request += 1
                must_wait = request.more_follow or self._is_idle
            self._advance()

    @property
    def _is_idle(self) -> bool:
        return not (self._texts or self._decoder.cached.keys() - self._ended.keys())

    def _take(self, request: pb.Generate) -> None:
        with self._refusing(request.text_id):
            if request.cancel:
                self._texts.pop(request.text_id, None)
            elif len(self._texts) >= MAX_TEXTS:
                raise InputError(f"{MAX_TEXTS} texts are being written already")
            else:
                drafter = self._new_drafter() if self._new_drafter else None
                scope = 0 if self._shares_between_requests else self._request
                self._texts[request.text_id] = Text(
                    request, self._open_vocabulary(), next(self._numbers), scope, drafter
                )

    @contextmanager
    def _refusing(self, text_id: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:  # The asker's mistake is no reason to stop serving.
            finish = OVERFLOW if isinstance(error, Overflow) else ""
            self._tell(pb.Text(last=True, refusal=str(error), finish=finish, text_id=text_id))
        except RecursionError:
            self._tell(pb.Text(last=True, refusal="some JSON is nested too deeply; flatten it", text_id=text_id))
        except RunError as error:  # Nor is a full disk.
            log.warning("A request has failed: %s.", error)
            refusal = "the server cannot write to its disk; try again later"
            self._tell(pb.Text(last=True, refusal=refusal, finish=FAILED, text_id=text_id))

    def _advance(self) -> None:
        """One round. The texts that wait for one token go first, so a long prompt does not hold them up."""
        active = self._within_budget()
        room = max(0, CACHE_BUDGET - sum(len(text.context) for text in active.values()))
        turns, ids = self._turns(active, min(room, _DRAFTED_TOKENS) // max(1, len(active)))
        room -= sum(len(turn.draft) for turn in turns)
        self._forget_ended(min(room, _IDLE_TOKENS) if active else room)
        wanted = {text.number for text in active.values()} | self._ended.keys()
        freed = [Run(number, 0, 0) for number in self._decoder.cached if number not in wanted]
        choices = self._decoder.go_round([*freed, *(turn.run for turn in turns)], ids)
        for text_id, run, draft in turns:
            text, own, choices = active[text_id], choices[: run.scored], choices[run.scored :]
            with self._refusing(text_id):
                for piece in text.take_drafted(draft, own) if draft else filter(None, [text.take(run.count, own)]):
                    self._tell(piece)
                    if piece.last and self._shares_between_requests and text.past >= _MIN_PREFIX:
                        self._ended[text.number] = text.context[: text.past]

    def _turns(self, active: dict[int, Text], draft_length: int) -> tuple[list[_Turn], list[int]]:
        """With the ids that go round."""
        turns, ids = list[_Turn](), list[int]()
        prefixes = {text_id: self._prefix(text, active.values()) for text_id, text in active.items()}
        for text_id, text in sorted(active.items(), key=lambda pair: len(pair[1].context) - pair[1].past > 1):
            prefix, past = prefixes[text_id]
            if past is None or len(ids) == MAX_RUN:
                continue
            text.past = past
            ids += (more := text.context[past : past + MAX_RUN - len(ids)])
            ids += (draft := text.draft(min(draft_length, MAX_RUN - len(ids))))
            run = Run(text.number, past, len(more) + len(draft), bool(text.unscored or draft), prefix)
            turns.append(_Turn(text_id, run._replace(picks=text.picks(run.scored)), draft))
        return turns, ids

    def _prefix(self, text: Text, active: Iterable[Text]) -> tuple[int, int | None]:
        """Which other text it goes on from, if any, and after how many tokens. None: that one has yet to read them."""
        if text.past or text.unscored or not self._shares_prefixes:
            return 0, text.past
        earlier = {other.number: other for other in active if other.number < text.number and other.scope == text.scope}
        known = self._ended | {number: other.context for number, other in earlier.items()}
        lengths = {number: common_length(ids, text.context[:-1]) for number, ids in known.items()}
        number = max(lengths, key=lengths.__getitem__, default=0)
        if lengths.get(number, 0) < _MIN_PREFIX:
            return 0, 0
        if number in earlier and earlier[number].past < lengths[number]:
            return 0, None
        return number, lengths[number]

    def _forget_ended(self, room: int) -> None:
        while sum(self._decoder.cached[number] for number in self._ended) > room:
            del self._ended[next(iter(self._ended))]

    def _within_budget(self) -> dict[int, Text]:
        """The oldest texts. The others wait, and have their keys and values worked out again later."""
        active, total = dict[int, Text](), 0
        for number, text in self._texts.items():
            if (total := total + len(text.context)) <= CACHE_BUDGET or not active:
                active[number] = text
            else:
                text.past = 0
        return active

    def _tell(self, piece: pb.Text) -> None:
        if piece.last:
            self._texts.pop(piece.text_id, None)
        self._mailbox.send(SCHEDULER, step=self._step, text=piece)
