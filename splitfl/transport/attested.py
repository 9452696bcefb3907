"""Channels to an attested provider. Each opens only once a fresh report has vouched for the key at its other end."""

import hashlib
import secrets
import socket
import ssl
from collections.abc import Callable
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from splitfl.core.errors import InputError, Unreachable
from splitfl.job.attestation import Attestation, Requirements
from splitfl.job.names import PROVIDER
from splitfl.job.schema import Config, NodeConfig
from splitfl.job.topology import topology_of
from splitfl.privacy.attestation import verification
from splitfl.privacy.attestation.report import Report
from splitfl.transport import authority, job_key, signatures, version
from splitfl.transport.security import NOT_TLS, Identity, Options, host_and_port
from splitfl.transport.wire import attested_pb2

SERVICE = attested_pb2.DESCRIPTOR.services_by_name["Attested"].full_name
CREDENTIALS_KEY = "splitfl-credentials-bin"
# The name in the certificate that an attested service makes for itself at each start.
NAME = "attested-provider"
NONCE_BYTES = 32
_HANDSHAKE_SECONDS, _REPORT_SECONDS = 10.0, 120.0


def report_data(nonce: bytes, certificate: bytes) -> bytes:
    """What a report must hold. `certificate` is the port's, as PEM."""
    return hashlib.sha512(b"splitfl attested link" + nonce + certificate).digest()


def tenant_statement(certificate: bytes) -> bytes:
    """What a tenant signs. It counts only at the port with that certificate."""
    return b"splitfl tenant of " + certificate


def require_service(config: Config, run: Path | None) -> None:
    """Refuses whatever would put the backbones of an attested job or run behind an ordinary link."""
    if config.privacy.attestation:
        if not config.provider and any(party.site == PROVIDER for party in topology_of(config).parties.values()):
            raise InputError(
                "nothing was sent, because privacy.attestation needs a provider's service, and a backbone that is"
                " started in any other way gives no report; add --provider HOST:PORT"
            )
    elif run and job_key.is_in(run):
        raise InputError(
            f"nothing was sent, because {run} is a run at an attested provider, and this job has no"
            " privacy.attestation; put that back, or choose another --out"
        )


def attest(address: str, settings: Requirements, options: Options) -> tuple[Report, bytes]:
    """Sends nothing but a nonce. Returns the report, and the certificate that it vouches for."""
    certificate, nonce = certificate_at(address), secrets.token_bytes(NONCE_BYTES)
    if not certificate:
        raise InputError(
            f"nothing was sent, because the provider at {address} gives no report; it must run"
            " splitfl provider --attested in a confidential VM"
        )
    challenge = attested_pb2.Challenge(nonce=nonce).SerializeToString()
    try:
        with _channel(address, grpc.ssl_channel_credentials(certificate), options) as channel:
            call: grpc.UnaryUnaryMultiCallable[bytes, attested_pb2.Proof] = channel.unary_unary(
                f"/{SERVICE}/Attest", response_deserializer=attested_pb2.Proof.FromString
            )
            proof = call(challenge, timeout=_REPORT_SECONDS, metadata=version.METADATA)
    except grpc.RpcError as error:
        why = f"the provider at {address} gives no report: {error.details():.400}"
        if error.code() in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNIMPLEMENTED):
            raise InputError(f"nothing was sent, because {why}") from None
        raise Unreachable(why if error.code() == grpc.StatusCode.ABORTED else f"no answer at {address}") from None
    try:
        report = verification.check(proof.evidence, report_data(nonce, certificate), settings)
    except InputError as error:
        raise InputError(f"nothing was sent to {address}: {error}") from None
    return report, certificate


def certificate_at(address: str) -> bytes | None:
    """As PEM, and not yet trusted. None if what answers there is no attested service."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with (
            socket.create_connection(host_and_port(address), _HANDSHAKE_SECONDS) as tcp,
            context.wrap_socket(tcp) as secured,
        ):
            shown = x509.load_der_x509_certificate(secured.getpeercert(binary_form=True) or b"")
        return shown.public_bytes(Encoding.PEM) if authority.common_name(shown) == NAME else None
    except OSError as error:
        if isinstance(error, ssl.SSLError) and error.reason in NOT_TLS:
            return None
        raise Unreachable(f"no answer at {address}") from None
    except (ValueError, TypeError, x509.InvalidVersion):  # OpenSSL takes certificates that cryptography cannot read.
        return None


class AttestedIdentity(Identity):
    """A tenant's certificate and its job's key go with each call, and so only over a channel that is attested."""

    def __init__(
        self,
        name: str,
        local: NodeConfig,
        settings: Attestation,
        key: bytes,
        on_report: Callable[[Report], None] | None = None,
    ) -> None:
        super().__init__(name, local, str)
        self._settings, self._job_key, self._on_report = settings, key, on_report

    def channel(self, peer: str, address: str, options: Options) -> grpc.Channel:
        """Raises `InputError` for a provider that is not to be trusted, and `Unreachable` for one that is absent."""
        report, certificate = attest(address, self._settings, options)
        if self._on_report:
            self._on_report(report)
        own = attested_pb2.Credentials(job_key=self._job_key)
        if self._tls:
            own.certificate, own.signature = self._chain, signatures.sign(self._key, tenant_statement(certificate))
        metadata = ((CREDENTIALS_KEY, own.SerializeToString()),)

        def attach(_: grpc.AuthMetadataContext, callback: grpc.AuthMetadataPluginCallback) -> None:
            callback(metadata, None)

        credentials = grpc.composite_channel_credentials(
            grpc.ssl_channel_credentials(certificate),
            grpc.metadata_call_credentials(attach),  # type: ignore[arg-type]
        )
        return _channel(address, credentials, options)

    def _tls_fault(self, tcp: socket.socket, peer: str, address: str) -> str | None:
        """A handshake with the kit would show the tenant's name. The next attestation finds any fault."""
        return None


def _channel(address: str, credentials: grpc.ChannelCredentials, options: Options) -> grpc.Channel:
    return grpc.secure_channel(f"dns:///{address}", credentials, [*options, ("grpc.ssl_target_name_override", NAME)])
