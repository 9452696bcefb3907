"""What an owner accepts and refuses, whatever the technology."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from splitfl.core.errors import InputError
from splitfl.job.attestation import Attestation, Requirements
from splitfl.job.load import build
from splitfl.privacy.attestation import guest, verification
from splitfl.privacy.attestation.evidence import Gpu, decode
from tests.privacy.attestation.conftest import DATA, check
from tests.support.confidential import Root
from tests.support.pki import CERTIFICATE_DAYS, DER, LIST_DAYS, in_days


def test_a_listed_measurement_under_the_named_root_is_accepted(machine):
    report = check(machine, measurements=["0" * 96, machine.measurement.upper()])
    assert (report.technology, report.measurement) == (machine.root.technology, machine.measurement)
    assert not report.vendor_root
    assert report.describe().splitlines()[-1].split() == ["measurement", machine.measurement]
    assert "not a vendor's" in report.describe()


def test_no_default_trusts_the_test_root(machine):
    for settings in (Requirements(), Attestation(measurements=[machine.measurement])):
        with pytest.raises(InputError, match="do not lead to AMD's or Intel's root"):
            verification.check(machine.from_platform(DATA).encode(), DATA, settings)


def test_another_root_of_the_same_name_is_refused(machine, tmp_path):
    with pytest.raises(InputError, match=r"do not lead to privacy\.attestation\.root"):
        check(machine, root=Root.create(tmp_path, machine.root.technology).file)


def test_a_chain_that_only_ends_with_the_trusted_root_is_refused(machine, tmp_path):
    forged = Root.create(tmp_path, machine.root.technology)
    Path(forged.file).write_bytes(Path(machine.root.file).read_bytes())
    with pytest.raises(InputError, match="not signed by the next"):
        check(replace(machine, root=forged))


def test_the_root_may_be_in_der(machine, tmp_path):
    (tmp_path / "root.der").write_bytes(machine.root.certificate.public_bytes(DER))
    assert check(machine, root=str(tmp_path / "root.der")).measurement == machine.measurement


@pytest.mark.parametrize(("name", "cause"), [("absent.pem", "cannot read"), ("root.key", "should be a certificate")])
def test_a_root_that_cannot_be_read_is_the_owners_mistake(snp, name, cause):
    with pytest.raises(InputError, match=rf"privacy\.attestation\.root: .*{cause}"):
        check(snp, root=f"{snp.root.folder}/{name}")


def test_without_a_list_any_measurement_is_shown_and_the_rest_is_checked(machine):
    other, asked = replace(machine, image="another"), Requirements(root=machine.root.file)
    shown = verification.check(other.from_platform(DATA).encode(), DATA, asked)
    assert shown.measurement == other.measurement
    with pytest.raises(InputError, match="allows debugging"):
        verification.check(replace(other, debug=True).from_platform(DATA).encode(), DATA, asked)


@pytest.mark.parametrize(
    ("knobs", "cause"),
    [
        ({"image": "another"}, r"measurement \w{96} is not in privacy\.attestation\.measurements"),
        ({"debug": True}, "allows debugging"),
        ({"migratable": True}, "allows a migration agent"),
        ({"firmware": "old"}, r"is genuine, but .* privacy\.attestation\.min_firmware"),
        ({"replayed": "00" * 64}, "another nonce or key"),
        ({"revoked": True}, "has been revoked"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_fault_of_the_machine_is_refused_by_its_name(machine, knobs, cause):
    with pytest.raises(InputError, match=cause):
        check(machine, replace(machine, **knobs).from_platform(DATA))


@pytest.mark.parametrize(
    ("days", "cause"),
    [
        (CERTIFICATE_DAYS + 1, "certificate expired"),
        (LIST_DAYS + 1, "revocation list expired"),
        (-3, "certificate is not valid until"),
    ],
)
def test_evidence_is_refused_outside_its_dates(machine, days, cause):
    with pytest.raises(InputError, match=cause):
        check(machine, now=in_days(days))


def test_a_report_that_was_changed_after_signing_is_refused(machine):
    old = machine.from_platform(bytes(reversed(DATA)))
    changed = old.model_copy(update={"report": old.report.replace(bytes(reversed(DATA)), DATA)})
    with pytest.raises(InputError, match="does not hold"):
        check(machine, changed)


def test_confidential_gpus_are_shown(machine, monkeypatch):
    replace(machine, gpus=("confidential",) * 2).install(monkeypatch)
    guest.require_confidential_gpus()
    report = check(machine, decode(guest.evidence(DATA)))
    assert [gpu.mode for gpu in report.gpus] == ["confidential"] * 2
    assert "NVIDIA H100 (confidential)" in report.describe()


@pytest.mark.parametrize("mode", ["off", "devtools"])
def test_both_sides_refuse_a_gpu_in_another_mode(machine, monkeypatch, mode):
    replace(machine, gpus=("confidential", mode)).install(monkeypatch)
    with pytest.raises(InputError, match=rf"not in its confidential mode \({mode}\)"):
        guest.require_confidential_gpus()
    with pytest.raises(InputError, match=rf"not in its confidential mode \({mode}\)"):
        check(machine, decode(guest.evidence(DATA)))


@pytest.mark.parametrize("claimed", [(), (Gpu(name="NVIDIA H100", mode="confidential"),)], ids=["hidden", "changed"])
def test_the_gpus_state_cannot_be_changed_on_the_way(machine, monkeypatch, claimed):
    replace(machine, gpus=("off",)).install(monkeypatch)
    with pytest.raises(InputError, match="another nonce or key"):
        check(machine, decode(guest.evidence(DATA)).model_copy(update={"gpus": claimed}))


@pytest.mark.parametrize(
    "evidence",
    [
        b"",
        b"\xff\xfe",
        b"null",
        b"[" * 100_000,
        b'{"technology": "sgx", "report": ""}',
        b'{"technology": "tdx", "report": "*"}',
        b'{"technology": "tdx", "report": ""}',
        b'{"technology": "sev-snp", "report": ""}',
        b'{"technology": "sev-snp", "report": "", "gpus": [{"name": "\\u001b[2J", "mode": "off"}]}',
    ],
    ids=lambda evidence: ascii(evidence[:45]),
)
def test_what_is_not_evidence_gets_a_sentence(evidence):
    with pytest.raises(InputError, match="evidence cannot be read"):
        verification.check(evidence, DATA, Requirements())


def test_evidence_beyond_a_mebibyte_is_not_read(snp):
    padded = snp.from_platform(DATA).encode() + b" " * 2**20
    with pytest.raises(InputError, match="larger than 1 MiB"):
        verification.check(padded, DATA, Attestation(**snp.settings()))


def damaged(value, chance):
    if isinstance(value, tuple):
        index = chance.randrange(len(value))
        return (*value[:index], damaged(value[index], chance), *value[index + 1 :])
    if isinstance(value, str):
        fields = json.loads(value)
        name = chance.choice(sorted(fields))
        text = damaged(fields[name].encode(), chance).decode("latin-1")
        return json.dumps(fields | {name: chance.choice([text, text, text, None, 7])})
    start = chance.randrange(len(value))
    return chance.choice([value[:start], value[:start] + chance.randbytes(4) + value[start + 4 :]])


def test_damaged_evidence_is_refused_in_one_line_or_says_the_same(machine):
    whole, chance = machine.from_platform(DATA), random.Random(0)
    expected, refusals = check(machine, whole), []
    names = [name for name in ("report", "certificates", "revocations", "collateral") if getattr(whole, name)]
    for name in names * 100:
        try:
            assert check(machine, whole.model_copy(update={name: damaged(getattr(whole, name), chance)})) == expected
        except InputError as error:
            refusals.append(str(error))
    assert len(refusals) > 150
    assert all(refusal.isprintable() for refusal in refusals)


@pytest.mark.parametrize("value", ["abc", "g" * 96, int("1" * 96)], ids=["short", "not hexadecimal", "a number"])
def test_a_measurement_is_96_hexadecimal_digits(value):
    with pytest.raises(InputError, match=r"privacy\.attestation\.measurements.*96 hexadecimal digits"):
        build({"privacy": {"attestation": {"measurements": [value]}}})
