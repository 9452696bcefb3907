"""The overview of the site that coordinates many owners."""

from collections.abc import Iterable, Iterator

from splitfl.reporting.overview.site_page import MIXED, SitePage
from splitfl.reporting.overview.words import sentence


class CoordinatorPage(SitePage):
    def verdict(self) -> tuple[str, str]:
        return "The coordinator has no data of its own. This page does not clear what any owner sent.", MIXED

    def answers(self) -> dict[str, Iterable[str]]:
        return {
            "Who could read what": self._all_exposures(),
            "What the coordinator was sent": self._received(),
            "What this does not cover": [
                "Each owner has its own defences, its own audit, and its own list of whom it trusts.",
                "To see an owner's page, run splitfl report --owner NAME at its site.",
            ],
        }

    def _all_exposures(self) -> Iterator[str]:
        yield from dict.fromkeys(sentence(one.describe()) for one in self._site.history.exposures)
        yield "An owner's own page says what a test recovered."

    def _received(self) -> Iterator[str]:
        yield f"Each owner's {self._losses}, and how much data it has."
        if self._topology.ends_are_common:
            yield "The owners' updates, masked so that it could add them up but not read them."
