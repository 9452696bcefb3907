"""Takes some texts' next tokens round a route, whose tie leads from the head back to the embedding."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from splitfl.core.errors import InputError, ProtocolError
from splitfl.core.tensors import HIDDEN, IDS, PREDICTED, ROWS, Layout, Tensors, TensorType
from splitfl.engines.picking import Choice, choices
from splitfl.engines.sequence import Run, picks_of
from splitfl.engines.stage import Decoding, Stage, TransformersStageSpec, tied_rows
from splitfl.job.topology import Route
from splitfl.privacy.defences import Defences
from splitfl.runtime.party.texts import MAX_CACHED_TOKENS
from splitfl.tasks.task import Task
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb
from splitfl.transport.wire.chunks import Coding

# At most this many tokens go round at a time, so that a peer cannot ask for more memory.
MAX_RUN = 256
# The tokens that several texts together may have in the parties' caches.
CACHE_BUDGET = 1 << 14
_IDS = "ids"


class Decoder:
    """The head `leads`, and calls `go_round`. Every other party calls `follow`."""

    def __init__(self, task: Task, stage: Stage, mailbox: Mailbox, defences: Defences, step: int, route: Route) -> None:
        model = task.text_model
        if not (model and isinstance(stage, Decoding)):
            raise InputError("only a causal language model generates text; use splitfl predict", public=True)
        self.model, self._limit = model, task.spec.local.max_cut_bytes
        # transformers' first stage wants the ids too, and its cuts carry tensors of its own choosing.
        self._takes_ids = not model.architecture
        self._stage, self._mailbox, self._defences, self._step = stage, mailbox, defences, step
        self._inward, self._onward = next(iter(route.into(task.party.name)), None), route.out_of(task.party.name)
        self._first, self._last = route.names[0], route.last
        self.leads, self._trains = not self._onward, task.job.trains
        # A recurrent state cannot go back to an earlier token.
        self.can_rewind = not isinstance(task.spec, TransformersStageSpec) or task.spec.abilities.rewinds
        # By text: the tokens whose keys and values the parties keep.
        self.cached: dict[int, int] = {}

    def go_round(self, runs: Sequence[Run], ids: list[int]) -> list[Choice]:
        """Returns a choice after each run that has tokens, or after each token of a run that `scores_all`."""
        self._send_runs(self._first, runs)
        if ids:
            wanted = np.array(ids, np.int32)
            sent = {ROWS: tied_rows(self._stage).read_rows(wanted)} if self.model.is_tied else {}
            sent |= {_IDS: wanted} if self._takes_ids or not sent else {}
            self._mailbox.send_tensors(self._first, "rows", self._step, 0, sent)
        outputs = self._extend(runs)
        return choices(picks_of(runs), outputs[HIDDEN], outputs.get(PREDICTED))

    def dismiss(self) -> None:
        """The others return from `follow`."""
        self._send_runs(self._first, [])

    def follow(self, noise_key: Callable[[int], str]) -> None:
        """Until the head dismisses it. `noise_key` is given the number of each round."""
        onward, source = self._onward, self._inward.source if self._inward else self._last
        assert onward
        for number in itertools.count():
            runs = self._checked(self._mailbox.receive(source, "extend", self._step), source)
            if onward.target != self._last:
                self._send_runs(onward.target, runs)
            if not runs:
                return
            if (outputs := self._extend(runs))[HIDDEN].size:
                if onward.defends_activations:
                    outputs = self._defences.activations(outputs, noise_key(number))
                coding = Coding(onward.activation_codec)
                self._mailbox.send_tensors(onward.target, "activations", self._step, 0, outputs, 1.0, coding)

    def _send_runs(self, peer: str, runs: Sequence[Run]) -> None:
        extend = pb.Extend(
            runs=[pb.Run(text_id=run.text, past=run.past, count=run.count, prefix=run.prefix) for run in runs]
        )
        self._mailbox.send(peer, step=self._step, extend=extend)

    def _checked(self, extend: pb.Extend, source: str) -> list[Run]:
        runs = [Run(run.text_id, run.past, run.count, prefix=run.prefix) for run in extend.runs]
        lengths = self.cached | {run.text: run.past + run.count for run in runs}
        if (
            len({run.text for run in runs}) < len(runs)
            or not all(map(self._follows, runs))
            or sum(run.count for run in runs) > MAX_RUN
            or max(lengths.values(), default=0) > (self.model.positions or MAX_CACHED_TOKENS)
            or sum(lengths.values()) > MAX_CACHED_TOKENS
        ):
            raise ProtocolError(source, f"tokens that do not follow those before, or too many: {runs!s:.200}")
        return runs

    def _follows(self, run: Run) -> bool:
        if self.can_rewind:
            return run.past <= self.cached.get(run.prefix or run.text, 0)
        return not run.prefix and run.past in (0, self.cached.get(run.text))

    def _extend(self, runs: Sequence[Run]) -> Tensors:
        if not self._trains:  # No vote reports its spans, so they would pile up.
            self._mailbox.stopwatch.take()
        lengths = self.cached | {run.text: run.past + run.count for run in runs}
        # What an earlier pass has left in the stage goes too.
        fresh, self.cached = not self.cached, {text: length for text, length in lengths.items() if length}
        inputs = self._inputs(sum(run.count for run in runs))
        with self._mailbox.stopwatch.span("compute", "decode"):
            return self._stage.extend(inputs, runs, fresh)

    def _inputs(self, count: int) -> Tensors:
        """What this party's stage takes for the next `count` tokens."""
        model, vectors = self.model, TensorType("float32", (count, self.model.table_width))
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
