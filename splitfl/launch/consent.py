"""Refuses to start processes that would send another site something readable, unless their job trusts that site."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from splitfl.core.errors import InputError
from splitfl.job.names import SCHEDULER
from splitfl.job.schema import Config
from splitfl.job.topology import Topology, topology_of
from splitfl.launch import gate
from splitfl.privacy.exposure import Exposure, Use, site_name, untrusted, without_limit, words_in_sums
from splitfl.runtime.party.gate import Gate
from splitfl.transport.protection import LOOPBACK, protection_of

_MAX_NAMED = 4

log = logging.getLogger(__name__)


def require(config: Config, names: Collection[str], use: Use = "training") -> None:
    """`names` are the processes that this command starts. Call it before any of them opens a link.

    It takes the job's limit as met, so an owner's ends need a gate too: an `AuditGate`, or a `CheckpointGate`.
    """
    if found := _refused(config, names, use):
        raise InputError(_refusal(found, config))


def require_measured(config: Config, names: Collection[str], exposure: Exposure) -> None:
    """For an exposure that no job shows, and that a party has measured on its own rows."""
    if exposure.is_trusted_in(config):
        return
    if _leaves(exposure, config, topology_of(config), names):
        advice = f"{exposure.owner} sends no score without privacy.trust; its own output says why"
        raise InputError(_refusal([exposure], config, "no score was sent"), public=advice)
    log.warning("Privacy: %s. Between sites, this job is refused without privacy.trust.", exposure.describe())


class CheckpointGate(Gate):
    """For processes that only read a checkpoint. A limit stands in for trust only if the gate has passed that one."""

    def __init__(self, config: Config, names: Collection[str], use: Use, folders: Mapping[str, Path] | Path) -> None:
        """`folders` are the parties', by name, or the run's folder that holds them."""
        self._config, self._names, self._use, self._folders = config, names, use, folders

    def begin(self, step: int) -> None:
        config, topology = self._config, topology_of(self._config)
        sites = {topology.site_of(name) for name in self._names}
        heads = [route.last for route in topology.routes if topology.site_of(route.last) in sites]
        require(config, self._names, self._use)
        found = _refused(without_limit(config), self._names, self._use)
        if found and not all(gate.has_passed(config, self._folder(head), step) for head in heads):
            untested = f"no audit in training has met privacy.max_recovered for the checkpoint of step {step:,}"
            remedy = "run the training command again with that limit, which tests the last checkpoint, and use that one"
            found = [one._replace(how=f"{one.how}, and {untested}", remedies=(remedy,)) for one in found]
            raise InputError(_refusal(found, config))

    def permit(self, exposure: Exposure) -> None:
        require_measured(self._config, self._names, exposure)

    def _folder(self, name: str) -> Path:
        return self._folders / name if isinstance(self._folders, Path) else self._folders[name]


def forewarn(config: Config, names: Collection[str]) -> None:
    """A job that is tried on one machine tells what it would need between sites. The demo has no data to lose."""
    topology = topology_of(config)
    found = untrusted(config, "training", {topology.site_of(name) for name in names})
    if found and (config.data.train or config.owners):
        log.warning("Privacy: %s. Between sites, this job is refused without privacy.trust.", _risks(found[:1]))
    # A coordinator may not know the task or the batch, and has no words to lose.
    has_data = any(party.reads for name, party in topology.parties.items() if name in names)
    if has_data and (words := words_in_sums(config)):
        log.warning("Privacy: %s.", words)


def _refused(config: Config, names: Collection[str], use: Use) -> list[Exposure]:
    topology = topology_of(config)
    sites = {topology.site_of(name) for name in names}
    return [one for one in untrusted(config, use, sites) if _leaves(one, config, topology, names)]


def _leaves(exposure: Exposure, config: Config, topology: Topology, names: Collection[str]) -> bool:
    """Whether it reaches a process that this command does not start, over a link that is more than plain loopback."""
    readers = set(topology.at_site(exposure.reader)).difference(names)
    senders = set(topology.at_site(exposure.owner)).intersection(names)
    if readers and exposure.reader in topology.row_owners:  # Owners have no link to each other. The scheduler relays.
        senders, readers = ({SCHEDULER}, readers) if SCHEDULER in names else (senders, {SCHEDULER})
    links = [(name, peer) for name in senders for peer in readers.intersection(topology.peers(name))]
    return any(protection_of(config, topology, name, peer) != LOOPBACK for name, peer in links)


def _risks(found: Sequence[Exposure]) -> str:
    risks = [one.describe() for one in found[:_MAX_NAMED]]
    if len(found) > _MAX_NAMED:
        risks.append(f"and there are {len(found) - _MAX_NAMED} more such cases")
    return "; ".join(risks)


def _refusal(found: Sequence[Exposure], config: Config, outcome: str = "nothing was sent") -> str:
    readers = list(dict.fromkeys(one.reader for one in found))
    flags = " ".join(f"--trust {reader}" for reader in readers)
    whom = site_name(readers[0]) if len(readers) == 1 else "those sites"
    ways = [f"if {whom} may read that, add {flags}, or privacy.trust: [{', '.join(readers)}] in the job"]
    ways += dict.fromkeys(remedy for one in found for remedy in one.remedies)
    listed = "\n  - or ".join(ways)
    return f"{outcome}, because {_risks(found)}.{_unknown_site(config)} To go on:\n  - {listed}"


def _unknown_site(config: Config) -> str:
    """Whoever mistyped a name believes that the trust is given."""
    unknown = [name for name in config.privacy.trust if name not in topology_of(config).sites]
    return f" The job trusts {unknown[0]:.80}, which is none of its sites." if unknown else ""
