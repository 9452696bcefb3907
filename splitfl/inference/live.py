"""Live parties keep their weights where they are: `splitfl serve --role`, and the sessions of `--live`."""

import functools
import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from splitfl.core.control import Control
from splitfl.core.errors import InputError, RunError
from splitfl.inference import prediction
from splitfl.inference.session import FOR_EVER, Checkpoint, Session, read_only_party
from splitfl.job import saved
from splitfl.job.load import load_over, override, read_layers
from splitfl.job.names import OWNER, SCHEDULER, owner_of
from splitfl.job.resolved import Mode, resolve
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.launch import ranks
from splitfl.launch.consent import CheckpointGate
from splitfl.launch.threads import Threads
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.store import Store
from splitfl.runs.stored import check_mask, open_manifest, reading, records_folder
from splitfl.transport.grpc_network import GrpcNetwork
from splitfl.transport.mailbox import Mailbox

log = logging.getLogger(__name__)


def serve_party(
    role: str,
    name: str | None,
    run: Path,
    files: Sequence[Path],
    pairs: Sequence[str],
    control: Control,
    rank_count: int | None = None,
) -> None:
    """Until it is stopped. It waits for ever for whoever wants a text next."""
    if name and (run / name.lower()).is_dir():
        folder = run / name.lower()
    else:  # Any party of the role has the job, which then says whether a name is needed.
        folder = min(run.glob(f"*{role}*/"), default=run / role)
    job = _saved_job(folder, files, pairs)
    party = topology_of(job).find(role, name).name
    folder = run / party
    config = override(_reading(job, folder), {"timeouts.wait": FOR_EVER})
    # It asks again for each checkpoint that it is told to load.
    gate = CheckpointGate(config, [party], "serving", run)
    gate.begin(max(Store(folder).steps(), default=0))
    ranks.spread(config, party, rank_count, control)
    config = override(config, ranks.launchers_engine(config, party))

    def main(mailbox: Mailbox, cleanup: ExitStack) -> object:
        loop = read_only_party(resolve(config, party, Mode.SERVE), run, folder, mailbox, control, gate, world)
        with suppress(RunError):  # The folder may be read-only.
            cleanup.enter_context(saved.advertising(config, folder / saved.SERVING_FILE))
        mailbox.expected_absent = {SCHEDULER}
        mailbox.idle_activity = "serving"
        log.info("The %s is serving %s. Ctrl-C stops it.", party, folder)
        return loop.run()

    with ranks.leading(config, party, control) as world:
        Threads(config, control, GrpcNetwork(config, serves=True, run=run)).run({party: main})


def to_generate(run: Path, which: str, files: Sequence[Path], pairs: Sequence[str], owner: str | None) -> Session:
    """At the scheduler's site, it asks parties that all serve.

    One of many owners runs its own ends and a scheduler of its own, so that the coordinator sees no text.
    """
    open_manifest(run, owner)
    folder = records_folder(run, owner)
    job = _saved_job(folder, files, pairs)
    if folder != run:
        site = str(owner_of(folder.name))
        if owner and owner.lower() != site:
            raise InputError(f"{run} has no folder of {owner:.80}; each owner generates at its own site")
        return _at_site(_reading(job, folder), site, run, which)
    topology = topology_of(job)
    if owner:
        owner = topology.owner_named(owner)
    elif len(topology.row_owners) > 1:
        raise InputError(f"add --owner {' or '.join(topology.row_owners):.400}: the one whose parties are to answer")
    return Session(job, run, {}, functools.partial(_choose, run, which, owner), owner)


def to_predict(run: Path, which: str, data: Sequence[str], files: Sequence[Path], pairs: Sequence[str]) -> Session:
    """It runs the parties of the site whose `[OWNER=]FILE` are in `data`."""
    folders = [path.parent for path in sorted(run.glob(f"*/{saved.FILE}"))]
    job = _saved_job(min(folders, default=run), files, pairs)
    settings, named = prediction.data_settings(job, data)
    if len(named) > 1:
        raise InputError("each owner gives its own files alone, at its own site")
    site = named[0] if named else OWNER
    topology = topology_of(job)
    own = [run / name for name in topology.at_site(site) if run / name in folders]
    # The head's folder has the tokenizer and the mask. A partner's site has no head.
    heads = [run / route.last for route in topology.routes if run / route.last in own]
    folder = min(heads or own, default=run)
    return _at_site(override(_reading(_saved_job(folder, files, pairs), folder), settings), site, run, which)


def _at_site(config: Config, site: str, run: Path, which: str) -> Session:
    if config.provider:
        raise InputError("this run's backbone is at the provider's service, which needs no --live; leave that out")
    topology = topology_of(config)
    folders = {name: run / name for name in topology.at_site(site) if name != SCHEDULER}
    if not any(route.last in folders for route in topology.routes):
        return Session(config, run, folders, None)
    owner = site if site in topology.row_owners else None
    return Session(config, run, folders, functools.partial(_choose, run, which, owner), owner)


def _choose(run: Path, which: str, owner: str | None) -> Checkpoint:
    """Anew each time, since the run may still be training."""
    manifest = open_manifest(run, owner)
    return Checkpoint(manifest.run_id, manifest.choose(which))


def _reading(job: Config, folder: Path) -> Config:
    check_mask(_saved_job(folder, (), ()), job)
    return reading(job, folder)


def _saved_job(folder: Path, files: Sequence[Path], pairs: Sequence[str]) -> Config:
    if not (folder / saved.FILE).exists():
        raise InputError(f"{folder} has no {saved.FILE}; give the folder that this process trained in")
    config = load_over(migrations.saved_settings(folder), files, pairs)
    # A provider's service sets it for a session, whose job has only the owners who take part.
    is_set = any("federation.min_owners" in layer for layer in read_layers(None, pairs))
    if is_set or not topology_of(config).row_owners:
        return config
    return override(config, {"federation.min_owners": 1})  # A text takes one owner.
