"""Runs the benchmarks, and with --write puts their tables and plots into docs/."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    dp,
    drafts,
    flower,
    identifiers,
    kills,
    lora,
    narrow,
    objectives,
    owners,
    precision,
    preparation,
    privacy,
    reading,
    risk,
    scaling,
    secretflow,
    service,
    speed,
    sums,
    tables,
    tuning,
)

DOCS = Path(__file__).parents[1] / "docs"
# Each takes the folder for its plots, and gives its table.
BENCHMARKS: dict[str, Callable[[Path | None], str]] = {
    "speed": speed.measure,
    "lora": lora.against_peft,
    "chats": lora.against_trl,
    "dpo": functools.partial(objectives.measure, "dpo"),
    "grpo": functools.partial(objectives.measure, "grpo"),
    "lora-memory": lora.memory,
    "precision": precision.measure,
    "drafts": drafts.measure,
    "wire": lora.wire,
    "growth": scaling.growth,
    "large": scaling.large,
    "preparation": preparation.measure,
    "reading": reading.measure,
    "tuning": tuning.measure,
    "owners-gain": owners.gain,
    "flower": flower.measure,
    "owners-growth": owners.growth,
    "owners-links": owners.slow_links,
    "network": risk.network,
    "scorecard": risk.scorecard,
    "scorecard-growth": risk.scorecard_growth,
    "secretflow": secretflow.measure,
    "by-rows": risk.by_rows,
    "online": risk.online,
    "tables-quality": tables.quality,
    "tables-leakage": tables.leakage,
    "tables-speed": tables.speed,
    "plans": service.plans,
    "sharing": service.sharing,
    "batching": service.batching,
    "privacy": privacy.measure,
    "identifiers": identifiers.measure,
    "masking": privacy.masking,
    "narrow": narrow.measure,
    "sums": sums.measure,
    "dp": dp.measure,
    "kills": kills.measure,
}


def publish(name: str, table: str) -> None:
    for page in DOCS.glob("*.md"):
        before, marker, rest = page.read_text().partition(f"<!-- {name} -->\n")
        if marker:
            page.write_text(f"{before}{marker}{table}\n{rest[rest.index('<!-- end -->') :]}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(BENCHMARKS), default=list(BENCHMARKS))
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    for name in options.only:
        table = BENCHMARKS[name](DOCS if options.write else None)
        print(table, end="\n\n", flush=True)
        if options.write:
            publish(name, table)


if __name__ == "__main__":
    main()
