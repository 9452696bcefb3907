"""Stands in for AMD and its processors: SEV-SNP reports, certificates and revocation lists in their real formats."""

import struct

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature

from splitfl.privacy.attestation.evidence import Evidence
from tests.support.pki import DER, certificate, revocation_list

CPUID = {"Milan": (0x19, 0x01, 1), "Genoa": (0x19, 0x11, 1), "Turin": (0x1A, 0x02, 1)}
# SNP and microcode.
LEVELS = {
    "current": {"Milan": (29, 222), "Genoa": (28, 88), "Turin": (5, 88)},
    "old": {"Milan": (24, 222), "Genoa": (23, 88), "Turin": (3, 88)},
    "old microcode": {"Milan": (29, 213), "Genoa": (28, 72), "Turin": (5, 71)},
}
FMC, BOOTLOADER, TEE = 1, 4, 2


def chip_id(product):
    return bytes(range(1, 9 if product == "Turin" else 65))


def tcb_version(product, firmware):
    snp, microcode = LEVELS[firmware][product]
    if product == "Turin":
        return bytes([FMC, BOOTLOADER, TEE, snp, 0, 0, 0, microcode])
    return bytes([BOOTLOADER, TEE, 0, 0, 0, 0, snp, microcode])


def evidence(machine, report_data):
    root, product = machine.root, machine.root.product
    key = ec.generate_private_key(ec.SECP384R1())
    signer_name = f"SEV-VLEK-{product}" if machine.vlek else f"SEV-{product}"
    signer = certificate(signer_name, root.key("signer"), root.name, root.key("root"), serial=2, ca=True)
    leaf_name = "SEV-VLEK" if machine.vlek else "SEV-VCEK"
    leaf = certificate(leaf_name, key, signer_name, root.key("signer"), extensions=_extensions(machine))
    revoked = [2] if machine.revoked else []
    return Evidence(
        technology="sev-snp",
        report=_report(machine, report_data, key),
        certificates=tuple(one.public_bytes(DER) for one in (leaf, signer, root.certificate)),
        revocations=revocation_list(root.name, root.key("root"), revoked),
    )


def _extensions(machine):
    product = machine.root.product
    snp, microcode = LEVELS[machine.firmware][product]
    levels = {"3.1": BOOTLOADER, "3.2": TEE, "3.3": snp, "3.8": microcode}
    if product == "Turin":
        levels["3.9"] = FMC
    values = {oid: bytes([2, 1, level] if level < 128 else [2, 2, 0, level]) for oid, level in levels.items()}
    values["2"] = bytes([0x16, len(product)]) + product.encode()
    if machine.vlek:
        values["5"] = b"\x16\x05cloud"
    else:
        values["4"] = chip_id(product)
    return [
        x509.UnrecognizedExtension(x509.ObjectIdentifier(f"1.3.6.1.4.1.3704.1.{oid}"), value)
        for oid, value in values.items()
    ]


def _report(machine, report_data, key):
    product = machine.root.product
    tcb = tcb_version(product, machine.firmware)
    policy = 0x30000 | machine.migratable << 18 | machine.debug << 19
    fields = {
        0x00: struct.pack("<IIQ", 5, 0, policy),
        0x34: struct.pack("<I8sQI", 1, tcb, 0b100001, machine.vlek << 2),
        0x50: report_data + machine.digest,
        0x160: b"\xff" * 32 + tcb + bytes(CPUID[product]),
        0x1A0: b"" if machine.vlek else chip_id(product),
        0x1E0: tcb,
        0x1F0: struct.pack("<8sQQ", tcb, 0b1011, 0b1011),
    }
    body = bytearray(0x2A0)
    for offset, value in [*fields.items(), *((offset, bytes.fromhex(text)) for offset, text in machine.edits)]:
        body[offset : offset + len(value)] = value
    r, s = decode_dss_signature(key.sign(bytes(body), ec.ECDSA(hashes.SHA384())))
    return bytes(body + r.to_bytes(72, "little") + s.to_bytes(72, "little")).ljust(1184, b"\0")
