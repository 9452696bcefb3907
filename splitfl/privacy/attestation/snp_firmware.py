"""The lowest firmware of AMD's that an owner accepts. AMD publishes it only in security bulletins."""

from dataclasses import dataclass

from splitfl.job.attestation import AmdFirmware
from splitfl.privacy.attestation.evidence import Refused
from splitfl.privacy.attestation.snp_format import TCB_OFFSETS, SnpReport


@dataclass(frozen=True)
class Bulletins:
    # AMD-SB-3034.
    snp: int
    # AMD-SB-3027, by the processor's family, model and stepping.
    microcode: dict[tuple[int, int, int], int]
    # AMD-SB-3020: from this SNP level on, this bit of the mitigation vector says that the fix is in force.
    mitigation_since: int
    mitigation_bit: int
    # AMD-SB-3015: from this SNP level on, the firmware says that it found no aliased memory.
    alias_check_since: int | None


BULLETINS = {
    "Milan": Bulletins(0x1D, {(0x19, 0x01, 1): 0xDE, (0x19, 0x01, 2): 0x47}, 0x1B, 1, 0x17),
    "Genoa": Bulletins(0x1C, {(0x19, 0x11, 1): 0x56, (0x19, 0x11, 2): 0x51, (0x19, 0xA0, 2): 0x1B}, 0x1B, 1, 0x17),
    "Turin": Bulletins(0x05, {(0x1A, 0x02, 1): 0x51, (0x1A, 0x10, 0): 0x4E}, 0x04, 0, None),
}


def check(report: SnpReport, product: str, asked: AmdFirmware) -> None:
    bulletins = BULLETINS[product]
    key = f"privacy.attestation.min_firmware.{product.lower()}"
    snp = bulletins.snp if asked.snp is None else asked.snp
    _check_level(report, product, "snp", snp, key)

    microcode = asked.microcode
    if microcode is None and report.cpuid:
        microcode = bulletins.microcode.get(report.cpuid)
    if microcode is None:
        raise Refused(
            f"splitfl knows no safe microcode level for the provider's kind of {product} processor; "
            f"set {key}.microcode to the level in AMD's bulletins"
        )
    _check_level(report, product, "microcode", microcode, key)

    alias_check = bulletins.alias_check_since is not None and snp >= bulletins.alias_check_since
    if alias_check and not report.alias_check_complete:
        raise Refused(
            "the provider's firmware has not checked its memory for aliases (AMD-SB-3015); "
            "ask the provider to update its BIOS"
        )
    if snp >= bulletins.mitigation_since and not report.mitigations >> bulletins.mitigation_bit & 1:
        raise Refused(
            "the provider's firmware does not show the mitigation of AMD-SB-3020; "
            "ask the provider to update its BIOS and restart the VM"
        )


def _check_level(report: SnpReport, product: str, component: str, lowest: int, key: str) -> None:
    level = min(report.tcb(product, which)[component] for which in TCB_OFFSETS)
    if level < lowest:
        raise Refused(
            f"the provider's report is genuine, but its firmware is too old, with {component} level {level} where "
            f"{lowest} is needed; ask the provider to update it and restart the VM, or lower {key}.{component}"
        )
