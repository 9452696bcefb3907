"""Progress and the closing summary: a bar on a terminal, and plain lines elsewhere."""

import math
import shlex
import sys
import time
import unicodedata
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from splitfl.reporting import board, metrics
from splitfl.reporting.records import METRICS, EvalRecord, StepRecord, Summary

_PLAIN_LINE_SECONDS = 5.0
_MAX_OWNERS_SHOWN = 16
# Invisible, but part of words in several scripts, and of emoji.
_JOINERS = "\u200c\u200d"


def say(text: str, error: bool = False, end: str = "\n") -> None:
    """Prints text as text: paths and peers' words can hold a terminal's control codes."""
    safe = "".join(
        c
        if c.isprintable() or c in "\n\t" or unicodedata.category(c) in ("Zs", "Cn") or c in _JOINERS
        else c.encode("unicode_escape").decode()
        for c in text
    )
    print(safe, end=end, file=sys.stderr if error else sys.stdout, flush=True)


def figure(value: float | None, digits: int = 4) -> str:
    return "not finite" if value is None else f"{value:,.{digits}f}" if abs(value) < 1e9 else f"{value:.3g}"


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _rounded_up(epsilon: float) -> str:
    return f"{math.ceil(epsilon * 100) / 100:.2f}"


def _metrics(figures: Mapping[str, Any], followed_only: bool = False) -> dict[str, str]:
    """By title, the main one first. Of a table's two classes, one may be so rare that the accuracy says little."""
    keys = [key for key in METRICS if figures.get(key) is not None]
    if "brier" in keys:
        keys.sort(key=lambda key: key == "accuracy")
        keys = keys[:1] if followed_only else keys
    return {METRICS[key].title: format(figures[key], METRICS[key].format) for key in keys}


def headline(record: EvalRecord) -> str:
    """The figure by which such a model is usually judged."""
    if record.auc is not None:
        return f"AUC {record.auc:.4f}"
    plain = f"perplexity {figure(record.ppl, 2)}" if record.has_perplexity else f"loss {figure(record.loss)}"
    return next(map(" ".join, _metrics(vars(record)).items()), plain)


def describe_evaluation(record: EvalRecord, is_progress: bool = False) -> str:
    return _joint_evaluation(record, is_progress) + (f" ({_owners_evaluations(record)})" if record.owners else "")


def _owners_evaluations(record: EvalRecord) -> str:
    def main_figure(own: Mapping[str, float | None]) -> str:
        return next(iter(_metrics(own).values()), figure(own.get("ppl"), 2))

    shown = [f"{owner} {main_figure(own)}" for owner, own in (record.owners or {}).items()]
    if len(shown) > _MAX_OWNERS_SHOWN:
        shown = [*shown[:_MAX_OWNERS_SHOWN], "..."]
    # Owners have no AUC together, so theirs is not the figure that the line begins with.
    titles = [next(iter(_metrics(figures)), "") for figures in (vars(record), *(record.owners or {}).values())]
    return ", ".join(shown) if titles[0] == titles[-1] else f"{titles[-1]}: {', '.join(shown)}"


def _joint_evaluation(record: EvalRecord, is_progress: bool) -> str:
    shown = list(map(" ".join, _metrics(vars(record), is_progress).items()))
    if record.has_perplexity:
        shown.append(f"perplexity {figure(record.ppl, 2)}")
    if record.rmse is None and record.reward is None:
        shown.append(f"loss {figure(record.loss)}")
    return f"eval at step {record.step}: {', '.join(shown)} over {record.tokens:,} {record.unit}"


def describe_summary(summary: Summary) -> str:
    run = summary.run
    if summary.early:
        lines = [f"Stopped at step {summary.step} of {summary.total_steps}. The same command continues the run."]
    else:
        lines = [f"Finished at step {summary.step}."]
    if summary.spent:
        epsilon, delta = summary.spent
        lines.append(f"  privacy      epsilon {_rounded_up(epsilon)} at delta {delta:.2g}, for each training record")
    elif summary.seconds:
        lines.append(
            f"  training     {summary.tokens:,} {summary.unit} at {_rate(summary.tokens / summary.seconds)} a second,"
            f" last loss {figure(summary.last_loss)}, {summary.skipped} steps skipped"
        )
    if (last := summary.last_eval) and not (last.has_perplexity and last.accuracy is None):
        (title, value), *rest = _metrics(vars(last)).items() or [("loss", figure(last.loss))]
        lines.append(", ".join([f"  {title:12} {value} at step {last.step}", *map(" ".join, rest)]))
    elif summary.first_eval and summary.last_eval:
        points = {point.step: point for point in (summary.first_eval, summary.last_eval)}.values()
        path = ", ".join(f"{figure(point.ppl, 2)} at step {point.step}" for point in points)
        best = f"; best {figure(summary.best_ppl, 2)} at step {summary.best_step}"
        lines.append(f"  perplexity   {path}{best if summary.best_step not in (None, summary.step) else ''}")
    if summary.last_eval and summary.last_eval.owners and not summary.comparison:
        lines.append(f"  by owner     {_owners_evaluations(summary.last_eval)}")
    lines += [f"  {label:12} {text}" for label, text in summary.comparison.items()]
    if summary.straggler:
        lines.append(f"  straggler    {summary.straggler}")
    if summary.bottleneck:
        lines.append(f"  bottleneck   {summary.bottleneck}")
    if summary.trace:
        lines.append(f"  trace        {summary.trace}: open it in chrome://tracing or Perfetto")
    which = "" if summary.best_step in (None, 0, summary.step) else " --step best"
    if summary.ends_differ:
        which += " --owner NAME"
    options = {"export": f" DIR{which}", "serve": f" --http 127.0.0.1:8000{which}", "report": ""}[summary.next_command]
    lines += [
        f"  results      {run}: {metrics.FILE}, {board.FOLDER}/, and each party's checkpoints in its own folder",
        f"  next         splitfl {summary.next_command} {shlex.quote(str(run))}{options}",
    ]
    return "\n".join(lines)


class Display:
    def __init__(self, step: int, total: int, unit: str) -> None:
        self._total, self._unit = total, unit
        self._recent: deque[StepRecord] = deque(maxlen=20)
        self._seen = 0
        self._last_line = -_PLAIN_LINE_SECONDS
        self._bar: Progress | None = None
        if sys.stdout.isatty() and step < total:
            columns = (TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"))
            self._bar = Progress(*columns, console=Console(soft_wrap=True), transient=True, refresh_per_second=4)
            self._task = self._bar.add_task("compiling", total=total, completed=step)
            self._bar.start()

    def add(self, record: StepRecord | EvalRecord) -> None:
        if isinstance(record, EvalRecord):
            say(describe_evaluation(record, is_progress=True))
            return
        if self._seen == 1:  # The first step's time is mostly compilation.
            self._recent.clear()
        self._seen += 1
        self._recent.append(record)
        seconds = max(1e-6, sum(step.seconds for step in self._recent))
        rate = _rate(sum(step.tokens for step in self._recent) / seconds)
        left = timedelta(seconds=round(min(1e9, seconds / len(self._recent) * (self._total - record.step))))
        status = f"loss {figure(record.loss)}  {rate} {self._unit}/s  {left} left"
        if record.reward is not None:
            status = f"reward {figure(record.reward)}  {rate} {self._unit}/s  {left} left"
        if record.epsilon is not None:
            status = f"epsilon {_rounded_up(record.epsilon)}  {rate} records/s  {left} left"
        if record.skipped:
            say(f"step {record.step} skipped: overflow in the {' and the '.join(record.overflow) or 'total norm'}")
        if self._bar:
            self._bar.update(self._task, completed=record.step, description=status)
        elif time.monotonic() - self._last_line >= _PLAIN_LINE_SECONDS or record.step == self._total:
            self._last_line = time.monotonic()
            say(f"step {record.step}/{self._total}  {status}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
