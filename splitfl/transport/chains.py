"""Whether a chain of certificates leads to a trusted CA, outside a TLS handshake.

cryptography's verifier knows X.509's rules, but takes only the web's algorithms, and so no Ed25519. So it is given
copies, in which a throwaway key stands in for each real one. A copy is signed by a stand-in only if cryptography finds
the original signed by that real key.
"""

from collections import defaultdict
from collections.abc import Sequence

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509 import verification

# A peer sends the chain, and each pair in it is tried.
_MAX_CHAIN = 10
_MIN_RSA_BITS = 2048
_UNREADABLE = (ValueError, TypeError, UnsupportedAlgorithm, x509.DuplicateExtension, x509.UnsupportedGeneralNameType)


def is_trusted(chain: Sequence[x509.Certificate], authorities: Sequence[x509.Certificate]) -> bool:
    """`chain` is a certificate and then its issuers."""
    if len(chain) > _MAX_CHAIN:
        return False
    copier, issuers = _Copier(), [*chain[1:], *authorities]
    try:
        verifier = _verifier([copier.copy(authority, authority) for authority in authorities])
        own = copier.copies(chain[0], issuers)
        if not own:
            return False
        verifier.verify(own[0], [copy for middle in chain[1:] for copy in copier.copies(middle, issuers)])
    except (*_UNREADABLE, verification.VerificationError):
        return False
    return True


class _Copier:
    def __init__(self) -> None:
        self._stand_ins = defaultdict[bytes, ec.EllipticCurvePrivateKey](
            lambda: ec.generate_private_key(ec.SECP256R1())
        )

    def copies(self, original: x509.Certificate, issuers: Sequence[x509.Certificate]) -> list[x509.Certificate]:
        """One for each of the `issuers` that has signed it."""
        return [self.copy(original, issuer) for issuer in issuers if _is_signed_by(original, issuer)]

    def copy(self, original: x509.Certificate, issuer: x509.Certificate) -> x509.Certificate:
        key, serial = self._stand_in(original).public_key(), x509.random_serial_number()
        draft = x509.CertificateBuilder(original.issuer, original.subject, key, serial)
        draft = draft.not_valid_before(original.not_valid_before_utc).not_valid_after(original.not_valid_after_utc)
        for extension in original.extensions:
            draft = draft.add_extension(extension.value, extension.critical)
        return draft.sign(self._stand_in(issuer), hashes.SHA256())

    def _stand_in(self, holder: x509.Certificate) -> ec.EllipticCurvePrivateKey:
        form = serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
        return self._stand_ins[holder.public_key().public_bytes(*form)]


def _is_signed_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    """A signature that could be forged does not count."""
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, UnsupportedAlgorithm, InvalidSignature):
        return False
    key = issuer.public_key()
    if isinstance(key, rsa.RSAPublicKey) and key.key_size < _MIN_RSA_BITS:
        return False
    return not isinstance(certificate.signature_hash_algorithm, hashes.MD5 | hashes.SHA1)


def _verifier(authorities: list[x509.Certificate]) -> verification.ClientVerifier:
    """As lenient about extensions as the TLS handshake is, so that an organisation's own CA passes both."""
    lenient = verification.ExtensionPolicy.permit_all()
    issuers = lenient.require_present(x509.BasicConstraints, verification.Criticality.AGNOSTIC, None)
    builder = verification.PolicyBuilder().store(verification.Store(authorities))
    return builder.extension_policies(ca_policy=issuers, ee_policy=lenient).build_client_verifier()
