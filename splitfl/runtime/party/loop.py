"""A party: joins a quorum, then does what the scheduler asks until the run or the quorum ends."""

from collections.abc import Sequence

from splitfl.core.errors import ProtocolError
from splitfl.job.names import SCHEDULER
from splitfl.runtime.party.extension import PartyExtension
from splitfl.runtime.party.worker import Worker
from splitfl.transport.mailbox import Finished, Interrupted
from splitfl.transport.wire import frames
from splitfl.transport.wire import splitfl_pb2 as pb


class PartyLoop:
    def __init__(self, worker: Worker, extensions: Sequence[PartyExtension]) -> None:
        self._worker, self._extensions = worker, extensions
        self._commands = {name: obey for extension in extensions for name, obey in extension.commands.items()}
        if not any(extension.builds_stage for extension in extensions):
            worker.build()

    def run(self) -> Finished:
        worker = self._worker
        try:
            while True:
                try:
                    self._join()
                    with worker.control.training(not worker.state.read_only):
                        while True:
                            self._obey(worker.next_command())
                except Interrupted as why:
                    worker.leave(str(why))
        except Finished as finished:
            for peer in worker.mailbox.peers:
                worker.mailbox.send(peer, bye=pb.Empty())
            return finished

    def _join(self) -> None:
        step, begin = self._worker.join()
        for extension in self._extensions:
            extension.before_load()
        ready = self._worker.load(step, begin)
        for extension in self._extensions:
            extension.after_load(begin, ready)
        self._worker.report(ready)

    def _obey(self, frame: pb.Frame) -> None:
        worker = self._worker
        match frames.kind(frame), worker.state.read_only:
            case command, False if command in self._commands:
                self._commands[command](frame)
            case "train", False:
                vote, gradients = worker.forward_and_backward(frame.step, frame.train)
                for extension in self._extensions:
                    gradients = extension.after_backward(gradients)
                worker.vote_and_update(frame.step, frame.train, vote, gradients)
            case "evaluate", _:
                self._evaluate(frame.evaluate)
            case "save", False:
                worker.save()
            case "release", False:
                worker.release(frame.release)
            case "generate", True:
                worker.generate()
            case command, _:
                raise ProtocolError(SCHEDULER, f"{command}, which this {worker.mailbox.name} was not started for")

    def _evaluate(self, command: pb.Evaluate) -> None:
        for extension in self._extensions:
            extension.before_evaluation(command)
        score = self._worker.evaluate(command)
        for extension in self._extensions:
            extension.after_evaluation(score)
        self._worker.answer(score=score)
