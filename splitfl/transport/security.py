"""Who may talk to whom: mutual TLS with the name in the certificate, or plaintext on loopback."""

import ipaddress
import socket
import ssl
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, cast

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from splitfl.core.errors import InputError
from splitfl.job.schema import Config, NodeConfig, Tls
from splitfl.transport import expiry, version
from splitfl.transport.authority import check_key_type
from splitfl.transport.link import Trouble

Options = list[tuple[str, Any]]
_PEM = serialization.Encoding.PEM
# OpenSSL's codes: for a certificate that is not valid yet or has expired, and for an answer that is not TLS.
_OUT_OF_DATE, NOT_TLS = (9, 10), ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
_PROBE_SECONDS = 2.0


class Credentials(NamedTuple):
    """As PEM: the trusted CAs, the process's own certificate with its issuers, and its key."""

    ca: bytes
    chain: bytes
    key: bytes
    # When the certificates in each file expire.
    ends: dict[str, datetime]


class Identity:
    """A process's means to listen and to dial."""

    def __init__(
        self, name: str, local: NodeConfig, certificate_name: Callable[[str], str], is_internal: bool = False
    ) -> None:
        """An internal certificate is made for one start of a job, so nobody needs to be told when it expires."""
        self._name, self._local, self._name_of = name, local, certificate_name
        self._tls = local.tls
        if self._tls:
            self._ca, self._chain, self._key, ends = read_kit(self._tls, name, certificate_name(name))
            for path, end in () if is_internal else ends.items():
                expiry.watch(path, end)

    @classmethod
    def of(cls, config: Config, name: str) -> "Identity":
        return cls(name, config.node(name), config.certificate_name)

    def check_address(self, address: str) -> None:
        if not (self._tls or self._local.allow_plaintext or is_loopback(address)):
            raise InputError(
                f"the {self._name} has no certificate, and {address} is not a loopback address; give it a kit from"
                f" splitfl provision, or set parties.{self._name}.allow_plaintext=true on a network that you trust"
            )

    def bind(self, server: grpc.Server, address: str) -> None:
        if self._tls:
            pairs = [(self._key, self._chain)]
            server.add_secure_port(address, grpc.ssl_server_credentials(pairs, self._ca, require_client_auth=True))
        else:
            server.add_insecure_port(address)

    def channel(self, peer: str, address: str, options: Options) -> grpc.Channel:
        """The handshake checks the peer's certificate for its name, whatever host is dialled."""
        if not self._tls:
            return grpc.insecure_channel(f"dns:///{address}", options)
        credentials = grpc.ssl_channel_credentials(self._ca, self._key, self._chain)
        name = ("grpc.ssl_target_name_override", self._name_of(peer))
        return grpc.secure_channel(f"dns:///{address}", credentials, [*options, name])

    def objection(self, context: grpc.ServicerContext, names: Iterable[str]) -> str | None:
        """Why a caller, whose certificate the handshake has verified, is none of `names`."""
        if not self._tls:
            return None
        shown = certified_names(x509.load_pem_x509_certificate(cast(Any, context.auth_context())["x509_pem_cert"][0]))
        wanted = [self._name_of(name) for name in names]
        if set(shown) & set(wanted):
            return None
        return f"its certificate is for {', '.join(shown) or 'no name':.200}, not for {' or '.join(wanted):.400}"

    def diagnose(self, peer: str, address: str, error: grpc.RpcError) -> Trouble:
        details, there = error.details() or "", f"the {peer} at {address}"
        if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
            return Trouble(f"{details:.400}", True, fatal=True)
        if error.code() == grpc.StatusCode.ABORTED:  # The provider's service is there, and the job's process not yet.
            return Trouble(f"{details:.400}", False)
        if error.code() == grpc.StatusCode.PERMISSION_DENIED:
            if mismatch := version.mismatch(f"this {self._name}", there, version.stated_in(error.trailing_metadata())):
                return Trouble(mismatch, True, fatal=True)
            return Trouble(f"{there} refused this {self._name}: {details:.300}", True)
        # gRPC gives every failed connection this one code, so a handshake of our own has to find the cause.
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            with suppress(OSError, ValueError), socket.create_connection(host_and_port(address), _PROBE_SECONDS) as tcp:
                if fault := self._tls_fault(tcp, peer, address):
                    return Trouble(fault, True)
        return Trouble(f"no answer at {address}", False)

    def _tls_fault(self, tcp: socket.socket, peer: str, address: str) -> str | None:
        """Raises OSError if the other end only hangs up, as a relay with nobody behind it does."""
        context, there = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), f"the {peer} at {address}"
        context.check_hostname = False
        context.set_alpn_protocols(["h2"])
        if not self._tls:
            context.verify_mode = ssl.CERT_NONE
            context.wrap_socket(tcp).close()
            return f"{there} needs a certificate; start this {self._name} with its kit's site file"
        context.load_verify_locations(cadata=self._ca.decode())
        context.load_cert_chain(Path(self._tls.cert).expanduser(), Path(self._tls.key).expanduser(), password="")
        try:
            secured = context.wrap_socket(tcp, server_hostname=self._name_of(peer))
        except ssl.SSLCertVerificationError as error:
            if error.verify_code in _OUT_OF_DATE:
                return f"the certificate of {there} has expired, or is not valid yet by this clock"
            return f"the certificate of {there} is not from the CA in {self._tls.ca}; check both kits"
        except ssl.SSLError as error:
            return f"{there} does not use TLS; start it with its kit" if error.reason in NOT_TLS else None
        with secured, suppress(ConnectionError, ssl.SSLError):
            shown = x509.load_der_x509_certificate(secured.getpeercert(binary_form=True) or b"")
            if self._name_of(peer) not in certified_names(shown):
                return f"the certificate at {address} is not for {self._name_of(peer)}"
            if secured.recv(1):  # A listener speaks first, unless it refuses the caller's certificate.
                return None
        return f"{there} did not accept {self._tls.cert}; its tls.ca must hold the issuer"


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def is_loopback(address: str) -> bool:
    host, _ = host_and_port(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def read_kit(tls: Tls, name: str, wanted: str) -> Credentials:
    """A handshake that fails says little, so faults are looked for here."""
    authorities, chain = (
        _certificates(tls.ca, f"parties.{name}.tls.ca"),
        _certificates(tls.cert, f"parties.{name}.tls.cert"),
    )
    try:
        key = serialization.load_pem_private_key(_read(tls.key, f"parties.{name}.tls.key"), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InputError(f"parties.{name}.tls.key: {tls.key} is not a PEM private key without a password") from None
    own, now = chain[0], datetime.now(UTC)
    if key.public_key() != own.public_key():
        raise InputError(f"{tls.key} is not the key of the first certificate in {tls.cert}")
    check_key_type(own.public_key(), tls.key)
    # Any one of the trusted CAs may be the one in use.
    ends = {tls.ca: max(one.not_valid_after_utc for one in authorities)}
    ends[tls.cert] = min(one.not_valid_after_utc for one in chain)
    for path, end in reversed(ends.items()):
        if now > end:
            raise InputError(f"the certificate {path} expired on {end:%Y-%m-%d}; renew it")
    if now < own.not_valid_before_utc:
        raise InputError(f"the certificate {tls.cert} is not valid before {own.not_valid_before_utc}; check the clock")
    if wanted not in (names := certified_names(own)):
        raise InputError(
            f"the certificate {tls.cert} is for {', '.join(names) or 'no name'}, not for {wanted};"
            f" use the {name}'s kit, or set parties.{name}.certificate_name at every site"
        )
    return Credentials(
        b"".join(certificate.public_bytes(_PEM) for certificate in authorities),
        b"".join(certificate.public_bytes(_PEM) for certificate in chain),
        key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        ends,
    )


def certified_names(certificate: x509.Certificate) -> list[str]:
    """Its DNS names or, if it has none, its common name. gRPC's handshake goes by the same rule."""
    names: list[str] = []
    with suppress(x509.ExtensionNotFound):
        alternatives = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        names = alternatives.get_values_for_type(x509.DNSName)
    common = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return [name.lower() for name in names or [str(part.value) for part in common]]


def _certificates(path: str, key: str) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(_read(path, key))
    except ValueError:
        raise InputError(f"{key}: {path} holds no PEM certificate") from None


def _read(path: str, key: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"{key}: cannot read {path}: {error.strerror}") from None
