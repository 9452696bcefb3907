"""Takes the scheduler's figures to the metrics file, TensorBoard and the terminal."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from splitfl.core import files, outputs, prometheus
from splitfl.core.errors import ProtocolError, write_error
from splitfl.job.names import PROVIDER
from splitfl.job.schema import Config
from splitfl.job.topology import Topology, topology_of
from splitfl.reporting import comparison, metrics, recoveries
from splitfl.reporting.board import Board
from splitfl.reporting.bottleneck import diagnose, straggler
from splitfl.reporting.comparison import Comparison
from splitfl.reporting.console import Display, say
from splitfl.reporting.records import EvalRecord, Spent, StepRecord, Summary, perplexity
from splitfl.reporting.trace import FILE as TRACE_FILE
from splitfl.reporting.trace import KIND as TRACE_KIND
from splitfl.reporting.trace import Trace
from splitfl.runs.checkpoints.manifest import Commit
from splitfl.transport.wire import splitfl_pb2 as pb

log = logging.getLogger(__name__)


class Reporter:
    def __init__(self, run: Path, show: bool, trace: bool = False, is_local: bool = False) -> None:
        """A run that `is_local` has all its parties on this machine, with nothing between them."""
        self._is_local = is_local
        # What the loss is a mean over. The scheduler sets it, once the parties have said what the model is.
        self.unit = "tokens"
        self._trace = Trace() if trace else None
        if trace:
            outputs.guard(run / TRACE_FILE, TRACE_KIND)
        self._recent: deque[StepRecord] = deque(maxlen=200)
        self._run = run
        self._show = show
        self._outlets: list[Board | Display] = []
        self._introduced = False
        # Evaluations before this step were of other rows. The scheduler sets it too.
        self.comparable_from = 0
        # Of the run's evaluations since.
        self.eval_losses: list[float | None] = []
        self.spent: Spent | None = None
        # Why the last quorum ended.
        self.interruption = "the scheduler was started again"

    def began(
        self,
        topology: Topology,
        start: Commit | None,
        total: int,
        ready: Mapping[str, pb.Ready],
        evaluates: bool,
        fell_back: bool,
    ) -> None:
        """`fell_back`: the run has a later checkpoint than `start`, which a party could not load."""
        self.close()
        step = start.step if start else 0
        with self._writing():
            reached = metrics.rewind(self._run, step, bool(start and start.evaluated), keep_later=fell_back)
            if step < total and (reached or self._introduced):
                recoveries.append(self._run, recoveries.Recovery(reached, step, self.interruption))
            self.eval_losses = [
                record.loss
                for record in metrics.read(self._run)
                if isinstance(record, EvalRecord) and record.step >= self.comparable_from
            ]
            self._outlets.append(Board(self._run, step + 1 if start else 0))
        if not self._introduced:
            self._introduced = True
            if self._show:
                ready = {topology.parties[name].module: part for name, part in ready.items()}
                shares = ", ".join(f"{name} {part.parameters:,}" for name, part in ready.items())
                count, trained = sum(p.parameters for p in ready.values()), sum(p.trained for p in ready.values())
                say(f"{count:,} parameters: {shares}" + (f"; {trained:,} are trained" if trained < count else ""))
            if not evaluates:
                log.warning(
                    "data.eval is not set, so this run has no evaluation. data.eval_fraction=0.1 holds out a tenth."
                )
        if self._show:
            if start and step < total:
                say(f"Continuing from the checkpoint of step {step}.")
            elif start:
                say(f"{self._run} is already at step {step}. Raise train.steps to extend it, or choose another --out.")
            self._outlets.append(Display(step, total, self.unit))

    @property
    def tracing(self) -> bool:
        return self._trace is not None and not self._trace.full

    def trace(self, step: int, votes: Mapping[str, pb.Vote]) -> None:
        if self._trace:
            self._trace.add(step, votes)

    def spend(self, epsilon: float, delta: float) -> None:
        """An owner that has left takes nothing back."""
        self.spent = max(Spent(epsilon, delta), self.spent or Spent(0, 0))

    def add(self, record: StepRecord | EvalRecord) -> None:
        if isinstance(record, StepRecord):
            self._recent.append(record)
            prometheus.STEPS.labels("skipped" if record.skipped else "applied").inc()
        else:
            self.eval_losses.append(record.loss)
        prometheus.LOSS.labels(record.kind).set(math.nan if record.loss is None else record.loss)
        prometheus.TOKENS.labels(record.kind).inc(record.tokens)
        with self._writing():
            metrics.append(self._run, record)
            for outlet in self._outlets:
                outlet.add(record)

    def compared(
        self, step: int, topology: Topology, joint: Mapping[str, pb.Score], answers: Mapping[str, pb.Comparison]
    ) -> None:
        """Both are by head. A head at another site tells only its figures."""
        alone = {head: answer.alone for head, answer in answers.items() if answer.HasField("alone")}
        (head, first), *_ = answers.items()
        if first.review and not topology.remote_heads:
            try:
                found = Comparison.model_validate_json(first.review)
            except ValidationError:
                raise ProtocolError(head, "no review of the model") from None
        elif alone and alone.keys() <= joint.keys():
            together, apart = (EvalRecord.of(step, topology, one, self.unit) for one in (joint, alone))
            found = Comparison(step=step, owner=topology.scheduler_site, joint=together, alone=apart)
        else:
            return
        with self._writing():
            comparison.write(self._run, found)

    def sync(self) -> None:
        """Before a commit: the steps that it covers are never run again, so their lines must not be lost."""
        with self._writing():
            files.sync(self._run / metrics.FILE)
            if self._trace:
                self._trace.write(self._run)

    def ended(self, step: int, total: int, best: Commit | None, last: Commit | None, config: Config) -> Summary:
        self.close()
        summary = Summary(self._run, step, total, unit=self.unit, spent=self.spent)
        if not (config.privacy.dp or config.model.is_scorecard):  # No times are reported, or no advice applies.
            # The first step's time is mostly compilation.
            summary.bottleneck = diagnose(list(self._recent)[1:], config, self._is_local)
            summary.straggler = straggler(list(self._recent)[1:], config)
        summary.ends_differ = bool(last and config.ends_differ(last.averaged))
        compared = comparison.read(self._run, step)
        summary.comparison = compared.by_owner() if compared else {}
        if config.by_columns and summary.comparison:
            summary.comparison = {"partners": summary.comparison[str(config.labels_owner)]}
        absent = [party for party in topology_of(config).parties.values() if not (self._run / party.name).exists()]
        is_hosted = config.provider and all(party.site == PROVIDER for party in absent)
        if absent and not (is_hosted and config.provider and config.provider.exports):
            summary.next_command = "serve" if is_hosted and self.unit == "tokens" else "report"
        if config.by_columns:
            summary.next_command = "report"
        summary.trace = self._run / TRACE_FILE if self._trace and self._recent else None
        for record in metrics.read(self._run):
            if isinstance(record, StepRecord) or record.step >= self.comparable_from:
                summary.add(record)
        if best and not config.train.validation_fraction:  # Such a run has chosen, on other rows than the held-out.
            summary.best_step, summary.best_ppl = best.step, perplexity(best.eval_loss)
        return summary

    def close(self) -> None:
        while self._outlets:
            with suppress(OSError):
                self._outlets.pop().close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise write_error(f"the metrics of {self._run}", error) from None
