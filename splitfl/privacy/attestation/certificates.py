"""The roots that an owner trusts, and the checks of certificates that both technologies need."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes

from splitfl.core.errors import InputError
from splitfl.privacy.attestation.evidence import Refused, Technology, untrusted

# AMD gives every chip's certificate the serial number 0.
warnings.filterwarnings("ignore", "Parsed a serial number which wasn't positive")

# The SHA-256 of each root certificate's DER.
VENDOR_ROOTS = {
    "sev-snp": {
        "69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd",  # ARK-Milan
        "4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1",  # ARK-Genoa
        "1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a",  # ARK-Turin
    },
    "tdx": {"44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3"},  # Intel SGX Root CA
}


def load(data: bytes) -> list[x509.Certificate]:
    """Several certificates in PEM, or one in DER."""
    if data.startswith(b"\x30\x82"):
        return [x509.load_der_x509_certificate(data)]
    return x509.load_pem_x509_certificates(data)


def fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex()


def common_name(name: x509.Name) -> str:
    return "".join(str(part.value) for part in name.get_attributes_for_oid(x509.NameOID.COMMON_NAME))


@dataclass(frozen=True)
class Roots:
    vendors: set[str]
    # Those of `privacy.attestation.root`, which take the vendor's place.
    named: set[str] | None

    @classmethod
    def read(cls, technology: Technology, file: str | None) -> "Roots":
        if file is None:
            return cls(VENDOR_ROOTS[technology], None)
        try:
            named = load(Path(file).expanduser().read_bytes())
        except OSError as error:
            raise InputError(f"privacy.attestation.root: cannot read {file}: {error.strerror}") from None
        except ValueError:
            raise InputError(f"privacy.attestation.root: {file} should be a certificate, in PEM or DER") from None
        return cls(VENDOR_ROOTS[technology], set(map(fingerprint, named)))

    def is_vendors(self, root: x509.Certificate) -> bool:
        return fingerprint(root) in self.vendors

    def check(self, chain: Sequence[x509.Certificate], now: datetime) -> None:
        """The chain runs from a leaf to a root."""
        if self.named is None and not self.is_vendors(chain[-1]):
            raise untrusted("the provider's certificates do not lead to AMD's or Intel's root")
        if self.named is not None and fingerprint(chain[-1]) not in self.named:
            raise Refused(
                "the provider's certificates do not lead to privacy.attestation.root; "
                "remove that key to trust AMD's and Intel's roots"
            )
        for certificate, issuer in pairwise(chain):
            try:
                certificate.verify_directly_issued_by(issuer)
            except (InvalidSignature, TypeError, ValueError):
                raise untrusted("a certificate in the provider's chain is not signed by the next") from None
        for certificate in chain:
            check_dates("certificate", certificate.not_valid_before_utc, certificate.not_valid_after_utc, now)


def check_dates(what: str, start: datetime, end: datetime | None, now: datetime) -> None:
    if now < start:
        raise Refused(
            f"the provider's {what} is not valid until {start:%Y-%m-%d %H:%M} UTC; check this machine's clock"
        )
    if end and now > end:
        raise Refused(
            f"the provider's {what} expired on {end:%Y-%m-%d}; "
            "check this machine's clock, and ask the provider to let its VM reach AMD's or Intel's key service"
        )


def check_revocations(
    der: bytes, issuer: x509.Certificate, certificates: Iterable[x509.Certificate], now: datetime
) -> None:
    revoked = x509.load_der_x509_crl(der)
    if revoked.issuer != issuer.subject or not revoked.is_signature_valid(issuer.public_key()):  # type: ignore[arg-type]
        raise untrusted("the provider's revocation list is not signed by the issuer of its certificates")
    check_dates("revocation list", revoked.last_update_utc, revoked.next_update_utc, now)
    serial_numbers = {entry.serial_number for entry in revoked}
    for certificate in certificates:
        if certificate.issuer == issuer.subject and certificate.serial_number in serial_numbers:
            raise untrusted("a certificate in the provider's chain has been revoked")
