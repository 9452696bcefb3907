import hashlib
import json
import sys
from dataclasses import replace

import pytest

from splitfl.core.errors import InputError
from splitfl.privacy.attestation import guest
from splitfl.privacy.attestation.evidence import Event, decode
from tests.privacy.attestation.conftest import DATA, check
from tests.support import intel
from tests.support.pki import LIST_DAYS, in_days


def test_two_instances_of_one_application_have_one_measurement(tdx):
    first, second = tdx.from_platform(DATA), tdx.from_platform(DATA)
    assert first.report[520:568] != second.report[520:568]
    assert check(tdx, first).measurement == check(tdx, second).measurement


def test_both_versions_of_the_event_log_are_replayed(tdx):
    assert check(tdx, intel.evidence(tdx, DATA, log_version=2)).measurement == tdx.measurement


@pytest.mark.parametrize("offset", [184, 376, 424, 472], ids=["MRTD", "RTMR0", "RTMR1", "RTMR2"])
def test_each_register_of_the_os_image_is_measured(tdx, offset):
    with pytest.raises(InputError, match="is not in privacy"):
        check(replace(tdx, edits=((offset, "00"),)))


def test_another_key_provider_is_another_measurement(tdx):
    events = dict(intel.boot_events(tdx)) | {"key-provider": b'{"name":"kms","id":"0102"}'}
    with pytest.raises(InputError, match="is not in privacy"):
        check(tdx, intel.evidence(tdx, DATA, list(events.items())))


def test_a_log_that_names_another_compose_file_does_not_replay(tdx):
    other = replace(tdx, image="another").from_platform(DATA)
    listed = Event(name="compose-hash", payload=hashlib.sha256(tdx.image.encode()).digest())
    events = tuple(listed if event.name == listed.name else event for event in other.events)
    with pytest.raises(InputError, match="not the one that its quote measured"):
        check(tdx, other.model_copy(update={"events": events}))


def test_a_container_cannot_measure_itself_as_another(tdx):
    other = replace(tdx, image="another")
    events = intel.boot_events(other) + intel.boot_events(tdx)
    with pytest.raises(InputError, match=f"measurement {other.measurement} is not in"):
        check(tdx, intel.evidence(tdx, DATA, events))


@pytest.mark.parametrize("count", [0, 2])
def test_a_boot_names_exactly_one_compose_file(tdx, count):
    events = [event for event in intel.boot_events(tdx) if event[0] != "compose-hash"]
    with pytest.raises(InputError, match="exactly one compose-hash"):
        check(tdx, intel.evidence(tdx, DATA, [("compose-hash", bytes(32))] * count + events))


def test_an_event_cannot_be_renamed_by_moving_its_colon(tdx):
    evidence = json.loads(intel.evidence(tdx, DATA, [("note", b"a:"), *intel.boot_events(tdx)]).encode())
    evidence["events"][0] = {"name": "note:a", "payload": ""}
    with pytest.raises(InputError, match="cannot be read"):
        decode(json.dumps(evidence).encode())


def test_leaving_out_the_log_gives_another_measurement(tdx):
    with pytest.raises(InputError, match="is not in privacy"):
        check(tdx, tdx.from_platform(DATA).model_copy(update={"events": ()}))


def test_gpus_that_dstack_did_not_attest_are_refused(tdx, monkeypatch):
    replace(tdx, gpus=("confidential",)).install(monkeypatch)
    monkeypatch.setattr(guest, "from_platform", tdx.from_platform)
    with pytest.raises(InputError, match="did not check its GPUs' own reports"):
        check(tdx, decode(guest.evidence(DATA)))


def test_a_job_can_accept_another_status(tdx):
    old = replace(tdx, firmware="old")
    with pytest.raises(InputError, match=r"OutOfDate \(INTEL-SA-00837\)"):
        check(old, min_firmware={"tdx": {"statuses": "SWHardeningNeeded"}})
    assert check(old, min_firmware={"tdx": {"statuses": "OutOfDate"}}).firmware.startswith("OutOfDate")


def test_a_job_can_ask_for_a_later_evaluation(tdx):
    with pytest.raises(InputError, match="evaluation 20, where 21 is needed"):
        check(tdx, min_firmware={"tdx": {"evaluation": 21}})


def test_firmware_levels_past_their_date_are_refused(tdx):
    with pytest.raises(InputError, match="firmware levels expired"):
        check(tdx, now=in_days(LIST_DAYS - 5))


def test_a_provider_cannot_rate_its_own_firmware(tdx):
    old = replace(tdx, firmware="old").from_platform(DATA)
    with pytest.raises(InputError, match="quote does not hold"):
        check(tdx, old.model_copy(update={"collateral": old.collateral.replace("OutOfDate", "UpToDate")}))


def test_the_missing_extra_is_named(tdx, monkeypatch):
    monkeypatch.setitem(sys.modules, "dcap_qvl", None)
    with pytest.raises(InputError, match=r"pip install 'splitfl\[attestation\]'"):
        check(tdx)
