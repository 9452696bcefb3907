"""How a process's main thread asks the thread that does the work to stop."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Control:
    def __init__(self) -> None:
        self.stop = threading.Event()
        # The stop was asked of this process, not of a peer.
        self.signalled = False
        # While False there is nothing to checkpoint, so a stop need not wait.
        self.in_training = False

    @contextmanager
    def training(self, really: bool = True) -> Iterator[None]:
        self.in_training = really
        try:
            yield
        finally:
            self.in_training = False
