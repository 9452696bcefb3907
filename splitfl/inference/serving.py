"""Generating and predicting through live parties, each of which keeps its weights where they are."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from splitfl.core.control import Control
from splitfl.core.errors import InputError, RunError
from splitfl.inference import prediction
from splitfl.inference.prediction import Predictions
from splitfl.inference.session import read_only_party, read_only_quorum
from splitfl.job import saved
from splitfl.job.load import Settings, load_over, override
from splitfl.job.names import OWNER, PROVIDER, SCHEDULER, owner_of
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.launch import consent, ranks
from splitfl.launch.ports import reserve_port
from splitfl.launch.threads import Main, Threads
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.manifest import Commit
from splitfl.runs.checkpoints.store import Store
from splitfl.runs.stored import check_mask, open_manifest, reading, records_folder
from splitfl.runtime.scheduler.quorum import Quorum
from splitfl.transport.grpc_network import GrpcNetwork
from splitfl.transport.mailbox import Interrupted, Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb

FOR_EVER = 1e12
# How often a checkpoint may be released by a run that is still training, between its choice and its loading.
_ATTEMPTS = 50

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
    # Without a name, any party of the role has the job, which then says whether a name is needed.
    folder = (
        run / name.lower()
        if name and (run / name.lower()).is_dir()
        else min(run.glob(f"*{role}*/"), default=run / role)
    )
    party = topology_of(job := _config(folder, files, pairs)).find(role, name)
    config = override(reading(job, folder := run / party.name), {"timeouts.wait": FOR_EVER})
    check_mask(_config(folder, (), ()), config)
    # It asks again for each checkpoint that it is told to load.
    gate = consent.CheckpointGate(config, [party.name], "serving", run)
    gate.begin(max(Store(folder).steps(), default=0))
    ranks.spread(config, party.name, rank_count, control)
    config = override(config, ranks.launchers_engine(config, party.name))

    def main(mailbox: Mailbox, cleanup: ExitStack) -> object:
        loop = read_only_party(config, folder, None, mailbox, control, world, gate=gate)
        with suppress(RunError):  # The folder may be read-only.
            cleanup.enter_context(saved.advertising(config, folder / saved.SERVING_FILE))
        mailbox.expected_absent, mailbox.idle_activity = {SCHEDULER}, "serving"
        log.info("The %s is serving %s. Ctrl-C stops it.", party.name, folder)
        return loop.run()

    with ranks.leading(config, party.name, control) as world:
        Threads(config, control, GrpcNetwork(config, serves=True)).run({party.name: main})


def generate(
    run: Path,
    which: str,
    files: Sequence[Path],
    pairs: Sequence[str],
    request: pb.Generate,
    show: Callable[[str], None],
    owner: str | None = None,
) -> None:
    """Takes the scheduler's place, and leaves without a word, so that the parties go on serving."""
    step = open_manifest(run, owner).choose(which).step
    if (folder := records_folder(run, owner)) != run:
        if owner and owner.lower() != owner_of(folder.name):
            raise InputError(f"{run} has no folder of {owner:.80}; each owner generates at its own site")
        _generate_at_an_owner(run, folder, which, _config(folder, files, pairs), request, show)
        return
    topology = topology_of(config := _config(run, files, pairs))
    if topology.row_owners[1:] and not owner:
        raise InputError(f"add --owner {' or '.join(topology.row_owners):.400}: the one whose parties are to answer")
    only = owner and topology.owner_named(owner)
    consent.CheckpointGate(config, [SCHEDULER], "inference", run).begin(step)
    with GrpcNetwork(config)(SCHEDULER, topology) as endpoint:
        quorum = read_only_quorum(Mailbox(endpoint, config, topology), config, only)
        try:
            for piece in quorum.generate(_restore(quorum, run, which).step, request):
                show(piece)
        except Interrupted as why:
            raise RunError(str(why)) from None


def _generate_at_an_owner(
    run: Path, head: Path, which: str, job: Config, request: pb.Generate, show: Callable[[str], None]
) -> None:
    """One of many owners runs its own ends and a scheduler of its own, so that the coordinator sees no text."""
    if job.provider:
        raise InputError("this run's backbone is at the provider's service, which needs no --live; leave that out")
    config, owner = reading(job, head), str(owner_of(head.name))
    check_mask(_config(head, (), ()), config)
    ends = topology_of(config).at_site(owner)
    gate = consent.CheckpointGate(config, ends, "inference", run)
    gate.begin(open_manifest(head).choose(which).step)

    def take_part(mailbox: Mailbox, _: ExitStack) -> object:
        return read_only_party(config, run / mailbox.name, None, mailbox, Control(), gate=gate).run()

    def schedule(mailbox: Mailbox, _: ExitStack) -> None:
        quorum = read_only_quorum(mailbox, config, owner)
        try:
            step = _restore(quorum, head, which).step
            for piece in quorum.generate(step, request):
                show(piece)
        except Interrupted as why:
            raise RunError(str(why)) from None
        quorum.dismiss(ends, step)

    with ExitStack() as stack:
        local = [SCHEDULER, *ends]
        wiring: Settings = {f"parties.{name}.{key}": None for name in local for key in ("listen", "health", "metrics")}
        wiring |= {f"parties.{name}.address": reserve_port(stack) for name in local}
        # The scheduler shows the head's certificate, which a serving backbone takes for a scheduler's.
        wiring[f"parties.{SCHEDULER}.tls"] = config.party(head.name).model_dump()["tls"]
        wiring[f"parties.{SCHEDULER}.certificate_name"] = config.node(head.name).tls and config.certificate_name(
            head.name
        )
        mains: dict[str, Main] = {SCHEDULER: schedule, **dict.fromkeys(ends, take_part)}
        Threads(config, Control(), GrpcNetwork(override(config, wiring))).run(mains)


def predict(
    run: Path, which: str, given: Sequence[str], files: Sequence[Path], pairs: Sequence[str], path: Path | None
) -> int | None:
    """Runs the parties of the site whose data is `given`. If it has the head, returns the rows written to `path`."""
    folders = [folder.parent for folder in sorted(run.glob(f"*/{saved.FILE}"))]
    if prediction.continues_texts(job := _config(min(folders, default=run), files, pairs)):
        raise InputError("a language model predicts without --live; across sites, use splitfl generate --live")
    settings, named = prediction.data_settings(job, given)
    if named[1:]:
        raise InputError("with --live, each owner gives its own files alone, at its own site")
    own = [folder for folder in folders if not named or owner_of(folder.name) == named[0]]
    # The head's folder has the tokenizer and the mask. A partner's site has no head.
    heads = [run / route.last for route in topology_of(job).routes if run / route.last in own]
    folder = min(heads or own, default=run)
    topology = topology_of(config := override(reading(_config(folder, files, pairs), folder), settings))
    check_mask(_config(folder, (), ()), config)
    names = [name for name in topology.at_site("".join(named) or OWNER) if name != SCHEDULER]
    predictions, mains = Predictions(), dict[str, Main]()
    if (has_head := any(topology.parties[name].reads == "labels" for name in names)) != bool(path):
        raise InputError("add --to FILE.csv" if has_head else "only the labels' owner gets the scores; leave out --to")

    def take_part(mailbox: Mailbox, _: ExitStack) -> object:
        return read_only_party(config, run / mailbox.name, run, mailbox, Control(), None, predictions, gate).run()

    def schedule(mailbox: Mailbox, _: ExitStack) -> None:
        quorum = read_only_quorum(mailbox, config, "".join(named))
        try:
            quorum.evaluate(step := _restore(quorum, run, which).step, config.train.evaluation_size)
        except Interrupted as why:
            raise RunError(str(why)) from None
        # A provider's backbone goes on serving.
        quorum.dismiss([name for name in quorum.topology.present if topology.site_of(name) != PROVIDER], step)

    mains |= dict.fromkeys(names, take_part) | ({SCHEDULER: schedule} if has_head else {})
    gate = consent.CheckpointGate(config, mains, "inference", run)
    # A partner's site has no manifest, and no limit.
    gate.begin(open_manifest(run).choose(which).step if has_head else 0)
    Threads(config, Control(), GrpcNetwork(config)).run(mains)
    return predictions.write(path) if path else None


def _restore(quorum: Quorum, run: Path, which: str) -> Commit:
    for _ in range(_ATTEMPTS):
        stored = open_manifest(run)
        try:
            quorum.restore(stored.run_id, commit := stored.choose(which), quorum.gather())
            return commit
        except (InputError, Interrupted):
            if open_manifest(run) == stored:
                raise
    raise RunError("the run keeps releasing its checkpoint before it is loaded; raise train.keep_checkpoints")


def _config(folder: Path, files: Sequence[Path], pairs: Sequence[str]) -> Config:
    if not (folder / saved.FILE).exists():
        raise InputError(f"{folder} has no {saved.FILE}; give the folder that this process trained in")
    config = load_over(migrations.saved_settings(folder), files, pairs)
    # A text takes one owner.
    return override(config, {"federation.min_owners": 1}) if topology_of(config).row_owners else config
