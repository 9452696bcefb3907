"""The overview of an owner that sends to a provider, alone or as one of many."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from splitfl.job.names import BACKBONE, PROVIDER
from splitfl.privacy.exposure import limit_of, site_name
from splitfl.reporting.overview.site_page import BAD, MIXED, SitePage
from splitfl.reporting.overview.words import kind_name, listed
from splitfl.reporting.site import Site
from splitfl.tasks.registry import task_of

# From this share on, data counts as readable.
_MUCH = 0.5
_MAX_KINDS = 3


class OwnerPage(SitePage):
    def __init__(self, site: Site, sent: Mapping[str, int], last_step: int) -> None:
        super().__init__(site, sent, last_step)
        self._data = [one.what for one in self._exposures if one.reader == PROVIDER][-1]
        self._share: Any = self._audit.get("recovered")
        self._has_untested_codecs = bool(self._audit) and site.has_untested_codecs(last_step)
        self._is_partly_tested = self._is_stale or self._has_untested_codecs or self._audit.get("unattacked_text")
        self._is_hidden = self._share is not None and self._share < _MUCH and not self._is_partly_tested
        self._was_gated = site.gate.covers_all_steps(last_step)

    def answers(self) -> dict[str, Iterable[str]]:
        return {
            "Who could read what": self._readers(),
            "What left the site, and to whom": self._what_left(),
            "What could be recovered": [*self._recovered(), *self._recovered_from_sums()],
            "Which defences were on": [*self._defences(), *self._gate()] or ["None."],
            "Whether the links were encrypted": self._encryption(),
            "What the other side keeps": self._kept(),
            "What this does not cover": self._not_covered(),
            "What to change": [*self._changes()] or ["We know of no setting that would help much more."],
        }

    def verdict(self) -> tuple[str, str]:
        text, tone = self._verdict_on_the_provider()
        if others := [one for one in self._exposures if one.reader != PROVIDER]:
            readers = listed(site_name(one.reader) for one in others)
            return f"{text} Also, {readers} could read this site's {others[0].what}.", BAD
        return text, tone

    def _verdict_on_the_provider(self) -> tuple[str, str]:
        data, share = self._data, self._share
        assume = f"Assume that the provider can read the {data}."
        if share is None:
            return f"This run has not been tested. {assume}", BAD
        if self._is_hidden:
            return self._verdict_on_a_part()
        if share < _MUCH and self._is_stale:
            steps = f"at step {self._tested_step:,}, and went on to step {self._last_step:,}"
            return f"This run was last tested {steps}. {assume}", BAD
        if share < _MUCH:
            return f"Our test does not cover all that was sent. {assume}", BAD
        return self._verdict_on_the_mask(f"The provider can read the {data}")

    def _verdict_on_a_part(self) -> tuple[str, str]:
        tested = f"In our test of step {self._audit['step']:,}"
        whole = "text" if self._data == "text" else f"detail of the {self._data}"
        text = f"{tested}, the provider recovered a part of the {whole}: {self._share:.0%}."
        recovered, planted = self._secrets("recovered"), self._secrets("planted")
        if not recovered:
            return text, MIXED
        text += f" It also recovered {recovered} of our {planted} test identifiers."
        return text, MIXED if recovered / planted < _MUCH else BAD

    def _verdict_on_the_mask(self, readable: str) -> tuple[str, str]:
        """Of data that can be read, so that each identifier which the mask lets through can be too."""
        if not self._privacy.mask:
            return f"{readable}{', with the identifiers in it' if self._data == 'text' else ''}.", BAD
        if "secrets" not in self._audit:
            return f"{readable}, and the mask has not been tested.", BAD
        if unmasked := [kind_name(kind) for kind in self._unmasked_kinds()]:
            if len(unmasked) > _MAX_KINDS + 1:
                unmasked[_MAX_KINDS:] = [f"{len(unmasked) - _MAX_KINDS} more kinds of identifier"]
            return f"{readable}, with the {listed(unmasked)} in it.", BAD
        missed, planted = self._secrets("read"), self._secrets("planted")
        if missed:
            text = f"{readable}, and the mask missed {missed} of our {planted} test identifiers."
            return text, MIXED if missed / planted < _MUCH else BAD
        return f"{readable}, but not the identifiers that were masked.", MIXED

    def _secrets(self, count: str) -> int:
        """How many were "planted", "read" by the model, or "recovered"."""
        return sum(own[count] for own in self._audit.get("secrets", {}).values())

    def _unmasked_kinds(self) -> list[str]:
        """Those that the mask does not look for, and of which a planted one got through."""
        return [kind for kind, own in self._audit.get("secrets", {}).items() if own["read"] and not own["masked"]]

    def _readers(self) -> Iterator[str]:
        """A limit takes the provider off the list only if it has held at every step."""
        limit = limit_of(self._config)
        if limit is None or not self._was_gated or self._is_partly_tested or self._share > limit:
            yield from self._could_read(self._exposures)
            return
        yield f"The provider could read a part of the {self._data}. This site's limit for that is {limit:.0%}."
        yield from self._could_read(one for one in self._exposures if one.reader != PROVIDER)

    def _what_left(self) -> Iterator[str]:
        yield f"The {self._data} and the labels were not sent as such."
        yield from self._bytes_sent()
        yield "The provider was also told the model's settings, and the size of each batch."
        yield from self._left_to_the_federation()
        yield from self._backups()

    def _recovered(self) -> Iterator[str]:
        audit = self._audit
        if self._share is None:
            yield audit.get("note") or "Nobody has measured it."
            return
        blind = f" Guessing blindly gets {audit['blind_guess']:.0%}." if audit["blind_guess"] else ""
        part = "word pieces" if self._data == "text" else f"detail of the {self._data}"
        yield f"Acting as a curious provider, we recovered {self._share:.0%} of the {part}.{blind}"
        if secrets := audit.get("secrets"):
            counts = [f"{own['recovered']} of {own['planted']} {kind_name(kind)}" for kind, own in secrets.items()]
            yield f"Of made-up identifiers that we planted, we recovered {listed(counts)}."
        if left := audit.get("own_text", {}).get("unmasked"):
            yield f"In this site's own text, the mask left {left:,} of the strings that look like identifiers."
        yield from self._when_tested()

    def _gate(self) -> Iterator[str]:
        tests = self._site.gate.tests
        if steps := sorted({test.step for test in tests if test.passed}):
            scope = "The run had to pass a test to go on" if self._was_gated else "Only a part of the run had a limit"
            yield f"{scope}. It passed at step {listed(f'{step:,}' for step in steps)}."
        if tests and not tests[-1].passed:
            outcome = "was stopped there" if tests[-1].step >= self._last_step else "went on without its limit"
            yield f"The test at step {tests[-1].step:,} failed, and the run {outcome}."

    def _kept(self) -> Iterator[str]:
        until = ", until the job is deleted" if self._config.provider else ""
        yield f"The provider keeps the settings and its part of the model{until}."
        if BACKBONE not in self._config.train.frozen:
            yield f"That part was trained on the {self._data}, and can remember some."
        if self._shares_ends:
            yield f"Each other owner keeps layers that were trained on this site's {self._data} too."
        yield "splitfl does not store what it receives, but cannot stop the provider from doing so."

    def _not_covered(self) -> Iterator[str]:
        yield "Better attacks than ours, and a provider who alters what it sends back."
        if self._share is not None:
            yield "The model at the steps that were not tested."
        if self._has_untested_codecs:
            yield "Steps that were sent with other compression or other defences than those that were tested."
        if self._audit.get("unattacked_text"):
            yield "The corrections that the site sends back in training, from which the text can also be worked out."
        if self._privacy.mask:
            yield "Identifiers that were not detected. Context, such as a job and a town, can also identify a person."
        if task_of(self._config).can_be_narrow:
            yield "The provider can tell which examples are in the same class."
        finished = "" if self._privacy.dp else ", and what the finished model reveals to those who use it"
        yield f"What is sent when the model is used{finished}."

    def _changes(self) -> Iterator[str]:
        if not self._audit or self._is_stale:
            yield "Test the last step: splitfl audit."
        yield from self._general_changes()
        if self._data == "text" and not self._privacy.mask:
            yield "Replace identifiers before they are sent: privacy.mask."
        elif unmasked := self._unmasked_kinds():
            yield f"Mask more kinds: add {listed(unmasked)} to privacy.mask.detect."
        if self._is_hidden:
            return
        if task_of(self._config).can_be_narrow and not self._privacy.narrow:
            yield "Send only what the task needs: privacy.narrow, with privacy.warmup_steps."
        else:
            yield f"If the {self._data} must stay secret, use an attested provider, or none: model.backbones: 0."
