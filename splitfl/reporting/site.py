"""What the folders of one site tell of its part in a run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from splitfl.data.tabular.scorecard import Leakage
from splitfl.job import saved
from splitfl.job.load import build, load
from splitfl.job.names import COORDINATOR, PROVIDER, owner_of
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.reporting import findings, gate_record, history, links
from splitfl.reporting.gate_record import GateRecord
from splitfl.reporting.history import History
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.store import Store
from splitfl.transport.protection import Attested, attestations

Findings = dict[str, Any]


@dataclass(frozen=True)
class Site:
    name: str
    config: Config
    history: History
    # By other site: the weakest protection that a link to it had.
    protection: dict[str, str]
    # What its provider has proved of itself.
    attestations: list[Attested]
    gate: GateRecord
    # What `splitfl audit` last found.
    audit: Findings | None
    last_checkpoint: int
    # By a scorecard's partner whose folder is here: what it has measured.
    leakages: dict[str, Leakage]

    def tests(self, last_step: int) -> list[Findings]:
        """Of what has been sent. A test that failed only for a longer run, which then never came, is left out."""
        passed = {test.step for test in self.gate.tests if test.passed}
        tests = [test for test in self.gate.tests if test.passed or test.step < last_step or test.step not in passed]
        tests = [test for test in tests if test.defences in self.history.defences]
        found = [test.findings for test in tests] if self.gate.tests else [self.gate.findings]
        return [one for one in (self.audit, *found) if one]

    def worst_test(self, last_step: int) -> Findings | None:
        """What was sent at one step stays sent, whatever a later test finds."""
        return max(self.tests(last_step), key=_severity, default=None)

    def last_tested_step(self, last_step: int) -> int | None:
        return max((one["step"] for one in self.tests(last_step)), default=None)

    def has_untested_codecs(self, last_step: int) -> bool:
        """A test that does not name its defences was made when the run had but one set of them."""
        tested = {one.get("defences", self.history.defences[0]) for one in self.tests(last_step)}
        return not tested.issuperset(self.history.defences)


def find(run: Path, owner: str | None = None) -> Site | None:
    """That owner's site, or else the one whose folder `run` is. A folder of several owners is the coordinator's."""
    if owner_of(run.name) and (run / saved.FILE).exists():
        run, owner = run.parent, owner_of(run.name)
    jobs = [path for path in (run / saved.FILE, *sorted(run.glob(f"*/{saved.FILE}"))) if path.exists()]
    if not jobs:
        return None
    topology = topology_of(load(jobs[:1]))
    present = {name: run / name for name in topology.parties if run / name / saved.FILE in jobs}
    sites = {topology.site_of(name) for name in present} - {PROVIDER}
    if owner:
        name = topology.owner_named(owner)
    elif len(sites) == 1:
        (name,) = sites
    else:
        name = topology.scheduler_site
    # The head is the last, and has the mask and the gate's record.
    folders = [folder for party, folder in present.items() if topology.site_of(party) == name]
    if not folders and not (jobs[0].parent == run and name == topology.scheduler_site):
        return None
    config = build(migrations.saved_settings(folders[-1] if folders else run))
    places = [] if name == COORDINATOR else folders[-1:] if topology.remote_heads else [run]
    return Site(
        name=name,
        config=config,
        history=history.merged([*map(history.read, folders), History.of(config)]),
        protection=links.weakest(*map(links.read, folders)),
        attestations=attestations(run),
        gate=gate_record.read(folders[-1]) if folders else GateRecord(),
        audit=findings.read(places[0] / findings.FILE) if places else None,
        last_checkpoint=max((step for folder in folders for step in Store(folder).steps()), default=0),
        leakages=_leakages(present, topology.partners) if config.model.is_scorecard else {},
    )


def _leakages(folders: dict[str, Path], partners: list[str]) -> dict[str, Leakage]:
    found = {name: Leakage.kept_in(Store(folders[name]).data_state()) for name in partners if name in folders}
    return {str(owner_of(name)): leakage for name, leakage in found.items() if leakage}


def _severity(found: Findings) -> tuple[float, int]:
    return found.get("label_leak_auc") or found.get("recovered") or 0.0, found["step"]
