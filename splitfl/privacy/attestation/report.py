"""What a provider's evidence has shown."""

import hashlib
from dataclasses import dataclass

from splitfl.privacy.attestation.evidence import Gpu, Technology

NAMES = {"sev-snp": "AMD SEV-SNP", "tdx": "Intel TDX"}

BOOT_ONLY = "what the VM booted, which includes splitfl only if the OS image does"


@dataclass(frozen=True)
class Report:
    technology: Technology
    # The value that a job lists, in hexadecimal.
    measurement: str
    firmware: str
    # Whether the chain ends at AMD's or Intel's root, and not at one that the job names.
    vendor_root: bool
    report_data: bytes
    # What the measurement tells of, in words.
    covers: str
    gpus: tuple[Gpu, ...] = ()
    # What the measurement was made from, by name.
    parts: tuple[tuple[str, str], ...] = ()

    def describe(self) -> str:
        root = "the vendor's" if self.vendor_root else "not a vendor's, but the one in privacy.attestation.root"
        gpus = ", ".join(f"{gpu.name} ({gpu.mode})" for gpu in self.gpus)
        rows = [
            ("technology", NAMES[self.technology]),
            ("root", root),
            ("firmware", self.firmware),
            ("GPUs", gpus or "none"),
            *self.parts,
            ("covers", self.covers),
            ("measurement", self.measurement),
        ]
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:<{width}}  {value}" for name, value in rows)


def combined(kind: str, parts: dict[str, str]) -> str:
    """One measurement for several registers: what `printf '%s\\n' KIND PART... | sha384sum` gives."""
    lines = "".join(f"{line}\n" for line in (kind, *parts.values()))
    return hashlib.sha384(lines.encode()).hexdigest()
