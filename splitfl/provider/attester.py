"""An attested service's port: its key, which never leaves this process, its reports, and who its callers are."""

import secrets
import threading
from collections.abc import Sequence

import grpc
from cryptography import x509
from google.protobuf.message import DecodeError

from splitfl.core.errors import InputError, SplitflError
from splitfl.privacy.attestation import guest
from splitfl.transport import attested, authority, signatures, version
from splitfl.transport.wire import attested_pb2


class Attester:
    def __init__(self, host_names: Sequence[str] = ()) -> None:
        """Raises `InputError` on a machine that gives no report."""
        self._key, self._certificate = authority.self_signed(attested.NAME, host_names)
        self._reporting = threading.Lock()
        self._evidence(secrets.token_bytes(attested.NONCE_BYTES))

    def bind(self, server: grpc.Server, address: str) -> None:
        """The handshake asks for no certificate, since an owner does not say who it is before it has a report."""
        server.add_secure_port(address, grpc.ssl_server_credentials([(self._key, self._certificate)]))

    def attest(self, data: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            theirs = version.stated_in(context.invocation_metadata())
            if mismatch := version.mismatch("the provider", "the tenant", theirs):
                raise InputError(mismatch)
            nonce = attested_pb2.Challenge.FromString(data).nonce
            if len(nonce) != attested.NONCE_BYTES:
                raise InputError(f"a nonce has {attested.NONCE_BYTES} bytes")
            return attested_pb2.Proof(evidence=self._evidence(nonce)).SerializeToString()
        except (InputError, DecodeError) as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"{error!s:.400}")
        except SplitflError as error:  # The vendor's service may be down for a while.
            context.abort(grpc.StatusCode.ABORTED, f"{error!s:.400}")

    def certificate_of(self, context: grpc.ServicerContext) -> bytes:
        """A caller's, whose key has signed for this port."""
        shown = _credentials(context)
        try:
            certificate = x509.load_pem_x509_certificate(shown.certificate)
        except ValueError:
            raise InputError("it needs a tenant's certificate; name its folder with --kit") from None
        if not signatures.is_valid(certificate, attested.tenant_statement(self._certificate), shown.signature):
            raise InputError("the call is not signed with the key of its certificate")
        return shown.certificate

    def job_key_of(self, context: grpc.ServicerContext) -> bytes:
        return _credentials(context).job_key

    def _evidence(self, nonce: bytes) -> bytes:
        with self._reporting:
            return guest.evidence(attested.report_data(nonce, self._certificate))


def _credentials(context: grpc.ServicerContext) -> attested_pb2.Credentials:
    sent = dict(context.invocation_metadata()).get(attested.CREDENTIALS_KEY)
    return attested_pb2.Credentials.FromString(sent if isinstance(sent, bytes) else b"")
