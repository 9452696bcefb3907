"""`splitfl launch`: starts a job's processes, or one site's, on this machine, and starts again any that dies."""

import logging
import signal
import subprocess
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from pathlib import Path

from splitfl.core.control import Control
from splitfl.core.errors import InputError, PeerError, RunError, SplitflError
from splitfl.job.load import Settings, override, settings_of
from splitfl.job.names import PROVIDER, SCHEDULER
from splitfl.job.schema import Config
from splitfl.job.topology import Topology, topology_of
from splitfl.launch import submission, training
from splitfl.launch.child import Brief, Child
from splitfl.launch.ports import private_addresses
from splitfl.transport.slow_link import LinkSpec, slow_link

MAX_RESTARTS = 10
_POLL_SECONDS = 0.05
_EXIT_SECONDS = 1.0

log = logging.getLogger(__name__)


def launch(
    config: Config,
    run: Path,
    control: Control,
    max_restarts: int = MAX_RESTARTS,
    link: LinkSpec | None = None,
    trace: bool = False,
    sites: Collection[str] = (),
) -> bool:
    """Returns whether the run reached its last step."""
    topology = topology_of(config)
    names = names_at(config, sites)
    if link and sites:
        raise InputError("--link stands for the network between the sites, so it cannot go with --site")
    if link and config.provider:
        raise InputError("--link stands for the network to a provider on this machine, so it cannot go with --provider")
    if not names:
        raise InputError("the provider's service starts the backbones itself; leave out --site provider")
    if not training.prepare(config, run, names, control, show=True):
        return False
    with control.deferring_interrupt(), ExitStack() as stack:
        config = submission.submit(config, run, names, control.stop) if config.provider else config
        if control.stop.is_set():
            return False
        ports = private_addresses(config, names, stack)
        relays = _relays(override(config, ports), topology, link, stack) if link else {}

        def start(name: str) -> Child:
            own = _without_others_seeds(config, name, topology)
            wired = override(own, ports | relays.get(topology.site_of(name), {}))
            return Child(name, Brief(config=own, wired_config=wired, neighbours=names), run, trace)

        children: dict[str, Child] = {}
        for name in names:
            children[name] = start(name)
            stack.callback(lambda name: children[name].end(), name)
        _supervise(children, start, control, max_restarts, config.timeouts.liveness)
        return any(child.completed for child in children.values())


def names_at(config: Config, sites: Collection[str]) -> tuple[str, ...]:
    """The processes of those sites, or of all, but for any that the provider's service starts."""
    topology = topology_of(config)
    wanted = {name for site in sites for name in topology.at_site(site.lower())} or set(topology.nodes)
    hosted = topology.at_site(PROVIDER) if config.provider and not topology.by_columns else ()
    return tuple(name for name in topology.nodes if name in wanted and name not in hosted)


def _supervise(
    children: dict[str, Child], start: Callable[[str], Child], control: Control, max_restarts: int, liveness: float
) -> None:
    # The scheduler stops all and ends last. At a site without it, any party can ask for a stop and hears of the end.
    leaders = [SCHEDULER] if SCHEDULER in children else list(children)
    stopping, restarts = False, 0
    while not any(children[name].finished for name in leaders):
        if control.stop.is_set() and not stopping:
            stopping = True
            for name in leaders:
                children[name].process.send_signal(signal.SIGTERM)
        fates = {name: fate for name, child in children.items() if (fate := child.fate(liveness))}
        _raise_reported(children, leaders)
        if stopping and all(name in fates or children[name].process.poll() == 0 for name in leaders):
            break
        for name, fate in () if stopping else fates.items():
            if (restarts := restarts + 1) > max_restarts:
                raise RunError(
                    f"the {name} {fate}, and --max-restarts ({max_restarts}) is used up;"
                    " the same command continues from the last checkpoint"
                )
            log.warning("The %s %s. Starting it again (restart %d of %d).", name, fate, restarts, max_restarts)
            children[name].end()
            children[name] = start(name)
        time.sleep(_POLL_SECONDS)
    with suppress(subprocess.TimeoutExpired):
        for child in children.values():
            child.process.wait(_EXIT_SECONDS)


def _raise_reported(children: dict[str, Child], leaders: Collection[str]) -> None:
    """An error that a child reports would only come again after a restart."""

    def reported() -> list[SplitflError]:
        return [error for child in children.values() if (error := child.error)]

    if reported():
        # The scheduler restores the terminal as it ends, and a party tells the other sites.
        with suppress(subprocess.TimeoutExpired):
            for name in leaders:
                children[name].process.wait(0.5)
        raise min(reported(), key=lambda error: isinstance(error, PeerError))


def _without_others_seeds(config: Config, name: str, topology: Topology) -> Config:
    own = {f"parties.{name}.seed", f"parties.{topology.role_of(name)}.seed"}
    return override(config, {key: None for key in settings_of(config) if key.endswith(".seed") and key not in own})


def _relays(config: Config, topology: Topology, link: LinkSpec, stack: ExitStack) -> dict[str, Settings]:
    """For each site, the addresses at which it reaches the other sites through one slow link of its own."""
    found = {}
    for site in topology.sites:
        dialled = dict.fromkeys(peer for name in topology.at_site(site) for peer in topology.dialled_by(name))
        if remote := [peer for peer in dialled if topology.site_of(peer) != site]:
            addresses = stack.enter_context(slow_link(link, *map(config.bound_address, remote)))
            found[site] = {f"parties.{peer}.address": one for peer, one in zip(remote, addresses, strict=True)}
    return found
