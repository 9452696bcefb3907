"""Generating text. The head leads: it picks each text's next token, and sends them round through the other parties."""

import functools
import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from splitfl.core.errors import InputError, RunError
from splitfl.engines.sequence import Run
from splitfl.engines.stage import Stage
from splitfl.job.names import SCHEDULER
from splitfl.privacy.defences import Defences
from splitfl.runtime.party.decoding import CACHE_BUDGET, MAX_RUN, Decoder
from splitfl.runtime.party.texts import FAILED, OVERFLOW, Overflow, Text, Vocabulary
from splitfl.tasks.task import Task
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb

MAX_TEXTS = 32

log = logging.getLogger(__name__)


class Generator:
    """A party's part in writing the texts that the scheduler asks for."""

    def __init__(self, task: Task, stage: Stage, mailbox: Mailbox, defences: Defences, step: int, base: Path) -> None:
        route, *_ = mailbox.topology.routes_through(task.party.name).values()
        self._decoder = Decoder(task, stage, mailbox, defences, step, route)
        self._open_vocabulary = functools.cache(lambda: Vocabulary(task.config, self._decoder.model, base))
        self._mailbox, self._step = mailbox, step
        self._texts: dict[int, Text] = {}

    def take_part(self) -> None:
        """In all the texts that the scheduler asks for, until the quorum ends."""
        if self._decoder.leads:
            self._lead()
        else:
            self._decoder.follow(lambda _: secrets.token_hex())

    def _lead(self) -> None:
        with self._refusing(0):
            self._open_vocabulary()
            self._tell(pb.Text(last=True))  # It is ready.
        while True:
            must_wait = not (self._texts or self._decoder.cached)
            while must_wait or self._mailbox.has_frame(SCHEDULER):
                request = self._mailbox.receive(SCHEDULER, "generate", self._step)
                self._take(request)
                must_wait = request.more_follow or not (self._texts or self._decoder.cached)
            self._advance()

    def _take(self, request: pb.Generate) -> None:
        with self._refusing(request.text_id):
            if request.cancel:
                self._texts.pop(request.text_id, None)
            elif len(self._texts) >= MAX_TEXTS:
                raise InputError(f"{MAX_TEXTS} texts are being written already")
            else:
                self._texts[request.text_id] = Text(request, self._open_vocabulary())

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
        runs, ids = [Run(number, 0, 0) for number in self._decoder.cached if number not in active], list[int]()
        for number, text in sorted(active.items(), key=lambda pair: len(pair[1].context) - pair[1].past > 1):
            if more := text.context[text.past : text.past + MAX_RUN - len(ids)]:
                runs.append(Run(number, text.past, len(more), scores_all=bool(text.unscored)))
                ids += more
        logits = self._decoder.go_round(runs, ids)
        for run in (run for run in runs if run.count):
            own, logits = logits[: run.scored], logits[run.scored :]
            with self._refusing(run.text):
                if piece := self._texts[run.text].take(run.count, own):
                    self._tell(piece)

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
