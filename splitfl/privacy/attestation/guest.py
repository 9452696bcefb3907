"""The provider's side: evidence of the confidential VM that this process runs in."""

from splitfl.core.errors import InputError
from splitfl.privacy.attestation import collateral, sources
from splitfl.privacy.attestation.evidence import REPORT_DATA_BYTES, Evidence, bound
from splitfl.privacy.attestation.gpu_state import gpus
from splitfl.privacy.attestation.sources import NotConfidential

__all__ = ["NotConfidential", "evidence", "gpus", "require_confidential_gpus"]


def evidence(report_data: bytes) -> bytes:
    """A fresh report over 64 bytes, as JSON for `verification.check`.

    The first call waits for AMD's or Intel's service. It raises a `RunError` if that, or the VM, does not answer.
    """
    if len(report_data) != REPORT_DATA_BYTES:
        raise ValueError(f"a report holds {REPORT_DATA_BYTES} bytes of data")
    found = gpus()
    return from_platform(bound(report_data, found)).model_copy(update={"gpus": found}).encode()


def from_platform(report_data: bytes) -> Evidence:
    return collateral.complete(sources.report(report_data))


def require_confidential_gpus() -> None:
    """A machine without a GPU passes."""
    for gpu in gpus():
        if not gpu.confidential:
            raise InputError(f"{gpu.fault()}; the provider must change its mode, or detach it", public=True)
