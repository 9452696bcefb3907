"""What `splitfl status` says: from a running process, or else from a run's manifest."""

from contextlib import suppress
from pathlib import Path

from splitfl.core import files
from splitfl.core.errors import InputError, RunError
from splitfl.job import saved
from splitfl.job.load import load
from splitfl.job.names import BACKBONE, EMBEDDING, HEAD, SCHEDULER, role_of
from splitfl.job.schema import Config
from splitfl.runs.checkpoints import lineage, manifest
from splitfl.runs.checkpoints.store import Store
from splitfl.runs.stored import partners_folder, records_folder
from splitfl.transport.grpc_network import GrpcNetwork
from splitfl.transport.security import host_and_port
from splitfl.transport.wire import splitfl_pb2 as pb

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}
# Those that know the most come first. A head listens on no port.
_ASKED = (SCHEDULER, BACKBONE, EMBEDDING, HEAD)
_ACTIVITIES = {saved.LIVE_FILE: "running", saved.SERVING_FILE: "serving"}


def of_deployment(config: Config) -> pb.Status:
    """Asks the scheduler. A provider cannot reach that, so with its site file alone, asks its backbone."""
    names = [*config.parties.named, *_ASKED]
    with_kits = [name for name in names if config.node(name).tls]
    backbones = [name for name in (*with_kits, *names) if role_of(name) == BACKBONE and config.node(name).address]

    def ask(peer: str) -> pb.Status:
        return GrpcNetwork(config).status(with_kits[0] if with_kits else peer, peer, config.address(peer))

    if backbones and not config.node(SCHEDULER).address:
        return ask(backbones[0])
    try:
        return ask(SCHEDULER)
    except RunError:
        with suppress(RunError):  # Parties that serve have no scheduler between two texts.
            if (status := ask([*backbones, BACKBONE][0])).activity == _ACTIVITIES[saved.SERVING_FILE]:
                return status
        raise


def of_folder(run: Path) -> pb.Status:
    """Asks a process that works in `run` on this machine. Its `role` is empty if none can be asked."""
    stored, activity = manifest.read(records_folder(run)), "not running"
    for path in _advertisements(run):
        name, alive = path.parent.name, files.is_pinned(path)
        activity = _ACTIVITIES[path.name] if alive and activity == "not running" else activity
        # A process that was killed leaves its file behind, and its port may be another run's by now.
        with suppress(RunError, InputError):
            if (config := load([path])).parties.model_fields_set and role_of(name) != HEAD:
                address = config.bound_address(name)
                host, port = host_and_port(address)
                address = f"{_LOOPBACK[host]}:{port}" if host in _LOOPBACK else address
                status = GrpcNetwork(config).status(name, name, address)
                if not (stored and status.run_id) or status.run_id == stored.run_id:
                    return _with_checkpoint(status, stored)
    folder = partners_folder(run)
    if folder:
        steps = [step for step in Store(folder).steps() if step == lineage.read(folder).committed]
        return pb.Status(activity=activity, step=max(steps, default=0), checkpoint=max(steps, default=None))
    if stored is None and activity == "not running":
        raise InputError(f"no process is running in {run}, and it has no {manifest.FILE}")
    return _with_checkpoint(pb.Status(activity=activity), stored)


def facts(status: pb.Status) -> dict[str, object]:
    expected = list(status.expected)
    joined = [name for name in expected if name == status.role or name in status.linked]
    return {
        "activity": status.activity,
        "joined": joined,
        "missing": [name for name in expected if name not in joined],
        "step": status.step,
        "total_steps": status.total_steps if status.HasField("total_steps") else None,
        "checkpoint": status.checkpoint if status.HasField("checkpoint") else None,
    }


def describe(status: pb.Status) -> str:
    known = facts(status)
    lines = {status.role or "run": status.activity}
    for key in ("joined", "missing"):
        names = known[key] if status.role else None
        if isinstance(names, list) and names:
            lines[key] = ", ".join(names)
    lines["step"] = str(status.step) + (f" of {status.total_steps}" if known["total_steps"] is not None else "")
    lines["checkpoint"] = "none yet" if known["checkpoint"] is None else f"step {status.checkpoint}"
    return "\n".join(f"{key:11.80} {value:.4000}" for key, value in lines.items())


def _advertisements(run: Path) -> list[Path]:
    found = [path for file in _ACTIVITIES for path in sorted(run.glob(f"*/{file}"))]
    return [path for role in _ASKED for path in found if role_of(path.parent.name) == role]


def _with_checkpoint(status: pb.Status, stored: manifest.Manifest | None) -> pb.Status:
    """Fills in from the manifest what the process does not know."""
    if stored and not status.role:
        status.run_id = stored.run_id
        status.expected.extend(stored.topology.nodes)
    if stored and stored.checkpoints and not status.HasField("checkpoint"):
        status.checkpoint = stored.checkpoints[-1].step
        status.step = status.step or status.checkpoint
    return status
