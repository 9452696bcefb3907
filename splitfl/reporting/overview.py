"""The report's first screen: what left a site and what could be made of it, for a reader who is not an engineer."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from jinja2.filters import do_filesizeformat

from splitfl.config.names import BACKBONE, COORDINATOR, PROVIDER
from splitfl.config.schema import Config
from splitfl.privacy import narrow
from splitfl.reporting import findings, links
from splitfl.topology.graph import topology_of

_KINDS = {
    "email": "e-mail addresses",
    "phone": "phone numbers",
    "card": "card numbers",
    "iban": "bank account numbers",
    "name": "people's names",
    "term": "listed terms",
}
_LINKS = {
    links.TLS: "The link to {} was encrypted, and both sides proved who they are (mutual TLS).",
    links.PLAINTEXT: "The link to {} was not encrypted. Anyone on that network could read what {} read.",
    links.UNKNOWN: "Nothing says whether the link to {} was encrypted when this run began.",
    links.LOOPBACK: "The link to {} was not encrypted. It led to an address on the same machine.",
    links.MEMORY: "There was no link to {}: its part ran in the same program, on one machine.",
}
# From here on, data counts as readable.
_MUCH = 0.5


class Overview(NamedTuple):
    verdict: str
    # "bad" or "mixed". No run is free of risk.
    tone: str
    # By heading: some sentences.
    answers: dict[str, list[str]]


def of(
    config: Config,
    head: str,
    sent: Mapping[str, int],
    protection: Mapping[str, str],
    audit: dict[str, Any] | None,
    was_gated: bool,
) -> Overview:
    """For the site of that head. `sent` has the bytes of training, by "sender>receiver"."""
    page = _Writer(config, head, audit)
    answers = {
        "What left the site, and to whom": page.what_left(sent),
        "What could be recovered": page.recovered(),
        "Which defences were on": page.defences(was_gated),
        "Whether the links were encrypted": page.encryption(protection),
        "What the other side keeps": page.kept(),
        "What this does not cover": page.not_covered(),
        "What to change": page.changes(protection),
    }
    return Overview(*page.verdict(), {heading: list(sentences) for heading, sentences in answers.items()})


class _Writer:
    def __init__(self, config: Config, head: str, audit: dict[str, Any] | None) -> None:
        self._config, self._privacy, self._audit, self._topology = (
            config,
            config.privacy,
            audit or {},
            topology_of(config),
        )
        self._site, model = self._topology.site_of(head), config.model
        is_image = model.task in ("image-classification", "detection")
        self._data = "images" if is_image else "records" if model.is_own or model.is_tabular else "text"
        self._share = self._audit.get("recovered")
        self._other = "a partner" if config.by_columns else "the provider"

    def verdict(self) -> tuple[str, str]:
        audit, data, share = self._audit, self._data, self._share
        if "label_leak_auc" in audit:
            if audit["label_leak_auc"] > 0.7:
                return "A partner can tell which outcome each shared customer had.", "bad"
            return (
                "In our test, partners learnt little of the outcomes. They do learn who is a shared customer.",
                "mixed",
            )
        if share is None:
            return f"This run has not been tested. Assume that {self._other} can read the {data}.", "bad"
        if share < _MUCH and audit.get("unattacked_text"):
            return f"Our test does not cover all that was sent. Assume that the provider can read the {data}.", "bad"
        if share < _MUCH:
            return f"In our test, the provider recovered a part of the {data}: {share:.0%}.", "mixed"
        if self._privacy.mask and "secrets" in audit and (leaked := findings.worst_secrets(audit)) < _MUCH:
            if leaked:
                return (
                    f"The provider can read the {data}, and the mask missed {leaked:.0%} of our test identifiers.",
                    "mixed",
                )
            return f"The provider can read the {data}, but not the identifiers that were masked.", "mixed"
        return f"The provider can read the {data}{', with the identifiers in it' * (data == 'text')}.", "bad"

    def what_left(self, sent: Mapping[str, int]) -> Iterator[str]:
        totals: dict[str, int] = {}
        for link, count in sent.items():
            source, target = (self._topology.site_of(n) if n in self._topology.nodes else None for n in link.split(">"))
            if source == self._site and target not in (source, None):
                totals[str(target)] = totals.get(str(target), 0) + count
        yield f"The {self._data} and the labels were not sent as such."
        if mirror := self._config.mirror:
            table = ", with the real identifiers behind the stand-ins" * bool(self._privacy.mask)
            place = urlsplit(mirror)
            store = f"{place.scheme}://{place.netloc.rpartition('@')[2]}{place.path}" if place.scheme else mirror
            yield f"Backups of the site's part of the model and of its secrets went to {store}{table}."
        for site, count in totals.items():
            what = "of progress figures and masked sums" if site == COORDINATOR else "of numbers computed from them"
            yield f"In training, {do_filesizeformat(count)} {what} went to {_named(site)}."
        if self._config.by_columns:
            yield "Each partner learnt which customers it shares with this site, and how many this site has."
        else:
            yield "The provider was also told the model's settings, and the size of each batch."

    def recovered(self) -> Iterator[str]:
        audit = self._audit
        if "label_leak_auc" in audit:
            yield (
                f"Shown one customer with an outcome and one without, a partner picks the right one"
                f" {audit['label_leak_auc']:.0%} of the time. A coin would get 50%."
            )
            for partner, own in audit["partners"].items():
                if (share := own.get("columns_recovered")) is not None:
                    yield f"From some known customers, this site can learn to read {share:.0%} of {partner}'s columns."
        elif self._share is None:
            yield audit.get("note") or "Nobody has measured it."
        else:
            blind = f" Guessing blindly gets {audit['blind_guess']:.0%}." * bool(audit["blind_guess"])
            part = "word pieces" if self._data == "text" else f"detail of the {self._data}"
            yield f"Acting as a curious provider, we recovered {self._share:.0%} of the {part}.{blind}"
            when = f"after step {audit['step']:,}" if audit["step"] else "before training"
            yield f"The test was of the model {when}."
            counts = [
                f"{own['recovered']} of {own['planted']} {_KINDS[kind]}"
                for kind, own in audit.get("secrets", {}).items()
            ]
            yield from [f"Of made-up identifiers that we planted, we recovered {_listed(counts)}."] * bool(counts)

    def defences(self, was_gated: bool) -> Iterator[str]:
        privacy, found = self._privacy, []
        if mask := privacy.mask:
            kinds = [*map(_KINDS.__getitem__, mask.detect), *["listed terms"] * bool(mask.terms or mask.patterns)]
            found.append(f"Stand-ins took the place of {_listed(kinds) or 'nothing'}.")
        if privacy.narrow:
            found.append(f"Each example was reduced to {privacy.narrow.width} numbers.")
        if privacy.warmup_steps:
            found.append(f"The site first trained alone, for {privacy.warmup_steps:,} steps.")
        noisy = [(privacy.activations, "the data"), (privacy.gradients, "the labels")]
        found += [f"Noise was added to what is computed from {what}." for one, what in noisy if one and one.noise]
        found += ["Only the sign of each number was sent."] * bool(privacy.embedding_dp)
        found += ["The site's part of the model started from a secret."] * privacy.secret_init
        found += ["Partners were sent nothing that depends on the outcomes."] * privacy.labels
        found += ["An audit had to pass before anything was sent."] * was_gated
        yield from found or ["None."]

    def encryption(self, protection: Mapping[str, str]) -> Iterator[str]:
        yield from [_LINKS[kind].format(*[_named(site)] * 2) for site, kind in sorted(protection.items())] or [
            "This run has no record of that."
        ]

    def kept(self) -> Iterator[str]:
        if self._config.by_columns:
            yield "Each partner keeps its own part of the model, and the list of shared customers."
        else:
            until = ", until the job is deleted" * bool(self._config.provider)
            is_trained = BACKBONE not in self._config.train.frozen
            yield f"The provider keeps the settings and its part of the model{until}." + (
                f" That part was trained on the {self._data}, and can remember some." * is_trained
            )
        yield f"splitfl does not store what it receives, but cannot stop {self._other} from doing so."

    def not_covered(self) -> Iterator[str]:
        yield f"Better attacks than ours, and {self._other} who alters what it sends back."
        if self._audit.get("unattacked_text"):
            yield "The corrections that the site sends back in training, from which the text can also be worked out."
        if self._privacy.mask:
            yield "Identifiers that were not detected. Context, such as a job and a town, can also identify a person."
        if narrow.applies(self._config) and not self._config.by_columns:
            yield "The provider can tell which examples are in the same class."
        yield "What the finished model reveals to those who use it."

    def changes(self, protection: Mapping[str, str]) -> Iterator[str]:
        privacy, found = self._privacy, []
        found += ["Run the test: splitfl audit."] * (not self._audit)
        if links.PLAINTEXT in protection.values():
            found.append("Encrypt the links: splitfl provision makes the certificates.")
        if self._config.by_columns:
            found += ["Hide the outcomes from partners: privacy.labels."] * (not privacy.labels)
        elif self._data == "text" and not privacy.mask:
            found.append("Replace identifiers before they are sent: privacy.mask.")
        elif privacy.mask and "name" not in privacy.mask.detect:
            found.append("Mask people's names too: add name to privacy.mask.detect.")
        if (self._share is None or self._share >= _MUCH) and not self._config.by_columns:
            is_open = narrow.applies(self._config) and not privacy.narrow
            found.append(
                "Send only what the task needs: privacy.narrow, with privacy.warmup_steps."
                if is_open
                else f"If the {self._data} must stay secret, use a provider whom you trust, or train at the site."
            )
        yield from found or ["We know of no setting that would help much more."]


def _named(site: str) -> str:
    return f"the {site}" if site in (PROVIDER, COORDINATOR) else site


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
