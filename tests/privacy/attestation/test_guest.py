"""The provider's side, against stand-ins for the kernel, dstack's agent and the vendors' services."""

import json
import socketserver
import struct
import threading
import uuid
from contextlib import ExitStack
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import quote

import pytest
from cryptography import x509

from splitfl.core.errors import RunError
from splitfl.privacy.attestation import collateral, gpu_state, guest, sources
from splitfl.privacy.attestation.evidence import decode
from tests.privacy.attestation.conftest import DATA, check
from tests.support import amd
from tests.support.confidential import Machine
from tests.support.pki import PEM

GUIDS = {
    "vcek": "63da758d-e664-4564-adc5-f4b93be8accd",
    "vlek": "a8074bc2-a25a-483e-aae6-39c045a0b8a1",
    "ask": "4ab7b379-bbac-4fe4-a02f-05aef327c782",
    "ark": "c0b406a4-a803-4952-9743-3fb6014cd0ae",
}


class Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.rfile.read(int(self.headers.get("Content-Length", 0)))))
        body, headers = self.server.pages.get(self.path, (None, {}))
        self.send_response(404 if body is None else 200)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body or b"")

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(kind, address):
            server = stack.enter_context(kind(address, Pages))
            server.pages, server.asked = {}, []
            threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture(autouse=True)
def vendor(serve, tmp_path, monkeypatch):
    """Both vendors' services, on loopback, for a machine that has no device yet."""
    server = serve(socketserver.TCPServer, ("127.0.0.1", 0))
    for variable in ("SPLITFL_AMD_KDS", "SPLITFL_INTEL_PCCS"):
        monkeypatch.setenv(variable, f"http://127.0.0.1:{server.server_address[1]}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(collateral, "_cache", collateral.Cache())
    monkeypatch.setattr(gpu_state, "DEVICES", tmp_path)
    monkeypatch.setattr(sources, "CONFIGFS", tmp_path / "report")
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    monkeypatch.setattr(sources, "DSTACK_SOCKET", Path("dstack.sock"))
    return server


@pytest.fixture
def kernel(monkeypatch):
    """Fills each new entry as configfs does. Returns what was written to each entry that was removed again."""

    def start(provider, outblob, auxblob=b""):
        sources.CONFIGFS.mkdir()
        make, written = Path.mkdir, []

        def mkdir(entry):
            make(entry)
            for name, data in {"provider": f"{provider}\n".encode(), "inblob": b"", "auxblob": auxblob}.items():
                (entry / name).write_bytes(data)
            if outblob:
                (entry / "outblob").write_bytes(outblob)

        class Configfs(type(Path())):
            pass

        Configfs.mkdir = mkdir
        Configfs.rmdir = lambda entry: written.append((entry / "inblob").read_bytes())
        monkeypatch.setattr(sources, "CONFIGFS", Configfs(sources.CONFIGFS))
        return written

    return start


def table(certificates, order="bytes"):
    head, body = b"", b""
    for name, der in certificates.items():
        offset = 24 * (len(certificates) + 1) + len(body)
        head += getattr(uuid.UUID(GUIDS[name]), order) + struct.pack("<II", offset, len(der))
        body += der
    return head + bytes(24) + body


def publish_amd(vendor, evidence, folder, leaf=None):
    chain = b"".join(x509.load_der_x509_certificate(der).public_bytes(PEM) for der in evidence.certificates[1:])
    vendor.pages |= {f"{folder}/cert_chain": (chain, {}), f"{folder}/crl": (evidence.revocations, {})}
    if leaf:
        vendor.pages[f"{folder}/{leaf}"] = (evidence.certificates[0], {})


def publish_intel(vendor, evidence):
    found = json.loads(evidence.collateral)

    def signed(name, field, header):
        body = f'{{"{field}":{found[name]},"signature":"{found[f"{name}_signature"]}"}}'
        return body.encode(), {header: quote(found[f"{name}_issuer_chain"])}

    vendor.pages |= {
        "/sgx/certification/v4/pckcrl?ca=platform&encoding=der": (
            bytes.fromhex(found["pck_crl"]),
            {"SGX-PCK-CRL-Issuer-Chain": quote(found["pck_crl_issuer_chain"])},
        ),
        "/sgx/certification/v4/rootcacrl": (found["root_ca_crl"].encode(), {}),
        "/tdx/certification/v4/tcb?fmspc=B0C06F000000&update=standard": signed(
            "tcb_info", "tcbInfo", "TCB-Info-Issuer-Chain"
        ),
        "/tdx/certification/v4/qe/identity?update=standard": signed(
            "qe_identity", "enclaveIdentity", "SGX-Enclave-Identity-Issuer-Chain"
        ),
    }


def test_an_ordinary_machine_gives_no_evidence():
    with pytest.raises(guest.NotConfidential, match="does not run in a confidential VM"):
        guest.evidence(DATA)


def test_another_technology_gives_no_evidence(kernel):
    written = kernel("arm_cca_guest", b"token")
    with pytest.raises(guest.NotConfidential):
        guest.evidence(DATA)
    assert written == [b""]


def test_a_kernel_that_gives_no_report_gets_a_sentence(kernel):
    kernel("tdx_guest", None)
    with pytest.raises(RunError, match="VM gave no report"):
        guest.evidence(DATA)


@pytest.mark.parametrize(
    ("product", "levels"),
    [
        ("Milan", "blSPL=4&teeSPL=2&snpSPL=29&ucodeSPL=222"),
        ("Genoa", "blSPL=4&teeSPL=2&snpSPL=28&ucodeSPL=88"),
        ("Turin", "fmcSPL=1&blSPL=4&teeSPL=2&snpSPL=5&ucodeSPL=88"),
    ],
)
def test_amds_certificates_are_fetched_once(roots, kernel, vendor, product, levels):
    machine = Machine(roots("sev-snp", product))
    made = machine.from_platform(DATA)
    written = kernel("sev_guest", made.report, auxblob=b"\x01" * 100)
    publish_amd(vendor, made, f"/vcek/v1/{product}", f"{amd.chip_id(product).hex()}?{levels}")
    for _ in range(2):
        assert check(machine, decode(guest.evidence(DATA))).measurement == machine.measurement
    assert (written, len(vendor.asked)) == ([DATA, DATA], 3)


@pytest.mark.parametrize("order", ["bytes", "bytes_le"])
def test_certificates_that_the_host_supplies_need_no_service(snp, kernel, order):
    made = snp.from_platform(DATA)
    kernel("sev_guest", made.report, table(dict(zip(["vcek", "ask", "ark"], made.certificates, strict=True)), order))
    assert decode(guest.evidence(DATA)) == made.model_copy(update={"revocations": b""})


def test_a_clouds_key_comes_from_the_host_and_its_chain_from_amd(snp, kernel, vendor):
    made = replace(snp, vlek=True).from_platform(DATA)
    kernel("sev_guest", made.report, table({"vlek": made.certificates[0]}))
    publish_amd(vendor, made, "/vlek/v1/Genoa")
    assert decode(guest.evidence(DATA)) == made


@pytest.mark.parametrize(("name", "variable"), [("snp", "SPLITFL_AMD_KDS"), ("tdx", "SPLITFL_INTEL_PCCS")])
def test_a_service_that_does_not_answer_gets_a_sentence(request, kernel, name, variable):
    made = request.getfixturevalue(name).from_platform(DATA)
    kernel({"snp": "sev_guest", "tdx": "tdx_guest"}[name], made.report)
    with pytest.raises(RunError, match=f"name a mirror in {variable}"):
        guest.evidence(DATA)


def test_intels_collateral_is_fetched_once(tdx, kernel, vendor):
    made = tdx.from_platform(DATA)
    kernel("tdx_guest", made.report)
    publish_intel(vendor, made)
    assert [decode(guest.evidence(DATA)).report for _ in range(2)] == [made.report] * 2
    assert sorted(path for path, _ in vendor.asked) == sorted(vendor.pages)


def test_dstacks_agent_gives_the_quote_and_its_log(tdx, serve, vendor):
    made = tdx.from_platform(DATA)
    log = [{"imr": 0, "event": "", "event_payload": "0954"}]
    log += [{"imr": 3, "event": event.name, "event_payload": event.payload.hex()} for event in made.events]
    agent = serve(socketserver.UnixStreamServer, "dstack.sock")
    agent.pages["/GetQuote"] = (json.dumps({"quote": made.report.hex(), "event_log": json.dumps(log)}).encode(), {})
    publish_intel(vendor, made)
    assert check(tdx, decode(guest.evidence(DATA))).measurement == tdx.measurement
    assert json.loads(agent.asked[0][1]) == {"report_data": DATA.hex()}


def test_an_agent_that_gives_no_quote_gets_a_sentence(serve):
    serve(socketserver.UnixStreamServer, "dstack.sock")
    with pytest.raises(RunError, match="agent gave the provider no TDX quote"):
        guest.evidence(DATA)


def test_the_cache_refreshes_and_outlasts_an_outage():
    clock, answers = [0], [OSError(), b"first", OSError(), b"second"]
    cache = collateral.Cache(lambda: clock[0])

    def fetch():
        answer = answers.pop(0)
        if isinstance(answer, OSError):
            raise answer
        return answer

    def at(seconds):
        clock[0] = seconds
        return cache.get("list", fetch)

    day = 86_400
    seen = [at(seconds) for seconds in (0, 1, 60, 3600, day, day + 1, day + 3600)]
    assert seen == [None, None, b"first", b"first", b"first", b"first", b"second"]
