"""The owner's side: whether a provider's evidence shows what the job asks for."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from splitfl.job.attestation import Attestation
from splitfl.privacy.attestation import snp
from splitfl.privacy.attestation.evidence import Refused, bound, decode
from splitfl.privacy.attestation.report import Report


def check(
    evidence: bytes,
    report_data: bytes,
    settings: Attestation | None,
    now: datetime | None = None,
    *,
    root: str | None = None,
) -> Report:
    """Without `settings`, any measurement passes, and `root` stands for `privacy.attestation.root`."""
    given = decode(evidence)
    root = settings.root if settings else root
    trusted = x509.load_pem_x509_certificate(Path(root).read_bytes()) if root else None
    report = snp.verify(given, trusted, now or datetime.now(UTC))
    if report.report_data != bound(report_data, given.gpus):
        raise Refused("the provider's report was made for another nonce or key")
    if settings and report.measurement not in settings.measurements:
        raise Refused(f"the provider's measurement {report.measurement} is not in privacy.attestation.measurements")
    return replace(report, gpus=given.gpus)
