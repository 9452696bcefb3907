"""The report's first screen: what left a site and what could be made of it, for a reader who is not an engineer."""

from collections.abc import Mapping
from typing import NamedTuple

from splitfl.job.names import COORDINATOR, PROVIDER
from splitfl.reporting.overview.by_columns import ByColumnsPage
from splitfl.reporting.overview.coordinator import CoordinatorPage
from splitfl.reporting.overview.owner import OwnerPage
from splitfl.reporting.overview.site_page import SitePage
from splitfl.reporting.overview.unexposed import UnexposedPage
from splitfl.reporting.site import Site


class Overview(NamedTuple):
    # What the page is about, by label.
    facts: dict[str, str]
    verdict: str
    # BAD or MIXED. No run is free of risk.
    tone: str
    # By heading: some sentences.
    answers: dict[str, list[str]]


def of(site: Site, sent: Mapping[str, int], last_step: int) -> Overview:
    """`sent` has the bytes of training, by "sender>receiver"."""
    page: SitePage
    if site.name == COORDINATOR:
        page = CoordinatorPage(site, sent, last_step)
    elif site.config.by_columns:
        page = ByColumnsPage(site, sent, last_step)
    elif any(one.reader == PROVIDER for one in site.history.exposures):
        page = OwnerPage(site, sent, last_step)
    else:
        page = UnexposedPage(site, sent, last_step)
    answers = {heading: list(sentences) for heading, sentences in page.answers().items()}
    return Overview(page.facts(), *page.verdict(), answers)
