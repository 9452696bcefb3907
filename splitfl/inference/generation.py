"""Asking for texts. The head writes all that it is asked for together: `runtime/party/generation.py` is its side."""

from collections.abc import Iterator, Sequence

from splitfl.core.errors import InputError, ProtocolError, RunError
from splitfl.runtime.party.generation import MAX_TEXTS
from splitfl.runtime.party.texts import FAILED, MAX_PROMPT_BYTES
from splitfl.transport.mailbox import Mailbox
from splitfl.transport.wire import splitfl_pb2 as pb


def request(
    prompt: str,
    max_tokens: int,
    chat: bool = False,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int = 0,
) -> pb.Generate:
    data = prompt.encode(errors="replace")
    if len(data) > MAX_PROMPT_BYTES or data.decode() != prompt:
        raise InputError(f"the prompt should be UTF-8 text of at most {MAX_PROMPT_BYTES:,} bytes")
    if not temperature and (top_k or top_p < 1):
        raise InputError("top-k and top-p are for sampling; add a temperature, such as 1")
    if not all(0 <= number < 2**32 for number in (max_tokens, top_k, seed)):
        raise InputError("max-tokens, top-k and the seed should be from 0 to 4,294,967,295")
    return pb.Generate(
        prompt=prompt, chat=chat, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )


class Refused(Exception):
    """The head will not write a text. The parties are sound, and can go on serving."""

    def __init__(self, piece: pb.Text, count: int = 1) -> None:
        """`count` texts were asked for."""
        kind = RunError if piece.finish == FAILED else InputError
        which = f"prompt {piece.text_id + 1:,} of {count:,}: " if count > 1 else ""
        self.error = kind(which + piece.refusal[:1000])


class Generation:
    """On the scheduler's thread, once the parties hold the checkpoint of `step`. It lasts until the quorum ends."""

    def __init__(self, mailbox: Mailbox, step: int) -> None:
        self._mailbox, self._step = mailbox, step
        (route,) = mailbox.topology.present_routes.values()
        self._head = route.last
        for name in route.names:
            mailbox.send(name, step=step, generate=pb.Generate())
        self._receive_unless_refused()  # The head is ready.

    def pieces(self, requests: Sequence[pb.Generate]) -> Iterator[pb.Text]:
        """Of all the texts, as they come. A piece's `text_id` is the index of its request.

        Rounding and lossy codecs make a text depend on the others in its batch. So a batch is sent whole, and only
        once the one before has ended, which leaves nothing to timing.
        """
        for first in range(0, len(requests), MAX_TEXTS):
            batch = range(first, min(first + MAX_TEXTS, len(requests)))
            for index in batch:
                numbered = pb.Generate(text_id=index, more_follow=index != batch[-1])
                numbered.MergeFrom(requests[index])
                self.ask(numbered)
            unfinished = set(batch)
            while unfinished:
                piece = self._receive_unless_refused(len(requests))
                if piece.text_id not in unfinished:
                    raise ProtocolError(self._head, "a text that nobody waits for")
                if piece.last:
                    unfinished.remove(piece.text_id)
                yield piece

    def ask(self, request: pb.Generate) -> None:
        """Any thread may call it."""
        self._mailbox.send(self._head, step=self._step, generate=request)

    def poll(self) -> pb.Text | None:
        """The next piece or refusal, if one comes soon."""
        if not self._mailbox.has_frame(self._head):
            self._mailbox.poll()
        if not self._mailbox.has_frame(self._head):
            return None
        return self._mailbox.receive(self._head, "text", self._step)

    def _receive_unless_refused(self, count: int = 1) -> pb.Text:
        piece = self._mailbox.receive(self._head, "text", self._step)
        if piece.refusal:
            raise Refused(piece, count)
        return piece
