"""An audit's findings, as they are kept and as they are told."""

from typing import Any

FILE = "audit.json"
LOWER_BOUND = "This is a lower bound: a provider with better attacks, more text or more time can recover more."


def describe(findings: dict[str, Any]) -> str:
    lines = [f"Share of {findings['tokens']:,} tokens recovered, at step {findings['step']}:"]
    shares = findings["attacks"] | {"(the best blind guess)": findings["blind_guess"]}
    lines += [f"  {share:7.1%}  {name}" for name, share in shares.items()]
    for sample in findings["samples"]:
        lines += ["", *(f"  {kind:10} {text!r}" for kind, text in sample.items())]
    lines.append("")
    for defence, sums in findings["epsilons"].items():
        figures = ", ".join(
            f"{'unbounded' if eps is None else format(eps, ',.1f')} a {name}" for name, eps in sums.items()
        )
        lines.append(f"Epsilon of privacy.{defence}: {figures}")
    lines.append(f"The provider can read at least {findings['tokens_recovered']:.1%} of this text. {LOWER_BOUND}")
    return "\n".join(lines)
