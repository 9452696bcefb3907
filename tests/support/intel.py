"""Stands in for Intel, its processors and dstack: TDX quotes, collateral and event logs in their real formats."""

import hashlib
import json
import os
import struct

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature

from splitfl.privacy.attestation.evidence import Event, Evidence
from tests.support.pki import LIST_DAYS, PEM, certificate, in_days, revocation_list

FMSPC = bytes.fromhex("b0c06f000000")
QE_VENDOR = bytes.fromhex("939a7233f79c4ca9940a0db3957f0607")
QE_SIGNER = b"\xdc" * 32
SVN = {"current": 5, "old": 2}
# MRTD, and RTMR0 to RTMR2.
OS_IMAGE = [bytes([number]) * 48 for number in (0xD0, 0xA0, 0xA1, 0xA2)]
KEY_PROVIDER = "6b" * 32
PLATFORM = "Intel SGX PCK Platform CA"


def boot_events(machine):
    events = [
        ("system-preparing", b""),
        ("app-id", os.urandom(20)),
        ("compose-hash", hashlib.sha256(machine.image.encode()).digest()),
        ("instance-id", os.urandom(20)),
        ("boot-mr-done", b""),
    ]
    if machine.gpus:
        events.append(("gpu-attestation", b'{"version":3,"provider":"nvidia"}'))
    events.append(("key-provider", json.dumps({"name": "local-sgx", "id": KEY_PROVIDER}).encode()))
    return [*events, ("system-ready", b"")]


def rtmr3(events, version=1):
    register = bytes(48)
    for name, payload in events:
        entry = b"\x01\x00\x00\x08:%s:%s" % (name.encode(), payload)
        if version == 2:
            entry = f'{{"name":"{name}","payload":"{payload.hex()}","type":134217729}}'.encode()
        register = hashlib.sha384(register + hashlib.sha384(entry).digest()).digest()
    return register


def evidence(machine, report_data, events=None, log_version=1):
    root = machine.root
    events = boot_events(machine) if events is None else events
    platform = certificate(PLATFORM, root.key("signer"), root.name, root.key("root"), serial=2, ca=True)
    key = ec.generate_private_key(ec.SECP256R1())
    extension = _sgx_extension(SVN[machine.firmware])
    leaf = certificate("Intel SGX PCK Certificate", key, PLATFORM, root.key("signer"), 3, extensions=[extension])
    body = _body(machine, report_data, rtmr3(events, log_version))
    return Evidence(
        technology="tdx",
        report=_quote(body, key, _pem(leaf, platform, root.certificate)),
        collateral=json.dumps(_collateral(machine, platform)),
        events=tuple(Event(name=name, payload=payload) for name, payload in events),
    )


def _pem(*certificates):
    return "".join(one.public_bytes(PEM).decode() for one in certificates)


def _sign(key, data):
    r, s = decode_dss_signature(key.sign(data, ec.ECDSA(hashes.SHA256())))
    return r.to_bytes(32) + s.to_bytes(32)


def _der(tag, content):
    size = len(content)
    digits = size.to_bytes((size.bit_length() + 7) // 8)
    return bytes([tag]) + (bytes([size]) if size < 128 else bytes([0x80 + len(digits)]) + digits) + content


def _sgx_extension(svn):
    def entry(arcs, tag, content):
        oid = _der(0x06, bytes.fromhex("2a864886f84d010d01") + bytes(arcs))
        return _der(0x30, oid + _der(tag, content))

    levels = [entry([2, number], 0x02, bytes([svn])) for number in range(1, 18)]
    entries = [
        entry([1], 0x04, bytes(16)),
        entry([2], 0x30, b"".join(levels) + entry([2, 18], 0x04, bytes([svn]) * 16)),
        entry([3], 0x04, bytes(2)),
        entry([4], 0x04, FMSPC),
        entry([5], 0x0A, b"\0"),
    ]
    return x509.UnrecognizedExtension(x509.ObjectIdentifier("1.2.840.113741.1.13.1"), _der(0x30, b"".join(entries)))


def _body(machine, report_data, register):
    """The header and the TD report of a quote in version 4."""
    header = struct.pack("<HHIHH16s20x", 4, 2, 0x81, 0, 0, QE_VENDOR)
    module = bytes([5, 0]) + bytes([5]) * 14 + bytes(48 + 48 + 8)
    attributes = struct.pack("<QQ", 1 << 28 | machine.migratable << 29 | machine.debug, 0x602E7)
    mrtd, *rtmrs = OS_IMAGE
    body = bytearray(header + module + attributes + mrtd + bytes(3 * 48) + b"".join(rtmrs) + register + report_data)
    for offset, text in machine.edits:
        body[offset : offset + len(text) // 2] = bytes.fromhex(text)
    return bytes(body)


def _quote(body, platform_key, chain):
    key = ec.generate_private_key(ec.SECP256R1())
    public = key.public_key().public_bytes(serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint)[
        1:
    ]
    authentication = bytes(range(32))
    binding = hashlib.sha256(public + authentication).digest()
    enclave = struct.pack("<48x16s64x32s96xHH60x64s", b"\x11", QE_SIGNER, 2, 4, binding)
    certification = enclave + _sign(platform_key, enclave) + struct.pack("<H", 32) + authentication
    certification += struct.pack("<HI", 5, len(chain)) + chain.encode()
    signature = _sign(key, body) + public + struct.pack("<HI", 6, len(certification)) + certification
    return body + struct.pack("<I", len(signature)) + signature


def _level(tcb, status):
    level = {"tcb": tcb, "tcbDate": "2024-03-13T00:00:00Z", "tcbStatus": status}
    return level if status == "UpToDate" else level | {"advisoryIDs": ["INTEL-SA-00837"]}


def _platform_level(svn, status):
    components = [{"svn": svn}] * 16
    module = [{"svn": 5}, {"svn": 0}, *components[2:]]
    return _level({"sgxtcbcomponents": components, "pcesvn": svn, "tdxtcbcomponents": module}, status)


def _collateral(machine, platform):
    root = machine.root
    dates = {
        "issueDate": f"{in_days(-1):%Y-%m-%dT%H:%M:%SZ}",
        "nextUpdate": f"{in_days(LIST_DAYS - 10):%Y-%m-%dT%H:%M:%SZ}",
        "tcbEvaluationDataNumber": 20,
    }
    tcb_info = {"id": "TDX", "version": 3, **dates, "fmspc": FMSPC.hex().upper(), "pceId": "0000", "tcbType": 0}
    tcb_info["tdxModule"] = {"mrsigner": "00" * 48, "attributes": "00" * 8, "attributesMask": "FF" * 8}
    tcb_info["tcbLevels"] = [_platform_level(SVN["current"], "UpToDate"), _platform_level(SVN["old"], "OutOfDate")]
    qe_identity = {"id": "TD_QE", "version": 2, **dates, "miscselect": "00000000", "miscselectMask": "FFFFFFFF"}
    qe_identity |= {"attributes": "11".ljust(32, "0"), "attributesMask": "FBFFFFFFFFFFFFFF".ljust(32, "0")}
    qe_identity |= {"mrsigner": QE_SIGNER.hex(), "isvprodid": 2, "tcbLevels": [_level({"isvsvn": 4}, "UpToDate")]}

    key = ec.generate_private_key(ec.SECP256R1())
    signer = certificate("Intel SGX TCB Signing", key, root.name, root.key("root"), serial=4)
    collateral = {
        "pck_crl_issuer_chain": _pem(platform, root.certificate),
        "root_ca_crl": revocation_list(root.name, root.key("root")).hex(),
        "pck_crl": revocation_list(PLATFORM, root.key("signer"), [3] if machine.revoked else []).hex(),
    }
    for name, fields in (("tcb_info", tcb_info), ("qe_identity", qe_identity)):
        text = json.dumps(fields, separators=(",", ":"))
        collateral[name] = text
        collateral[f"{name}_signature"] = _sign(key, text.encode()).hex()
        collateral[f"{name}_issuer_chain"] = _pem(signer, root.certificate)
    return collateral
