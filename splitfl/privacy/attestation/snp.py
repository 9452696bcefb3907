"""Checks a report of AMD SEV-SNP."""

from datetime import datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature

from splitfl.job.attestation import Requirements
from splitfl.privacy.attestation import snp_firmware
from splitfl.privacy.attestation.certificates import Roots, check_revocations, common_name
from splitfl.privacy.attestation.evidence import Evidence, Refused, malformed, untrusted
from splitfl.privacy.attestation.report import BOOT_ONLY, Report, combined
from splitfl.privacy.attestation.snp_format import SIZE, TCB_LAYOUTS, VERSIONS, SnpReport

# The extensions of a VCEK or a VLEK, as in AMD's publication 57230.
_AMD = "1.3.6.1.4.1.3704.1"
_LEVELS = {"bootloader": "3.1", "tee": "3.2", "snp": "3.3", "microcode": "3.8", "fmc": "3.9"}
_CHIP_ID, _CLOUD = "4", "5"


def verify(evidence: Evidence, roots: Roots, asked: Requirements, now: datetime) -> Report:
    report = _parse(evidence)
    leaf, signer, root = map(x509.load_der_x509_certificate, evidence.certificates)
    roots.check([leaf, signer, root], now)
    product = common_name(root.subject).removeprefix("ARK-")
    if product not in TCB_LAYOUTS:
        raise Refused("the provider's processor is not an AMD Milan, Genoa or Turin, which are all that splitfl knows")
    _check_signature(report, leaf)
    _check_endorsement(report, leaf, product)
    _check_guest(report)
    snp_firmware.check(report, product, getattr(asked.min_firmware, product.lower()))
    if evidence.revocations:
        check_revocations(evidence.revocations, root, [signer], now)
    elif asked.require_crl:
        raise Refused(
            "the provider sent no revocation list of AMD's; "
            "ask it to let its VM reach AMD's key service, or set privacy.attestation.require_crl to false"
        )

    levels = ", ".join(f"{name} {level}" for name, level in report.tcb(product).items())
    measurement, covers = report.measurement.hex(), BOOT_ONLY
    parts: dict[str, str] = {}
    if any(report.host_data):
        parts = {"launch digest": measurement, "host data": report.host_data.hex()}
        measurement = combined("sev-snp", parts)
        covers = "what the VM booted, and the host data, where some platforms name the container"
    return Report(
        technology="sev-snp",
        measurement=measurement,
        firmware=f"{product}: {levels}",
        vendor_root=roots.is_vendors(root),
        report_data=report.report_data,
        covers=covers,
        parts=tuple(parts.items()),
    )


def _parse(evidence: Evidence) -> SnpReport:
    if len(evidence.report) != SIZE or len(evidence.certificates) != 3:
        raise malformed()
    report = SnpReport(evidence.report)
    if report.version not in VERSIONS:
        raise Refused(f"the provider's SEV-SNP report has version {report.version}, which needs a later splitfl")
    return report


def _check_signature(report: SnpReport, leaf: x509.Certificate) -> None:
    wrong = untrusted("the signature of the provider's report does not hold")
    key = leaf.public_key()
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP384R1):
        raise wrong
    if not report.is_ecdsa_p384 or report.signing_key is None:
        raise wrong
    try:
        key.verify(encode_dss_signature(*report.signature), report.signed, ec.ECDSA(hashes.SHA384()))
    except InvalidSignature:
        raise wrong from None


def _check_endorsement(report: SnpReport, leaf: x509.Certificate, product: str) -> None:
    """Without this, a key that leaked from old firmware could sign a report that claims new firmware."""
    extensions = {
        one.oid.dotted_string.removeprefix(f"{_AMD}."): one.value.value
        for one in leaf.extensions
        if isinstance(one.value, x509.UnrecognizedExtension)
    }
    for name, level in report.tcb(product).items():
        if extensions.get(_LEVELS[name]) != _der_integer(level):
            raise untrusted("the provider's certificate is for other firmware than its report claims")
    if report.signing_key == "vlek":
        matches = _CLOUD in extensions
    else:
        chip = report.chip_id(product)
        certified = extensions.get(_CHIP_ID)
        matches = certified is not None and (not any(chip) or certified.ljust(64, b"\0") == chip.ljust(64, b"\0"))
    if not matches:
        raise untrusted("the provider's certificate is for another chip than its report names")


def _der_integer(level: int) -> bytes:
    digits = level.to_bytes(level.bit_length() // 8 + 1)
    return bytes([0x02, len(digits)]) + digits


def _check_guest(report: SnpReport) -> None:
    if report.allows_debugging:
        raise Refused("the provider's VM allows debugging, so its host can read it; ask for a VM without that policy")
    if report.allows_migration_agent:
        raise Refused(
            "the provider's VM allows a migration agent, which can export its memory; ask for a VM without that policy"
        )
    if report.vmpl != 0:
        raise Refused(
            "the provider's report was not asked for at the VM's highest privilege level; "
            "ask for a VM that runs splitfl at VMPL 0"
        )
