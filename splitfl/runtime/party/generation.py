"""Generating text. The head leads: it picks each text's next token, and sends them round through the other parties."""

import functools
import logging
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from splitfl.core.errors import InputError, ProtocolError, RunError
from splitfl.core.tensors import HIDDEN, IDS, ROWS, Layout, Tensors, TensorType
from splitfl.engines.sequence import Run
from splitfl.engines.stage import Decoding, Stage, tied_rows
from splitfl.job.names import SCHEDULER
from splitfl.job.topology import Edge
from splitfl.privacy.defences import Defences
from splitfl.runtime.party.texts import FAILED, MAX_CACHED_TOKENS, Text, Vocabulary
from splitfl.tasks.task import Task
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb
from splitfl.transport.wire.chunks import Coding

# At most this many tokens go round at a time, so that a peer cannot ask for more memory.
MAX_RUN = 256
MAX_TEXTS = 32
# The tokens that several texts together may have in the parties' caches.
CACHE_BUDGET = 1 << 14
_IDS = "ids"

log = logging.getLogger(__name__)


class Generator:
    """A party's part in generating. Tokens go round the route, whose tie leads from the head back to the embedding."""

    def __init__(self, task: Task, stage: Stage, mailbox: Mailbox, defences: Defences, step: int, base: Path) -> None:
        model = task.text_model
        if not (model and isinstance(stage, Decoding)):
            raise InputError("only a causal language model generates text; use splitfl predict", public=True)
        self._model, self._limit = model, task.spec.local.max_cut_bytes
        # transformers' first stage wants the ids too, and its cuts carry tensors of its own choosing.
        self._takes_ids = not model.architecture
        self._open_vocabulary = functools.cache(lambda: Vocabulary(task.config, model, base))
        self._stage, self._mailbox, self._defences, self._step = stage, mailbox, defences, step
        route, *_ = mailbox.topology.routes_through(task.party.name).values()
        self._inward, self._onward = next(iter(route.into(task.party.name)), None), route.out_of(task.party.name)
        self._first, self._last = route.names[0], route.last
        self._texts: dict[int, Text] = {}
        # By text: the tokens whose keys and values the parties keep.
        self._cached: dict[int, int] = {}

    def take_part(self) -> None:
        """In all the texts that the scheduler asks for, until the quorum ends."""
        if self._onward:
            self._follow(self._onward)
        else:
            self._lead()

    def _lead(self) -> None:
        with self._refusing(0):
            self._open_vocabulary()
            self._tell(pb.Text(last=True))  # It is ready.
        while True:
            must_wait = not (self._texts or self._cached)
            while must_wait or self._mailbox.has_frame(SCHEDULER):
                request = self._mailbox.receive(SCHEDULER, "generate", self._step)
                self._take(request)
                must_wait = request.more_follow or not (self._texts or self._cached)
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
            self._tell(pb.Text(last=True, refusal=str(error), text_id=text_id))
        except RunError as error:  # Nor is a full disk.
            log.warning("A request has failed: %s.", error)
            refusal = "the server cannot write to its disk; try again later"
            self._tell(pb.Text(last=True, refusal=refusal, finish=FAILED, text_id=text_id))

    def _advance(self) -> None:
        """One round. The texts that wait for one token go first, so a long prompt does not hold them up."""
        active = self._within_budget()
        runs, ids = [Run(number, 0, 0) for number in self._cached if number not in active], list[int]()
        for number, text in sorted(active.items(), key=lambda pair: len(pair[1].context) - pair[1].past > 1):
            if more := text.context[text.past : text.past + MAX_RUN - len(ids)]:
                runs.append(Run(number, text.past, len(more)))
                ids += more
        for run, logits in zip((run for run in runs if run.count), self._go_round(runs, ids), strict=True):
            text = self._texts[run.text]
            text.past += run.count
            try:
                if text.past == len(text.context):
                    self._tell(text.advance(logits))
            except InputError as error:
                self._tell(pb.Text(last=True, refusal=str(error), text_id=run.text))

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

    def _go_round(self, runs: Sequence[Run], ids: list[int]) -> np.ndarray:
        """Returns the logits after each run that has tokens."""
        self._send_runs(self._first, runs)
        if ids:
            wanted = np.array(ids, np.int32)
            sent = {ROWS: tied_rows(self._stage).read_rows(wanted)} if self._model.is_tied else {}
            sent |= {_IDS: wanted} if self._takes_ids or not sent else {}
            self._mailbox.send_tensors(self._first, "rows", self._step, 0, sent)
        return self._extend(runs)[HIDDEN]

    def _follow(self, onward: Edge) -> None:
        source = self._inward.source if self._inward else self._last
        while True:
            runs = self._checked(self._mailbox.receive(source, "extend", self._step), source)
            if onward.target != self._last:
                self._send_runs(onward.target, runs)
            if (outputs := self._extend(runs))[HIDDEN].size:
                if onward.defends_activations:
                    outputs = self._defences.activations(outputs, secrets.token_hex())
                coding = Coding(onward.activation_codec)
                self._mailbox.send_tensors(onward.target, "activations", self._step, 0, outputs, 1.0, coding)

    def _send_runs(self, peer: str, runs: Sequence[Run]) -> None:
        extend = pb.Extend(runs=[pb.Run(text_id=run.text, past=run.past, count=run.count) for run in runs])
        self._mailbox.send(peer, step=self._step, extend=extend)

    def _checked(self, extend: pb.Extend, source: str) -> list[Run]:
        runs = [Run(run.text_id, run.past, run.count) for run in extend.runs]
        lengths = self._cached | {run.text: run.past + run.count for run in runs}
        if (
            not runs
            or len({run.text for run in runs}) < len(runs)
            or any(run.past not in (0, self._cached.get(run.text)) for run in runs)
            or sum(run.count for run in runs) > MAX_RUN
            or max(lengths.values(), default=0) > (self._model.positions or MAX_CACHED_TOKENS)
            or sum(lengths.values()) > MAX_CACHED_TOKENS
        ):
            raise ProtocolError(source, f"tokens that do not follow those before, or too many: {runs!s:.200}")
        return runs

    def _extend(self, runs: Sequence[Run]) -> Tensors:
        self._mailbox.stopwatch.take()  # No vote reports its spans, so they would pile up.
        lengths = self._cached | {run.text: run.past + run.count for run in runs}
        # What an earlier pass has left in the stage goes too.
        fresh, self._cached = not self._cached, {text: length for text, length in lengths.items() if length}
        return self._stage.extend(self._inputs(sum(run.count for run in runs)), runs, fresh)

    def _inputs(self, count: int) -> Tensors:
        """What this party's stage takes for the next `count` tokens."""
        model, vectors = self._model, TensorType("float32", (count, self._model.table_width))
        if not count:
            return {HIDDEN: np.empty((1, *vectors.shape), np.float32)}
        if edge := self._inward:
            expected = self._limit if self._takes_ids else {HIDDEN: TensorType("float32", (1, *vectors.shape))}
            arrived = self._receive(edge.source, "activations", expected, Coding(edge.activation_codec))
            if any(array.shape[:2] != (1, count) for array in arrived.values()):
                raise ProtocolError(edge.source, f"activations that are not those of {count} tokens")
            return arrived
        layout = {ROWS: vectors} if model.is_tied else {}
        layout |= {_IDS: TensorType("int32", (count,))} if self._takes_ids or not layout else {}
        sent = self._receive(self._last, "rows", layout, Coding())
        if _IDS in sent and not 0 <= sent[_IDS].min() <= sent[_IDS].max() < model.vocab_size:
            raise ProtocolError(self._last, "an id that is outside the vocabulary")
        found = {IDS: sent[_IDS][None]} if self._takes_ids else {}
        if model.is_tied or not self._takes_ids:
            found[HIDDEN] = (sent[ROWS] if model.is_tied else tied_rows(self._stage).read_rows(sent[_IDS]))[None]
        return found

    def _receive(self, peer: str, body: str, expected: Layout | int, coding: Coding) -> Tensors:
        return self._mailbox.receive_tensors(peer, body, self._step, 0, expected, coding).tensors
