"""Ctrl-C, SIGTERM and SIGHUP: the first asks for a checkpoint and a stop, and the second does not wait."""

import os
import signal
from contextlib import suppress

from splitfl.core.control import Control
from splitfl.launch import control_socket


def stoppable(quiet: bool = False) -> Control:
    """A child stops when its parent asks, too. It leaves the words, and the hurry of a second signal, to the parent."""
    control = Control(owns_process=True)
    parent = control_socket.inherited()
    if parent:
        control.stop = parent.stop
    was_signalled = False

    def on_signal(number: int, _: object) -> None:
        nonlocal was_signalled
        # A terminal that closes can send SIGHUP more than once.
        if was_signalled and not parent and number != signal.SIGHUP:
            os._exit(128 + number)
        was_signalled = True
        control.stop.set()
        if not (parent or quiet):
            with suppress(OSError):
                os.write(2, b"\nStopping after a checkpoint. Press Ctrl-C again to stop without one.\n")

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it is ignored.
        signal.signal(signal.SIGHUP, on_signal)
    return control
