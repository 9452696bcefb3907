"""`splitfl data`: what a job will train on."""

import textwrap
from pathlib import Path
from typing import Any

from splitfl.core.errors import InputError, NoFiles
from splitfl.data.text.preview import CLOSE, OPEN
from splitfl.job.load import override
from splitfl.job.resolved import resolve
from splitfl.job.schema import CAUSAL_LM, Config
from splitfl.job.topology import topology_of
from splitfl.privacy import exposure
from splitfl.runs.checkpoints.store import Store
from splitfl.tasks import registry
from splitfl.tasks.registry import open_dataset

# Each figure's line. One that a dataset lacks is left out.
_LINES = {
    "documents": "documents  {documents:,}",
    "rows": "rows       {rows:,}",
    "classes": "classes    {classes:,}",
    "tokens": "tokens     {tokens:,}",
    "counted": "counted    {counted:,} ({counted_share:.1%} of the tokens)",
    "padding_share": "padding    {padding_share:.1%} of the rows",
    "truncated": "truncated  {truncated:,}",
    "dropped": "dropped    {dropped:,}",
}


def facts(config: Config, run: Path, examples: int, owner: str | None) -> dict[str, Any]:
    """Under "train" and "eval" their figures, or those under "owners" by name. The run keeps what is tokenised."""
    topology, found, warnings = topology_of(config), dict[str | None, dict[str, Any]](), []
    heads = [route.last for route in topology.routes]
    shown = [*(topology.parties if config.model.is_tabular else topology.partners), *heads]
    for party in map(topology.parties.__getitem__, dict.fromkeys(shown)):
        if party.reads and (not owner or party.owner == topology.owner_named(owner)):
            try:
                dataset = open_dataset(resolve(config, party.name), run, Store(run / party.name).data_state())
            except NoFiles as error:
                if owner or len(topology.owners) < 2:
                    raise
                raise InputError(f"{error}; to see one owner's data alone, add --owner") from None
            own = found.setdefault(party.owner, {})
            for key, figures in dataset.describe(examples).items():
                split = key.removeprefix("data.")
                if earlier := own.get(split, {}).get("columns"):
                    figures["columns"] = earlier + figures["columns"]
                own[split] = figures
            warnings += dataset.warnings
    exposed = exposure.exposures(_with_task(config), sites=[topology.owner_named(owner)] if owner else None)
    return found.get(None, {"owners": found}) | {
        "readable": [_readable(one, config) for one in exposed],
        "sums": exposure.words_in_sums(_with_task(config)),
        "safeguard": exposure.safeguard(config),
        "warnings": list(dict.fromkeys(warnings)),
    }


def _with_task(config: Config) -> Config:
    """So that what could be read is called text or images, although the job names only a pretrained model."""
    described = registry.described(config)
    return override(described, {"model.task": described.model.task or CAUSAL_LM})


def _readable(one: exposure.Exposure, config: Config) -> dict[str, Any]:
    known = {"owner": one.owner, "reader": one.reader, "what": one.what}
    return known | {"description": one.describe(), "trusted": one.is_trusted_in(config)}


def describe_readable(found: dict[str, Any]) -> str:
    lines = []
    for one in found["readable"]:
        verdict = "the job trusts it" if one["trusted"] else f"between sites, that needs --trust {one['reader']}"
        lines.append(f"  {one['description']}; {verdict}")
    if found["sums"]:
        lines.append(f"  {found['sums']}")
    return "\n".join(
        [
            "Who could read what:",
            *(lines or [f"  {found['safeguard']}"]),
        ]
    )


def _labels(figures: dict[str, Any]) -> list[str]:
    """The most common classes, with their counts."""
    counts = figures.get("labels")
    if not counts:
        return []
    listed = ", ".join(f"{name:.40} ({count:,})" for name, count in counts.items())
    return [f"  labels     {listed}{', ...' if figures['classes'] > len(counts) else ''}"]


def _masked(tally: dict[str, dict[str, Any]]) -> list[str]:
    lines = [
        f"  masked     {own['count']:,} of the kind {kind}: "
        + ", ".join(f"{value!r} as {stand_in!r}" for value, stand_in in own["examples"])
        for kind, own in sorted(tally.items())
        if kind != "left"
    ]
    if left := tally.get("left"):
        lines.append(
            f"  unmasked   {left['count']:,} that may be identifiers: {', '.join(map(repr, left['examples']))}"
        )
    return lines


def describe(found: dict[str, Any], section: str = "data") -> str:
    if "owners" in found:
        return "\n\n".join(describe(own, f"owners.{owner}") for owner, own in found["owners"].items())
    lines = []
    for key in ("train", "eval"):
        if figures := found.get(key):
            lines += [
                f"{section}.{key}",
                *("  " + line.format(**figures) for name, line in _LINES.items() if name in figures),
                *("    " + column for column in figures.get("columns", ())),
                *_labels(figures),
                *_masked(figures.get("masked", {})),
            ]
    shown = found.get("train") or found.get("eval") or {"examples": []}
    for number, example in enumerate(shown["examples"], 1):
        legend = f" (the loss counts what is between {OPEN} and {CLOSE})" if number == 1 and "counted" in shown else ""
        lines += ["", f"Example {number}{legend}:", textwrap.indent(example, "  ")]
    return "\n".join(lines)
