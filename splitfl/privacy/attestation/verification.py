"""The owner's side: whether a provider's evidence shows what the job asks for."""

from dataclasses import replace
from datetime import UTC, datetime

from splitfl.core.errors import InputError
from splitfl.job.attestation import Attestation, Requirements
from splitfl.privacy.attestation import snp, tdx
from splitfl.privacy.attestation.certificates import Roots
from splitfl.privacy.attestation.evidence import Refused, bound, decode, malformed, untrusted
from splitfl.privacy.attestation.report import Report

_VERIFIERS = {"sev-snp": snp.verify, "tdx": tdx.verify}


def check(evidence: bytes, report_data: bytes, asked: Requirements, now: datetime | None = None) -> Report:
    """Only an `Attestation` has a list of measurements: with bare `Requirements`, any measurement passes.

    Nothing here uses the network.
    """
    given = decode(evidence)
    roots = Roots.read(given.technology, asked.root)
    moment = (now or datetime.now(UTC)).astimezone(UTC)
    try:
        report = _VERIFIERS[given.technology](given, roots, asked, moment)
    except InputError:
        raise
    except Exception:  # The parsers of X.509, JSON and quotes each raise errors of their own for bad input.
        raise malformed() from None

    if report.report_data != bound(report_data, given.gpus):
        raise untrusted("the provider's report was made for another nonce or key, so it may be a replay")
    for gpu in given.gpus:
        if not gpu.confidential:
            raise Refused(f"{gpu.fault()}; ask the provider to change its mode, or to detach it")
    if isinstance(asked, Attestation) and report.measurement not in asked.measurements:
        raise Refused(
            f"the provider's measurement {report.measurement} is not in privacy.attestation.measurements; "
            "add it only once you have confirmed what it stands for"
        )
    return replace(report, gpus=given.gpus)
