"""What a tenant cannot make the service do. No job's process is started here."""

import json
import sys
import threading

import grpc
import pytest

from splitfl.core.errors import InputError, RunError
from splitfl.job.schema import Service
from splitfl.provider import jobs, policy, service
from splitfl.provider.tenants import Tenants
from splitfl.transport import handshake, provision
from splitfl.transport.grpc_common import SERVICE, options
from splitfl.transport.provider_client import ProviderClient
from splitfl.transport.wire import frames
from tests.support.commands import command
from tests.support.full_disk import FullDisk
from tests.support.processes import until
from tests.support.service import state, submit


def link(client, name, party="backbone"):
    """The code and the reason with which the service ends a link."""
    identity, metadata = client.gateway(party, ())
    with (
        identity.channel("provider", client._service.address, options(30)) as channel,
        pytest.raises(grpc.RpcError) as ended,
    ):
        hello = frames.encode(hello=handshake.hello(name, "head", {}))
        next(channel.stream_stream(f"/{SERVICE}/Link")(iter([hello]), metadata=metadata))
    return ended.value.code().name, ended.value.details()


@pytest.mark.parametrize("provider", [{"models": ["org/listed@v1"]}], indirect=True)
def test_a_job_cannot_name_code_a_path_or_a_url(provider, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("def build(role): ...")
    monkeypatch.syspath_prepend(tmp_path)
    place = json.dumps(str(tmp_path / "place"))
    attempts = [
        ({"settings": {"model.family": "planted:build"}}, "does not list the code planted:build"),
        ({"settings": {"model.pretrained": str(tmp_path)}}, "does not list the model"),
        ({"settings": {"model.pretrained": "org/other"}}, "does not list the model org/other; it lists org/listed@v1"),
        ({"settings": {"model.pretrained": "org/listed"}, "revision": "refs/pr/1"}, "does not list the model"),
        ({"job": "../../place"}, "a job's name should be"),
        ({"requested_settings": {"backbone": '{"shared_weights": "place"}'}}, "shared_weights is not for a job to set"),
        ({"requested_settings": {"backbone": '{"listen": "127.0.0.1:1"}'}}, "listen is not for a job to set"),
        ({"fingerprint": {"model": f'{{"pretrained": {place}}}'}}, "is not for a job to set"),
        ({"fingerprint": {"owners": f'{{"a": {{"train": {place}}}}}'}}, "is not for a job to set"),
        ({"settings": {"model.num_layers": 10**9}}, "limit of 1,024"),
    ]
    keys = (
        "mirror",
        "model.pretrained",
        "data.train",
        "data.tokenizer",
        "data.cache_dir",
        "parties.backbone.shared_weights",
    )
    attempts += [({"fingerprint": {key: place}}, f"{key} is not for a job to set") for key in keys]
    for attempt, reason in attempts:
        with pytest.raises(InputError, match=reason):
            submit(provider, **attempt)
    assert "planted" not in sys.modules and not [*tmp_path.rglob("place"), *provider.out.glob("jobs/*")]


def test_a_tenant_cannot_join_see_fetch_stop_or_delete_anothers_job(provider):
    own, other = submit(provider), provider.client("globex", "acme/one")
    assert other.jobs() == [] and [job.name for job in own.jobs()] == ["acme/one"]
    for attempt in (other.stop, other.delete, lambda: list(other.fetch("backbone", 0, "state.json"))):
        with pytest.raises(InputError, match="globex has no job acme/one"):
            attempt()
    with pytest.raises(InputError, match="a job's name should be"):
        submit(provider, "globex", "acme/one")
    assert link(other, "head") == ("FAILED_PRECONDITION", "globex has no job acme/one")
    assert "nobody has submitted" in state(other).reason and link(own, "head")[0] == "ABORTED"
    for party, file in (("../../..", "ca.key"), ("backbone", "../job.json")):
        with pytest.raises(InputError, match="has no"):
            list(own.fetch(party, 0, file))


def test_an_owner_of_anothers_job_joins_as_itself_alone(provider):
    submit(provider, settings={"owners": ["globex", "west"]})
    guest = provider.client("globex", "acme/one")
    assert link(guest, "globex-head")[0] == "ABORTED"
    assert all("cannot be the" in link(guest, name)[1] for name in ("west-head", "scheduler", "backbone"))
    with pytest.raises(InputError, match="has no job"):
        guest.delete()


def test_a_revoked_tenant_loses_its_running_job_and_a_new_key_ends_the_old(provider, started, tmp_path):
    client, other = submit(provider), submit(provider, "globex")
    client.await_start(), other.await_start()
    command("provider", "revoke", "ACME", "--out", provider.out)
    until(lambda: started[0].ended)
    assert started[1].ended is None
    Tenants(provider.out).sign(provision.request(tmp_path / "new", "globex"), 1)
    for refused in (client, other):
        with pytest.raises(InputError, match="has been revoked"):
            refused.jobs()


@pytest.mark.parametrize(
    ("provider", "reason"),
    [
        ({"limits": {"jobs": 1}}, "the provider has its limit of 1 jobs"),
        ({"tenants": {"acme": {"memory": "900MiB"}}}, "of memory, and acme has"),
        ({"devices": ["gpu:3"], "gpu_memory": "1GiB"}, "devices are in use"),
    ],
    indirect=["provider"],
)
def test_a_job_waits_with_the_reason_until_there_is_room(provider, started, reason):
    first, second = submit(provider), submit(provider, job="two")
    first.await_start()
    until(lambda: reason in state(second).reason)
    assert len(started) == 1 and started[0].task.gpus == ["3"] * ("devices" in reason)
    first.stop()
    assert second.await_start().state == "running"
    second.delete()
    assert [(job.name, job.state) for job in first.jobs()] == [("acme/one", "stopped")]
    used = json.loads(command("provider", "usage", "--out", provider.out, "--json"))["acme"]
    assert used["jobs"] == 2 and used["seconds"] > 0


@pytest.mark.parametrize("provider", [{"limits": {"memory": "2GiB", "disk": "1GiB"}, "export": False}], indirect=True)
def test_a_job_that_can_never_fit_is_refused_with_the_remedy(provider):
    with pytest.raises(
        InputError, match=r"of memory, and the limit is 2\.0 GiB; it fits with --set train\.micro_batches=16"
    ):
        submit(provider, settings={"data.seq_length": 1024, "model.num_layers": 6})
    with pytest.raises(InputError, match="of disk"):
        submit(provider, settings={"train.keep_checkpoints": 1000})
    with pytest.raises(InputError, match="keeps the backbone's weights here"):
        list(submit(provider).fetch("backbone", 0, "state.json"))


@pytest.mark.parametrize("provider", [{"max_restarts": 1, "idle_seconds": 2, "limits": {"jobs": 1}}], indirect=True)
def test_a_job_that_crashes_swells_or_is_abandoned_is_ended_alone(provider, started):
    client = submit(provider)
    client.await_start(), state(submit(provider, "globex"))
    started[0].ended = 1
    until(lambda: started[1:])
    assert started[1].task.job_folder == started[0].task.job_folder
    provider.client("globex", "one").delete()
    started[1].ended = 1
    until(lambda: client.jobs()[0].state == "failed")
    with pytest.raises(InputError, match="has failed: its backbone ended with status 1, after 1 restarts; give the"):
        state(client)
    submit(provider).await_start()
    started[-1].held = 1 << 40
    until(lambda: "more than twice" in client.jobs()[0].reason)
    submit(provider).await_start()
    until(lambda: client.jobs()[0].state == "idle")
    assert started[-1].ended and len(started) == 4


def test_a_port_that_others_reach_needs_tenants_and_a_policy_names_its_mistakes(tmp_path):
    with pytest.raises(InputError, match="names its tenants"):
        service.serve("0.0.0.0:7401", tmp_path, policy.read(None), threading.Event())
    (path := tmp_path / "policy.yaml").write_bytes(
        b"\xef\xbb\xbfTenants: [Acme]\r\nLimits: {Memory: 2 GiB}\r\nmodels: Org/Name\r\n"
    )
    assert (found := policy.read(path)).limits.memory == 2 << 30 and found.tenant("acme").models == {"Org/Name": None}
    path.write_text("limits: {memroy: 1}")
    with pytest.raises(InputError, match=r"limits\.memroy: is no key"):
        policy.read(path)


def with_a_checkpoint(provider):
    """A running job, and a file of its checkpoint."""
    client = submit(provider)
    until(lambda: state(client).state == "running")
    weights = provider.out / "jobs" / "acme" / "one" / "backbone" / "step-00000001" / "weights.safetensors"
    weights.parent.mkdir(parents=True)
    weights.write_bytes(bytes(1000))
    return client, weights


def test_deleting_a_job_needs_no_room_and_keeps_its_usage(provider):
    submit(provider, job="earlier").delete()
    client, _ = with_a_checkpoint(provider)
    with FullDisk(provider.out).mounted():
        client.delete()
    assert client.jobs() == [] and not (provider.out / "jobs" / "acme" / "one").exists()
    assert {job.name: job.state for job in jobs.kept_in(provider.out, True)} == {"earlier": "deleted", "one": "deleted"}


def test_a_deletion_that_a_full_disk_interrupts_frees_the_checkpoints_and_can_be_repeated(provider):
    client, weights = with_a_checkpoint(provider)
    with FullDisk(provider.out).mounted(), pytest.raises(RunError, match="No space left on device"):
        ProviderClient(Service(**provider.settings("acme", "one"))).delete()
    assert not weights.exists()
    client.delete()
    assert client.jobs() == [] and [job.state for job in jobs.kept_in(provider.out, True)] == ["deleted"]


def test_a_job_stops_on_a_full_disk_and_its_record_follows(provider, started, monkeypatch):
    monkeypatch.setattr("splitfl.provider.dispatcher._SAVE_SECONDS", 0.0)
    client, _ = with_a_checkpoint(provider)
    with FullDisk(provider.out).mounted():
        assert client.stop().state == "stopped" and started[0].ended
    until(lambda: [job.state for job in jobs.kept_in(provider.out)] == ["stopped"])
