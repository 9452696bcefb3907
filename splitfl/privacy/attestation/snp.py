"""Checks a report of AMD SEV-SNP."""

from datetime import datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature

from splitfl.privacy.attestation.evidence import Evidence, Refused
from splitfl.privacy.attestation.report import Report


def verify(evidence: Evidence, root: x509.Certificate | None, now: datetime) -> Report:
    raw = evidence.report
    leaf, signer, top = (x509.load_der_x509_certificate(der) for der in evidence.certificates)
    if top != root:
        raise Refused("the provider's certificates do not lead to AMD's root")
    signer.verify_directly_issued_by(top)
    leaf.verify_directly_issued_by(signer)
    key = leaf.public_key()
    assert isinstance(key, ec.EllipticCurvePublicKey)
    r, s = (int.from_bytes(raw[start : start + 72], "little") for start in (0x2A0, 0x2E8))
    try:
        key.verify(encode_dss_signature(r, s), raw[:0x2A0], ec.ECDSA(hashes.SHA384()))
    except InvalidSignature:
        raise Refused("the signature of the provider's report is wrong") from None
    if int.from_bytes(raw[8:16], "little") >> 19 & 1:
        raise Refused("the provider's VM allows debugging")
    return Report("sev-snp", raw[0x90:0xC0].hex(), f"SNP {raw[0x186]}", False, raw[0x50:0x90])
