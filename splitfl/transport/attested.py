"""Channels to an attested provider. Each opens only once a fresh report has vouched for the key at its other end."""

import hashlib
import secrets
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
from splitfl.transport.route import Options, Route
from splitfl.transport.security import HANDSHAKE_SECONDS, NOT_TLS, Identity, certified_names, route_out
from splitfl.transport.wire import attested_pb2

SERVICE = attested_pb2.DESCRIPTOR.services_by_name["Attested"].full_name
CREDENTIALS_KEY = "splitfl-credentials-bin"
# The name in the certificate that an attested service makes for itself at each start.
NAME = "attested-provider"
NONCE_BYTES = 32
_REPORT_SECONDS = 120.0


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
        with _channel(address, certificate, grpc.ssl_channel_credentials(certificate), options) as channel:
            call: grpc.UnaryUnaryMultiCallable[bytes, attested_pb2.Proof] = channel.unary_unary(
                f"/{SERVICE}/Attest", response_deserializer=attested_pb2.Proof.FromString
            )
            proof = call(challenge, timeout=_REPORT_SECONDS, metadata=version.METADATA)
    except grpc.RpcError as error:
        why = f"the provider at {address} gives no report: {error.details():.400}"
        if error.code() in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNIMPLEMENTED):
            raise InputError(f"nothing was sent, because {why}") from None
        raise Unreachable(why if error.code() == grpc.StatusCode.ABORTED else route_out(address).silence) from None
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
    route = route_out(address)
    try:
        with (
            route.connect(HANDSHAKE_SECONDS) as tcp,
            context.wrap_socket(tcp, server_hostname=route.host_name) as secured,
        ):
            shown = x509.load_der_x509_certificate(secured.getpeercert(binary_form=True) or b"")
        return shown.public_bytes(Encoding.PEM) if authority.common_name(shown) == NAME else None
    except OSError as error:
        if isinstance(error, ssl.SSLError) and error.reason in NOT_TLS:
            return None
        raise Unreachable(route.silence) from None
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

    def route(self, peer: str, address: str) -> Route:
        """The link is encrypted with or without a kit."""
        return route_out(address)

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
        return _channel(address, certificate, credentials, options)

    def _tls_fault(self, route: Route, peer: str) -> str | None:
        """A handshake with the kit would show the tenant's name. The next attestation finds any fault."""
        return None


def _channel(address: str, certificate: bytes, credentials: grpc.ChannelCredentials, options: Options) -> grpc.Channel:
    """The `credentials` trust that `certificate` alone, so the name matters only to an ingress."""
    route = route_out(address)
    if route.host_name and route.host_name in certified_names(x509.load_pem_x509_certificate(certificate)):
        return route.channel(credentials, route.host_name, options)
    return route.channel(credentials, NAME, options)
