"""Signs with a process's certificate, for a peer that it has no link to, and checks such a peer's signature."""

import json
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa

from splitfl.core.errors import RunError
from splitfl.job.schema import Config
from splitfl.transport import chains
from splitfl.transport.security import certified_names, read_kit


class Signer:
    """A process without a certificate, as on loopback, signs nothing and checks nothing."""

    def __init__(self, config: Config, name: str) -> None:
        self._name, self._name_of, tls = name, config.certificate_name, config.node(name).tls
        self._kit = read_kit(tls, name, config.certificate_name(name)) if tls else None

    def sign(self, data: bytes) -> bytes:
        """The signature, with the certificates that vouch for it."""
        if not self._kit:
            return b""
        return json.dumps([sign(self._kit.key, data).hex(), self._kit.chain.decode()]).encode()

    def verify(self, signer: str, data: bytes, signed: bytes) -> None:
        if not self._kit:
            return
        try:
            signature, chain = json.loads(signed)
            own, *issuers = x509.load_pem_x509_certificates(chain.encode())
            if not chains.is_trusted([own, *issuers], x509.load_pem_x509_certificates(self._kit.ca)):
                raise ValueError
            if self._name_of(signer) not in certified_names(own) or not is_valid(own, data, bytes.fromhex(signature)):
                raise ValueError
        except (ValueError, TypeError, AttributeError, RecursionError, x509.InvalidVersion):
            raise RunError(
                f"the {signer}'s key for secure aggregation is not signed with a certificate for that name from a CA"
                f" that the {self._name} trusts; check tls.ca at both, and who runs the scheduler",
                public=True,
            ) from None


def sign(private_key: bytes, data: bytes) -> bytes:
    """With a key in PEM."""
    key: Any = serialization.load_pem_private_key(private_key, None)
    return key.sign(data, *_scheme(key.public_key()))


def is_valid(certificate: x509.Certificate, data: bytes, signature: bytes) -> bool:
    try:
        key: Any = certificate.public_key()
        key.verify(signature, data, *_scheme(key))
    except (ValueError, TypeError, AttributeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True


def _scheme(key: object) -> tuple[Any, ...]:
    if isinstance(key, rsa.RSAPublicKey):
        return padding.PSS(padding.MGF1(hashes.SHA256()), padding.PSS.DIGEST_LENGTH), hashes.SHA256()
    return (ec.ECDSA(hashes.SHA256()),) if isinstance(key, ec.EllipticCurvePublicKey) else ()
