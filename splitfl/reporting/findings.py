"""An audit's findings, as they are kept and as they are told."""

import json
from pathlib import Path
from typing import Any

from splitfl.core import outputs
from splitfl.core.errors import InputError
from splitfl.runs.checkpoints import migrations

FILE = "audit.json"
GIVEN_THE_LAYERS = (
    "The attacker was given the owner's trained layers, which a provider has to approximate. It attacked the first cut"
    " alone: splitfl has no attack on this model's gradients, and better attacks can recover more."
)
LOWER_BOUND = "This is a lower bound: a provider with better attacks, more text or more time can recover more."
LABELS_LOWER_BOUND = "This is a lower bound: a partner with better attacks or more known labels can learn more."
SUMS_LOWER_BOUND = "This is a lower bound, and every further sum shows more. Only privacy.dp bounds what the sums show."
COLUMNS_LOWER_BOUND = "These are lower bounds: better attacks can rebuild more."
_COLUMNS_SHOWN = 20
NO_PROVIDER = "This run has no provider, so no activations leave the site."


def read(path: Path) -> dict[str, Any] | None:
    try:
        return migrations.findings(dict(json.loads(path.read_bytes()))) if path.exists() else None
    except (ValueError, TypeError):
        raise InputError(f"{path} is damaged; delete it, and run the command that wrote it again") from None


def write(path: Path, findings: dict[str, Any]) -> None:
    outputs.write(path, KIND, json.dumps(findings, indent=2) + "\n")


def _is_audit(path: Path) -> bool:
    try:
        keys = (read(path) or {}).keys()
    except InputError:
        return False
    return "step" in keys and not keys.isdisjoint(("recovered", "label_leak_auc"))


KIND = outputs.Kind("a file that splitfl audit wrote", _is_audit, "move it")


def unmasked_secrets(findings: dict[str, Any]) -> float:
    """The share that the model reads: of the planted secrets, or of those and the owner's own if that is larger."""
    planted = sum(own["planted"] for own in findings["secrets"].values())
    share, own = findings["secrets_read"], findings.get("own_text", {"masked": 0, "unmasked": 0})
    return max(share, (share * planted + own["unmasked"]) / (planted + own["masked"] + own["unmasked"]))


def describe(findings: dict[str, Any]) -> str:
    if "label_leak_auc" in findings:
        return _describe_labels(findings)
    parts = [_describe_data(findings) if findings.get("provider", True) else findings["note"]]
    if "sums" in findings:
        parts.append(_describe_sums(findings["sums"], findings["step"]))
    return "\n\n".join(parts)


def verdict_on_sums(sums: dict[str, Any]) -> str:
    """What the terminal and the report say of an audit's `sums`."""
    if sums["recovered"] is None:
        if sums.get("dp"):
            return f"{sums['note']} privacy.dp bounds what they show of any one record."
        return f"{sums['note']} Without privacy.dp, assume that another owner can learn of this data from them."
    text = (
        f"From one sum of the others' {sums['what']}, an owner finds {sums['recovered']:.1%} of their distinct tokens,"
        f" where a blind guess finds {sums['blind_guess']['recall']:.1%}."
    )
    if sums["in_order"]:
        text += f" It reads {sums['in_order']:.1%} of their text in order."
    return f"{text} {sums['note']}"


def _describe_sums(sums: dict[str, Any], step: int) -> str:
    if sums["recovered"] is None:
        return verdict_on_sums(sums)
    lines = [
        f"The other owners' shares of a sum at step {step} hold {sums['tokens']:,} tokens, of which"
        f" {sums['distinct_tokens']:,} are distinct:",
        "  precision  recall at a precision of 90%",
    ]
    marks = sums["attacks"] | {"(a blind guess, by frequency)": sums["blind_guess"]}
    if classes := sums.get("classes"):
        marks |= {"their classes, from the head": classes, "(a blind guess of the classes)": classes["blind_guess"]}
    lines += [f"  {own['precision']:9.1%}  {own['recall']:6.1%}  {name}" for name, own in marks.items()]
    if (secrets := sums["secrets"])["planted"]:
        lines.append(
            f"Of {secrets['planted']} planted secrets, {secrets['tokens_named']} have all their tokens named"
            f" ({secrets['named_blindly']} by the blind guess), and {secrets['in_order']} are read in order."
        )
    if sums["rows_repeat"]:
        lines.append(
            "This owner has too few rows to play all the others, so the sum repeats some, and is easier to read."
        )
    return "\n".join([*lines, "", verdict_on_sums(sums)])


def _describe_labels(findings: dict[str, Any]) -> str:
    lines = []
    if findings["attacks"]:
        rows, step = findings["rows"], findings["step"]
        lines.append(f"AUC at which {rows:,} labels are read, up to step {step} (0.5 is a blind guess):")
    lines += [f"  {auc:.3f}  from {attack}" for attack, auc in findings["attacks"].items()]
    for partner, own in findings["partners"].items():
        for attack, auc in own.get("activations", {}).items():
            alone = f"its columns alone give {own['columns'][attack]:.3f}"
            lines.append(f"  {auc:.3f}  from {partner}'s activations, {attack}; {alone}")
        lines += _describe_columns(partner, own)
    if not findings["gradients_sent"]:
        return "\n".join([*lines, "A partner is sent no gradients, from which it could read the labels."])
    if findings["label_leak_auc"] is None:
        return "\n".join([*lines, "The gradients that a partner is sent can be audited at the labels' owner."])
    verdict = f"A partner can read the labels from the gradients at an AUC of {findings['label_leak_auc']:.3f}."
    return "\n".join([*lines, f"{verdict} privacy.labels: true ends that. {LABELS_LOWER_BOUND}"])


def _describe_columns(partner: str, own: dict[str, Any]) -> list[str]:
    lines = []
    if "by_column" in own:
        lines += [
            f"Share of the variance of {partner}'s columns that the labels' owner rebuilds:",
            "  known rows  none",
        ]
        worst = sorted(own["by_column"].items(), key=lambda pair: -max(pair[1]))
        lines += [f"  {known:10.0%}  {none:4.0%}  {name:.80}" for name, (known, none) in worst[:_COLUMNS_SHOWN]]
    if own.get("is_rehearsal"):
        lines.append("That is with made-up labels. With the real ones, the columns that predict them best show most.")
    if (share := own["columns_recovered"]) is not None:
        lines.append(f"Knowing {partner}'s columns for most rows, the labels' owner rebuilds {share:.1%} of the rest.")
    if "without_known_rows" in own:
        lines.append(f"Knowing them for no row, it rebuilds {own['without_known_rows']:.1%}. {COLUMNS_LOWER_BOUND}")
    return lines


def _describe_data(findings: dict[str, Any]) -> str:
    if findings["recovered"] is None:
        return f"{findings['note']} Assume that the provider can rebuild this data."
    is_text = findings["unit"] == "tokens"
    what = (
        f"{findings['tokens']:,} tokens"
        if is_text
        else f"the variance in the {findings['unit']} of {findings['rows']:,} rows"
    )
    lines = [f"Share of {what} recovered, at step {findings['step']}:"]
    shares = findings["attacks"] | {"(the best blind guess)": findings["blind_guess"]}
    lines += [f"  {share:7.1%}  {name}" for name, share in shares.items()]
    if "secrets" in findings:
        lines.append("Planted secrets recovered:")
    for kind, own in findings.get("secrets", {}).items():
        lines.append(f"  {own['recovered']:3} of {own['planted']:<3} {kind}{' (masked)' if own['masked'] else ''}")
    if own := findings.get("own_text"):
        lines.append(
            f"In your own text, {own['masked']:,} identifiers are masked, and {own['unmasked']:,} may be left."
        )
    for sample in findings["samples"]:
        lines += ["", *(f"  {kind:10} {text!r}" for kind, text in sample.items())]
    lines.append("")
    for defence, sums in findings["epsilons"].items():
        figures = ", ".join(
            f"{'unbounded' if eps is None else format(eps, ',.1f')} a {name}" for name, eps in sums.items()
        )
        lines.append(f"Epsilon of privacy.{defence}: {figures}")
    lines.append(
        f"The strongest attack recovers {findings['recovered']:.1%} of the {findings['unit']}. {findings['note']}"
    )
    return "\n".join(lines)
