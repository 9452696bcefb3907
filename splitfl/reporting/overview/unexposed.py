"""The overview of an owner whose data no provider could read: it had none, or only an attested one."""

from collections.abc import Iterable, Iterator

from splitfl.job.names import PROVIDER
from splitfl.privacy.attestation.report import NAMES
from splitfl.privacy.exposure import kind_of_data, site_name, words_in_sums
from splitfl.reporting import links
from splitfl.reporting.overview.site_page import BAD, MIXED, SitePage
from splitfl.reporting.overview.words import listed


class UnexposedPage(SitePage):
    @property
    def _data(self) -> str:
        return kind_of_data(self._config)

    def verdict(self) -> tuple[str, str]:
        text, tone = self._verdict_on_the_provider()
        if self._exposures:
            readers = listed(site_name(one.reader) for one in self._exposures)
            return f"{text} But {readers} could read this site's {self._exposures[0].what}.", BAD
        if words_in_sums(self._config):
            return f"{text} But with these settings, another owner could list many of this site's words.", BAD
        if self._shares_ends:
            text += " The other owners got only sums over all owners."
        return text, tone

    def answers(self) -> dict[str, Iterable[str]]:
        return {
            "Who could read what": self._readers(),
            "What left the site, and to whom": self._what_left(),
            "What could be recovered": self._recovered(),
            "Which defences were on": [*self._attested(), *self._defences()] or ["None."],
            "Whether the links were encrypted": self._encryption() if self._sent_anything else ["There was no link."],
            "What the other side keeps": [*self._kept()] or ["Nothing."],
            "What this does not cover": self._not_covered(),
            "What to change": [*self._changes()] or ["We know of no setting that would help much more."],
        }

    @property
    def _sent_anything(self) -> bool:
        return len(self._topology.sites) > 1

    @property
    def _is_simulated(self) -> bool:
        return self._site.protection.get(PROVIDER) == links.MEMORY

    @property
    def _has_real_provider(self) -> bool:
        return self._topology.has_provider and not self._is_simulated

    @property
    def _is_unproved(self) -> bool:
        """Whether there was a provider for which neither AMD nor Intel is known to have vouched."""
        proofs = self._site.attestations
        return self._has_real_provider and not (proofs and all(one.vendor_root for one in proofs))

    def _verdict_on_the_provider(self) -> tuple[str, str]:
        if not self._topology.has_provider:
            return f"There was no provider, and the whole model ran at the site that holds the {self._data}.", MIXED
        if self._is_simulated:
            return "The provider was simulated on this machine, so no provider has proved anything yet.", MIXED
        if not self._site.attestations:
            return f"This folder has no record of the provider's proof. Assume that it can read the {self._data}.", BAD
        if self._is_unproved:
            return "The provider's proof rests on a root that this job named, and not on AMD's or Intel's.", BAD
        return f"The provider proved that it ran the listed software, which keeps the {self._data} from it.", MIXED

    def _readers(self) -> Iterator[str]:
        if self._is_unproved:
            yield f"Unless its proof was genuine, the provider could read the {self._data}."
        if self._exposures:
            yield from self._could_read(self._exposures)
        elif not self._is_unproved:
            yield f"No other site was sent the {self._data}, or activations that it could read."
            if self._shares_ends and not self._privacy.dp:
                yield "The sums that other owners got still show them some of what is in it."

    def _what_left(self) -> Iterator[str]:
        if not self._sent_anything:
            yield "Nothing was sent to another site."
        yield from self._bytes_sent()
        if self._has_real_provider:
            yield "The provider's staff could see when the job ran, and how much it sent and stored."
        yield from self._left_to_the_federation()
        yield from self._backups()

    def _recovered(self) -> Iterator[str]:
        yield from self._recovered_from_sums()
        if not self._shares_ends:
            yield "No other owner was sent anything from which to recover it."

    def _attested(self) -> Iterator[str]:
        for one in self._site.attestations:
            root = "" if one.vendor_root else ", under a root that this job named"
            gpus = f" Its GPUs ({listed(one.gpus)}) were in their confidential mode." if one.gpus else ""
            yield f"The provider proved the measurement {one.measurement} on {NAMES[one.technology]}{root}.{gpus}"

    def _kept(self) -> Iterator[str]:
        if self._has_real_provider:
            yield "The provider keeps its part of the model, encrypted under this job's key, until the job is deleted."
        if self._shares_ends:
            yield f"Each other owner keeps layers that were trained on this site's {self._data} too."

    def _not_covered(self) -> Iterator[str]:
        if self._topology.has_provider:
            yield "A flaw in the processor or the listed software, and someone who tampers with the machine's memory."
            yield "Whether the listed measurement is that of honest software. Whoever listed it had to check that."
        if self._topology.has_provider and self._topology.row_owners:
            yield "A coordinator who connects to the provider under this site's name."
        if self._shares_ends:
            yield "Owners who pool what they know, or who break the protocol, and better attacks than ours."
        if self._privacy.dp:
            yield "The held-out figures and the number of records, which have no noise."
        else:
            yield "What the finished model reveals to those who use it."

    def _changes(self) -> Iterator[str]:
        if not all(one.vendor_root for one in self._site.attestations):
            yield "Trust only AMD's and Intel's roots: remove privacy.attestation.root."
        if self._shares_ends and not self._sums:
            yield "Test what another owner could recover from the sums: splitfl audit."
        yield from self._general_changes()
        if not self._privacy.dp:
            yield "Keep the model from repeating any one record: privacy.dp, in a new run."
