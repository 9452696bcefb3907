"""What a backbone's ranks open to their network, and that they end with the command that started them."""

import ipaddress
import os
import sys
from unittest.mock import Mock

import psutil
import pytest

from splitfl.core.control import Control
from splitfl.core.errors import InputError
from splitfl.engines.group import join_group
from splitfl.job.load import build
from splitfl.launch import rank_launcher, ranks
from splitfl.launch.child import Child
from splitfl.launch.control_socket import Kind
from tests.support.hub import on
from tests.support.jobs import ROOT
from tests.support.processes import has_ended, until

ENV = {"PYTHONPATH": str(ROOT)}
# As a cluster's image may have them, for jobs on several nodes.
CLUSTERS = {"GLOO_SOCKET_IFNAME": "absent0", "NCCL_SOCKET_IFNAME": "absent0", "PET_NNODES": "1"}


def start(shell, ports, engine, *arguments, env):
    settings = [f"--set=parties.backbone.engine={engine}", f"--set=parties.backbone.address={ports.take()}"]
    return shell.start_role("backbone", *settings, *arguments, "--ranks", 2, env=ENV | env)


def listening(processes):
    found = [one for process in processes for one in process.net_connections("inet")]
    return [one.laddr for one in found if one.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)]


def assert_all_end_with(command):
    family = command.popen.children(recursive=True)
    command.popen.kill()
    try:
        until(lambda: all(map(has_ended, family)), 30)
    finally:
        for process in family:
            if not has_ended(process):
                process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["torch", pytest.param("mindspore", marks=pytest.mark.extended)])
def test_ranks_on_one_node_listen_on_loopback_alone_and_end_with_their_command(shell, ports, engine):
    backbone = start(shell, ports, engine, env=CLUSTERS)
    until(lambda: "is waiting for" in backbone.output or backbone.popen.poll() is not None, 240)
    addresses = listening(backbone.popen.children(recursive=True))
    assert len(addresses) >= 4, "the party's port, the launcher's, and one for each rank"
    assert [one for one in addresses if not ipaddress.ip_address(one.ip.removeprefix("::ffff:")).is_loopback] == []
    assert_all_end_with(backbone)


@pytest.mark.slow
def test_a_launcher_that_waits_for_another_node_ends_with_its_command(shell, ports):
    host, port = ports.take().split(":")
    second_node = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": host, "PET_MASTER_PORT": port}
    backbone = start(shell, ports, "torch", "--set=parties.backbone.allow_plaintext=true", env=second_node)
    until(backbone.popen.children)
    assert_all_end_with(backbone)


def test_a_rank_that_has_not_joined_ends_with_its_parent():
    script = "import signal, splitfl.launch.control_socket as socket; socket.inherited(); signal.pause()"
    rank = Child([sys.executable, "-c", script], os.environ | ENV, Kind.RANK)
    try:
        rank.stop()
        rank._socket.close()  # As the parent's death does.
        assert until(rank.status, 30) == 1
    finally:
        rank.kill()


@pytest.mark.parametrize("nodes", ["2", "1:4"])
def test_several_nodes_need_the_sites_consent_before_anything_starts(monkeypatch, nodes):
    monkeypatch.setenv("PET_NNODES", nodes)
    monkeypatch.setattr(rank_launcher, "run", lambda *_: 0)
    with pytest.raises(InputError, match=r"several nodes.*set parties\.backbone\.allow_plaintext=true"):
        ranks.spread(build(on("torch")), "backbone", 2, Control())
    with pytest.raises(SystemExit):
        ranks.spread(build(on("torch"), {"parties.backbone.allow_plaintext": True}), "backbone", 2, Control())


@pytest.mark.parametrize(
    "variables",
    [
        {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"},
        {"MS_ROLE": "MS_WORKER", "MS_SCHED_HOST": "192.0.2.7"},
    ],
)
def test_so_do_those_of_a_launcher_that_the_user_has_started(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", os.environ | variables)
    monkeypatch.setattr("splitfl.engines.group.importlib", None)  # Nothing may be dialled.
    with pytest.raises(InputError, match=r"set parties\.backbone\.allow_plaintext=true"):
        join_group("backbone", build().party("backbone"), 1)


def test_nccl_is_told_to_keep_to_loopback(monkeypatch):
    one_node = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    monkeypatch.setattr(os, "environ", os.environ | one_node | CLUSTERS | {"NCCL_COMM_ID": "192.0.2.7:1"})
    monkeypatch.setattr("splitfl.engines.torch.join_group", lambda *_: dict(os.environ))
    seen = join_group("backbone", build(on("torch")).party("backbone"), 1)
    assert seen["NCCL_SOCKET_IFNAME"] in ("=lo", "=lo0") and "NCCL_COMM_ID" not in seen


def test_a_torchrun_that_the_user_has_started_is_joined_only_on_a_trusted_network(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setattr(ranks, "join_group", join := Mock())
    monkeypatch.setattr(ranks, "World", lambda *_: Mock(group=Mock(rank=0, size=1)))
    with (
        pytest.raises(InputError, match="torchrun listens on every interface"),
        ranks.leading(build({}), "backbone", Control()),
    ):
        pass
    join.assert_not_called()
    with ranks.leading(build({"parties.backbone.allow_plaintext": True}), "backbone", Control()):
        join.assert_called_once()
