"""Orders and answers between rank 0 and the other ranks, and the end of a rank that has lost one of them."""

import os
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from splitfl.core.errors import InputError, SplitflError
from splitfl.core.tensors import Tensors
from splitfl.engines.group import Group
from splitfl.engines.memory import is_out_of_memory
from splitfl.engines.messages import Message, tell
from splitfl.engines.ranks.answers import gather

# While it has nothing to order, rank 0 sends a heartbeat this often, so no collective waits long for a living rank.
_HEARTBEAT_SECONDS = 0.5
# The modules whose calls fail when another rank is lost.
_COLLECTIVES = ("splitfl.engines.torch.group", "splitfl.engines.mindspore.group", "torch.distributed.distributed_c10d")

Execute = Callable[[str, dict[str, Any], Tensors], Message]


class World:
    def __init__(self, group: Group, stop: threading.Event) -> None:
        """`stop` is set at rank 0 when it is set at any."""
        self.group, self._stop = group, stop
        self._turn = threading.Lock()
        self._ended = threading.Event()
        self._is_out_of_memory = False
        if not group.rank:
            threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True).start()

    def order(
        self, execute: Execute | None, name: str, tensors: Tensors | None = None, /, **fields: Any
    ) -> list[Message]:
        """At rank 0: each rank's answer."""
        with self._turn:
            if self._ended.is_set():
                threading.Event().wait()  # The process is on its way out.
            if name == "end":
                self._ended.set()
            with self._or_end():
                answers = self._answer(
                    execute, tell(self.group, Message({"name": name, "fields": fields}, tensors or {}))
                )
        if any(answer.fields["stop"] for answer in answers):
            self._stop.set()
        for rank, answer in enumerate(answers):
            if refusal := answer.fields["refusal"]:
                message, public = refusal
                raise InputError(f"rank {rank}: {message}" if rank else message, public=public)
        return [Message(answer.fields["fields"], answer.tensors) for answer in answers]

    def follow(self, execute: Execute) -> int:
        """At any other rank. Returns the exit status that rank 0 ends with."""
        with self._or_end():
            while True:
                order = tell(self.group, None)
                self._answer(execute, order)
                if order.fields["name"] == "end":
                    self.group.leave()
                    return order.fields["fields"]["status"]

    def end(self, status: int) -> None:
        if not self._is_out_of_memory:
            self.order(None, "end", status=status)
            self.group.leave()

    def _answer(self, execute: Execute | None, order: Message) -> list[Message]:
        answer, refusal = Message({}, {}), None
        try:
            if execute and order.fields["name"] not in ("heartbeat", "end"):
                answer = execute(order.fields["name"], order.fields["fields"], order.tensors)
        except SplitflError as error:
            refusal = str(error), error.public
        fields = {"fields": answer.fields, "refusal": refusal, "stop": self._stop.is_set()}
        return gather(self.group, Message(fields, answer.tensors))

    def _send_heartbeats(self) -> None:
        while not self._ended.wait(_HEARTBEAT_SECONDS):
            if not self._turn.locked():
                self.order(None, "heartbeat")

    @contextmanager
    def _or_end(self) -> Iterator[None]:
        """The ranks are out of step for good. To its peers this must look like a crash, which they wait out.

        But a rank that has run out of memory would do so again, so it ends with an error.
        """
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                self._is_out_of_memory = True
                self._ended.set()
                raise
            if not is_from_a_collective(error):
                traceback.print_exc()
            cause = str(error).strip().partition("\n")[0][:300]
            os.write(
                2, f"error: the backbone's rank {self.group.rank} cannot go on with the others: {cause}\n".encode()
            )
            os._exit(1)


def is_from_a_collective(error: BaseException) -> bool:
    """By where it was raised, and not by its text: an error of shapes speaks of broadcasting too."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, RuntimeError) and any(module in _COLLECTIVES for module in modules)
