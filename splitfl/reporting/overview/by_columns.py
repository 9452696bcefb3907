"""The overview of the labels' owner or of a partner. Each tells of both directions."""

from collections.abc import Iterable, Iterator, Mapping

from splitfl.privacy.columns import MAX_REBUILT
from splitfl.privacy.exposure import through_scores
from splitfl.reporting.overview.site_page import BAD, MIXED, SitePage
from splitfl.reporting.overview.words import listed, sentence
from splitfl.reporting.site import Site

# Above this AUC, labels count as readable.
_HIGH_AUC = 0.7


class ByColumnsPage(SitePage):
    def __init__(self, site: Site, sent: Mapping[str, int], last_step: int) -> None:
        super().__init__(site, sent, last_step)
        self._holder = self._topology.scheduler_site
        self._has_labels = site.name == self._holder
        self._all = [one for one in site.history.exposures if site.name in (one.owner, one.reader)]
        self._is_scorecard = self._config.model.is_scorecard
        self._measured = {name: own for name, own in site.leakages.items() if site.name in (self._holder, name)}
        for partner, leakage in self._measured.items():
            if leakage.share > MAX_REBUILT:
                self._all.append(through_scores(self._topology, partner, leakage.share))

    def answers(self) -> dict[str, Iterable[str]]:
        return {
            "Who could read what": self._could_read(self._all),
            "What left the site, and to whom": self._what_left(),
            "What could be recovered": self._recovered(),
            "Which defences were on": [*self._defences(), *self._label_defence()] or ["None."],
            "Whether the links were encrypted": self._encryption(),
            "What the other side keeps": [
                "Each side keeps its own part of the model, and the list of shared customers.",
                "splitfl does not store what it receives, but cannot stop the other side from doing so.",
            ],
            "What this does not cover": [
                "Better attacks than ours, and a side that alters what it sends.",
                "What the finished model reveals to those who use it.",
            ],
            "What to change": [*self._changes()] or ["We know of no setting that would help much more."],
        }

    def verdict(self) -> tuple[str, str]:
        auc, found = None if self._is_stale else self._audit.get("label_leak_auc"), []
        if owners := self._owners_of("columns"):
            whose = listed(f"{self._called(owner)}'s" for owner in owners)
            found.append(sentence(f"{self._called(self._holder)} can work out {whose} columns"))
        reader = "A partner" if self._has_labels else "This site"
        if self._owners_of("labels") and (auc is None or auc > _HIGH_AUC):
            found.append(f"{reader} can tell which outcome each shared customer had.")
        if found:
            return " ".join(found), BAD
        return "Each side learnt who is a shared customer.", MIXED

    def _owners_of(self, what: str) -> list[str]:
        return list(dict.fromkeys(one.owner for one in self._all if one.what == what))

    def _called(self, site: str) -> str:
        return "this site" if site == self._site.name else site

    def _what_left(self) -> Iterator[str]:
        yield f"The records{' and the outcomes' if self._has_labels else ''} were not sent as such."
        if self._is_scorecard and self._has_labels:
            yield "Numbers computed from the outcomes went to the partners, encrypted under a key that stayed here."
        elif self._is_scorecard:
            yield f"A few scores for each shared customer went to {self._holder}."
        elif not self._has_labels:
            yield f"Numbers computed from each shared customer's record went to {self._holder}."
        yield from self._bytes_sent()
        yield "The other side learnt which customers it shares with this site, and how many this site has."
        yield from self._backups()

    def _recovered(self) -> Iterator[str]:
        reader = self._called(self._holder)
        for partner, leakage in self._measured.items():
            yield (
                f"In a rehearsal before anything was sent, {reader} rebuilt {leakage.share:.0%} of"
                f" {self._called(partner)}'s hidden columns from its {leakage.rounds} rounds and some known customers."
            )
        if "label_leak_auc" not in self._audit:
            if not self._measured:
                yield "Nobody has measured it here."
            return
        for partner, own in self._audit["partners"].items():
            share, whose = own.get("columns_recovered"), self._called(partner)
            if share is not None and self._site.name in (self._holder, partner):
                yield f"From some known customers, {reader} can learn to read {share:.0%} of {whose}'s columns."
            if "without_known_rows" in own and self._site.name in (self._holder, partner):
                yield f"Knowing no customer, {reader} can read {own['without_known_rows']:.0%} of them."
        if self._audit["label_leak_auc"] is not None:
            yield (
                "Shown one customer with an outcome and one without, a partner picks the right one from what it was"
                f" sent {self._audit['label_leak_auc']:.0%} of the time. A coin would get 50%."
            )
        yield from self._when_tested()

    def _label_defence(self) -> Iterator[str]:
        if self._is_scorecard:
            yield "Partners were sent only ciphertext that depends on the outcomes, and have no key for it."
        elif self._privacy.labels:
            yield "Partners were sent no gradients, from which they could read the outcomes."

    def _changes(self) -> Iterator[str]:
        if not self._audit or self._is_stale:
            yield "Test the last step: splitfl audit, at each site."
        yield from self._general_changes()
        for owner in self._owners_of("columns"):
            yield f"Leave out any of {self._called(owner)}'s columns that {self._called(self._holder)} may not know."
