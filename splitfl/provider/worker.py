"""One start of a job's backbones: to train, or to serve one session of its owner's."""

import secrets
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import yaml

from splitfl.job.load import Settings, settings_of
from splitfl.job.names import BACKBONE
from splitfl.job.schema import Config, NodeConfig, Tls
from splitfl.job.topology import topology_of
from splitfl.launch.child import Restarts
from splitfl.provider import failures
from splitfl.provider.jobs import Job
from splitfl.provider.runners import Runner, Running, Task
from splitfl.provider.storage import Storage
from splitfl.transport.authority import CA_CERTIFICATE, CERTIFICATE, KEY, Authority
from splitfl.transport.provision import write_private
from splitfl.transport.security import Identity, host_and_port

SHARED_WEIGHTS = "shared-weights"
_PREFIX = "start-"


class Worker:
    """It exists from when an owner first asks for it, and runs once there is room."""

    def __init__(self, job: Job, session: str, owners: Sequence[str], restarts: Restarts) -> None:
        self.job, self.session, self._owners = job, session, owners
        self.memory = job.needs.serving_memory if session else job.needs.memory
        # On a GPU, most of that is not the machine's.
        self.host_memory = job.needs.host_memory or self.memory
        self.running: Running | None = None
        self.gpus: list[str] = []
        self.restarts = restarts
        # Why it waits, if it has to.
        self.reason = ""
        self.not_before = 0.0
        # When an owner last asked for it, when it was started, and when it last had a link.
        self.demanded, self.started, self.linked = time.monotonic(), 0.0, 0.0
        # Each ends one link.
        self.links: set[Callable[[], object]] = set()
        self._stack = ExitStack()
        self._reports: list[Path] = []

    @property
    def is_running(self) -> bool:
        """A pod that waits for a node or an image has been started, and is not running."""
        return bool(self.running and not self.running.obstacle())

    def start(self, config: Config, runner: Runner, storage: Storage, gpus: list[str]) -> None:
        """Its ports take only a certificate that is made for this start, so nobody gets past the service to them."""
        job, label, out = self.job, secrets.token_hex(8), storage.work
        folder = job.folder(out) / f"{_PREFIX}{label}"
        self._stack.callback(shutil.rmtree, folder, ignore_errors=True)
        self._addresses = dict(zip(job.backbones, runner.addresses(len(job.backbones), self._stack), strict=True))
        tls = Tls(ca=str(folder / CA_CERTIFICATE), cert=str(folder / CERTIFICATE), key=str(folder / KEY))
        site = self._site_settings(config, tls, storage)
        kit = Authority.new().issue(BACKBONE, 3650, topology_of(config).nodes)
        write_private(folder, kit | {"site.yaml": yaml.safe_dump(site).encode()})
        self.identity = Identity(BACKBONE, NodeConfig(tls=tls), lambda _: job.backbones[0], is_internal=True)
        (out / SHARED_WEIGHTS).mkdir(exist_ok=True)
        self._reports = [folder / f"{name}.error.json" for name in job.backbones]
        commands = [
            ["provider", "host", str(report), *self._command(job.folder(out), name, folder / "site.yaml")]
            for name, report in zip(job.backbones, self._reports, strict=True)
        ]
        vaults = [storage.vaults(job, name, read_only=bool(self.session)) for name in job.backbones]
        shared, log = out / SHARED_WEIGHTS, storage.log(job)
        task = Task(label, job.folder(out), folder, shared, commands, self.host_memory, gpus, log, vaults)
        self.running = runner.start(task)
        self.gpus = gpus
        self.started = time.monotonic()

    def reports(self) -> list[failures.Report]:
        """Of its backbones, once one has failed."""
        return failures.read_reports(self._reports)

    def successor(self) -> "Worker":
        """After a crash or an outage."""
        successor = Worker(self.job, self.session, self._owners, self.restarts)
        successor.demanded = max(self.demanded, self.linked)
        return successor

    def address(self, party: str) -> str | None:
        host = self.running and self.running.host()
        return f"{host}:{host_and_port(self._addresses[party])[1]}" if host else None

    def end(self) -> None:
        with self._stack:
            for hang_up in list(self.links):
                hang_up()
            if self.running:
                self.running.kill()

    def _command(self, run: Path, name: str, site: Path) -> list[str]:
        party = ["--role", BACKBONE, "--name", name, "-c", str(site)]
        if not self.session:
            return ["party", f"--out={run}", *party]
        command = ["serve", str(run), *party]
        if self.job.owners:  # A session has only some of them.
            command += ["--set=owners=null", f"--set=owners={list(self._owners)}", "--set=federation.min_owners=null"]
        return command

    def _site_settings(self, config: Config, tls: Tls, storage: Storage) -> Settings:
        site = {} if self.session else settings_of(config)
        # Random frozen weights are no other job's, and would only fill that folder.
        shares_weights = storage.shares_weights and config.model.pretrained and not config.model.leave_out
        for name, address in self._addresses.items():
            own = config.party(name).model_dump(mode="json")
            own["tls"] = tls.model_dump()
            own["listen"] = address
            own["address"] = f"127.0.0.1:{host_and_port(address)[1]}"
            own["shared_weights"] = str(storage.work / SHARED_WEIGHTS) if shares_weights else None
            site |= {f"parties.{name}.{key}": value for key, value in own.items()}
        unset = [key for key, value in site.items() if value is None and key.endswith((".tls", ".loss_scale"))]
        return {key: value for key, value in site.items() if key not in unset}


def remove_leftovers(out: Path) -> None:
    for folder in list(out.glob(f"jobs/*/*/{_PREFIX}*")):
        shutil.rmtree(folder, ignore_errors=True)
