"""`splitfl launch --provider`: gives the provider's service the job, before the owner's processes start."""

import logging
import secrets
import threading
from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from splitfl.core import files
from splitfl.core.errors import InputError
from splitfl.job import saved
from splitfl.job.fingerprint import job_fingerprint
from splitfl.job.load import override, read_file
from splitfl.job.names import PROVIDER, SCHEDULER
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.launch import model_digests
from splitfl.runs.checkpoints.store import writing
from splitfl.runtime.scheduler.commits import CommitLog
from splitfl.transport import job_key
from splitfl.transport.provider_client import ProviderClient, only_kit

# In a run's folder: the job's name at the provider, so that the same command continues it.
FILE = "provider-job"

log = logging.getLogger(__name__)


def submit(config: Config, run: Path, names: Collection[str], stop: threading.Event) -> Config:
    """Returns, once the job has started there, the config that reaches it. `names` are this site's processes.

    The site that has the scheduler submits the job. Any other joins it.
    """
    assert config.provider
    service, topology = config.provider, topology_of(config)
    if topology.by_columns:
        raise InputError("by columns, the labels' owner runs the backbone itself; leave out --provider")
    files.make_folder(run)
    run_id = _run_id(config, run) if SCHEDULER in names else ""
    name = service.job or _remembered(run)
    if not (name or SCHEDULER in names):
        raise InputError("add --job with the name that the coordinator's splitfl launch has printed")
    attestation = config.privacy.attestation
    has_new_key = bool(attestation) and not (run / job_key.FILE).exists()
    if has_new_key:
        _create_key(run, service.job, bool(run_id), SCHEDULER in names)
    if attestation:
        if SCHEDULER in names and not run_id:  # An earlier attempt, without this key, may have left its name.
            name = service.job
        name = _attested_name(run, name)
        root = attestation.root and str(Path(attestation.root).expanduser().absolute())
        config = override(config, {"privacy.attestation.root": root})
    if not name:
        name = f"job-{secrets.token_hex(4)}"
        _remember(run, name)
    config = override(with_kit(config), {"provider.job": name})
    try:
        client = ProviderClient.of(config, run, stop)
        if SCHEDULER in names:
            _hand_over(client, config, run, run_id)
    except InputError:
        if has_new_key:  # It opens nothing, and would keep a job without attestation out of this folder.
            (run / job_key.FILE).unlink()
        raise
    _remember(run, name)
    return override(config, {"provider.exports": client.await_start().exports})


def with_kit(config: Config) -> Config:
    """With the kit that is shown to the provider's service, if the job has a service."""
    service = config.provider
    if not service:
        return config
    kit = str(Path(service.kit).expanduser().absolute()) if service.kit else only_kit(service.address)
    return override(config, {"provider.kit": kit})


def _hand_over(client: ProviderClient, config: Config, run: Path, run_id: str) -> None:
    topology, is_attested = topology_of(config), bool(config.privacy.attestation)
    digests = model_digests.of_run(config, run, bool(run_id)) if is_attested else None
    job = client.submit(job_fingerprint(config), config, topology.at_site(PROVIDER), run_id, digests)
    lines = [f"The provider has taken the job {job.name}."]
    if job.reason:
        lines.append(f"Note that {job.reason}.")
    if is_attested and not run_id:
        lines.append(f"Only {run / job_key.FILE} opens it: back that file up, and keep it from the provider.")
    if topology.owners:
        lines.append(f"The other owners add --job {job.name}.")
        if is_attested:
            lines.append(f"Each needs a copy of {run / job_key.FILE} in its own run's folder.")
    log.info("%s", " ".join(lines))


def _create_key(run: Path, given_name: str | None, has_begun: bool, submits: bool) -> None:
    """Only the site that submits a new job may."""
    path = run / job_key.FILE
    if not submits:
        raise InputError(f"copy the {job_key.FILE} from the coordinator's run to {path}")
    if has_begun:
        raise InputError(
            f"this run has begun, and has no {path}; restore that from a backup or, if the run began without an"
            " attested provider, choose another --out"
        )
    if given_name:
        raise InputError("an attested job is named for its key; leave out --job")
    job_key.create(run)


def _attested_name(run: Path, given: str | None) -> str:
    """It follows from the key. Another site's job has that tenant's name in front."""
    path = run / job_key.FILE
    name = job_key.job_name(job_key.read(run))
    if given and given.rpartition("/")[2] != name:
        raise InputError(f"{path} is the key of the job {name}, not of {given}; check --job, or restore that file")
    return given or name


def _run_id(config: Config, run: Path) -> str:
    """Empty for a run that has not begun. An empty folder gets its run from the mirror first."""
    with closing(CommitLog(run, config)) as commits:
        return commits.manifest.run_id if commits.manifest.job else ""


def _remembered(run: Path) -> str | None:
    """The job that the run last trained with or, if it has not begun, the one that it was given."""
    settings = read_file(run / saved.FILE) if (run / saved.FILE).exists() else {}
    if name := settings.get("provider.job"):
        return str(name)
    return (run / FILE).read_text(encoding="utf-8").strip() if (run / FILE).exists() else None


def _remember(run: Path, name: str) -> None:
    with writing(run / FILE):
        files.replace_text(run / FILE, name + "\n")
