"""Gets, at the provider, what AMD and Intel publish for checking a report. The owner trusts only their signatures."""

import asyncio
import os
import struct
import threading
import time
import uuid
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from urllib.parse import urlencode

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from splitfl.core import web_file
from splitfl.core.errors import RunError
from splitfl.privacy.attestation import tdx
from splitfl.privacy.attestation.certificates import common_name, load
from splitfl.privacy.attestation.evidence import MAX_BYTES, Evidence
from splitfl.privacy.attestation.snp_format import SnpReport
from splitfl.privacy.attestation.sources import RawReport

# The environment variable that names a mirror, and the vendor's own service.
_AMD = ("SPLITFL_AMD_KDS", "https://kdsintf.amd.com")
_INTEL = ("SPLITFL_INTEL_PCCS", "https://api.trustedservices.intel.com")

_FRESH_SECONDS = 6 * 3600
# AMD's service answers the same question once in ten seconds.
_RETRY_SECONDS = 10
_STALE_RETRY_SECONDS = 600
_TIMEOUT_SECONDS = 60

_PARAMETERS = {"fmc": "fmcSPL", "bootloader": "blSPL", "tee": "teeSPL", "snp": "snpSPL", "microcode": "ucodeSPL"}
# The entries of a host's certificate table, as in AMD's GHCB specification.
_GUIDS = {
    "vcek": uuid.UUID("63da758d-e664-4564-adc5-f4b93be8accd"),
    "vlek": uuid.UUID("a8074bc2-a25a-483e-aae6-39c045a0b8a1"),
    "signer": uuid.UUID("4ab7b379-bbac-4fe4-a02f-05aef327c782"),
    "root": uuid.UUID("c0b406a4-a803-4952-9743-3fb6014cd0ae"),
}
_TABLE_ENTRY = struct.Struct("<16sII")


class Cache:
    """Anyone may ask a provider for a report, so neither an answer nor a failure is asked for again at once."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._entries: dict[Hashable, tuple[float, bytes | None]] = {}

    def get(self, key: Hashable, fetch: Callable[[], bytes]) -> bytes | None:
        """While the service is down, this gives its last answer, if there was one. The owner checks the dates."""
        with self._lock:
            due, value = self._entries.get(key, (self._clock(), None))
            if self._clock() >= due:
                try:
                    value, wait = fetch(), _FRESH_SECONDS
                except (OSError, HTTPException, ValueError):
                    wait = _STALE_RETRY_SECONDS if value else _RETRY_SECONDS
                self._entries[key] = (self._clock() + wait, value)
            return value


_cache = Cache()


def complete(raw: RawReport) -> Evidence:
    if raw.technology == "tdx":
        return Evidence(technology="tdx", report=raw.report, collateral=_intel(raw.report), events=raw.events)
    return _amd(raw)


def _address(service: tuple[str, str]) -> str:
    variable, default = service
    return (os.environ.get(variable) or default).rstrip("/")


def _unreachable(what: str, service: tuple[str, str]) -> RunError:
    variable, default = service
    return RunError(
        f"the provider could not get {what}; let its VM reach {default}, or name a mirror in {variable}", public=True
    )


def _intel(quote: bytes) -> str:
    qvl = tdx.library()
    address = _address(_INTEL)

    async def download() -> bytes:
        found = await asyncio.wait_for(qvl.get_collateral(address, quote), _TIMEOUT_SECONDS)
        return found.to_json().encode()

    def fetch() -> bytes:
        with ThreadPoolExecutor(1) as thread:  # The caller's thread may have an event loop already.
            return thread.submit(asyncio.run, download()).result()

    try:
        platform = qvl.parse_quote(quote).cert_chain_pem_bytes()
    except ValueError:
        raise RunError("the provider's VM gave no TDX quote; check its host's quote service", public=True) from None
    collateral = _cache.get((address, platform), fetch)
    if collateral is None:
        raise _unreachable("Intel's collateral", _INTEL)
    return collateral.decode()


def _amd(raw: RawReport) -> Evidence:
    report = SnpReport(raw.report)
    kind = report.signing_key
    supplied = _table(raw.certificate_table)
    if kind is None or (kind == "vlek" and kind not in supplied):
        raise RunError(
            "the provider's host hides the key that signs its reports; ask it for the certificate", public=True
        )
    leaf = supplied.get(kind)
    product = common_name(leaf.issuer).rpartition("-")[2] if leaf else _product(report)
    folder = f"{_address(_AMD)}/{kind}/v1/{product}"

    if leaf is None:
        levels = {_PARAMETERS[name]: level for name, level in report.tcb(product).items()}
        leaf = _certificates(f"{folder}/{report.chip_id(product).hex()}?{urlencode(levels)}")[0]
    issuers = [supplied[name] for name in ("signer", "root") if name in supplied]
    if len(issuers) != 2 or issuers[0].subject != leaf.issuer:
        issuers = _certificates(f"{folder}/cert_chain")[:2]
    chain = tuple(certificate.public_bytes(Encoding.DER) for certificate in (leaf, *issuers))
    revocations = _download(f"{folder}/crl", x509.load_der_x509_crl) or b""
    return Evidence(technology="sev-snp", report=raw.report, certificates=chain, revocations=revocations)


def _product(report: SnpReport) -> str:
    if report.cpuid is None:
        raise RunError("the provider's SEV-SNP firmware is too old to name its processor; update it", public=True)
    family, model, _ = report.cpuid
    if family != 0x19:
        return "Turin"
    return "Milan" if model < 0x10 else "Genoa"


def _table(table: bytes) -> dict[str, x509.Certificate]:
    """What cannot be read is left out, and so is fetched from AMD. Hosts differ in the byte order of a GUID."""
    found = {}
    for start in range(0, len(table) - _TABLE_ENTRY.size + 1, _TABLE_ENTRY.size):
        guid, offset, length = _TABLE_ENTRY.unpack_from(table, start)
        if not any(guid):
            break
        for name, known in _GUIDS.items():
            if guid in (known.bytes, known.bytes_le):
                with suppress(ValueError):
                    found[name] = load(table[offset : offset + length])[0]
    return found


def _certificates(url: str) -> list[x509.Certificate]:
    data = _download(url, load)
    if data is None:
        raise _unreachable("AMD's certificates", _AMD)
    return load(data)


def _download(url: str, parse: Callable[[bytes], object]) -> bytes | None:
    def fetch() -> bytes:
        with web_file.request(url, "GET") as answer:
            data = answer.read(MAX_BYTES)
        parse(data)  # A proxy's error page is not worth keeping.
        return data

    return _cache.get(url, fetch)
