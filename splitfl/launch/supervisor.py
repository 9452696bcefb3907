"""`splitfl launch`: starts a job's processes, or one site's, on this machine, and starts again any that dies."""

import sys
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path

from splitfl.core.control import Control
from splitfl.core.errors import InputError, PeerError, RunError, SplitflError
from splitfl.job.load import Settings, override, settings_of
from splitfl.job.names import PROVIDER, SCHEDULER
from splitfl.job.schema import Config
from splitfl.job.topology import Topology, topology_of
from splitfl.launch import submission, training, watching
from splitfl.launch.child import MAX_RESTARTS, SPLITFL, Child, Restarts, sharing_cores
from splitfl.launch.control_socket import ChildConfig, Event, Kind
from splitfl.launch.ports import private_addresses
from splitfl.transport.slow_link import LinkSpec, slow_link

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 1.0


def launch(
    config: Config,
    run: Path,
    control: Control,
    max_restarts: int = MAX_RESTARTS,
    link: LinkSpec | None = None,
    trace: bool = False,
    sites: Collection[str] = (),
    watcher: watching.Watcher | None = None,
) -> bool:
    """Returns whether the run reached its last step. The scheduler does not wait for the `watcher`."""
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
        if config.provider:
            config = submission.submit(config, run, names, control.stop)
        if control.stop.is_set():
            return False
        ports = private_addresses(config, names, stack)
        relays = _relays(override(config, ports), topology, link, stack) if link else {}

        def start(name: str) -> Child:
            own = _without_others_seeds(config, name, topology)
            wired = override(own, ports | relays.get(topology.site_of(name), {}))
            child = Child(_command(name, topology, run, trace), sharing_cores(), Kind.CONFIGURED)
            paths = tuple(map(str, sys.path))
            child.configure(
                ChildConfig(
                    config=own,
                    wired_config=wired,
                    neighbours=names,
                    is_watched=bool(watcher),
                    import_paths=paths,
                    emulates_link=bool(link),
                )
            )
            return child

        children: dict[str, Child] = {}
        for name in names:
            children[name] = start(name)
            stack.callback(lambda name: children[name].kill(), name)

        def attend() -> None:
            if watcher and SCHEDULER in children:
                watching.pass_on(children[SCHEDULER], watcher)

        stack.callback(attend)
        _supervise(children, start, attend, control, Restarts(max_restarts), config.timeouts.liveness)
        return any(child.reports(Event.COMPLETED) for child in children.values())


def names_at(config: Config, sites: Collection[str]) -> tuple[str, ...]:
    """The processes of those sites, or of all, but for any that the provider's service starts."""
    topology = topology_of(config)
    wanted = {name for site in sites for name in topology.at_site(site.lower())} or set(topology.nodes)
    hosted = topology.at_site(PROVIDER) if config.provider and not topology.by_columns else ()
    return tuple(name for name in topology.nodes if name in wanted and name not in hosted)


def _command(name: str, topology: Topology, run: Path, trace: bool) -> list[str]:
    if name != SCHEDULER:
        return [*SPLITFL, "party", "--role", topology.role_of(name), "--name", name, f"--out={run}"]
    command = [*SPLITFL, "scheduler", f"--out={run}"]
    if trace:
        command.append("--trace")
    return command


def _supervise(
    children: dict[str, Child],
    start: Callable[[str], Child],
    attend: Callable[[], None],
    control: Control,
    restarts: Restarts,
    liveness: float,
) -> None:
    # The scheduler stops all and ends last. At a site without it, any party can ask for a stop and hears of the end.
    leaders = [SCHEDULER] if SCHEDULER in children else list(children)
    while not any(children[name].has_finished() for name in leaders):
        fates = {name: child.fate(liveness) for name, child in children.items()}
        _raise_reported(children, leaders)
        attend()
        if control.stop.is_set():
            for name in leaders:
                children[name].stop()
            if all(fates[name] or children[name].status() == 0 for name in leaders):
                break
        else:
            for name in [name for name in children if fates[name]]:
                if not restarts.allow(f"The {name} {fates[name]}"):
                    raise RunError(
                        f"the {name} {fates[name]}, and --max-restarts ({restarts.limit}) is used up;"
                        " the same command continues from the last checkpoint"
                    )
                children[name].kill()
                children[name] = start(name)
        time.sleep(_POLL_SECONDS)
    deadline = time.monotonic() + _EXIT_SECONDS
    for child in children.values():
        child.wait(deadline - time.monotonic())


def _raise_reported(children: dict[str, Child], leaders: Collection[str]) -> None:
    """An error that a child reports would only come again after a restart."""

    def reported() -> list[SplitflError]:
        return list(filter(None, (child.error() for child in children.values())))

    if reported():
        # The scheduler restores the terminal as it ends, and a party tells the other sites.
        for name in leaders:
            children[name].wait(0.5)
        raise min(reported(), key=lambda error: isinstance(error, PeerError))


def _without_others_seeds(config: Config, name: str, topology: Topology) -> Config:
    own = {f"parties.{name}.seed", f"parties.{topology.role_of(name)}.seed"}
    return override(config, {key: None for key in settings_of(config) if key.endswith(".seed") and key not in own})


def _relays(config: Config, topology: Topology, link: LinkSpec, stack: ExitStack) -> dict[str, Settings]:
    """For each site, the addresses at which it reaches the other sites through one slow link of its own."""
    found = {}
    for site in topology.sites:
        dialled = dict.fromkeys(peer for name in topology.at_site(site) for peer in topology.dialled_by(name))
        remote = [peer for peer in dialled if topology.site_of(peer) != site]
        if remote:
            addresses = stack.enter_context(slow_link(link, *map(config.bound_address, remote)))
            found[site] = {f"parties.{peer}.address": one for peer, one in zip(remote, addresses, strict=True)}
    return found
