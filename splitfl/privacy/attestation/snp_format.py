"""The layout of an SEV-SNP report, versions 2 to 5, as in AMD's firmware ABI (publication 56860)."""

from dataclasses import dataclass

SIZE = 0x4A0
VERSIONS = range(2, 6)

# For each generation, which byte of a TCB version holds which component's security patch level.
_BEFORE_TURIN = {"bootloader": 0, "tee": 1, "snp": 6, "microcode": 7}
TCB_LAYOUTS = {
    "Milan": _BEFORE_TURIN,
    "Genoa": _BEFORE_TURIN,
    "Turin": {"fmc": 0, "bootloader": 1, "tee": 2, "snp": 3, "microcode": 7},
}
# The VCEK certifies the reported version. The host can go back to the committed one while the guest runs.
TCB_OFFSETS = {"reported": 0x180, "current": 0x38, "committed": 0x1E0, "launch": 0x1F0}


@dataclass(frozen=True)
class SnpReport:
    raw: bytes

    def _number(self, offset: int, size: int) -> int:
        return int.from_bytes(self.raw[offset : offset + size], "little")

    def _bit(self, offset: int, bit: int) -> bool:
        return bool(self._number(offset, 8) >> bit & 1)

    @property
    def version(self) -> int:
        return self._number(0x00, 4)

    @property
    def allows_migration_agent(self) -> bool:
        return self._bit(0x08, 18)

    @property
    def allows_debugging(self) -> bool:
        return self._bit(0x08, 19)

    @property
    def vmpl(self) -> int:
        return self._number(0x30, 4)

    @property
    def is_ecdsa_p384(self) -> bool:
        return self._number(0x34, 4) == 1

    @property
    def alias_check_complete(self) -> bool:
        return self._bit(0x40, 5)

    @property
    def signing_key(self) -> str | None:
        """The chip's own key, or one that AMD issued to a cloud."""
        return {0: "vcek", 1: "vlek"}.get(self._number(0x48, 4) >> 2 & 0b111)

    @property
    def report_data(self) -> bytes:
        return self.raw[0x50:0x90]

    @property
    def measurement(self) -> bytes:
        return self.raw[0x90:0xC0]

    @property
    def host_data(self) -> bytes:
        return self.raw[0xC0:0xE0]

    @property
    def cpuid(self) -> tuple[int, int, int] | None:
        """Family, model and stepping."""
        if self.version < 3:
            return None
        return self.raw[0x188], self.raw[0x189], self.raw[0x18A]

    @property
    def mitigations(self) -> int:
        """The bits that were set at the guest's launch, and still are."""
        if self.version < 5:
            return 0
        return self._number(0x1F8, 8) & self._number(0x200, 8)

    @property
    def signed(self) -> bytes:
        return self.raw[:0x2A0]

    @property
    def signature(self) -> tuple[int, int]:
        return self._number(0x2A0, 72), self._number(0x2E8, 72)

    def chip_id(self, product: str) -> bytes:
        """All zeros if the host hides it."""
        size = 8 if product == "Turin" else 64
        return self.raw[0x1A0 : 0x1A0 + size]

    def tcb(self, product: str, which: str = "reported") -> dict[str, int]:
        return {name: self.raw[TCB_OFFSETS[which] + byte] for name, byte in TCB_LAYOUTS[product].items()}
