"""An owner's copy of the embedding or of the head, and what keeps it in step with the other owners' copies."""

import functools
import hashlib
import json
import statistics
from collections.abc import Sequence

import numpy as np

from splitfl.core import prometheus
from splitfl.core.errors import InputError, ProtocolError
from splitfl.core.tensors import Lazy, Tensors, TensorType
from splitfl.engines.stage import Replicable
from splitfl.federation.horizontal.secure_group import SecureGroup
from splitfl.federation.vertical.equality import first_holders
from splitfl.job.fingerprint import Fingerprint, first_difference
from splitfl.job.names import SCHEDULER
from splitfl.models.spec import Parameter
from splitfl.runtime.party.extension import PartyExtension
from splitfl.runtime.party.worker import Gradients, Worker
from splitfl.transport.mailbox import Interrupted
from splitfl.transport.signatures import Signer
from splitfl.transport.wire import splitfl_pb2 as pb

_MAX_COMPARED = 16
# By id in the common fingerprint, unless that is a key of the job: what completes "they differ on".
_WORDING = {
    "first_weights": "their first weights; give every owner the same model, and the same seed under parties",
    "model.added_tokens": "the added tokens that they train; list the same ids in model.added_tokens, at every owner",
    "classes": "their classes; list all of them in model.classes, at every owner",
    "image_classes": "the classes of their images; give each the same subfolders",
    "preprocessing": "their preprocessing; give every owner the same columns, and the same settings for them",
}


class Replica(PartyExtension):
    def __init__(self, worker: Worker) -> None:
        task = worker.task
        self._worker, self._task, self._mailbox = worker, task, worker.mailbox
        self.commands = {"average": self._take_average}
        self._signer = Signer(task.config, task.party.name)
        self.adds_gradients = task.config.federation.ends == "shared"

    @property
    def _stage(self) -> Replicable:
        assert isinstance(self._worker.stage, Replicable)
        return self._worker.stage

    @property
    def _parameters(self) -> dict[str, Parameter]:
        """A table's are settled only once the owners have agreed on their preprocessing."""
        return self._task.spec.parameters

    @functools.cached_property
    def _trained(self) -> list[str]:
        return [name for name, parameter in self._parameters.items() if parameter.trained]

    @functools.cached_property
    def averaged(self) -> list[str]:
        """What `average` covers. Shared ends take the same steps, so only their running statistics can part."""
        layout = self._stage.state()[0].layout
        floats = [name for name in self._parameters if name in layout and layout[name].dtype.startswith("float")]
        return [name for name in floats if not (self.adds_gradients and self._parameters[name].trained)]

    def after_load(self, begin: pb.Begin, ready: pb.Ready) -> None:
        """Opens this quorum's group, and brings the owners that lack the checkpoint up to date."""
        ready.averages = bool(self.averaged)
        topology, party = self._mailbox.topology, self._task.party
        self._group = SecureGroup(self._mailbox, topology.copies_of(party.module), self._signer)
        current = [name for name in self._group.members if topology.parties[name].owner not in begin.behind]
        self._compare_fingerprints(current)
        if not begin.behind:
            return
        if not current:
            raise ProtocolError(SCHEDULER, "a quorum in which no owner holds the checkpoint")
        if self.adds_gradients:
            self._copy_state(current[0], adopt=party.owner in begin.behind)
            return
        # One owner's own weights would show its share. And of two owners, each could read the other's from their mean.
        for newcomer in (name for name in self._group.members if name not in current):
            self.average(begin.share, reader=newcomer)

    def after_backward(self, gradients: Gradients) -> Gradients:
        if not self.adds_gradients:
            return gradients
        self.add_gradients(gradients.scale, gradients.are_finite, gradients.bound)
        return Gradients(self._stage.squared_norms(1.0) if gradients.are_finite else gradients.squared_norms, 1.0)

    def add_gradients(self, scale: float, sound: bool, bound: float | None = None) -> None:
        """Replaces them by the sum of all copies' unscaled gradients. A copy that is not `sound` adds nothing."""
        own = self._stage.gradients()
        self._stage.replace_gradients(self._add_up(own if sound else {}, self._trained, 1 / scale, None, bound=bound))

    def all_gather(self, note: bytes) -> list[bytes]:
        """Every copy's note. The scheduler can read none of them."""
        return self._group.all_gather(note)

    def average(self, share: float, reader: str | None = None) -> None:
        """`share` is this copy's weight in the mean. All copies take the mean, or only the `reader`."""
        if not 0 <= share <= 1:
            raise ProtocolError(SCHEDULER, f"a share of {share} in an average")
        weights, _ = self._stage.state()
        mean = self._add_up({name: weights[name] for name in self.averaged}, self.averaged, share, weights, reader)
        if reader in (None, self._task.party.name):
            self._stage.assign(mean)

    def _take_average(self, frame: pb.Frame) -> None:
        self.average(frame.average)
        received = self._mailbox.received_bytes.pop(SCHEDULER, 0)
        prometheus.RECEIVED_BYTES.labels(self._mailbox.name, SCHEDULER).inc(received)
        self._mailbox.send(SCHEDULER, step=frame.step, averaged=received)

    def _compare_fingerprints(self, current: Sequence[str]) -> None:
        """Where the run can go on without some owners, only those fail that differ from most of the `current` ones."""
        name, notes = self._task.party.name, self._holders()
        usual = statistics.mode(json.dumps(notes[other]) for other in current or notes)
        for other, note in notes.items():
            if key := first_difference(notes[name], note):
                if self._task.config.federation.min_owners and json.dumps(notes[name]) == usual:
                    raise Interrupted(f"the {other} has another model than the other owners")
                raise InputError(f"the {name} and the {other} differ on {_WORDING.get(key, key)}", public=True)

    def _holders(self) -> dict[str, Fingerprint]:
        """By member and key: the first member that has the same value. The values themselves stay at their sites."""
        members, gather = self._group.members, self._group.all_gather
        found: dict[str, Fingerprint] = {member: {} for member in members}
        if len(set(first_holders(json.dumps(self._fingerprint), members, gather))) == 1:
            return found
        notes = gather(json.dumps(dict.fromkeys(self._fingerprint)).encode())
        keys = {member: _parsed(note, member) for member, note in zip(members, notes, strict=True)}
        if talkative := [member for member in members if len(keys[member]) > _MAX_COMPARED]:
            raise ProtocolError(talkative[0], f"more than {_MAX_COMPARED} things to compare")
        for key in dict.fromkeys(key for own in keys.values() for key in own):
            for member, holder in zip(
                members, first_holders(self._fingerprint.get(key, ""), members, gather), strict=True
            ):
                if key in keys[member]:
                    found[member][key] = holder
        return found

    def _add_up(
        self,
        own: Tensors,
        names: Sequence[str],
        factor: float,
        others: Lazy | None,
        reader: str | None = None,
        bound: float | None = None,
    ) -> Tensors:
        """Of a table, only the rows that are trained are sent. The rest come from `others`, or are zero."""
        rows = {name: list(self._parameters[name].rows) for name in names if self._parameters[name].rows}
        shapes = {name: self._parameters[name].shape for name in names}
        sent = shapes | {name: (len(rows[name]), *shapes[name][1:]) for name in rows}
        parts = {name: own[name][rows.get(name, ...)] for name in own}
        found = self._group.add_up(parts, sent, factor, reader, bound)
        for name in rows.keys() & found.keys():
            table = others[name].copy() if others else np.zeros(shapes[name], np.float32)
            table[rows[name]], found[name] = found[name], table
        return found

    def _copy_state(self, donor: str, adopt: bool) -> None:
        """The weights and the optimizer's state, to the bit."""
        gives, received = donor == self._task.party.name, list[Lazy]()
        for state in self._stage.state():
            notes = self._group.all_gather(json.dumps(state.layout).encode() if gives else b"")
            tensors: Tensors = {}
            for name, kind in self._checked_layout(notes[self._group.members.index(donor)], donor).items():
                data = self._group.broadcast(state[name].tobytes() if gives else b"", kind.size)
                if adopt:
                    tensors[name] = np.frombuffer(data, kind.dtype).reshape(kind.shape).copy()
            received.append(Lazy.of(tensors))
        if adopt:
            self._stage.load(self._task.first_weights() | received[0], received[1])

    def _checked_layout(self, note: bytes, donor: str) -> dict[str, TensorType]:
        """Each tensor is one of this party's weights, or belongs to one in the optimizer's state."""
        own, layout = self._stage.state()[0].layout, {}
        for name, stated in _parsed(note, donor).items():
            kind = own.get(name) or own.get(name.partition(".")[2])
            if kind is None or stated != [kind.dtype, list(kind.shape)]:
                raise ProtocolError(donor, f"{name:.80}, which this model does not have")
            layout[name] = kind
        return layout

    @functools.cached_property
    def _fingerprint(self) -> Fingerprint:
        """What copies must have in common, though it is no part of the job."""
        digest, weights = hashlib.sha256(), self._task.first_weights()
        for name, parameter in sorted(self._parameters.items()):
            digest.update(repr((name, parameter)).encode())
            digest.update(np.ascontiguousarray(weights[name], np.float32).data)
        assert self._task.dataset
        common = self._task.dataset.common_fingerprint()
        if self._task.model:  # They may follow from each owner's own data.
            common["model.added_tokens"] = repr(self._task.model.added_tokens)
        return common | {"first_weights": digest.hexdigest()}


def _parsed(note: bytes, peer: str) -> dict:
    try:
        return {**json.loads(note)}
    except (ValueError, TypeError, RecursionError):
        raise ProtocolError(peer, "a note that is not a JSON object") from None
