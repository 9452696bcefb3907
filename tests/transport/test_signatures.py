"""Secure aggregation takes the certificates of an organisation's own CA that the TLS handshake takes, and no others."""

import shutil
import subprocess

import pytest
from cryptography import x509

from splitfl.core.errors import RunError
from splitfl.job.load import build
from splitfl.transport import chains
from splitfl.transport.signatures import Signer
from tests.support.own_ca import CA, Holder, own_kit
from tests.support.peers import assert_talking


def assert_tls_and_signatures_work(peers, kits):
    assert_talking(peers.open("backbone", **kits), peers.open("head", **kits))
    signed, checker = Signer(build(kits), "head").sign(b"key"), Signer(build(kits), "backbone")
    checker.verify("head", b"key", signed)
    with pytest.raises(RunError, match="is not signed"):
        checker.verify("head", b"another key", signed)


def is_trusted(holder, root):
    return chains.is_trusted(holder.chain, [root.certificate])


@pytest.mark.parametrize(
    ("root_kind", "middle_kind", "own_kind"),
    [
        ("Ed25519", None, "P-256"),
        ("P-521", None, "P-384"),
        ("RSA", "Ed25519", "P-256"),
        ("Ed25519", "P-384", "RSA"),
    ],
)
def test_each_kind_of_key_that_the_docs_allow_works(peers, tmp_path, root_kind, middle_kind, own_kind):
    root = Holder("root", root_kind)
    issuer = Holder("middle", middle_kind, root) if middle_kind else root
    kits = own_kit(tmp_path, "head", issuer.issue("head", own_kind), root)
    assert_tls_and_signatures_work(peers, kits | own_kit(tmp_path, "backbone", issuer.issue("backbone"), root))


def test_a_trusted_ca_need_not_be_a_root(peers, tmp_path):
    middle = Holder("middle", "Ed25519", Holder("root", "P-256"))
    kits = own_kit(tmp_path, "head", middle.issue("head"), middle)
    assert_tls_and_signatures_work(peers, kits | own_kit(tmp_path, "backbone", middle.issue("backbone"), middle))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_what_the_openssl_command_issues_without_extensions_works(peers, tmp_path):
    def openssl(words):
        subprocess.run(["openssl", *words.split()], cwd=tmp_path, check=True, capture_output=True)

    openssl("req -new -newkey ed25519 -nodes -subj /CN=root -keyout ca.key -out ca.csr")
    (tmp_path / "ca.ext").write_text("basicConstraints=CA:TRUE")
    openssl("x509 -req -in ca.csr -signkey ca.key -extfile ca.ext -out ca.crt")
    kits = {}
    for role in ("head", "backbone"):
        openssl(f"req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={role} -keyout {role}.key -out csr")
        openssl(f"x509 -req -in csr -CA ca.crt -CAkey ca.key -set_serial 2 -out {role}.crt")
        files = {"ca": "ca.crt", "cert": f"{role}.crt", "key": f"{role}.key"}
        kits |= {f"parties.{role}.tls.{key}": str(tmp_path / name) for key, name in files.items()}
    assert_tls_and_signatures_work(peers, kits)


def test_another_ca_of_the_same_name_is_refused():
    assert not is_trusted(Holder("root", "Ed25519").issue("head"), Holder("root", "Ed25519"))


def test_a_chain_cannot_bring_its_own_root():
    foreign = Holder("root", "Ed25519")
    chain = [foreign.issue("head").certificate, foreign.certificate]
    assert not chains.is_trusted(chain, [Holder("root", "Ed25519").certificate])


def test_a_partys_certificate_vouches_for_no_other():
    root = Holder("root", "Ed25519")
    assert not is_trusted(root.issue("backbone").issue("head"), root)
    assert not is_trusted(root.issue("backbone", "P-256", x509.BasicConstraints(False, None)).issue("head"), root)


def test_an_expired_certificate_or_issuer_is_refused():
    root = Holder("root", "Ed25519")
    assert not is_trusted(root.issue("head", days=-1), root)
    assert not is_trusted(Holder("middle", "P-256", root, days=-1).issue("head"), root)


def test_a_cas_path_length_holds():
    root = Holder("root", "Ed25519", extensions=[x509.BasicConstraints(True, 0)])
    assert is_trusted(root.issue("head"), root)
    assert not is_trusted(Holder("middle", "P-256", root).issue("head"), root)


def test_a_cas_name_constraints_hold():
    root = Holder("root", "Ed25519", extensions=[CA, x509.NameConstraints([x509.DNSName("north.example")], None)])
    assert is_trusted(root.issue("head.north.example"), root)
    assert not is_trusted(root.issue("head.south.example"), root)
