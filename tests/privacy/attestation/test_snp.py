import hashlib
from dataclasses import replace

import pytest

from splitfl.core.errors import InputError
from tests.privacy.attestation.conftest import DATA, check
from tests.support import amd
from tests.support.confidential import Machine
from tests.support.pki import revocation_list

TCBS = {"current": 0x38, "reported": 0x180, "committed": 0x1E0, "launch": 0x1F0}


def edited(machine, *edits):
    return replace(machine, edits=edits)


@pytest.fixture(params=["Milan", "Genoa", "Turin"])
def epyc(request, roots):
    return Machine(roots("sev-snp", request.param))


@pytest.mark.parametrize("vlek", [False, True], ids=["VCEK", "VLEK"])
def test_each_generation_is_read_in_its_own_layout(epyc, vlek):
    expected = {
        "Milan": "Milan: bootloader 4, tee 2, snp 29, microcode 222",
        "Genoa": "Genoa: bootloader 4, tee 2, snp 28, microcode 88",
        "Turin": "Turin: fmc 1, bootloader 4, tee 2, snp 5, microcode 88",
    }
    assert check(replace(epyc, vlek=vlek)).firmware == expected[epyc.root.product]


@pytest.mark.parametrize(("firmware", "key", "index"), [("old", "snp", 0), ("old microcode", "microcode", 1)])
def test_old_firmware_passes_only_where_the_job_lowers_that_generations_level(epyc, firmware, key, index):
    old, product = replace(epyc, firmware=firmware), epyc.root.product
    others = {name: {key: 0} for name in ("milan", "genoa", "turin") if name != product.lower()}
    with pytest.raises(InputError, match=rf"min_firmware\.{product.lower()}\.{key}$"):
        check(old, min_firmware=others)
    level = amd.LEVELS[firmware][product][index]
    assert f"{key} {level}" in check(old, min_firmware={product.lower(): {key: level}}).firmware


def test_a_job_can_ask_for_later_firmware(snp):
    with pytest.raises(InputError, match="snp level 28 where 29 is needed"):
        check(snp, min_firmware={"genoa": {"snp": 29}})


@pytest.mark.parametrize("which", ["current", "committed", "launch"])
def test_firmware_that_was_old_at_launch_or_can_be_rolled_back_is_refused(snp, which):
    with pytest.raises(InputError, match="firmware is too old"):
        check(edited(snp, (TCBS[which], amd.tcb_version("Genoa", "old").hex())))


def test_a_key_of_old_firmware_cannot_claim_new_firmware(epyc):
    current = amd.tcb_version(epyc.root.product, "current").hex()
    with pytest.raises(InputError, match="for other firmware than its report claims"):
        check(edited(replace(epyc, firmware="old"), *((offset, current) for offset in TCBS.values())))


@pytest.mark.parametrize(
    ("offset", "value", "cause"),
    [
        (0x00, "01", "has version 1"),
        (0x00, "06", "has version 6"),
        (0x30, "02", "VMPL 0"),
        (0x30, "ffffffff", "VMPL 0"),
        (0x34, "02", "signature .* does not hold"),
        (0x40, "01", "aliases"),
        (0x48, "04", "another chip"),
        (0x48, "1c", "signature .* does not hold"),
        (0x18A, "07", "knows no safe microcode level"),
        (0x1A0, "ff", "another chip"),
        (0x1F8, "00", "mitigation of AMD-SB-3020"),
        (0x200, "00", "mitigation of AMD-SB-3020"),
    ],
)
def test_a_signed_report_is_refused_for_what_it_says(snp, offset, value, cause):
    with pytest.raises(InputError, match=cause):
        check(edited(snp, (offset, value)))


@pytest.mark.parametrize("version", [2, 3, 4])
def test_earlier_versions_pass_only_under_a_lower_level(snp, version):
    earlier = edited(snp, (0, f"{version:02}"))
    with pytest.raises(InputError, match=r"microcode level|mitigation"):
        check(earlier)
    assert check(earlier, min_firmware={"genoa": {"snp": 23, "microcode": 84}}).measurement == snp.measurement


def test_a_host_may_hide_the_chips_id(snp):
    assert check(edited(snp, (0x1A0, "00" * 64))).measurement == snp.measurement


def test_host_data_is_part_of_the_measurement(snp):
    with_policy = edited(snp, (0xC0, "ab" * 32))
    with pytest.raises(InputError, match="is not in privacy"):
        check(with_policy)
    expected = hashlib.sha384(f"sev-snp\n{snp.measurement}\n{'ab' * 32}\n".encode()).hexdigest()
    assert check(with_policy, measurements=[expected]).measurement == expected


def test_a_revocation_cannot_be_hidden_by_leaving_out_the_list(snp):
    without = replace(snp, revoked=True).from_platform(DATA).model_copy(update={"revocations": b""})
    with pytest.raises(InputError, match="sent no revocation list"):
        check(snp, without)
    assert check(snp, without, require_crl=False).measurement == snp.measurement


def test_a_revocation_list_from_another_key_is_refused(snp):
    forged = revocation_list(snp.root.name, snp.root.key("signer"))
    with pytest.raises(InputError, match="revocation list is not signed"):
        check(snp, snp.from_platform(DATA).model_copy(update={"revocations": forged}))
