"""An attested provider's service, with reports under a test root, and a record of all that it is sent."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from splitfl.job.attestation import Attestation
from splitfl.job.schema import Service
from splitfl.provider import policy, service
from splitfl.transport import job_key
from splitfl.transport.provider_client import ProviderClient
from tests.support.service import Provider


class AttestedProvider(Provider):
    def __init__(self, machine, folder, ports, **rules):
        super().__init__(folder, ports, **rules)
        self.machine = machine
        self.job = {"privacy.attestation": machine.settings(), "privacy.trust": []}

    @contextmanager
    def running(self, monkeypatch, machine=None):
        (machine or self.machine).install(monkeypatch)
        stop, rules = threading.Event(), policy.read(self.folder / "policy.yaml")
        with ThreadPoolExecutor(1) as pool:
            ended = pool.submit(service.serve, self.address, self.out, rules, stop, True, owns_process=False)
            try:
                yield self
            finally:
                stop.set()
                ended.result()

    def start(self, shell, **options):
        return shell.start(*self.arguments, "--attested", command=self.machine.command(), **options)

    def client(self, tenant, run=None, job=None):
        """With the key in the folder `run`, if any."""
        name = job or (run and job_key.job_name(job_key.read(run)))
        settings = Attestation(**self.machine.settings())
        return ProviderClient(Service(**self.settings(tenant, name)), patience=20, attestation=settings, run=run)

    def train(self, tenant, settings, run, job=None, **options):
        return super().train(tenant, settings | self.job, run, job, **options)


class Received(grpc.ServerInterceptor):
    """Each call that any gRPC server of this process gets: its method, the keys of its metadata, and its request."""

    def __init__(self, monkeypatch):
        self.calls, make = [], grpc.server
        monkeypatch.setattr(grpc, "server", lambda *given, **named: make(*given, interceptors=[self], **named))

    @property
    def methods(self):
        return [call["method"] for call in self.calls]

    def intercept_service(self, continuation, details):
        call = {"method": details.method.rpartition("/")[2], "keys": {key for key, _ in details.invocation_metadata}}
        self.calls.append(call)
        handler = continuation(details)
        if not (handler and handler.unary_unary):
            return handler

        def note(request, context):
            call.update(request=request, certified=bool(context.peer_identities()))
            return handler.unary_unary(request, context)

        return handler._replace(unary_unary=note)
