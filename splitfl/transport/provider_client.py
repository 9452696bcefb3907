"""A tenant's side of the provider's service: its identity there, and its requests."""

import functools
import json
import logging
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from splitfl.core.errors import InputError, Unreachable
from splitfl.job.attestation import Attestation
from splitfl.job.names import PROVIDER
from splitfl.job.schema import Config, NodeConfig, PartyConfig, Service, Tls
from splitfl.transport import attested, authority, job_key, protection, version
from splitfl.transport.grpc_common import CALL_KEY, PROVIDER_SERVICE, Gateway, options
from splitfl.transport.security import Identity, is_loopback
from splitfl.transport.wire import attested_pb2
from splitfl.transport.wire import splitfl_pb2 as pb

# What `splitfl provider sign` returns: the tenant's certificate, and the provider's CA.
CERTIFICATE = "provider.pem"
# Of a backbone's own settings, those that a job may ask for.
REQUESTABLE = set(PartyConfig().shared())
HUB_ID = r"\w[\w.-]*(/\w[\w.-]*)?"
# In a policy's list of models.
ANY_MODEL = "*"
# In a submission: a folder of the owner's, for which the provider lists no model.
UNLISTED_FOLDER = "."
# What an attested service's job has printed. It is fetched by this name, and with no party.
LOG = "output.log"
_KITS = Path("kits")
_POLL_SECONDS, _CALL_SECONDS = 0.3, 120.0

log = logging.getLogger(__name__)


class ProviderClient:
    def __init__(
        self,
        service: Service,
        liveness: float = 30.0,
        patience: float = 0.0,
        stop: threading.Event | None = None,
        attestation: Attestation | None = None,
        run: Path | None = None,
    ) -> None:
        """With `patience`, it tries for that many seconds to reach a service that does not answer, or until `stop`.

        Under `attestation`, the folder of the `run` has the job's key. Without one, it can only list, stop and delete.
        """
        self._stop, self._is_same_version = stop or threading.Event(), False
        self._service, self._liveness, self._patience = service, liveness, patience
        if not (service.kit or is_loopback(service.address)):
            raise InputError(
                f"the provider at {service.address} needs a certificate; run splitfl request NAME, send it the request,"
                f" and put the {CERTIFICATE} that comes back in {_KITS / 'NAME'}, or name that folder with --kit"
            )
        bundle = Path(service.kit or "", CERTIFICATE)
        tenant = authority.holder_of(bundle) if service.kit else "owner"
        tls = Tls(ca=str(bundle), cert=str(bundle), key=str(bundle.with_name(authority.KEY))) if service.kit else None
        local, self._is_attested = NodeConfig(tls=tls), bool(attestation)
        self._identity: Identity
        if not attestation:
            self._identity = Identity(tenant, local, lambda name: tenant if name == tenant else PROVIDER)
        elif run:
            record = functools.partial(protection.record_attestation, run)
            self._identity = attested.AttestedIdentity(tenant, local, attestation, job_key.read(run), record)
        else:
            self._identity = attested.AttestedIdentity(tenant, local, attestation, b"")

    @classmethod
    def of(
        cls, config: Config, run: Path | None, stop: threading.Event | None = None, patient: bool = True
    ) -> "ProviderClient":
        assert config.provider
        attested.require_service(config, run)
        patience = config.timeouts.wait if patient else 0.0
        return cls(config.provider, config.timeouts.liveness, patience, stop, config.privacy.attestation, run)

    def gateway(self, party: str, owners: Sequence[str]) -> Gateway:
        """The way to that backbone of the job."""
        call = pb.Call(job=self._service.job, session=self._service.session, owners=owners, party=party)
        return Gateway(self._identity, ((CALL_KEY, call.SerializeToString()), *version.METADATA))

    def submit(
        self,
        fingerprint: Mapping[str, str],
        config: Config,
        backbones: Sequence[str],
        run_id: str = "",
        model_files: Mapping[str, str] | None = None,
    ) -> pb.Job:
        """Starts the job, or starts it again with this fingerprint. An attested service checks the `model_files`."""
        requested = {}
        for name in backbones:
            own, pending = config.party(name).shared(), config.origins.pending
            requested[name] = json.dumps({key: own[key] for key in own if f"parties.{name}.{key}" not in pending})
        model, revision = config.model.pretrained, config.model.revision
        if model and (Path(model).expanduser().exists() or not re.fullmatch(HUB_ID, model)):
            model, revision = self._name_for(Path(model).expanduser().resolve()), None
        sent = pb.Submission(
            job=self._service.job,
            fingerprint=fingerprint,
            model=model,
            revision=revision,
            requested_settings=requested,
            run_id=run_id,
        )
        if not self._is_attested:
            return self._ask("Submit", sent, pb.Job)
        pinned = attested_pb2.PinnedSubmission(submission=sent.SerializeToString(), model_files=model_files)
        return pb.Job.FromString(self._ask("Submit", pinned, attested_pb2.Taken, attested.SERVICE).job)

    def await_start(self, owners: Sequence[str] = ()) -> pb.Job:
        """Until the provider has room, or `stop` is set. A session serves those `owners`."""
        call, told = pb.Call(job=self._service.job, session=self._service.session, owners=owners), ""
        while (job := self._ask("Demand", call, pb.Job)).state == "waiting" and not self._stop.wait(_POLL_SECONDS):
            if job.reason and job.reason != told:
                told = job.reason
                log.info("The job waits at the provider: %s.", told)
        return job

    def jobs(self) -> list[pb.Job]:
        return list(self._ask("List", pb.Empty(), pb.Jobs).jobs)

    def stop(self) -> pb.Job:
        return self._ask("Stop", pb.Call(job=self._service.job), pb.Job)

    def delete(self) -> None:
        self._ask("Delete", pb.Call(job=self._service.job), pb.Empty)

    def fetch(self, party: str, step: int, file: str) -> Iterator[bytes]:
        """One file of a backbone's checkpoint, or the job's `LOG`."""
        wanted = pb.Call(job=self._service.job, party=party, step=step, file=file)
        with self._channel() as channel:
            call = channel.unary_stream(f"/{PROVIDER_SERVICE}/Fetch")
            for data in call(wanted.SerializeToString(), metadata=version.METADATA):
                yield pb.Chunk.FromString(data).data

    def _name_for(self, folder: Path) -> str:
        """The provider's own name for the model in that folder. Only a service on plain loopback is told a path."""
        listed: Sequence[str] = self._ask("List", pb.Empty(), pb.Jobs).models
        for name in listed:
            if name != ANY_MODEL and Path(name).name == folder.name:
                return name
        return str(folder) if ANY_MODEL in listed and not self._service.kit else UNLISTED_FOLDER

    def _ask(self, method: str, request: Any, answer: Any, service: str = PROVIDER_SERVICE) -> Any:
        began, told = time.monotonic(), False
        while True:
            try:
                with self._channel() as channel:
                    call = channel.unary_unary(f"/{service}/{method}")
                    data = call(request.SerializeToString(), timeout=_CALL_SECONDS, metadata=version.METADATA)
                    return answer.FromString(data)
            except Unreachable as error:
                if time.monotonic() - began >= self._patience or self._stop.is_set():
                    raise
                if not told and (told := time.monotonic() - began > 2):
                    log.warning("Still trying: %s.", error)
                time.sleep(_POLL_SECONDS)

    def _check_version(self, channel: Any) -> None:
        """With a request that changes nothing, before any other."""
        if self._is_same_version:
            return
        call = channel.unary_unary(f"/{PROVIDER_SERVICE}/List")
        _, answered = call.with_call(b"", timeout=_CALL_SECONDS, metadata=version.METADATA)
        theirs = version.stated_in(answered.trailing_metadata())
        if mismatch := version.mismatch("this splitfl", f"the provider at {self._service.address}", theirs):
            raise InputError(mismatch)
        self._is_same_version = True

    @contextmanager
    def _channel(self) -> Iterator[Any]:
        address = self._service.address
        try:
            with self._identity.channel(PROVIDER, address, options(self._liveness)) as channel:
                self._check_version(channel)
                yield channel
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.PERMISSION_DENIED):
                raise InputError(f"the provider refuses: {error.details():.1000}") from None
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise InputError(f"what answers at {address} is not splitfl provider") from None
            trouble = self._identity.diagnose(PROVIDER, address, error)
            if trouble.refusal and not self._is_attested and attested.certificate_at(address):
                raise InputError(
                    f"the provider at {address} is attested, so give -c a job with privacy.attestation;"
                    f" splitfl attest {address} shows what to list"
                ) from None
            raise (InputError if trouble.refusal else Unreachable)(
                f"cannot ask the provider: {trouble.reason}"
            ) from None


def only_kit(address: str) -> str | None:
    """The one that a provider has signed, if the user names none."""
    found = [path.parent for path in sorted(_KITS.glob(f"*/{CERTIFICATE}"))]
    if found[1:]:
        raise InputError(f"say which kit to show at {address}: --kit {' or '.join(map(str, found)):.400}")
    return str(found[0].absolute()) if found else None
