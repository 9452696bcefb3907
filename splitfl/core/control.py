"""How a process's main thread asks the thread that does the work to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Tells a site how a run is going. The command line turns it on for a process whose peers are started elsewhere.
SITE_LOGGER = "splitfl.site"


class Control:
    def __init__(self, owns_process: bool = False) -> None:
        # True under the command line. In a user's script, splitfl never ends the process.
        self.owns_process = owns_process
        self.stop = threading.Event()
        # While False there is nothing to checkpoint, so a stop need not wait.
        self.in_training = False

    @contextmanager
    def training(self, really: bool = True) -> Iterator[None]:
        self.in_training = really
        try:
            yield
        finally:
            self.in_training = False

    @contextmanager
    def deferring_interrupt(self) -> Iterator[None]:
        """In a script or a notebook, Ctrl-C asks for a stop, and is raised after it. A second one does not wait."""
        usual = signal.default_int_handler
        if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is not usual:
            yield
            return

        def defer(*_: object) -> None:
            signal.signal(signal.SIGINT, usual)
            self.stop.set()

        signal.signal(signal.SIGINT, defer)
        try:
            yield
        finally:
            if signal.signal(signal.SIGINT, usual) is usual:
                raise KeyboardInterrupt
