"""Certificates and revocation lists as AMD (RSA-PSS with SHA-384) and Intel (P-256 with SHA-256) sign them."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

DER, PEM = serialization.Encoding.DER, serialization.Encoding.PEM
CERTIFICATE_DAYS, LIST_DAYS = 365, 30


def in_days(days):
    return datetime.now(UTC) + timedelta(days)


def _name(text):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _sign(builder, key):
    if isinstance(key, rsa.RSAPrivateKey):
        return builder.sign(key, hashes.SHA384(), rsa_padding=padding.PSS(padding.MGF1(hashes.SHA384()), 48))
    return builder.sign(key, hashes.SHA256())


def certificate(name, key, issuer, issuer_key, serial=1, ca=False, extensions=()):
    dates = in_days(-2), in_days(CERTIFICATE_DAYS)
    builder = x509.CertificateBuilder(_name(issuer), _name(name), key.public_key(), serial, *dates)
    builder = builder.add_extension(x509.BasicConstraints(ca, None), critical=True)
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    return _sign(builder, issuer_key)


def revocation_list(issuer, key, serials=()):
    builder = x509.CertificateRevocationListBuilder(_name(issuer), in_days(-1), in_days(LIST_DAYS))
    builder = builder.add_extension(x509.CRLNumber(1), critical=False)
    for serial in serials:
        builder = builder.add_revoked_certificate(x509.RevokedCertificateBuilder(serial, in_days(-1)).build())
    return _sign(builder, key).public_bytes(DER)
