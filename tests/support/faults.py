"""Kills one role of a simulated run at an exact point of the protocol, and starts it again."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from splitfl.core.control import Control
from splitfl.job.load import build
from splitfl.job.topology import topology_of
from splitfl.launch import threads
from splitfl.launch.training import Options, main_of
from splitfl.runtime.scheduler.extension import SchedulerExtension
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.memory import MemoryNetwork
from tests.support.jobs import Run
from tests.support.processes import until


class Killed(BaseException):
    """Passes every handler, so the victim says nothing more to anyone."""


class Fault(SchedulerExtension):
    """`moment` is (sender, receiver, body, step, occurrence): the victim dies just before that frame is sent.

    With `cut`, it lives on and loses its links instead.
    """

    def __init__(self, monkeypatch, victim, moment, ready=lambda: True, cut=False, network=None):
        self.fired = False
        self.starts = Counter()
        self._victim, self._moment, self._ready, self._cut = victim, moment, ready, cut
        self._network = network or MemoryNetwork()
        self._seen = Counter()
        self._doomed, self._dead = threading.Event(), threading.Event()
        fault = self

        class Mortal(Mailbox):
            def send(self, peer, **fields):
                (body,) = fields.keys() - {"step"}
                fault._passing(self.name, peer, body, fields.get("step", 0))
                super().send(peer, **fields)

            def send_tensors(self, peer, body, step, *rest, **options):
                fault._passing(self.name, peer, body, step)
                super().send_tensors(peer, body, step, *rest, **options)

            def poll(self):
                fault._heed(self.name)
                super().poll()

        monkeypatch.setattr(threads, "Mailbox", Mortal)

    def before_commit(self, manager, commit):
        self._passing("scheduler", "disk", "manifest", commit.step)
        return commit

    def train(self, settings, run):
        config = build(settings)
        names, runner = topology_of(config).nodes, threads.Threads(config, Control(), self._network)

        def supervised(name):
            (run / name).mkdir(parents=True, exist_ok=True)
            while True:
                self.starts[name] += 1
                with suppress(Killed):
                    return runner.serve(name, main_of(name, config, run, Control(), Options(extensions=[self])))
                self._doomed.clear()
                self._dead.set()

        with ThreadPoolExecutor(len(names)) as pool:
            list(pool.map(supervised, names))
        return Run(run)

    def _passing(self, sender, *frame):
        self._heed(sender)
        self._seen[(sender, *frame)] += 1
        if self.fired or (sender, *frame, self._seen[(sender, *frame)]) != self._moment:
            return
        until(self._ready)
        self.fired = True
        if self._cut:
            self._reconnect()
            return
        self._doomed.set()
        self._heed(sender)
        assert self._dead.wait(60)

    def _heed(self, role):
        if role == self._victim and self._doomed.is_set():
            raise Killed

    def _reconnect(self):
        victim = self._network.endpoints[self._victim]
        for peer in list(victim.links):
            self._network.connect(victim, self._network.endpoints[peer])
