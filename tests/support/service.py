"""A provider's service with its tenants' kits, and an owner's side of a job on threads of this process."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import yaml

from splitfl.core.control import Control
from splitfl.job.load import build, override
from splitfl.job.schema import Service
from splitfl.job.topology import topology_of
from splitfl.launch import submission
from splitfl.launch.threads import Threads
from splitfl.launch.training import main_of
from splitfl.provider import policy, service
from splitfl.provider.tenants import Tenants
from splitfl.transport import provision
from splitfl.transport.grpc_network import GrpcNetwork
from splitfl.transport.provider_client import ProviderClient
from tests.support.jobs import Run

TRUSTING = {"privacy.trust": "provider"}


class Provider:
    def __init__(self, folder, ports, tenants=("acme", "globex"), **rules):
        self.folder, self.out, self.address, self._ports = folder, folder / "provider", ports.take(), ports
        (folder / "policy.yaml").write_text(yaml.safe_dump({"tenants": tenants} | rules))
        self.arguments = "provider", "--listen", self.address, "--out", self.out, "-c", folder / "policy.yaml"
        for tenant in tenants:
            _, signed = Tenants(self.out).sign(provision.request(folder / "kits", tenant), 1)
            shutil.copy(signed, folder / "kits" / tenant)

    @contextmanager
    def running(self):
        stop = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            ended = pool.submit(service.serve, self.address, self.out, policy.read(self.folder / "policy.yaml"), stop)
            try:
                yield self
            finally:
                stop.set()
                ended.result()

    def settings(self, tenant, job=None):
        return {"address": self.address, "kit": str(self.folder / "kits" / tenant), "job": job}

    def client(self, tenant, job=None):
        return ProviderClient(Service(**self.settings(tenant, job)), patience=20)

    def train(self, tenant, settings, run, job="job", sites=None, ports=None):
        """`ports` are those that several sites must agree on."""
        topology = topology_of(config := build(TRUSTING, settings, {"provider": self.settings(tenant, job)}))
        names = [name for site in sites or set(topology.sites) - {"provider"} for name in topology.at_site(site)]
        config = submission.submit(config, run, names, threading.Event())
        wired = override(config, {f"parties.{name}.address": self._ports.take() for name in names} | (ports or {}))
        Threads(config, Control(), GrpcNetwork(wired, run=run)).run(
            {name: main_of(name, config, run, Control()) for name in names}, run
        )
        return Run(run)
