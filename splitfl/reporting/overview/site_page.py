"""What the overviews of all sites have in common."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import date

from jinja2.filters import do_filesizeformat

from splitfl.core import urls
from splitfl.job.names import COORDINATOR, OWNER, PROVIDER
from splitfl.job.topology import topology_of
from splitfl.privacy.exposure import Exposure, site_name, words_in_sums
from splitfl.reporting import links
from splitfl.reporting.findings import verdict_on_sums
from splitfl.reporting.overview.words import kind_name, listed, sentence
from splitfl.reporting.site import Site
from splitfl.transport.security import is_loopback

_LINKS = {
    links.TLS: "The link to {0} was encrypted, and both sides proved who they are (mutual TLS).",
    links.ATTESTED: "The link to {0} was encrypted, under a key that its confidential machine had proved to hold.",
    links.PLAINTEXT: "The link to {0} was not encrypted. Anyone on that network could read what {0} read.",
    links.UNKNOWN: "Nothing says whether the link to {0} was encrypted when this run began.",
    links.LOOPBACK: "The link to {0} was not encrypted. It led to an address on the same machine.",
    links.MEMORY: "There was no link to {0}: its part ran in the same program, on one machine.",
}
_MAX_FILES = 5
BAD, MIXED = "bad", "mixed"


class SitePage(ABC):
    def __init__(self, site: Site, sent: Mapping[str, int], last_step: int) -> None:
        self._site, self._sent, self._last_step = site, sent, last_step
        self._config, self._privacy, self._topology = site.config, site.config.privacy, topology_of(site.config)
        self._audit = site.worst_test(last_step) or {}
        self._tested_step = site.last_tested_step(last_step)
        self._is_stale = self._tested_step is not None and self._tested_step < last_step
        self._exposures = [one for one in site.history.exposures if one.owner == site.name]
        self._shares_ends = len(self._topology.row_owners) > 1 and self._topology.ends_are_common
        self._sums = (site.audit or {}).get("sums")
        self._losses = "held-out losses" if self._privacy.dp else "losses"

    @abstractmethod
    def verdict(self) -> tuple[str, str]:
        """A few sentences, and their tone."""

    @abstractmethod
    def answers(self) -> dict[str, Iterable[str]]:
        """By heading: some sentences."""

    def facts(self) -> dict[str, str]:
        days, facts = sorted(self._site.history.days), dict[str, str]()
        if self._site.name != OWNER:
            facts["Site"] = site_name(self._site.name)
        facts |= {"Model": self._model(), "Data": self._files()}
        if self._config.by_columns:
            facts["Partners"] = listed(one for one in self._topology.owners if one != self._site.name)
        elif not self._topology.has_provider:
            facts["Provider"] = "none"
        elif self._site.protection.get(PROVIDER) == links.MEMORY:
            facts["Provider"] = "simulated on this machine"
        else:
            hosts = self._site.history.providers
            facts["Provider"] = listed("on this machine" if is_loopback(f"{one}:1") else one for one in hosts)
        facts["Last step"] = f"{self._last_step:,}"
        if days:
            facts["Trained"] = str(days[0]) if len(days) == 1 else f"{days[0]} to {days[-1]}"
        return facts | {"Date of this page": str(date.today())}

    def _model(self) -> str:
        model = self._config.model
        return model.pretrained or f"{model.family}, not pretrained"

    def _files(self) -> str:
        if self._site.name == COORDINATOR:
            return f"that of {listed(self._topology.owners)}, at their own sites"
        paths = self._config.as_read_by(None if self._site.name == OWNER else self._site.name).data.train
        if not paths:
            return "the demo's text"
        rest = [f"{len(paths) - _MAX_FILES} more"] if len(paths) > _MAX_FILES else []
        return listed([*map(urls.shown, paths[:_MAX_FILES]), *rest])

    def _could_read(self, exposures: Iterable[Exposure]) -> Iterator[str]:
        yield from dict.fromkeys(sentence(one.describe()) for one in exposures)
        if trusted := self._site.history.trusted:
            yield f"This site chose to trust {listed(map(site_name, trusted))} with what it sent."
        else:
            yield "This site has not named another as trusted."

    def _left_to_the_federation(self) -> Iterator[str]:
        if self._shares_ends:
            what = "updates" if self._config.federation.ends == "shared" else "weights"
            yield f"The other owners got sums of all owners' {what}, this site's among them."
        if self._topology.row_owners:
            yield f"The coordinator learnt this site's {self._losses}, and how much data it has."

    def _recovered_from_sums(self) -> Iterator[str]:
        if words := words_in_sums(self._config):
            yield sentence(words)
        if self._shares_ends and not self._sums:
            yield "Nobody has measured what another owner could recover from the sums."
        elif self._sums:
            yield verdict_on_sums(self._sums)

    def _backups(self) -> Iterator[str]:
        table = ", with the real identifiers behind the stand-ins" if self._privacy.mask else ""
        if mirrors := self._site.history.mirrors:
            yield f"Backups of the site's part of the model and of its secrets went to {listed(mirrors)}{table}."

    def _bytes_sent(self) -> Iterator[str]:
        totals, topology = Counter[str](), self._topology
        for link, count in self._sent.items():
            source, target = (topology.site_of(name) if name in topology.nodes else None for name in link.split(">"))
            if source == self._site.name and target and target != source:
                totals[target] += count
        for target, count in totals.items():
            what = "progress figures and masked sums" if target == COORDINATOR else "numbers computed from them"
            yield f"In training, {do_filesizeformat(count)} of {what} went to {site_name(target)}."

    def _when_tested(self) -> Iterator[str]:
        step = self._audit["step"]
        yield f"That test was of the model {f'after step {step:,}' if step else 'before training'}."
        if self._is_stale:
            yield f"The run went on to step {self._last_step:,}, and the test does not hold for those later steps."
        elif step != self._tested_step:
            yield f"The test after step {self._tested_step:,} found no more."

    def _defences(self) -> Iterator[str]:
        privacy = self._privacy
        if privacy.dp:
            yield f"Differential privacy limited what one record could change, to an epsilon of {privacy.dp.epsilon:g}."
        if mask := privacy.mask:
            kinds = [kind_name(kind) for kind in mask.detect]
            if mask.terms or mask.patterns:
                kinds.append(kind_name("term"))
            yield f"Stand-ins took the place of {listed(kinds) or 'nothing'}."
        if privacy.narrow:
            yield f"Each example was reduced to {privacy.narrow.width} numbers."
        if privacy.warmup_steps:
            yield f"The site first trained alone, for {privacy.warmup_steps:,} steps."
        for gaussian, what in (privacy.activations, "the data"), (privacy.gradients, "the labels"):
            if gaussian and gaussian.noise:
                yield f"Noise was added to what is computed from {what}."
        if privacy.embedding_dp:
            yield "Only the sign of each number was sent."
        if privacy.secret_init:
            yield "The site's part of the model started from a secret."

    def _encryption(self) -> list[str]:
        found = [_LINKS[kind].format(site_name(site)) for site, kind in sorted(self._site.protection.items())]
        return found or ["This run has no record of that."]

    def _general_changes(self) -> Iterator[str]:
        if links.PLAINTEXT in self._site.protection.values():
            yield "Encrypt the links: splitfl provision makes the certificates."
        remedies = [remedy for one in self._exposures if one.reader != PROVIDER for remedy in one.remedies]
        yield from map(sentence, dict.fromkeys(remedies))
