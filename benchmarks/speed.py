"""`splitfl launch` beside the unsplit model, beside torch's own pipeline, and behind a slow link."""

import functools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import machine, running, shape
from benchmarks.running import on
from splitfl.job.load import build, read_file
from splitfl.launch.cores import available
from splitfl.planning import estimate

STEPS, TRIAL_STEPS, ROUNDS = 13, 7, 5
LINK = "--link=20mbit,40ms"
SLOW_LINK = Path(__file__).parents[1] / "configs" / "slow-link.yaml"
PIPE = "torch.distributed.pipelining"
PLOT = "speed.svg"

# From a number of steps, to tokens a second.
Measure = Callable[[int], float]


class Contender(NamedTuple):
    # By name. The fastest in a trial runs in the rounds.
    settings: dict[str, Measure]
    baselines: tuple[str, ...] = ()


def baseline(module: str, arguments: list[object], threads: int, ranks: int, steps: int) -> float:
    """With one process, threads that spin are the faster. With several, they take each other's cores."""
    env = os.environ | {"GLOG_v": "4", "OMP_NUM_THREADS": str(threads)} | shape.ALLOCATOR
    env |= {"OMP_WAIT_POLICY": "passive"} if ranks > 1 or "mindspore" in module else {}
    command = [sys.executable, "-W", "ignore", "-m", f"benchmarks.{module}", *map(str, [steps, *arguments])]
    with running.scratch() as folder:
        places = [[str(rank), str(folder)] if ranks > 1 else [] for rank in range(ranks)]
        started = [subprocess.Popen([*command, *place], env=env, stdout=subprocess.PIPE) for place in places]
        outputs = [process.communicate()[0] for process in started]
    return shape.rate(json.loads(outputs[-1].splitlines()[-1]))


def launched(settings: dict[str, Any], options: tuple[str, ...], steps: int) -> float:
    with running.scratch() as folder:
        outcome = running.launch(folder / "run", shape.job(folder, steps) | settings, *options)
    return shape.rate([step.seconds for step in outcome.steps])


def ours(
    settings: dict[str, Any], counts: tuple[int, ...], *baselines: str, options: tuple[str, ...] = ()
) -> Contender:
    jobs = {f"micro-batches: {micro}": settings | {"train.micro_batches": micro} for micro in counts}
    return Contender({label: functools.partial(launched, job, options) for label, job in jobs.items()}, baselines)


def theirs(module: str, ranks: int, choices: list[tuple[int, int]]) -> Contender:
    return Contender(
        {
            f"micro-batches: {micro}, threads: {threads}": functools.partial(baseline, module, [micro], threads, ranks)
            for micro, threads in choices
        }
    )


def measure(docs: Path | None) -> str:
    cores = len(available())
    shared = sorted({max(1, cores // 2), cores})
    graph, coded = "unsplit MindSpore graph", read_file(SLOW_LINK)
    mindspore, torch = "`launch`, MindSpore", "`launch`, torch"
    field = {
        graph: theirs("unsplit_mindspore", 1, [(1, threads) for threads in shared]),
        mindspore: ours(on("mindspore"), (1, 4), graph, torch),
        "slow link, MindSpore, `slow-link.yaml`": ours(on("mindspore") | coded, (4,), mindspore, options=(LINK,)),
        "unsplit torch": theirs("torch_baselines", 1, [(1, cores), (4, cores)]),
        PIPE: theirs("torch_baselines", 3, [(4, threads) for threads in shared]),
        torch: ours(on("torch"), (4,), PIPE, "unsplit torch"),
        "slow link, torch, `slow-link.yaml`": ours(on("torch") | coded, (4, 8), torch, options=(LINK,)),
    }
    with running.scratch() as folder:
        parties = estimate.estimate(estimate.resolved(build(shape.job(folder, 1)))).parties
    a_token = sum(party.flops for party in parties.values()) / (shape.BATCH * shape.LENGTH)
    return compare(field, STEPS, TRIAL_STEPS, ROUNDS, a_token, docs)


def compare(
    field: dict[str, Contender],
    steps: int,
    trial_steps: int,
    rounds: int,
    a_token: float = 0.0,
    docs: Path | None = None,
    unit: str = "tokens a second",
    precision: str = "fp32",
) -> str:
    """`a_token` is the operations that one takes, from which the share of the machine's peak follows."""
    chosen = {}
    for name, (settings, _) in field.items():
        trials = {label: one(trial_steps) if len(settings) > 1 else 0 for label, one in settings.items()}
        chosen[name] = max(trials, key=trials.__getitem__)
    rates: dict[str, list[float]] = {name: [] for name in field}
    for _round in range(rounds):
        for name, contender in field.items():
            rates[name].append(contender.settings[chosen[name]](steps))
            print(f"{name}: {rates[name][-1]:,.0f}", file=sys.stderr)

    def ratio(name: str, other: str) -> str:
        ratios = sorted(ours / theirs for ours, theirs in zip(rates[name], rates[other], strict=True))
        return f"**{statistics.median(ratios):.2f}** ({ratios[0]:.2f} to {ratios[-1]:.2f}) of {other}"

    medians = {name: statistics.median(found) for name, found in rates.items()}
    if docs:
        _plot(medians, {name: bool(contender.baselines) for name, contender in field.items()}, docs / PLOT)
    rows = [
        [name, chosen[name], f"{medians[name]:,.0f}", "<br>".join(ratio(name, other) for other in contender.baselines)]
        + ([f"{medians[name] * a_token / machine.matmul_peak(precision):.0%}"] if a_token else [])
        for name, contender in field.items()
    ]
    header = ["contender", "setting", unit, "ratio (range over the rounds)"] + ["of the peak"] * bool(a_token)
    peak = f", whose matmul peak in {precision} is {machine.matmul_peak(precision) / 1e9:.0f} GFLOPS" if a_token else ""
    return f"{running.table(header, rows)}\n\nOn {machine.name()}{peak}."


def _plot(rates: dict[str, float], ours: dict[str, bool], path: Path) -> None:
    with running.figure(path, height=4) as axes:
        names = [name.replace("`", "") for name in rates]
        bars = axes.barh(names, list(rates.values()), color=["#2166ac" if ours[name] else "#999" for name in rates])
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.invert_yaxis()
        axes.set_xlabel("tokens a second (blue: splitfl)")
