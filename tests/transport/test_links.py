"""gRPC links under the conditions that users of similar systems have reported."""

import ctypes
import itertools
import socket
import threading
import time
from contextlib import closing

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from splitfl.core.errors import InputError, RunError
from splitfl.core.tensors import layout_of
from splitfl.transport.mailbox import Interrupted
from tests.support.peers import Peers, Relay, assert_talking, linked
from tests.support.processes import ROLES, until

QUICK = {"timeouts.liveness": 1.5}


def through(relay):
    return {"parties.backbone.address": relay.address}


def test_a_tensor_far_above_grpcs_cap_arrives(peers):
    backbone, head = peers.open("backbone"), peers.open("head")
    linked(backbone, head)
    tensors = {"hidden": np.arange(40_000_001, dtype=np.int32)}
    head.mailbox.send_tensors("backbone", "gradients", 1, 0, tensors)
    received = backbone.mailbox.receive_tensors("head", "gradients", 1, 0, layout_of(tensors))
    assert np.array_equal(received.tensors["hidden"], tensors["hidden"])


@pytest.mark.slow
def test_a_long_step_draws_no_too_many_pings_even_while_it_holds_the_gil(peers):
    backbone, head = peers.open("backbone"), peers.open("head", **QUICK)
    linked(backbone, head)
    link = head.links["backbone"]
    ctypes.PyDLL(None).sleep(5)
    assert_talking(backbone, head)
    assert head.links["backbone"] is link


def test_pings_keep_crossing_an_idle_link_within_the_liveness(peers):
    """gRPC would by itself stop after two. A busy machine can only lengthen a silence, and so delay the test."""
    backbone = peers.open("backbone")
    with closing(Relay(peers.addresses["parties.backbone.address"])) as relay:
        linked(backbone, peers.open("head", **through(relay), **{"timeouts.liveness": 3}))
        relay.silences.clear()
        until(lambda: sum(0.5 < seconds < 1.5 for seconds in relay.silences) >= 3)
        assert relay.connections == 1


def test_a_nat_forgets_an_idle_link_whose_pings_are_rare(peers):
    backbone = peers.open("backbone")
    with closing(Relay(peers.addresses["parties.backbone.address"])) as relay:
        linked(backbone, peers.open("head", **through(relay), **{"timeouts.liveness": 600}))
        relay.idle = 1.5
        until(lambda: relay.forgotten)
        assert relay.connections == 1


def test_a_link_that_goes_silent_is_noticed_at_both_ends_and_dialled_again(peers):
    backbone = peers.open("backbone", **QUICK)
    with closing(Relay(peers.addresses["parties.backbone.address"])) as relay:
        head = peers.open("head", **through(relay), **QUICK)
        linked(backbone, head)
        relay.forget_all()
        for ours, theirs in ((head, "backbone"), (backbone, "head")):
            with pytest.raises(Interrupted, match=f"lost its link to the {theirs}"):
                ours.mailbox.next_frame(theirs)
        assert_talking(backbone, head)


def test_a_successor_is_admitted_when_the_holder_of_its_role_has_vanished(peers):
    backbone = peers.open("backbone", **QUICK)
    with closing(Relay(peers.addresses["parties.backbone.address"])) as relay:
        linked(backbone, peers.open("head", **through(relay)))
        old = backbone.links["head"]
        relay.forget_all()
        successor = peers.open("head")
        until(lambda: "backbone" in successor.links)
        assert old.gone.is_set() and "backbone" not in successor.trouble


def test_a_second_live_holder_of_a_role_is_refused(peers, ports, caplog):
    backbone, first = peers.open("backbone"), peers.open("scheduler")
    linked(backbone, first)
    second = peers.open("scheduler", **{"parties.scheduler.address": ports.take()})
    with pytest.raises(InputError, match="refused this scheduler: another scheduler is connected"):
        second.mailbox.await_links()
    assert "The backbone refused a second scheduler" in caplog.text
    assert_talking(backbone, first)


def test_proxy_variables_do_not_apply_to_loopback(peers, ports, monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://{ports.take()}")
    for name in ("no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    assert_talking(peers.open("backbone"), peers.open("head"))


def test_every_start_order_links_all_four(ports):
    failures = []

    def start_in(order, addresses):
        try:
            with Peers(addresses) as peers:
                endpoints = [time.sleep(0.3) or peers.open(role) for role in order]
                for endpoint in endpoints:
                    until(lambda endpoint=endpoint: len(endpoint.links) == 3, timeout=60)
        except Exception as error:
            failures.append((order, error))

    threads = [threading.Thread(target=start_in, args=(o, ports.addresses())) for o in itertools.permutations(ROLES)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []


def test_a_party_that_never_comes_is_named(peers):
    scheduler = peers.open("scheduler", **{"timeouts.wait": 1})
    for role in ("embedding", "head"):
        linked(scheduler, peers.open(role))
    address = peers.addresses["parties.backbone.address"]
    with pytest.raises(RunError, match=rf"waited 1 s for the backbone \(no answer at {address}\);"):
        scheduler.mailbox.await_links()


def test_a_caller_that_says_nothing_is_hung_up_on(peers):
    peers.open("backbone", **QUICK)
    release = threading.Event()
    with grpc.insecure_channel(peers.addresses["parties.backbone.address"], [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.stream_stream("/splitfl.v1.Peer/Link")(iter(release.wait, True), timeout=60)
        assert call.code() == grpc.StatusCode.CANCELLED
    release.set()


def test_stray_bytes_at_the_port_disturb_nothing(peers):
    backbone, head = peers.open("backbone"), peers.open("head")
    linked(backbone, head)
    host, port = peers.addresses["parties.backbone.address"].split(":")
    with socket.create_connection((host, port)) as stray:
        stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
    assert_talking(backbone, head)


def test_a_peer_that_reads_nothing_cannot_fill_memory(peers):
    backbone, head = peers.open("backbone"), peers.open("head")
    linked(backbone, head)
    tensors = {"hidden": np.zeros(1 << 20, np.float32)}
    with pytest.raises(RunError, match=r"the head has left .* messages from the backbone unread"):
        for index in range(400):
            backbone.mailbox.send_tensors("head", "activations", 1, index, tensors)


def test_the_standard_health_check_answers_on_both_ports(peers, ports):
    probe = ports.take()
    peers.open("backbone")
    peers.open("head", **{"parties.head.health": probe})
    for address in (peers.addresses["parties.backbone.address"], probe):
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
        assert answer.status == health_pb2.HealthCheckResponse.SERVING
