"""A provider's service with its tenants' kits, and an owner's side of a job on threads of this process."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import yaml

from splitfl.core.control import Control
from splitfl.core.errors import RunError
from splitfl.job.fingerprint import job_fingerprint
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
from splitfl.transport.wire import splitfl_pb2 as pb
from tests.support.jobs import Run
from tests.support.own import on_torch
from tests.support.processes import Ports

TRUSTING = {"privacy.trust": "provider"}
OUT_OF_MEMORY = "the backbone is out of GPU memory; set train.micro_batches=4"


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


class Pretend:
    """A runner, and each of its starts, whose processes do nothing."""

    def __init__(self, tasks, task=None):
        self.tasks, self.task, self.ended, self.held = tasks, task, None, 0

    def addresses(self, count, stack):
        return [stack.enter_context(Ports()).take() for _ in range(count)]

    def start(self, task):
        self.tasks.append(Pretend(self.tasks, task))
        return self.tasks[-1]

    def host(self):
        return None

    def status(self):
        return self.ended

    def obstacle(self):
        return None

    def exceeds(self, memory):
        return self.held > memory

    def kill(self):
        self.ended = -9


def submit(provider, tenant="acme", job="one", settings=None, fingerprint=None, **fields):
    config = build(settings or {})
    sent = {
        "job": job,
        "fingerprint": job_fingerprint(config) | (fingerprint or {}),
        "model": config.model.pretrained,
    } | fields
    provider.client(tenant)._ask("Submit", pb.Submission(**sent), pb.Job)
    return provider.client(tenant, job)


def state(client):
    return client._ask("Demand", pb.Call(job=client._service.job), pb.Job)


def out_of_memory(role):
    """A custom model whose backbone fails as the torch engine does on a full GPU."""

    def fail(*_):
        raise RunError("/private/place is full", public=OUT_OF_MEMORY)

    module = on_torch(role)
    if role == "backbone":
        module.register_forward_pre_hook(fail)
    return module
