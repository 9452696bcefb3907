"""Reports that real machines made, against the roots that splitfl pins."""

import hashlib
import os
from datetime import UTC, datetime
from pathlib import Path

import pytest

from splitfl.core.errors import InputError
from splitfl.job.attestation import Requirements
from splitfl.privacy.attestation import certificates, verification
from splitfl.privacy.attestation.evidence import Evidence
from tests.support.jobs import ROOT
from tests.support.pki import DER

FOLDER = Path(os.environ.get("SPLITFL_REPORTS", ROOT.parent / "shared" / "attestation"))
pytestmark = [
    pytest.mark.skipif(not FOLDER.is_dir(), reason="SPLITFL_REPORTS names no folder of recorded reports"),
    # pytest drops the filter that splitfl sets.
    pytest.mark.filterwarnings("ignore:Parsed a serial number"),
]

JULY_2025 = datetime(2025, 7, 6, tzinfo=UTC)
# The recordings are older than AMD's bulletins, and come without its revocation list.
AS_RECORDED = Requirements(min_firmware={"milan": {"snp": 5, "microcode": 68}}, require_crl=False)


def flipped(data, offset):
    if offset is None:
        return data
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


def milan(name, settings, now=JULY_2025, flip=None, key_of=None):
    report = flipped((FOLDER / f"{name}-report.bin").read_bytes(), flip)
    chain = [one.public_bytes(DER) for one in certificates.load((FOLDER / "amd-milan-chain.pem").read_bytes())]
    vcek = (FOLDER / f"{key_of or name}-vcek.der").read_bytes()
    evidence = Evidence(technology="sev-snp", report=report, certificates=(vcek, *chain))
    return verification.check(evidence.encode(), report[0x50:0x90], settings, now)


def xeon(now, flip=None):
    quote = flipped((FOLDER / "tdx-quote.bin").read_bytes(), flip)
    evidence = Evidence(technology="tdx", report=quote, collateral=(FOLDER / "tdx-collateral.json").read_text())
    return verification.check(evidence.encode(), quote[568:632], Requirements(), now)


def test_the_milan_reports_chain_and_signature_hold():
    report = milan("snp", AS_RECORDED)
    assert report.vendor_root
    assert report.measurement == (FOLDER / "snp-report.bin").read_bytes()[0x90:0xC0].hex()
    assert report.firmware == "Milan: bootloader 3, tee 0, snp 8, microcode 115"


def test_by_default_the_milan_report_is_genuine_but_its_firmware_is_too_old():
    with pytest.raises(InputError, match="is genuine, but its firmware is too old, with snp level 8 where 29"):
        milan("snp", Requirements())


def test_the_milan_certificate_lasts_until_april_2030():
    assert milan("snp", AS_RECORDED, datetime(2030, 4, 3, tzinfo=UTC))
    with pytest.raises(InputError, match="certificate expired on 2030-04-03"):
        milan("snp", AS_RECORDED, datetime(2030, 4, 4, tzinfo=UTC))


@pytest.mark.parametrize("change", [{"flip": 0x90}, {"flip": 0x2A0}, {"key_of": "snp-debug"}], ids=str)
def test_the_milan_report_is_refused_with_a_bit_changed_or_another_chips_key(change):
    with pytest.raises(InputError, match=r"signature .* does not hold"):
        milan("snp", AS_RECORDED, **change)


@pytest.mark.parametrize("settings", [Requirements(), AS_RECORDED], ids=["default", "as recorded"])
def test_the_debug_guest_is_refused_for_its_policy(settings):
    with pytest.raises(InputError, match="allows debugging"):
        milan("snp-debug", settings)


def test_the_tdx_quote_is_up_to_date_in_july_2025():
    report = xeon(JULY_2025)
    assert (report.vendor_root, report.firmware) == (True, "UpToDate in Intel's evaluation 17")
    quote = (FOLDER / "tdx-quote.bin").read_bytes()
    lines = ["tdx", *(quote[start : start + 48].hex() for start in (184, 376, 424, 472, 520, 232)), ""]
    assert report.measurement == hashlib.sha384("\n".join(lines).encode()).hexdigest()


def test_the_tdx_quote_is_refused_today_for_its_revocation_list():
    with pytest.raises(InputError, match="revocation list expired"):
        xeon(None)


@pytest.mark.parametrize("offset", [184, 600, 640, 800])
def test_the_tdx_quote_is_refused_with_a_bit_changed(offset):
    with pytest.raises(InputError, match="quote does not hold"):
        xeon(JULY_2025, offset)
