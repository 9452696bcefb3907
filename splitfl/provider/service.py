"""The provider's one port: its tenants' requests, and their links, which it passes on to their jobs' backbones."""

import functools
import logging
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import grpc
from google.protobuf.message import DecodeError

from splitfl.core import files, hub, vault
from splitfl.core.errors import InputError, ProtocolError, RunError, reason
from splitfl.job.names import OWNER_NAME, PROVIDER, SCHEDULER, owner_of, role_of
from splitfl.job.schema import NodeConfig
from splitfl.provider import confinement, devices, failures
from splitfl.provider.attester import Attester
from splitfl.provider.dispatcher import Closed, Dispatcher
from splitfl.provider.jobs import Job
from splitfl.provider.kubernetes import KubernetesRunner
from splitfl.provider.policy import LOCAL_TENANT, Policy
from splitfl.provider.runners import LocalRunner, Runner
from splitfl.provider.sealed_storage import SealedStorage
from splitfl.provider.storage import Storage
from splitfl.provider.tenants import Tenants
from splitfl.provider.worker import Worker
from splitfl.runs.checkpoints.record import Damaged
from splitfl.runs.checkpoints.store import INDEX, Store
from splitfl.transport import attested, grpc_server, handshake, job_key, version
from splitfl.transport.grpc_common import CALL_KEY, PROVIDER_SERVICE, SERVICE, options
from splitfl.transport.provider_client import LOG
from splitfl.transport.security import Identity, is_loopback
from splitfl.transport.wire import attested_pb2
from splitfl.transport.wire import splitfl_pb2 as pb
from splitfl.transport.wire.frames import CHUNK_BYTES

# Each process of an owner holds one call for each backbone that it is linked to.
MAX_CALLS, MAX_CALLS_A_TENANT = 4096, 600
_TICK_SECONDS = 0.1
_REFUSALS = grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.FAILED_PRECONDITION

log = logging.getLogger(__name__)


def serve(
    address: str, out: Path, policy: Policy, stop: threading.Event, is_attested: bool = False, owns_process: bool = True
) -> None:
    """Until `stop` is set. An attested service that `owns_process` ends the output of the whole process."""
    if is_attested:
        confinement.check_policy(policy)
    if not (policy.tenants or is_loopback(address)):
        raise InputError(f"others can reach {address}, so give -c a policy that names its tenants")
    out, policy = out.absolute(), devices.with_gpu_memory(policy)
    attester = Attester(policy.host_names) if is_attested else None
    with files.claim(out), ExitStack() as stack:
        tenants, storage = Tenants(out), Storage(out, policy)
        if attester:
            storage = SealedStorage(out, policy, stack.enter_context(confinement.memory_for(out)))
        kit = tenants.own_kit(policy.host_names) if policy.tenants and not attester else None
        identity = attester or Identity(PROVIDER, NodeConfig(tls=kit), str)
        dispatcher = Dispatcher(storage, policy, _runner(out, policy))
        service = _Service(storage, policy, tenants, dispatcher, attester)
        server = grpc_server.healthy_server(policy.timeouts.liveness, MAX_CALLS)
        server.add_generic_rpc_handlers(service.handlers())
        grpc_server.listen(server, identity.bind, address, "the provider", "--listen")
        whom = ", ".join(policy.tenants) or "anyone on this machine"
        log.info(
            "The provider is listening on %s for %s. Ctrl-C stops it, and its jobs go on when it is back.",
            address,
            whom,
        )
        if attester and owns_process:
            log.info("It is attested, so it prints nothing more. splitfl provider usage shows what its jobs use.")
            confinement.confine_process(storage.work)
        server.start()
        try:
            while not stop.wait(_TICK_SECONDS):
                admitted = set(tenants.certified()) & set(policy.tenants) if policy.tenants else {LOCAL_TENANT}
                dispatcher.tick(admitted)
                service.hang_up_on_all_but(admitted)
        finally:
            server.stop(grace=None).wait()
            dispatcher.close()


def _runner(out: Path, policy: Policy) -> Runner:
    if policy.runner.kind == "kubernetes":
        return KubernetesRunner(out, policy.runner, bool(policy.gpus))
    return LocalRunner(policy.runner.ranks if policy.runner.kind == "torchrun" else None)


class _Service:
    def __init__(
        self, storage: Storage, policy: Policy, tenants: Tenants, dispatcher: Dispatcher, attester: Attester | None
    ) -> None:
        self._storage, self._policy, self._tenants, self._dispatcher = storage, policy, tenants, dispatcher
        self._attester = attester
        # The calls that are open, each with its tenant.
        self._calls: dict[grpc.ServicerContext, str] = {}
        self._lock = threading.Lock()
        self._warn_once = functools.lru_cache(maxsize=256)(log.warning)

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        def unary(answer: Callable[[str, Any, grpc.ServicerContext], Any], kind: Any) -> Any:
            def handle(data: bytes, context: grpc.ServicerContext) -> bytes:
                with self._caller(context) as tenant:
                    return answer(tenant, kind.FromString(data), context).SerializeToString()

            return grpc.unary_unary_rpc_method_handler(handle)

        requests = {
            "Demand": unary(self._demand, pb.Call),
            "List": unary(self._list, pb.Empty),
            "Stop": unary(self._stop, pb.Call),
            "Delete": unary(self._delete, pb.Call),
            "Fetch": grpc.unary_stream_rpc_method_handler(self._fetch),
        }
        services: dict[str, dict[str, Any]] = {
            PROVIDER_SERVICE: requests,
            SERVICE: {"Link": grpc.stream_stream_rpc_method_handler(self._link)},
        }
        if self._attester:
            services[attested.SERVICE] = {
                "Attest": grpc.unary_unary_rpc_method_handler(self._attester.attest),
                "Submit": unary(self._submit_pinned, attested_pb2.PinnedSubmission),
            }
        else:
            requests["Submit"] = unary(self._submit, pb.Submission)
        return [grpc.method_handlers_generic_handler(*pair) for pair in services.items()]

    def hang_up_on_all_but(self, tenants: set[str]) -> None:
        with self._lock:
            revoked = [context for context, tenant in self._calls.items() if tenant not in tenants]
        for context in revoked:
            context.cancel()

    @contextmanager
    def _caller(self, context: grpc.ServicerContext) -> Iterator[str]:
        """Yields the tenant, and tells it of any `InputError`."""
        tenant: str | None = LOCAL_TENANT
        context.set_trailing_metadata(version.METADATA)
        try:
            if self._policy.tenants:
                tenant = self._tenants.holder(self._certificate_of(context))
            theirs = version.stated_in(context.invocation_metadata())
            if mismatch := version.mismatch("the provider", "the tenant", theirs):
                raise InputError(mismatch)
            if not tenant or (self._policy.tenants and tenant not in self._policy.tenants):
                raise InputError(
                    f"the policy has no tenant {tenant}" if tenant else "this certificate has been revoked"
                )
            with self._lock:
                if Counter(self._calls.values())[tenant] >= MAX_CALLS_A_TENANT:
                    raise Closed(f"{tenant} has the limit of {MAX_CALLS_A_TENANT} calls open")
                self._calls[context] = tenant
            yield tenant
        except (InputError, ProtocolError, DecodeError) as error:
            self._warn_once(f"Refused {tenant or 'a caller'}: {error}.")
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"{error!s:.1000}")
        except OSError as error:
            self._warn_once(f"Cannot write {error.filename}: {reason(error)}.")
            context.abort(grpc.StatusCode.ABORTED, f"it cannot write to its disk: {reason(error)}")
        except RunError as error:  # The hub or the cluster is down. Their errors name the provider's addresses.
            self._warn_once(f"Cannot answer {tenant}: {error}.")
            told = error.for_peers("it has a fault of its own; try again later, or tell the provider")
            context.abort(grpc.StatusCode.ABORTED, failures.HUB_OUTAGE if isinstance(error, hub.Outage) else told)
        finally:
            with self._lock:
                self._calls.pop(context, None)

    def _certificate_of(self, context: grpc.ServicerContext) -> bytes:
        if self._attester:
            return self._attester.certificate_of(context)
        return cast(Any, context.auth_context())["x509_pem_cert"][0]

    def _require_key(self, tenant: str, name: str, context: grpc.ServicerContext, is_submitted: bool = False) -> None:
        """The operator of an attested service can issue itself any certificate, so only a job's key opens the job."""
        if not self._attester:
            return
        key, job_id = self._attester.job_key_of(context), name if "/" in name else f"{tenant}/{name}"
        if len(key) != job_key.KEY_BYTES or not re.fullmatch(f"{OWNER_NAME}/{job_key.job_name(key)}", job_id, re.ASCII):
            raise InputError(f"the job {name:.100} opens only with its own {job_key.FILE}")
        self._dispatcher.unlock(job_id, key, is_submitted)

    def _without_key(self, told: pb.Job) -> pb.Job:
        """At an attested service, a call that needs no key is told only what the disk shows."""
        if self._attester:
            told.reason, told.memory = "", 0
        return told

    def _submit(self, tenant: str, submission: pb.Submission, _: grpc.ServicerContext) -> pb.Job:
        return self._dispatcher.submit(tenant, submission)

    def _submit_pinned(
        self, tenant: str, pinned: attested_pb2.PinnedSubmission, context: grpc.ServicerContext
    ) -> attested_pb2.Taken:
        submission = pb.Submission.FromString(pinned.submission)
        job_id = f"{tenant}/{submission.job.removeprefix(f'{tenant}/')}"
        self._require_key(tenant, job_id, context, is_submitted=True)
        try:
            job = self._dispatcher.submit(tenant, submission, pinned.model_files)
        finally:
            self._dispatcher.discard_if_refused(job_id)
        return attested_pb2.Taken(job=job.SerializeToString())

    def _list(self, tenant: str, *_: object) -> pb.Jobs:
        models = [entry.partition("@")[0] for entry in self._policy.tenant(tenant).models or {}]
        return pb.Jobs(jobs=map(self._without_key, self._dispatcher.of_tenant(tenant)), models=models)

    def _demand(self, tenant: str, call: pb.Call, context: grpc.ServicerContext) -> pb.Job:
        self._require_key(tenant, call.job, context)
        try:
            job = self._dispatcher.find(tenant, call.job, as_guest=True)
            self._dispatcher.demand(job, call.session, call.owners)
        except InputError:
            # An owner may start before its coordinator. It is told the same of a job that is not for it.
            if call.session or call.job.partition("/")[0] in (tenant, call.job):
                raise
            return pb.Job(state="waiting", reason=f"nobody has submitted {call.job:.100} with an owner {tenant}")
        told = self._dispatcher.describe(job, call.session)
        return told if job.tenant == tenant else pb.Job(state=told.state, reason=told.reason, exports=told.exports)

    def _stop(self, tenant: str, call: pb.Call, _: grpc.ServicerContext) -> pb.Job:
        job = self._dispatcher.find(tenant, call.job)
        self._dispatcher.stop(job)
        return self._without_key(self._dispatcher.describe(job))

    def _delete(self, tenant: str, call: pb.Call, _: grpc.ServicerContext) -> pb.Empty:
        self._dispatcher.delete(self._dispatcher.find(tenant, call.job))
        return pb.Empty()

    def _fetch(self, data: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        with self._caller(context) as tenant:
            call = pb.Call.FromString(data)
            self._require_key(tenant, call.job, context)
            if self._attester and (call.party, call.file) == ("", LOG):
                yield pb.Chunk(data=self._log_of(self._dispatcher.find(tenant, call.job))).SerializeToString()
                return
            job = self._job_with_backbone(tenant, call)
            if not self._policy.tenant(job.tenant).export:
                raise InputError(
                    "the policy keeps the backbone's weights here; splitfl serve and generate can use them"
                )
            store = Store(job.folder(self._storage.work) / call.party)
            try:
                with store.pin(call.step):
                    paths = [store.path(call.step) / INDEX, *(path for path, _ in store.listing(call.step))]
                    with vault.open_to_read({path.name: path for path in paths}[call.file]) as file:
                        while chunk := file.read(CHUNK_BYTES):
                            job.bytes += len(chunk)
                            yield pb.Chunk(data=chunk).SerializeToString()
            except (Damaged, OSError, KeyError):
                raise InputError(f"the job {job.id} has no {call.file:.80} of step {call.step}") from None

    def _log_of(self, job: Job) -> bytes:
        path = self._storage.log(job)
        return path.read_bytes()[-CHUNK_BYTES:] if path.exists() else b""

    def _link(self, incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        with self._caller(context) as tenant:
            asked = dict(context.invocation_metadata()).get(CALL_KEY)
            if not isinstance(asked, bytes):
                raise InputError("this is splitfl provider, which takes a job by splitfl launch --provider")
            call = pb.Call.FromString(asked)
            self._require_key(tenant, call.job, context)
            job = self._job_with_backbone(tenant, call)
            with grpc_server.expecting_hello(context, self._policy.timeouts.liveness):
                try:
                    hello = next(incoming, b"")
                except grpc.RpcError:
                    return
            name = handshake.read(hello).name
            # A session has a scheduler of its own, so a guest may be that one too.
            is_its_own = owner_of(name) == tenant or (call.session and name == SCHEDULER)
            if name in job.backbones or not role_of(name) or not (job.tenant == tenant or is_its_own):
                raise InputError(f"{tenant} cannot be the {name:.80} of the job {job.id}")
            try:
                worker = self._dispatcher.demand(job, call.session, call.owners)
            except Closed as why:
                context.abort(grpc.StatusCode.ABORTED, str(why))
            yield from self._relay(worker, call.party, hello, incoming, context)

    def _job_with_backbone(self, tenant: str, call: pb.Call) -> Job:
        job = self._dispatcher.find(tenant, call.job, as_guest=True)
        if call.party not in job.backbones:
            raise InputError(f"the job {job.id} has no backbone {call.party:.80}")
        return job

    def _relay(
        self, worker: Worker, party: str, hello: bytes, incoming: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        def counted() -> Iterator[bytes]:
            yield hello
            with suppress(grpc.RpcError):
                for data in incoming:
                    worker.job.bytes += len(data)
                    yield data

        address = worker.address(party)
        if not address:
            context.abort(grpc.StatusCode.ABORTED, f"the job waits: {worker.reason or 'its process is starting'}")
        with worker.identity.channel(party, address, options(self._policy.timeouts.liveness)) as channel:
            link: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(f"/{SERVICE}/Link")
            upstream = link(counted())
            context.add_callback(cast(Any, upstream).cancel)
            try:
                for data in upstream:
                    worker.links.add(upstream.cancel)
                    worker.job.bytes += len(data)
                    yield data
            except grpc.RpcError as error:
                if error.code() in _REFUSALS:
                    context.abort(error.code(), error.details() or "")
                context.abort(grpc.StatusCode.ABORTED, "its process is starting")
            finally:
                worker.links.discard(upstream.cancel)
