"""`splitfl report`: runs as one HTML page, with no script and nothing to fetch."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, TemplateError

from splitfl.core import outputs
from splitfl.core.errors import InputError
from splitfl.core.stopwatch import KINDS
from splitfl.job.topology import topology_of
from splitfl.reporting import chart, comparison, findings, metrics, overview, recoveries, site
from splitfl.reporting.console import figure, headline
from splitfl.reporting.overview.words import listed
from splitfl.reporting.records import METRICS, EvalRecord, StepRecord

# The page of one run, and that of several.
FILE, COMPARISON_FILE = "report.html", "comparison.html"


def _is_page(path: Path) -> bool:
    start = outputs.start_of(path)
    return start.lstrip().startswith(b"<!doctype html>") and b"\n<title>splitfl: " in start


KIND = outputs.Kind("a page that splitfl report wrote", _is_page, "choose another --out")


class _Review:
    """What the page tells first of a table's model."""

    def __init__(self, found: comparison.Comparison, own: site.Site) -> None:
        self.found, others = found, [name for name in topology_of(own.config).owners if name != found.owner]
        if own.config.by_columns:
            self.question = "Are the partners worth it?" if others[1:] else "Is the partner worth it?"
            self.answer = found.verdict(f"the columns of {listed(others)}")
        else:
            self.question, self.answer = "Are the other owners worth it?", found.verdict("the other owners' rows")
        self.owners = list(found.by_owner().values()) if found.alone and found.alone.owners else []
        self.models = {"together" if others else "the model": found.joint}
        if found.alone:
            self.models["each alone" if self.owners else f"{found.owner} alone"] = found.alone
        self.figures = {key: one for key, one in METRICS.items() if getattr(found.joint, key) is not None}
        curves = dict(zip(self.models, (found.joint_roc, found.alone_roc), strict=False))
        self.charts = list(filter(None, [chart.roc(curves), chart.calibration(found.calibration)]))


class _Account:
    """What the page tells of one run."""

    def __init__(self, run: Path, owner: str | None) -> None:
        self.site = site.find(run, owner)
        if not ((run / metrics.FILE).exists() or (self.site and self.site.config.by_columns)):
            raise InputError(f"{run} is not a run: it has no {metrics.FILE}")
        records = list(metrics.read(run))
        self.name, self.has_details = str(run), (run / metrics.FILE).exists()
        if self.site and self.site.name in topology_of(self.site.config).row_owners:
            records = list(_own_figures(records, self.site.name))
        self.steps = [record for record in records if isinstance(record, StepRecord)]
        self.evaluations = [record for record in records if isinstance(record, EvalRecord)]
        # Such a step has no loss, times or bytes, and counts records.
        self.has_dp = any(step.epsilon is not None for step in self.steps)
        self.unit = "rows" if any(line.unit == "rows" for line in self.evaluations) else "tokens"
        if self.has_dp:
            self.unit = "records"
        self.comparison = comparison.read(run, self.steps[-1].step) if self.steps else None
        self.review = _Review(self.comparison, self.site) if self.comparison and self.site else None
        self.skips = [step for step in self.steps if step.skipped]
        self.recoveries = recoveries.read(run)
        self.seconds, self.tokens = sum(step.seconds for step in self.steps), sum(step.tokens for step in self.steps)
        self.bytes = Counter[str]()
        for step in self.steps:
            self.bytes.update(step.bytes)
        parties = dict.fromkeys(name for step in self.steps for name in step.time)
        self.time = {name: [sum(step.spent(name, kind) for step in self.steps) for kind in KINDS] for name in parties}
        # By owner: the steps that it took part in, their tokens, and its last evaluation.
        self.owners: dict[str, dict[str, Any]] = defaultdict(lambda: {"steps": 0, "tokens": 0, "eval": None})
        for record in records:
            for name, own in (record.owners or {}).items():
                if isinstance(record, EvalRecord):
                    self.owners[name]["eval"] = own
                else:
                    self.owners[name]["steps"] += 1
                    self.owners[name]["tokens"] += own.get("tokens") or 0
        self.last_step = self.steps[-1].step if self.steps else self.site.last_checkpoint if self.site else 0
        self.audit: Any = self.site and self.site.worst_test(self.last_step)

    @property
    def overview(self) -> overview.Overview | None:
        return overview.of(self.site, self.bytes, self.last_step) if self.site else None


def _own_figures(records: list[StepRecord | EvalRecord], owner: str) -> Iterator[StepRecord | EvalRecord]:
    """A line's main figures are those of all owners together. These are one owner's, of the steps that it took."""
    for record in records:
        if own := (record.owners or {}).get(owner):
            figures: dict[str, Any] = {key: value for key, value in own.items() if hasattr(record, key)}
            yield replace(record.seen_by(owner), **figures)


def render(runs: Sequence[Path], quote: bool = False, owner: str | None = None) -> str:
    """Each of `runs` is the folder of a run's metrics, or of a partner's site, which has none."""
    accounts = [_Account(run, owner) for run in dict.fromkeys(runs)]

    def compared(title: str, records: str, value: Callable[[Any], float | None], logarithmic: bool = False) -> Any:
        series = {one.name: [(record.step, value(record)) for record in getattr(one, records)] for one in accounts}
        return chart.chart(title, series, logarithmic)

    overall = [
        compared("Training loss", "steps", lambda step: step.loss),
        compared(
            "Held-out perplexity",
            "evaluations",
            lambda line: line.ppl if line.has_perplexity else None,
            logarithmic=True,
        ),
        compared("Held-out loss", "evaluations", lambda line: None if line.has_perplexity else line.loss),
        *(
            compared(f"Held-out {one.title}", "evaluations", attrgetter(key))
            for key, one in METRICS.items()
            if one.is_followed
        ),
        compared("Validation loss", "steps", lambda step: step.validation_loss),
        chart.chart(
            "Held-out loss by owner",
            {
                (f"{owner} in {one.name}" if len(accounts) > 1 else owner): [
                    (line.step, (line.owners or {}).get(owner, {}).get("loss")) for line in one.evaluations
                ]
                for one in accounts
                for owner in one.owners
            },
        ),
        compared("Gradient norm", "steps", lambda step: step.grad_norm, logarithmic=True),
        compared("Seconds a step", "steps", lambda step: step.seconds, logarithmic=True),
    ]
    scales = [
        chart.chart(
            "Loss scales, with a mark at each skipped step",
            {name: [(step.step, step.loss_scale.get(name)) for step in one.steps] for name in one.time},
            logarithmic=True,
            marks=[step.step for step in one.skips],
        )
        for one in accounts
    ]
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    try:
        return environment.get_template("page.html").render(
            runs=accounts,
            charts=filter(None, overall),
            scales=scales,
            box=chart,
            kinds=KINDS,
            figure=figure,
            headline=headline,
            quote=quote,
        )
    except (TemplateError, TypeError, ValueError, KeyError) as error:
        raise InputError(f"a run's {findings.FILE} or {metrics.FILE} is damaged: {error}") from None
