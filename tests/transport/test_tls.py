"""Mutual TLS: who is let in, who is refused, and that the others go on."""

import shutil
import stat
import subprocess
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.hashes import SHA256

from splitfl.core.errors import InputError, RunError
from splitfl.job.load import build, flatten, load
from splitfl.transport import security
from splitfl.transport.authority import Authority
from splitfl.transport.grpc_network import GrpcNetwork
from splitfl.transport.provision import provision
from tests.support.peers import assert_talking, linked
from tests.support.processes import ROLES


@pytest.fixture
def kits(peers, tmp_path):
    return peers.kits(tmp_path / "kits")


@pytest.fixture
def pair(peers, kits):
    """A backbone and a head, which must still be talking after the test."""
    backbone, head = peers.open("backbone", **kits["backbone"]), peers.open("head", **kits["head"])
    linked(backbone, head)
    yield
    assert_talking(backbone, head)
    assert list(backbone.links) == ["head"]


def refusal(peers, **settings):
    with pytest.raises(InputError) as refused:
        peers.open("scheduler", **settings).mailbox.await_links()
    return str(refused.value)


def borrowed(kits, owner, role):
    return {f"parties.{role}.tls": kits[owner][f"parties.{owner}.tls"]}


def expire(folder, role):
    for name, data in Authority.read(folder / "ca").issue(role, days=-0.5).items():
        (folder / role / name).write_bytes(data)


def turn_the_clock_back(monkeypatch):
    """Gets an expired certificate past its holder's own check."""

    class Earlier(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.fromtimestamp(datetime.now().timestamp() - 0.75 * 86_400, zone)

    monkeypatch.setattr(security, "datetime", Earlier)


def test_no_certificate_is_refused(peers, pair):
    assert "needs a certificate" in refusal(peers)


def test_another_cas_kit_is_refused(peers, pair, tmp_path):
    assert "is not from the CA in" in refusal(peers, **peers.kits(tmp_path / "other")["scheduler"])


def test_another_cas_certificate_is_refused_by_the_listener(peers, pair, tmp_path):
    foreign = peers.kits(tmp_path / "other")["scheduler"]
    shutil.copy(tmp_path / "kits" / "ca" / "ca.crt", tmp_path / "other" / "scheduler")
    assert "did not accept" in refusal(peers, **foreign)


def test_an_expired_certificate_is_refused_by_its_holder_and_by_the_listener(peers, kits, pair, tmp_path, monkeypatch):
    expire(tmp_path / "kits", "scheduler")
    assert "expired on" in refusal(peers, **kits["scheduler"])
    turn_the_clock_back(monkeypatch)
    assert "did not accept" in refusal(peers, **kits["scheduler"])


def test_a_listeners_expired_certificate_is_refused(peers, kits, tmp_path, monkeypatch):
    expire(tmp_path / "kits", "backbone")
    with monkeypatch.context() as patch:
        turn_the_clock_back(patch)
        peers.open("backbone", **kits["backbone"])
    assert "has expired" in refusal(peers, **kits["scheduler"])


def test_a_heads_certificate_cannot_claim_to_be_the_backbone(peers, kits):
    with pytest.raises(InputError, match="is for head, not for backbone"):
        peers.open("backbone", **borrowed(kits, "head", "backbone"))
    peers.open("backbone", **borrowed(kits, "head", "backbone"), **{"parties.backbone.certificate_name": "head"})
    assert "is not for backbone" in refusal(peers, **kits["scheduler"])


def test_a_heads_certificate_cannot_claim_to_be_the_scheduler(peers, kits, pair):
    settings = borrowed(kits, "head", "scheduler") | {"parties.scheduler.certificate_name": "head"}
    assert "its certificate is for head, not for scheduler" in refusal(peers, **settings)


def test_a_plaintext_listener_is_refused(peers, kits):
    peers.open("backbone")
    assert "does not use TLS" in refusal(peers, **kits["scheduler"])


def test_plaintext_is_for_loopback_unless_allowed():
    # From the range that is reserved for documentation. Nothing is dialled.
    address = "192.0.2.1:7401"
    with pytest.raises(InputError, match=r"not a loopback address.*parties\.head\.allow_plaintext"):
        security.Identity.of(build({}), "head").check_address(address)
    security.Identity.of(build({"parties.head.allow_plaintext": True}), "head").check_address(address)
    assert all(map(security.is_loopback, ["127.0.0.2:1", "[::1]:1", "LocalHost:1"]))
    assert not any(map(security.is_loopback, ["0.0.0.0:1", "[::]:1", "localhost.example:1"]))


def test_a_listener_on_all_interfaces_needs_a_certificate(peers):
    with pytest.raises(InputError, match="not a loopback address"):
        peers.open("backbone", **{"parties.backbone.listen": "0.0.0.0:7401"})


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
@pytest.mark.parametrize("ca_key", ["rsa:2048", "ed25519", "ec -pkeyopt ec_paramgen_curve:P-521"])
def test_each_organisations_own_ca_works(peers, tmp_path, ca_key):
    def certify(name, *options):
        key = ["rsa:2048"] if options else ca_key.split()
        command = ["openssl", "req", "-x509", "-newkey", *key, "-nodes", "-subj", f"/CN={name}", *options]
        subprocess.run([*command, "-keyout", f"{name}.key", "-out", f"{name}.crt"], cwd=tmp_path, check=True)

    names = {"backbone": "gpu.provider.example", "head": "head.owner.example"}
    for role, name in names.items():
        certify(f"{role}-ca")
        leaf = ["-addext", "basicConstraints=CA:FALSE", "-addext", f"subjectAltName=DNS:{name}"]
        certify(role, "-CA", f"{role}-ca.crt", "-CAkey", f"{role}-ca.key", *leaf)
    common = {f"parties.{role}.certificate_name": name for role, name in names.items()}

    def open_trusting(role, other):
        tls = {"ca": tmp_path / f"{other}-ca.crt", "cert": tmp_path / f"{role}.crt", "key": tmp_path / f"{role}.key"}
        return peers.open(role, **common, **{f"parties.{role}.tls.{key}": str(path) for key, path in tls.items()})

    assert_talking(open_trusting("backbone", "head"), open_trusting("head", "backbone"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tls.key", "../head/tls.key", "is not the key of"),
        ("tls.key", "tls.crt", "not a PEM private key"),
        ("ca.crt", "site.yaml", "holds no PEM certificate"),
    ],
)
def test_a_kit_that_is_mixed_up_is_named(peers, kits, tmp_path, name, content, message):
    folder = tmp_path / "kits" / "scheduler"
    shutil.copy(folder / content, folder / name)
    assert message in refusal(peers, **kits["scheduler"])


def test_kits_are_private_and_can_be_moved_and_renewed(tmp_path):
    config, folder = (
        build({"parties.backbone.address": "gpu.example:443", "parties.scheduler.address": "inside:7400"}),
        tmp_path / "kits",
    )
    assert set(provision(folder, config, 30)) == set(ROLES)
    assert {stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")]} == {0o700, 0o600}
    assert [path.parent.name for path in folder.rglob("ca.key")] == ["ca"]
    with pytest.raises(InputError, match="already holds all the kits"):
        provision(folder, config, 30)

    (folder / "owner.yaml").unlink()
    assert provision(folder, build(), 30) == []
    owner = load([folder / "owner.yaml"])
    assert (owner.address("backbone"), owner.node("head").tls.key) == ("gpu.example:443", str(folder / "head/tls.key"))

    moved = shutil.move(folder / "backbone", tmp_path / "moved")
    site = load([moved / "site.yaml"]).node("backbone")
    assert (site.listen, site.tls.key) == ("0.0.0.0:443", str(moved / "tls.key"))
    assert "inside" not in (moved / "site.yaml").read_text()
    assert provision(folder, config, 30) == ["backbone"]
    assert (folder / "backbone" / "ca.crt").read_bytes() == (moved / "ca.crt").read_bytes()


def reissue(kits_folder, role, key, alternatives, days=90):
    """As an organisation's own CA might."""
    authority = serialization.load_pem_private_key((kits_folder / "ca/ca.key").read_bytes(), None)
    issuer = x509.load_pem_x509_certificate((kits_folder / "ca/ca.crt").read_bytes()).subject
    subject, now = x509.Name.from_rfc4514_string(f"CN={role}"), datetime.now(UTC)
    draft = x509.CertificateBuilder(issuer, subject, key.public_key(), 7, now - timedelta(1), now + timedelta(days))
    certificate = draft.add_extension(x509.SubjectAlternativeName(alternatives), False).sign(authority, SHA256())
    (kits_folder / role / "tls.crt").write_bytes(certificate.public_bytes(pem := serialization.Encoding.PEM))
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (kits_folder / role / "tls.key").write_bytes(key.private_bytes(pem, *plain))


@pytest.mark.parametrize("kind", ["Ed25519", "P-521"])
def test_a_key_that_the_handshake_cannot_use_is_named(peers, kits, tmp_path, kind):
    key = ed25519.Ed25519PrivateKey.generate() if kind == "Ed25519" else ec.generate_private_key(ec.SECP521R1())
    reissue(tmp_path / "kits", "scheduler", key, [x509.DNSName("scheduler")])
    assert f"of the type {kind}, which gRPC cannot use" in refusal(peers, **kits["scheduler"])


def test_a_common_name_counts_beside_an_ip_address_but_not_beside_a_dns_name(peers, kits, tmp_path):
    address, key = x509.IPAddress(ip_address("127.0.0.1")), ec.generate_private_key(ec.SECP384R1())
    for role in ("backbone", "head"):
        reissue(tmp_path / "kits", role, key, [address])
    assert_talking(peers.open("backbone", **kits["backbone"]), peers.open("head", **kits["head"]))
    reissue(tmp_path / "kits", "scheduler", key, [address, x509.DNSName("other")])
    assert "is for other, not for scheduler" in refusal(peers, **kits["scheduler"])


@pytest.mark.parametrize(("days", "warnings"), [(29, 1), (31, 0)])
def test_a_certificate_that_expires_within_a_month_is_warned_of_once(peers, kits, tmp_path, caplog, days, warnings):
    reissue(tmp_path / "kits", "head", ec.generate_private_key(ec.SECP256R1()), [x509.DNSName("head")], days)
    for _ in range(2):
        security.Identity.of(build(flatten(kits["head"])), "head")
    assert caplog.text.count(f"lasts only until {(datetime.now(UTC) + timedelta(days)).date()}") == warnings


def test_a_site_file_alone_is_enough_to_ask_one_of_a_chain_for_its_status(peers, tmp_path):
    kit = peers.kits(tmp_path / "kits")["head"]
    own = {key.replace(".head.", ".backbone-1."): value for key, value in kit.items() if ".head." in key}
    with pytest.raises(RunError, match="cannot ask the backbone-1: no answer"):
        GrpcNetwork(build(own, {"parties.backbone-1.certificate_name": "head"})).status(
            "backbone-1", "backbone-1", peers.addresses["parties.backbone.address"]
        )
