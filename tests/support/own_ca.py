"""Certificates as an organisation's own CA might issue them."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from tests.support.pki import PEM

KEYS = {
    "Ed25519": ed25519.Ed25519PrivateKey.generate,
    "P-256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "P-384": lambda: ec.generate_private_key(ec.SECP384R1()),
    "P-521": lambda: ec.generate_private_key(ec.SECP521R1()),
    "RSA": lambda: rsa.generate_private_key(65537, 2048),
}
CA = x509.BasicConstraints(True, None)


class Holder:
    """A key with its certificate, which is its own root unless it has an `issuer`."""

    def __init__(self, name, kind, issuer=None, extensions=(CA,), days=1):
        self.key, self.name = KEYS[kind](), x509.Name.from_rfc4514_string(f"CN={name}")
        issuer, now = issuer or self, datetime.now(UTC)
        dates = now - timedelta(2), now + timedelta(days)
        draft = x509.CertificateBuilder(issuer.name, self.name, self.key.public_key(), 7, *dates)
        for extension in extensions:
            draft = draft.add_extension(extension, critical=not isinstance(extension, x509.SubjectAlternativeName))
        digest = None if isinstance(issuer.key, ed25519.Ed25519PrivateKey) else hashes.SHA256()
        self.certificate = draft.sign(issuer.key, digest)
        self.chain = [] if issuer is self else [self.certificate, *issuer.chain]

    def issue(self, name, kind="P-256", *extensions, days=1):
        return Holder(name, kind, self, [x509.SubjectAlternativeName([x509.DNSName(name)]), *extensions], days)


def own_kit(folder, role, holder, trusted):
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    contents = {
        "ca": trusted.certificate.public_bytes(PEM),
        "cert": b"".join(one.public_bytes(PEM) for one in holder.chain),
        "key": holder.key.private_bytes(PEM, *plain),
    }
    for key, data in contents.items():
        (folder / f"{role}.{key}").write_bytes(data)
    return {f"parties.{role}.tls.{key}": str(folder / f"{role}.{key}") for key in contents}
