"""Who may talk to whom: mutual TLS with the name in the certificate, or plaintext on loopback."""

import functools
import ipaddress
import ssl
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, cast

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from splitfl.core.errors import InputError, Unreachable
from splitfl.job.schema import Config, NodeConfig, Tls
from splitfl.job.topology import topology_of
from splitfl.transport import expiry, version
from splitfl.transport.authority import check_key_type
from splitfl.transport.link import Trouble
from splitfl.transport.proxy import ProxyRefusal, proxy_for
from splitfl.transport.route import Options, Route

_PEM = serialization.Encoding.PEM
# OpenSSL's codes: for a certificate that is not valid yet or has expired, and for an answer that is not TLS.
_OUT_OF_DATE, NOT_TLS = (9, 10), ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
_PROBE_SECONDS, HANDSHAKE_SECONDS = 2.0, 10.0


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
        self,
        name: str,
        local: NodeConfig,
        certificate_name: Callable[[str], str],
        is_internal: bool = False,
        neighbours: Collection[str] = (),
        via_proxy: Collection[str] = (),
    ) -> None:
        """An internal certificate is made for one start of a job, so nobody needs to be told when it expires.

        The `neighbours` are the processes of the same site. See `route` for them and for `via_proxy`.
        """
        self._name, self._local, self._name_of = name, local, certificate_name
        self._is_internal, self._neighbours, self._via_proxy = is_internal, neighbours, via_proxy
        self._tls = local.tls
        if self._tls:
            self._ca, self._chain, self._key, ends = read_kit(self._tls, name, certificate_name(name))
            for path, end in () if is_internal else ends.items():
                expiry.watch(path, end)

    @classmethod
    def of(cls, config: Config, name: str) -> "Identity":
        topology = topology_of(config)
        neighbours = [peer for peer in topology.nodes if topology.site_of(peer) == topology.site_of(name)]
        via_proxy = [peer for peer in topology.nodes if config.node(peer).via_proxy]
        return cls(name, config.node(name), config.certificate_name, neighbours=neighbours, via_proxy=via_proxy)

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

    def route(self, peer: str, address: str) -> Route:
        """Only an encrypted link to another site goes through a proxy, unless the site file asks for that."""
        if peer in self._via_proxy:
            return route_out(address, is_asked_for=True)
        if not self._tls or self._is_internal or peer in self._neighbours:
            return direct_route(address)
        return route_out(address)

    def channel(self, peer: str, address: str, options: Options) -> grpc.Channel:
        """The peer's certificate is checked for its name, whatever host is dialled.

        gRPC asks an ingress for the name that it checks. So if the peer's certificate has the host's name too, we check
        it for the peer's name, and gRPC then asks for the host and trusts that one certificate alone.
        """
        route, name = self.route(peer, address), self._name_of(peer)
        if not self._tls:
            return route.plaintext_channel(options)
        trusted = self._ca
        if route.host_name and route.host_name != name:
            shown = self._certificate_at(route, route.host_name)
            if shown and {name, route.host_name} <= set(certified_names(shown)):
                trusted, name = shown.public_bytes(_PEM), route.host_name
        return route.channel(grpc.ssl_channel_credentials(trusted, self._key, self._chain), name, options)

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
        route = self.route(peer, address)
        # gRPC gives every failed connection this one code, so a handshake of our own has to find the cause.
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            try:
                with suppress(OSError, ValueError):
                    if fault := self._tls_fault(route, peer):
                        return Trouble(fault, True)
            except (ProxyRefusal, Unreachable) as at_proxy:
                return Trouble(str(at_proxy), isinstance(at_proxy, ProxyRefusal))
        return Trouble(route.silence, False)

    @functools.cached_property
    def _context(self) -> ssl.SSLContext:
        """For our own handshakes. It verifies a certificate as gRPC does, but for the name."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.set_alpn_protocols(["h2"])
        if not self._tls:
            context.verify_mode = ssl.CERT_NONE
            return context
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # A trusted CA need not be a root.
        context.load_verify_locations(cadata=self._ca.decode())
        context.load_cert_chain(Path(self._tls.cert).expanduser(), Path(self._tls.key).expanduser(), password="")
        return context

    def _certificate_at(self, route: Route, server_name: str) -> x509.Certificate | None:
        """None unless it is from a trusted CA. Raises what a proxy says."""
        with (
            suppress(OSError, ValueError, x509.InvalidVersion),
            route.connect(HANDSHAKE_SECONDS) as tcp,
            self._context.wrap_socket(tcp, server_hostname=server_name) as secured,
        ):
            return x509.load_der_x509_certificate(secured.getpeercert(binary_form=True) or b"")
        return None

    def _tls_fault(self, route: Route, peer: str) -> str | None:
        """Raises OSError if the other end only hangs up, as a relay with nobody behind it does."""
        name, there = self._name_of(peer), f"the {peer} at {route.address}"
        with route.connect(_PROBE_SECONDS) as tcp:
            if not self._tls:
                self._context.wrap_socket(tcp, server_hostname=route.host_name).close()
                return f"{there} needs a certificate; start this {self._name} with its kit's site file"
            try:
                secured = self._context.wrap_socket(tcp, server_hostname=route.host_name or name)
            except ssl.SSLCertVerificationError as error:
                if error.verify_code in _OUT_OF_DATE:
                    return f"the certificate of {there} has expired, or is not valid yet by this clock"
                fault = f"the certificate of {there} is not from the CA in {self._tls.ca}; check both kits"
                if route.proxy:
                    return f"{fault}, and that the proxy {route.proxy.address} does not inspect TLS to that host"
                return fault
            except ssl.SSLError as error:
                return f"{there} does not use TLS; start it with its kit" if error.reason in NOT_TLS else None
        with secured, suppress(ConnectionError, ssl.SSLError):
            shown = certified_names(x509.load_der_x509_certificate(secured.getpeercert(binary_form=True) or b""))
            if name not in shown:
                return f"the certificate at {route.address} is not for {name}"
            if secured.recv(1):  # A listener speaks first, unless it refuses the caller's certificate.
                if route.host_name and route.host_name not in shown and not self._certificate_at(route, name):
                    return (
                        f"{there} is behind an ingress that routes by host name, and its certificate lacks the name"
                        f" {route.host_name}; issue it again with that name"
                    )
                return None
        return f"{there} did not accept {self._tls.cert}; its tls.ca must hold the issuer"


def direct_route(address: str) -> Route:
    return Route(address, *host_and_port(address))


def route_out(address: str, is_asked_for: bool = False) -> Route:
    """Through the environment's proxy, if it has one for that host. A name without a dot is a local one."""
    route = direct_route(address)
    is_local_name = "." not in route.host and ":" not in route.host
    if is_loopback(address) or route.host.lower().endswith(".localhost") or (is_local_name and not is_asked_for):
        return route
    return route._replace(proxy=proxy_for(route.host, route.port))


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
