"""A certificate authority for one federation, and the signing requests that its sites send it."""

import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from splitfl.core.errors import InputError

MAX_DAYS = 3650
_CA_PREFIX = "splitfl CA "
KEY, CERTIFICATE, CA_CERTIFICATE = "tls.key", "tls.crt", "ca.crt"
_MAX_REQUEST_BYTES = 1 << 16
_PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> None:
        self._key = key
        self._certificate = certificate

    @classmethod
    def new(cls) -> "Authority":
        key, name = ec.generate_private_key(ec.SECP256R1()), _name(f"{_CA_PREFIX}{secrets.token_hex(4)}")
        signing_only = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        certificate = (
            _draft(name, name, key.public_key(), MAX_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(signing_only, critical=True)
        )
        return cls(key, certificate.sign(key, hashes.SHA256()))

    @classmethod
    def read(cls, folder: Path) -> "Authority":
        try:
            key = serialization.load_pem_private_key((folder / "ca.key").read_bytes(), None)
            if not isinstance(key, ec.EllipticCurvePrivateKey):
                raise TypeError
            return cls(key, x509.load_pem_x509_certificate((folder / CA_CERTIFICATE).read_bytes()))
        except (OSError, ValueError, TypeError):
            raise InputError(f"{folder} is not a CA that splitfl provision wrote; choose another folder") from None

    def files(self) -> dict[str, bytes]:
        return {"ca.key": _key_bytes(self._key), CA_CERTIFICATE: self._certificate.public_bytes(_PEM)}

    def issue(self, name: str, days: float, names: Sequence[str] = ()) -> dict[str, bytes]:
        """With a new key."""
        key = ec.generate_private_key(ec.SECP256R1())
        return {KEY: _key_bytes(key)} | self.certify(key.public_key(), name, names or [name], days)

    def certify(
        self, key: ec.EllipticCurvePublicKey, holder: str, names: Sequence[str], days: float
    ) -> dict[str, bytes]:
        """`names` are those of the processes that may show the certificate."""
        both_ends = [x509.ExtendedKeyUsageOID.SERVER_AUTH, x509.ExtendedKeyUsageOID.CLIENT_AUTH]
        certificate = (
            _draft(_name(holder), self._certificate.subject, key, days)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName(map(x509.DNSName, names)), critical=False)
            .add_extension(x509.ExtendedKeyUsage(both_ends), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return {
            CERTIFICATE: certificate.public_bytes(_PEM),
            CA_CERTIFICATE: self._certificate.public_bytes(_PEM),
        }


def self_signed(name: str, host_names: Sequence[str] = ()) -> tuple[bytes, bytes]:
    """A new key and its certificate, as PEM. The certificate is its own root, and can vouch for no other."""
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _draft(_name(name), _name(name), key.public_key(), MAX_DAYS)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(map(x509.DNSName, [name, *host_names])), critical=False)
        .sign(key, hashes.SHA256())
    )
    return _key_bytes(key), certificate.public_bytes(_PEM)


def new_request(site: str) -> tuple[bytes, bytes]:
    """A new key, and the request to certify it for that site."""
    key = ec.generate_private_key(ec.SECP256R1())
    request = x509.CertificateSigningRequestBuilder(_name(site)).sign(key, hashes.SHA256())
    return _key_bytes(key), request.public_bytes(_PEM)


def read_request(path: Path) -> tuple[str, ec.EllipticCurvePublicKey]:
    """The site that it names, and its key. Whatever else it asks for is passed over."""
    try:
        with path.open("rb") as file:
            request = x509.load_pem_x509_csr(file.read(_MAX_REQUEST_BYTES))
        (name,), key = request.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME), request.public_key()
        if request.is_signature_valid and isinstance(key, ec.EllipticCurvePublicKey):
            check_key_type(key, str(path))
            return str(name.value).lower(), key
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, UnsupportedAlgorithm):
        pass
    raise InputError(f"{path} is not a signing request as splitfl request writes it")


def is_own_request(path: Path) -> bool:
    try:
        return read_request(path)[0] == path.stem
    except InputError:
        return False


def is_own_certificate(path: Path) -> bool:
    try:
        issuer = x509.load_pem_x509_certificate(path.read_bytes()).issuer
    except ValueError:
        return False
    return issuer.rfc4514_string().startswith(f"CN={_CA_PREFIX}")


def check_key_type(key: object, path: str) -> None:
    """With any other, gRPC's handshake fails and gives no cause."""
    curve = key.curve if isinstance(key, ec.EllipticCurvePublicKey) else None
    if not (isinstance(key, rsa.RSAPublicKey) or isinstance(curve, ec.SECP256R1 | ec.SECP384R1)):
        kind = (
            {"secp521r1": "P-521"}.get(curve.name, curve.name)
            if curve
            else type(key).__name__.removesuffix("PublicKey")
        )
        raise InputError(f"the key in {path} is of the type {kind}, which gRPC cannot use; use RSA, P-256 or P-384")


def common_name(certificate: x509.Certificate) -> str:
    return "".join(str(part.value) for part in certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME))


def holder_of(path: Path) -> str:
    """Of the first certificate in that file."""
    try:
        return common_name(x509.load_pem_x509_certificate(path.read_bytes()))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; it is what splitfl provider sign gives") from None
    except ValueError:
        raise InputError(f"{path} holds no PEM certificate") from None


def fingerprint(request: Path) -> str:
    """Of its key, for two people to compare."""
    return x509.SubjectKeyIdentifier.from_public_key(read_request(request)[1]).digest.hex(" ", 2)


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, days: float
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    # Valid from yesterday, for a site whose clock is behind.
    start, end = now - timedelta(days=1), now + timedelta(days=days)
    draft = x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
    identifier = x509.SubjectKeyIdentifier.from_public_key(key)
    return draft.not_valid_before(start).not_valid_after(end).add_extension(identifier, critical=False)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _key_bytes(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
