"""The provider's side: evidence of the confidential VM that this process runs in."""

from splitfl.core.errors import InputError
from splitfl.privacy.attestation.evidence import REPORT_DATA_BYTES, Evidence, Gpu, bound


class NotConfidential(InputError):
    """This machine cannot give a report."""


def evidence(report_data: bytes) -> bytes:
    """A fresh report over 64 bytes, as JSON for `verification.check`. It may wait for the network."""
    if len(report_data) != REPORT_DATA_BYTES:
        raise ValueError(f"a report holds {REPORT_DATA_BYTES} bytes of data")
    found = gpus()
    return from_platform(bound(report_data, found)).model_copy(update={"gpus": found}).encode()


def from_platform(report_data: bytes) -> Evidence:
    raise NotConfidential(
        "the provider does not run in a confidential VM: start it in an AMD SEV-SNP or Intel TDX guest", public=True
    )


def gpus() -> tuple[Gpu, ...]:
    return ()


def require_confidential_gpus() -> None:
    for gpu in gpus():
        if not gpu.confidential:
            raise InputError(f"the provider's {gpu.name} is not in its confidential mode", public=True)
