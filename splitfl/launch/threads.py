"""Runs parties and schedulers on threads of this process, and leaves the main thread free for signals."""

import contextvars
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from splitfl.core import files
from splitfl.core.control import Control
from splitfl.core.errors import InputError, PeerError, SplitflError, exits_as_errors, full_disk_as_error
from splitfl.job.names import PROVIDER, SCHEDULER
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.launch import control_socket, out_of_memory
from splitfl.launch.watchdog import TICK_SECONDS, Watchdog
from splitfl.transport.link import Network
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb

# How long a failing process waits for absent peers, to tell them.
_LINGER_SECONDS = 5.0

# A party's or a scheduler's whole work. What it puts on the stack is closed last, while its folder is still locked.
Main = Callable[[Mailbox, ExitStack], Any]
OnFailure = Callable[[SplitflError], None]


class Threads:
    def __init__(self, config: Config, control: Control, network: Network, on_failure: OnFailure | None = None) -> None:
        """`on_failure` is told of an error as soon as it is known, before the peers are."""
        self._config, self._control, self._network, self._on_failure = config, control, network, on_failure
        self._topology = topology_of(config)
        self._watchdog = Watchdog(config.timeouts, control.owns_process)
        self._abandoned = threading.Event()

    def run(self, mains: Mapping[str, Main], run: Path | None = None) -> dict[str, Any] | None:
        """Returns their results, or None if they were stopped with nothing to checkpoint.

        Each thread holds the lock of its folder in `run` until it has ended. This call can return sooner, since a
        thread that is inside a framework cannot be interrupted. Such a thread ends when it next looks at its links.
        """
        with self._control.deferring_interrupt(), ExitStack() as stack:
            stack.callback(self._watchdog.close)
            stack.callback(self._abandoned.set)
            locks = {name: stack.enter_context(ExitStack()) for name in mains}
            if run:
                for name, lock in locks.items():
                    lock.enter_context(files.claim(run / name))
            opened = threading.Barrier(len(mains))
            futures = {name: self._start(name, main, locks[name].pop_all(), opened) for name, main in mains.items()}
            while wait(futures.values(), timeout=TICK_SECONDS).not_done:
                self._watchdog.tick()
                for future in filter(Future.done, futures.values()):
                    # Such a thread has told its peers nothing. And they may go on without an owner that has failed.
                    unheeded = self._config.federation.min_owners and not isinstance(future.exception(), PeerError)
                    if unheeded or not isinstance(future.exception(), Exception):
                        future.result()
                idle = self._control.stop.is_set() and not self._control.in_training
                if idle and wait(futures.values(), timeout=1.0).not_done:
                    return None
        if errors := list(filter(None, map(Future.exception, futures.values()))):
            raise min(errors, key=lambda error: isinstance(error, PeerError))
        return {name: future.result() for name, future in futures.items()}

    def serve(self, name: str, main: Main) -> Any:
        """Does the work on its links. If that fails, the peers are told, so that none is left waiting."""
        with ExitStack() as cleanup, self._network(name, self._topology) as endpoint:
            mailbox = Mailbox(endpoint, self._config, self._topology, self._abandoned)
            self._watchdog.watch(mailbox)
            try:
                with exits_as_errors(f"the {name}"), full_disk_as_error(), out_of_memory.as_error(name):
                    return main(mailbox, cleanup)
            except Exception as error:
                self._announce(mailbox, error)
                raise
            finally:
                self._watchdog.forget(mailbox)

    def _announce(self, mailbox: Mailbox, error: Exception) -> None:
        abort = pb.Abort(status=1, reason=self._without_details(mailbox.name, error))
        if isinstance(error, SplitflError):
            abort.status = error.status
            abort.reason = error.for_peers(abort.reason)
            if self._on_failure:
                self._on_failure(error)
        # A party that only passes the news on leaves the latecomers to the scheduler.
        linger = 0.0 if isinstance(error, PeerError) and mailbox.name != SCHEDULER else _LINGER_SECONDS
        mailbox.announce_end(linger, until_answered=False, abort=abort)

    def _without_details(self, name: str, error: Exception) -> str:
        """What the peers are told of an error that is not public. An owner cannot see the provider's output."""
        if name == SCHEDULER or self._topology.site_of(name) != PROVIDER or self._topology.by_columns:
            return f"the {name} failed; its own output says why"
        parent = control_socket.inherited()
        if parent and parent.kind is control_socket.Kind.SEALED:
            return f"the {name} failed at the provider; splitfl jobs log shows why"
        trial = "check the job with splitfl simulate" if isinstance(error, InputError) else "try again"
        return f"the {name} failed at the provider; {trial}, and if that does not help, ask the provider for the cause"

    def _start(self, name: str, main: Main, lock: ExitStack, opened: threading.Barrier) -> Future[Any]:
        """On a daemon thread, which an executor does not offer: a stop must not wait for a long start-up."""
        future: Future[Any] = Future()

        def main_once_all_are_open(mailbox: Mailbox, cleanup: ExitStack) -> Any:
            """A thread that opened its endpoint after the others had failed and left would never be told."""
            with suppress(threading.BrokenBarrierError):
                opened.wait()
            return main(mailbox, cleanup)

        def work() -> None:
            try:
                with lock:
                    result = self.serve(name, main_once_all_are_open)
                future.set_result(result)
            except BaseException as error:
                opened.abort()
                future.set_exception(error)

        # The context has the functions that the caller gave in place of names.
        threading.Thread(target=contextvars.copy_context().run, args=(work,), name=name, daemon=True).start()
        return future
