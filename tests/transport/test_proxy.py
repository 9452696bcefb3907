"""Links through an HTTP CONNECT proxy. Only the test's proxy knows the host names, so nothing looks them up."""

import base64
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest

from splitfl.core import hub
from splitfl.core.control import Control
from splitfl.core.errors import InputError, RunError
from splitfl.job.load import build, load
from splitfl.launch.threads import Threads
from splitfl.launch.training import main_of
from splitfl.transport import provision
from splitfl.transport.grpc_network import GrpcNetwork
from splitfl.transport.security import Identity, route_out
from tests.support.attested import AttestedProvider
from tests.support.confidential import Machine, Root
from tests.support.hub import on
from tests.support.jobs import Run, train, write_job
from tests.support.middleboxes import ConnectProxy, clear_proxy_variables
from tests.support.peers import assert_talking
from tests.support.processes import until
from tests.support.service import Provider
from tests.support.sites import found_in, on_disk

FAR = "gpu.provider.example:443"
LOGIN, IN_A_URL = "alice:marmalade-toast@t/w0rd", "alice:marmalade-toast%40t%2Fw0rd"
SECRETS = ["marmalade-toast", base64.b64encode(LOGIN.encode()).decode()]


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    clear_proxy_variables(monkeypatch)


@pytest.fixture
def proxy(peers, monkeypatch):
    with ConnectProxy({FAR: peers.addresses["parties.backbone.address"]}, LOGIN) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://{IN_A_URL}@{proxy.address}")
        yield proxy


@pytest.fixture
def kits(peers, tmp_path):
    return peers.kits(tmp_path / "kits")


def open_head(peers, kits, address=FAR):
    return peers.open("head", **kits["head"], **{"parties.backbone.address": address})


def trouble_of(endpoint):
    return until(lambda: endpoint.trouble.get("backbone")).reason


@pytest.mark.slow
def test_a_site_trains_through_a_proxy_with_mutual_tls(job, shell, peers, proxy, tmp_path):
    settings = job | on("torch") | {"privacy.trust": "provider"}
    written, kits = write_job(tmp_path / "job.yaml", settings), tmp_path / "kits"
    for site in ("owner", "provider"):
        provision.sign(kits, provision.request(kits, site), build(settings, {"parties.backbone.address": FAR}), 1)
    theirs = load([written, kits / "provider/site.yaml"], [f"parties.backbone.listen={proxy.routes[FAR]}"])
    backbone = {"backbone": main_of("backbone", theirs, tmp_path / "provider", Control())}
    owner = shell.start("launch", "--site", "owner", "-c", written, "-c", kits / "owner/site.yaml", "--out", "run")
    with ThreadPoolExecutor() as pool:
        provider = pool.submit(Threads(theirs, Control(), GrpcNetwork(theirs)).run, backbone, tmp_path / "provider")
        output = owner.wait()
        provider.result()
    assert Run(shell.cwd / "run").losses == pytest.approx(train(settings, tmp_path / "alone").losses, rel=1e-5)
    assert set(proxy.asked) == {FAR}
    assert found_in(output.encode() + on_disk(shell.cwd) + on_disk(tmp_path / "provider"), SECRETS) == []


def test_a_link_to_another_site_goes_through_the_proxy(peers, kits, proxy):
    assert_talking(peers.open("backbone", **kits["backbone"]), open_head(peers, kits))
    assert set(proxy.asked) == {FAR}


def test_loopback_never_does(peers, kits, proxy):
    head = peers.open("head", **kits["head"], **{"parties.backbone.via_proxy": True})
    assert_talking(peers.open("backbone", **kits["backbone"]), head)
    assert proxy.asked == []


def test_a_plaintext_link_does_if_the_site_file_asks(peers, proxy):
    asking = {"parties.backbone.address": FAR, "parties.backbone.via_proxy": True, "parties.head.allow_plaintext": True}
    assert_talking(peers.open("backbone"), peers.open("head", **asking))


def test_plaintext_links_and_those_within_a_site_stay_direct(kits, proxy):
    def is_proxied(peer, settings):
        return bool(Identity.of(build(settings), "head").route(peer, "host.example:7400").proxy)

    assert is_proxied("backbone", kits["head"])
    assert not is_proxied("backbone", {"parties.head.allow_plaintext": True})
    assert not is_proxied("scheduler", kits["head"])
    assert is_proxied("scheduler", kits["head"] | {"parties.scheduler.via_proxy": True})


@pytest.mark.parametrize(
    ("address", "no_proxy", "is_direct"),
    [
        (FAR, "", False),
        (FAR, "other.example, provider.example", True),
        (FAR, ".provider.example", True),
        (FAR, "*.provider.example", True),
        (FAR, "vider.example", False),
        (FAR, "gpu.provider.example:443", True),
        (FAR, "gpu.provider.example:80", False),
        (FAR, "*", True),
        ("192.0.2.7:7401", "192.0.2.0/24", True),
        ("192.0.2.7:7401", "192.0.2.8/30", False),
        ("[2001:db8::7]:7401", "2001:db8::/32", True),
        ("[2001:db8::7]:7401", "", False),
        ("backbone:7401", "", True),
        ("gpu.localhost:7401", "", True),
        ("[::1]:7401", "", True),
    ],
)
def test_no_proxy_and_local_names_bypass_it(monkeypatch, address, no_proxy, is_direct):
    monkeypatch.setenv("https_proxy", "proxy.example:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (route_out(address).proxy is None) == is_direct


@pytest.mark.parametrize(
    "url",
    [
        "socks5://a:marmalade-toast@proxy:1080",
        "https://a:marmalade-toast@proxy",
        "http://marmalade-toast:12/34@proxy:3128",
    ],
)
def test_a_variable_that_cannot_be_used_is_named_and_not_quoted(monkeypatch, url):
    monkeypatch.setenv("https_proxy", url)
    with pytest.raises(InputError, match="https_proxy must be http://HOST:PORT") as refused:
        route_out(FAR)
    assert "marmalade-toast" not in str(refused.value)


def test_a_download_from_the_hub_does_not_quote_it_either(monkeypatch, ports, tmp_path):
    monkeypatch.setenv("https_proxy", f"http://alice:marmalade-toast/w0rd@{ports.take()}")
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"https://{ports.take()}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    huggingface_hub.close_session()
    with pytest.raises(InputError, match=r"https_proxy.*percent-encode") as refused:
        hub.folder("org/model", ["*"], "model.pretrained")
    assert "marmalade-toast" not in str(refused.value)


@pytest.mark.parametrize(
    ("login", "fault"), [("", "needs a login"), ("alice:marmalade-toast@", "did not accept the login")]
)
def test_a_proxy_that_wants_another_login_is_named(peers, kits, proxy, monkeypatch, login, fault):
    monkeypatch.setenv("HTTPS_PROXY", f"http://{login}{proxy.address}")
    reason = trouble_of(open_head(peers, kits))
    assert f"the proxy {proxy.address} {fault} (status 407)" in reason and "marmalade-toast" not in reason


@pytest.mark.parametrize("address", ["elsewhere.example:443", "192.0.2.7:443"])
def test_a_proxy_that_forbids_the_host_is_named(peers, kits, proxy, address):
    reason = trouble_of(open_head(peers, kits, address))
    assert f"the proxy {proxy.address} refuses to connect to {address} (status 403)" in reason


def test_a_proxy_that_is_down_is_named(peers, kits, ports, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://{IN_A_URL}@{(address := ports.take())}")
    assert trouble_of(open_head(peers, kits)).startswith(f"no answer from the proxy {address} ")


def test_a_peer_that_the_proxy_cannot_reach_yet_is_waited_for(peers, kits, proxy):
    head = open_head(peers, kits)
    assert trouble_of(head) == f"no answer at {FAR} through the proxy {proxy.address} (status 503)"
    assert_talking(peers.open("backbone", **kits["backbone"]), head)


def test_a_wrong_certificate_is_still_explained(peers, kits, proxy, tmp_path):
    peers.open("backbone", **peers.kits(tmp_path / "other")["backbone"])
    assert "is not from the CA in" in trouble_of(open_head(peers, kits))


def test_the_status_names_a_proxy_that_refuses(kits, proxy):
    with pytest.raises((InputError, RunError), match=f"the proxy {proxy.address} refuses"):
        GrpcNetwork(build(kits["head"])).status("head", "backbone", "elsewhere.example:443")


def test_a_tenant_reaches_the_service(proxy, ports, tmp_path):
    provider = Provider(tmp_path, ports)
    with provider.running():
        assert provider.client("acme").jobs() == []
        proxy.routes[FAR], provider.address = provider.address, FAR
        assert provider.client("acme").jobs() == []
        provider.address = "elsewhere.example:443"
        with pytest.raises(InputError, match=f"the proxy {proxy.address} refuses"):
            provider.client("acme").jobs()


def test_a_tenant_attests_the_service(proxy, ports, tmp_path, tmp_path_factory, monkeypatch):
    provider = AttestedProvider(Machine(Root.create(tmp_path_factory.mktemp("root"))), tmp_path, ports)
    with provider.running(monkeypatch):
        assert provider.client("acme").jobs() == []
        proxy.routes[FAR], provider.address = provider.address, FAR
        assert provider.client("acme").jobs() == []
    assert set(proxy.asked) == {FAR}
