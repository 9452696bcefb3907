"""What an owner refuses of an attested provider, and what such a provider refuses."""

import logging
import shutil
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import yaml
from typer.testing import CliRunner

import splitfl
from splitfl.cli.commands import app
from splitfl.core.control import Control
from splitfl.job.load import build
from splitfl.job.topology import topology_of
from splitfl.launch import submission, supervisor, training
from splitfl.privacy.attestation import guest
from splitfl.provider import policy, service
from splitfl.transport import attested, authority, job_key, signatures
from splitfl.transport.grpc_common import options
from splitfl.transport.grpc_network import GrpcNetwork
from splitfl.transport.wire import attested_pb2
from splitfl.transport.wire import splitfl_pb2 as pb
from tests.support.attested import AttestedProvider, Received
from tests.support.commands import command
from tests.support.confidential import Machine, Root
from tests.support.jobs import write_job
from tests.support.service import Provider


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return Machine(Root.create(tmp_path_factory.mktemp("root")))


@pytest.fixture
def provider(machine, tmp_path, ports):
    return AttestedProvider(machine, tmp_path, ports)


def submit(provider, settings, run, tenant="acme", name=None):
    """As far as the provider's taking the job. No backbone starts."""
    config = build(settings, {"provider": provider.settings(tenant, name)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("splitfl.transport.provider_client.ProviderClient.await_start", lambda _: pb.Job())
        return submission.submit(config, run, ["scheduler"], threading.Event()).provider.job


def assert_only_nonces(received):
    assert set(received.methods) == {"Attest"}
    for call in received.calls:
        assert len(call["request"]) == 34 and len(attested_pb2.Challenge.FromString(call["request"]).nonce) == 32
        assert call["keys"] == {"user-agent", "splitfl-protocol"} and not call["certified"]


@pytest.mark.parametrize(
    ("change", "why"),
    [({"image": "other"}, "is not in privacy.attestation.measurements"), ({"debug": True}, "(?i)debug")],
)
def test_a_wrong_machine_is_sent_only_a_nonce(provider, machine, job, tmp_path, monkeypatch, change, why):
    received = Received(monkeypatch)
    with provider.running(monkeypatch, replace(machine, **change)), pytest.raises(splitfl.InputError, match=why):
        provider.train("acme", job, tmp_path / "run")
    assert_only_nonces(received)


def test_a_report_that_was_good_for_an_earlier_nonce_is_refused(provider, job, tmp_path, monkeypatch):
    received, reports = Received(monkeypatch), []
    with provider.running(monkeypatch):
        real = guest.evidence
        provider.client("acme").jobs()
        monkeypatch.setattr(guest, "evidence", lambda data: reports.append(real(data)) or reports[0])
        provider.client("acme").jobs()
        received.calls.clear()
        with pytest.raises(splitfl.InputError, match="another nonce or key"):
            provider.train("acme", job, tmp_path / "run")
    assert_only_nonces(received)


def test_a_fresh_report_for_another_key_is_refused(provider, job, tmp_path, monkeypatch):
    """As from a relay, which has a key of its own and passes the nonce on."""
    received, (_, theirs) = Received(monkeypatch), authority.self_signed(attested.NAME)
    monkeypatch.setattr(
        "splitfl.provider.attester.Attester._evidence",
        lambda _, nonce: guest.evidence(attested.report_data(nonce, theirs)),
    )
    with provider.running(monkeypatch), pytest.raises(splitfl.InputError, match="another nonce or key"):
        provider.train("acme", job, tmp_path / "run")
    assert_only_nonces(received)


def test_no_default_trusts_the_test_root(provider, machine, job, tmp_path, monkeypatch):
    received = Received(monkeypatch)
    provider.job = {"privacy.attestation": machine.measurement}
    with provider.running(monkeypatch), pytest.raises(splitfl.InputError, match="nothing was sent"):
        provider.train("acme", job, tmp_path / "run")
    assert_only_nonces(received)


@pytest.mark.parametrize("tenants", [("acme",), ()])
def test_a_provider_without_a_report_gets_no_call(machine, job, tmp_path, ports, monkeypatch, tenants):
    received, ordinary = Received(monkeypatch), Provider(tmp_path, ports, tenants)
    wiring = {"address": ordinary.address} | ({"kit": str(tmp_path / "kits/acme")} if tenants else {})
    config = build(job, {"privacy.attestation": machine.settings(), "provider": wiring})
    with ordinary.running(), pytest.raises(splitfl.InputError, match="gives no report"):
        training.simulate(config, tmp_path / "run")
    assert received.calls == []


def test_an_attested_job_never_links_to_a_backbone_that_no_service_started(machine, job, tmp_path):
    config = build(job, {"privacy.attestation": machine.settings(), "privacy.trust": "provider"})
    for sites in ((), ["owner"]):
        with pytest.raises(splitfl.InputError, match="needs a provider's service"):
            supervisor.launch(config, tmp_path / "run", Control(), sites=sites)
    with pytest.raises(splitfl.InputError, match="needs a provider's service"):
        GrpcNetwork(config)("head", topology_of(config))


def test_an_attested_run_does_not_go_on_without_attestation(provider, job, tmp_path, monkeypatch):
    received = Received(monkeypatch)
    with provider.running(monkeypatch):
        submit(provider, job | provider.job, tmp_path / "run")
        received.calls.clear()
        for wiring in ({"provider": provider.settings("acme")}, {}):
            with pytest.raises(splitfl.InputError, match="is a run at an attested provider"):
                supervisor.launch(build(job, wiring, {"privacy.trust": "provider"}), tmp_path / "run", Control())
    assert received.calls == []


def test_a_simulation_leaves_an_attested_run_as_it_is(machine, job, tmp_path):
    job_key.create(tmp_path)
    with pytest.raises(splitfl.InputError, match="is a run at an attested provider; add --provider"):
        training.simulate(build(job, {"privacy.attestation": machine.settings()}), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["provider.key"]


@pytest.mark.slow
def test_a_job_that_was_told_to_add_attestation_goes_on_in_the_same_folder(
    provider, job, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "splitfl")
    with provider.running(monkeypatch):
        with pytest.raises(splitfl.InputError, match=r"give -c a job with privacy\.attestation"):
            submit(provider, job, tmp_path / "run")
        name = submit(provider, job | provider.job, tmp_path / "run")
    assert name == job_key.job_name(job_key.read(tmp_path / "run"))
    assert "provider.key opens it: back that file up" in caplog.text


@pytest.mark.slow
def test_a_job_that_finds_an_ordinary_provider_can_trust_it_in_the_same_folder(machine, job, tmp_path, ports):
    with Provider(tmp_path, ports).running() as ordinary:
        with pytest.raises(splitfl.InputError, match="gives no report"):
            submit(ordinary, job | {"privacy.attestation": machine.settings()}, tmp_path / "run")
        name = submit(ordinary, job, tmp_path / "run")
        assert [one.name for one in ordinary.client("acme").jobs()] == [f"acme/{name}"]


@pytest.mark.slow
def test_a_refusal_keeps_the_key_of_a_job_that_was_taken(provider, machine, job, tmp_path, monkeypatch):
    with provider.running(monkeypatch):
        submit(provider, job | provider.job, tmp_path / "run")
    key = job_key.read(tmp_path / "run")
    with provider.running(monkeypatch, replace(machine, debug=True)), pytest.raises(splitfl.InputError, match="debug"):
        submit(provider, job | provider.job, tmp_path / "run")
    assert job_key.read(tmp_path / "run") == key


def test_a_certificate_that_only_openssl_reads_is_no_attested_service(tmp_path):
    key, certificate = authority.self_signed(attested.NAME)
    version_3, version_2 = bytes.fromhex("a003020102"), bytes.fromhex("a003020101")
    odd = ssl.PEM_cert_to_DER_cert(certificate.decode()).replace(version_3, version_2, 1)
    (tmp_path / "port.pem").write_text(key.decode() + ssl.DER_cert_to_PEM_cert(odd))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0
    context.load_cert_chain(tmp_path / "port.pem")
    with socket.create_server(("127.0.0.1", 0)) as port, ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: context.wrap_socket(port.accept()[0], server_side=True).close())
        assert attested.certificate_at(f"127.0.0.1:{port.getsockname()[1]}") is None


def test_the_log_of_an_ordinary_run_does_not_ask_for_a_key(tmp_path):
    with pytest.raises(splitfl.InputError, match="an ordinary provider reads a job's log itself"):
        command("jobs", "log", tmp_path, "--provider", "127.0.0.1:1")


@pytest.mark.slow
def test_the_list_of_jobs_has_room_for_their_names(provider, job, tmp_path, monkeypatch):
    path = write_job(tmp_path / "job.yaml", job | provider.job)
    with provider.running(monkeypatch):
        submit(provider, job | provider.job, tmp_path / "run")
        listed = command("jobs", "list", "--provider", provider.address, "--kit", tmp_path / "kits/acme", "-c", path)
    heading, row = listed.splitlines()
    assert len(heading) == len(row)


def test_a_users_own_file_does_not_make_a_run_attested(job, tmp_path):
    (tmp_path / "provider.key").write_text("-----BEGIN PRIVATE KEY-----")
    attested.require_service(build(job), tmp_path)
    with pytest.raises(splitfl.InputError, match="is damaged"):
        job_key.read(tmp_path)


def test_attest_shows_lines_that_make_a_job_accept_the_provider(provider, machine, tmp_path, monkeypatch):
    stated = {"measurements": ["MEASUREMENT"], "root": machine.root.file, "require_crl": False}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"privacy": {"attestation": stated}}))
    with provider.running(monkeypatch):
        provider.client("acme").jobs()
        shown = CliRunner().invoke(app, ["attest", provider.address, "-c", str(tmp_path / "job.yaml")]).output
    lines = yaml.safe_load(shown[shown.index("privacy:\n") :])
    assert lines["privacy"]["attestation"] == stated | {"measurements": [machine.measurement]}


def test_an_ordinary_job_is_told_that_the_provider_is_attested(provider, monkeypatch):
    with provider.running(monkeypatch), pytest.raises(splitfl.InputError, match="splitfl attest 127"):
        Provider.client(provider, "acme").jobs()


def test_a_tenants_certificate_opens_no_job_without_its_key(provider, job, tmp_path, monkeypatch):
    (other := tmp_path / "other").mkdir()
    job_key.create(other)
    with provider.running(monkeypatch):
        name = submit(provider, job | provider.job, tmp_path / "run")
        for run in (None, other):
            client = provider.client("acme", run, name)
            attempts = [
                client.await_start,
                lambda client=client: list(client.fetch("backbone", 0, "state.json")),
                lambda client=client: list(client.fetch("", 0, "output.log")),
                lambda client=client: client.submit({}, build(job), ["backbone"]),
            ]
            for attempt in attempts:
                with pytest.raises(splitfl.InputError, match=r"opens only with its own provider\.key"):
                    attempt()
            identity, metadata = client.gateway("backbone", ())
            with identity.channel("backbone", provider.address, options(30)) as channel:
                link = channel.stream_stream("/splitfl.v1.Peer/Link")(iter([]), metadata=metadata)
                assert "opens only with its own" in link.exception(20).details()


def test_a_tenants_certificate_counts_only_with_its_signature(provider, monkeypatch):
    sign = signatures.sign
    monkeypatch.setattr(signatures, "sign", lambda key, _: sign(key, attested.tenant_statement(b"another port")))
    with provider.running(monkeypatch), pytest.raises(splitfl.InputError, match="not signed with the key"):
        provider.client("acme").jobs()


def test_a_job_whose_key_is_lost_can_still_be_deleted(provider, job, tmp_path, monkeypatch):
    with provider.running(monkeypatch):
        name = submit(provider, job | provider.job, tmp_path / "run")
    with provider.running(monkeypatch):
        assert [one.name for one in provider.client("acme").jobs()] == [f"acme/{name}"]
        provider.client("acme", job=name).delete()
    assert list(provider.out.glob("jobs/acme/*")) == []


def test_a_changed_record_is_refused_and_kept(provider, job, tmp_path, monkeypatch):
    with provider.running(monkeypatch):
        name = submit(provider, job | provider.job, tmp_path / "run")
    record = provider.out / "jobs/acme" / name / "record/folder"
    record.write_bytes(changed := record.read_bytes()[:-1])
    with provider.running(monkeypatch), pytest.raises(splitfl.InputError, match="not what was written"):
        submit(provider, job | provider.job, tmp_path / "run")
    assert record.read_bytes() == changed


@pytest.mark.parametrize("planted", ["model-00003-of-00005.safetensors", "config.json"])
def test_a_model_that_is_not_the_owners_is_refused(machine, pretrained, tmp_path, ports, monkeypatch, planted):
    job = pretrained("gpt2")
    own = shutil.copytree(job["model.pretrained"], tmp_path / "owner" / "gpt2")
    theirs = shutil.copytree(own, tmp_path / "gpt2")
    (theirs / planted).write_bytes((own / planted).read_bytes()[:-1] + b" ")
    provider = AttestedProvider(machine, tmp_path, ports, models={"gpt2": str(theirs)})
    with provider.running(monkeypatch), pytest.raises(splitfl.InputError, match=f"differs from yours in {planted}"):
        submit(provider, job | provider.job | {"model.pretrained": str(own)}, tmp_path / "run")
    assert list(provider.out.glob("jobs/acme/*")) == []


def test_a_job_is_refused_a_gpu_that_is_not_confidential(machine, job, tmp_path, ports, monkeypatch):
    provider = AttestedProvider(replace(machine, gpus=("off",)), tmp_path, ports, devices=["gpu:0"], gpu_memory="1GiB")
    with provider.running(monkeypatch), pytest.raises(splitfl.InputError, match="confidential mode"):
        submit(provider, job | provider.job, tmp_path / "run")


@pytest.mark.parametrize(
    ("rules", "why"),
    [
        ({"runner": {"kind": "kubernetes", "image": "i", "claim": "c"}}, "runner.kind"),
        ({"runner": {"kind": "torchrun"}}, "runner.kind"),
        ({"code": {"mine:build": "1GiB"}}, "cannot list code"),
        ({"models": "*"}, "models cannot be"),
        ({"tenants": {"acme": {"models": ["*"]}}}, "models cannot be"),
    ],
)
def test_a_policy_that_could_carry_data_out_is_refused(tmp_path, ports, rules, why):
    (tmp_path / "policy.yaml").write_text(yaml.safe_dump(rules))
    with pytest.raises(splitfl.InputError, match=why):
        service.serve(ports.take(), tmp_path, policy.read(tmp_path / "policy.yaml"), threading.Event(), True, False)
