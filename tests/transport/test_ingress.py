"""An ingress that routes by TLS server name. The test's proxy leads each host name to it, so nothing looks one up."""

import pytest
from cryptography import x509

from splitfl.core.errors import InputError
from splitfl.job.load import build
from splitfl.transport import provision
from splitfl.transport.authority import Authority
from splitfl.transport.security import certified_names
from tests.support.attested import AttestedProvider
from tests.support.confidential import Machine, Root
from tests.support.middleboxes import ConnectProxy, Ingress, clear_proxy_variables
from tests.support.own_ca import Holder, own_kit
from tests.support.peers import assert_talking
from tests.support.processes import until
from tests.support.service import Provider

HOST = "gpu.provider.example"
FAR = {"parties.backbone.address": f"{HOST}:443"}


@pytest.fixture
def ingress(peers, monkeypatch):
    clear_proxy_variables(monkeypatch)
    with (
        Ingress({HOST: peers.addresses["parties.backbone.address"]}) as ingress,
        ConnectProxy({f"{HOST}:443": ingress.address}) as proxy,
    ):
        monkeypatch.setenv("https_proxy", proxy.address)
        yield ingress


@pytest.fixture
def kits(tmp_path):
    provision.provision(tmp_path, build(FAR), days=1)
    return tmp_path


def kit(folder, role):
    files = {"ca": "ca.crt", "cert": "tls.crt", "key": "tls.key"}
    return {f"parties.{role}.tls": {key: str(folder / name) for key, name in files.items()}}


def issue(kits, folder, names):
    provision.write_private(kits / folder, Authority.read(kits / "ca").issue(names[0], 1, names))
    return kit(kits / folder, "backbone")


def open_head(peers, kits):
    return peers.open("head", **FAR, **kit(kits / "head", "head"))


def trouble_of(endpoint):
    return until(lambda: endpoint.trouble.get("backbone")).reason


def names_in(folder):
    return certified_names(x509.load_pem_x509_certificate((folder / "tls.crt").read_bytes()))


def test_it_routes_a_link_by_the_host_name(peers, kits, ingress):
    assert_talking(peers.open("backbone", **kit(kits / "backbone", "backbone")), open_head(peers, kits))
    assert set(ingress.asked) == {HOST}


@pytest.mark.parametrize("sends_root", [False, True])
def test_it_does_so_with_a_chain_from_an_own_ca(peers, ingress, tmp_path, sends_root):
    root = Holder("root", "Ed25519")
    middle, names = Holder("middle", "P-384", root), x509.SubjectAlternativeName(map(x509.DNSName, ["backbone", HOST]))
    holder = Holder("backbone", "P-256", middle, [names])
    if sends_root:
        holder.chain.append(root.certificate)
    backbone = peers.open("backbone", **own_kit(tmp_path, "backbone", holder, root))
    head = peers.open("head", **FAR, **own_kit(tmp_path, "head", middle.issue("head"), root))
    until(lambda: head.links, 10)
    assert_talking(backbone, head)


def test_a_certificate_for_the_host_and_another_party_is_refused(peers, kits, ingress):
    peers.open("backbone", **issue(kits, "other", ["other", HOST]), **{"parties.backbone.certificate_name": "other"})
    assert trouble_of(open_head(peers, kits)) == f"the certificate at {HOST}:443 is not for backbone"


def test_another_party_cannot_step_in_after_the_certificate_was_checked(peers, kits, ingress, ports):
    """The ingress leads the first connection to the backbone, and gRPC's to another holder of the host name."""
    peers.open("backbone", **kit(kits / "backbone", "backbone"))
    settings = {"parties.backbone.certificate_name": "other", "parties.backbone.address": ports.take()}
    other = peers.open("backbone", **issue(kits, "other", ["other", HOST]), **settings)
    targets = [ingress.routes[HOST]]
    ingress.choose = lambda _: targets.pop() if targets else settings["parties.backbone.address"]
    head = open_head(peers, kits)
    until(lambda: head.links or head.trouble.get("backbone"))
    assert ingress.asked[:2] == [HOST, HOST] and not head.links and not other.ever_linked


def test_a_certificate_without_the_host_name_is_named(peers, kits, ingress):
    peers.open("backbone", **issue(kits, "earlier", ["backbone"]))
    assert f"its certificate lacks the name {HOST}" in trouble_of(open_head(peers, kits))


def test_such_a_certificate_works_where_the_partys_name_is_routed(peers, kits, ingress):
    ingress.routes = {"backbone": ingress.routes[HOST]}
    assert_talking(peers.open("backbone", **issue(kits, "earlier", ["backbone"])), open_head(peers, kits))


def test_a_peer_that_is_not_behind_it_yet_is_no_refusal(peers, kits, ingress):
    assert trouble_of(open_head(peers, kits)).startswith(f"no answer at {HOST}:443")


def behind(ingress, provider, tenant="acme"):
    ingress.routes[HOST] = provider.address
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(provider, "address", f"{HOST}:443")
        return provider.client(tenant)


def test_a_service_gets_its_host_name_from_its_policy_and_keeps_its_tenants(ingress, ports, tmp_path):
    provider = Provider(tmp_path, ports)
    with provider.running(), pytest.raises(InputError, match=f"its certificate lacks the name {HOST}"):
        behind(ingress, provider).jobs()
    with (tmp_path / "policy.yaml").open("a") as policy:
        policy.write(f"host_names: [{HOST}]")
    with provider.running():
        assert provider.client("acme").jobs() == behind(ingress, provider).jobs() == []


def test_so_does_an_attested_one(ingress, ports, tmp_path, tmp_path_factory, monkeypatch):
    machine = Machine(Root.create(tmp_path_factory.mktemp("root")))
    provider = AttestedProvider(machine, tmp_path, ports, host_names=[HOST])
    with provider.running(monkeypatch):
        assert provider.client("acme").jobs() == behind(ingress, provider).jobs() == []
    assert set(ingress.asked) == {HOST}


def test_a_site_is_certified_only_for_the_host_names_that_other_sites_dial(tmp_path):
    config = build(FAR, {"parties.scheduler.address": "scheduler.inside.example:7400"})
    for site in ("owner", "provider"):
        provision.sign(tmp_path, provision.request(tmp_path, site), config, 1)
    assert names_in(tmp_path / "provider") == ["backbone", HOST]
    assert names_in(tmp_path / "owner") == ["scheduler", "embedding", "head"]


@pytest.mark.parametrize("host", ["head", "scheduler.example", "192.0.2.7"])
def test_no_host_is_certified_that_could_pass_for_another_process(tmp_path, host):
    settings = {"parties.backbone.address": f"{host}:443", "parties.scheduler.certificate_name": "scheduler.example"}
    provision.provision(tmp_path, build(settings), days=1)
    assert (names_in(tmp_path / "backbone"), names_in(tmp_path / "scheduler")) == (["backbone"], ["scheduler.example"])
