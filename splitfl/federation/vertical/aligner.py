"""Finds, in each quorum, which of a party's rows all owners share. The head leads, since its owner has the labels."""

import logging
import secrets
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from splitfl.core.errors import InputError, ProtocolError
from splitfl.data.dataset import HELD_OUT
from splitfl.data.files.discovery import TRAIN, cache_folder
from splitfl.federation.vertical import intersection, overlap
from splitfl.federation.vertical.cache import Cached
from splitfl.federation.vertical.intersection import Channel
from splitfl.federation.vertical.relay import RelayedChannel
from splitfl.runtime.party.extension import PartyExtension
from splitfl.runtime.party.worker import Worker
from splitfl.runtime.unsplit import Shared
from splitfl.tasks.custom import CustomTask
from splitfl.transport.wire import splitfl_pb2 as pb

MAX_IDS = 200_000_000

log = logging.getLogger(__name__)


class Aligner(PartyExtension):
    builds_stage = True

    def __init__(self, worker: Worker, run: Path) -> None:
        task = worker.task
        assert isinstance(task, CustomTask)
        self._task = task
        topology, name, ids, cache = task.topology, task.party.name, task.ids, cache_folder(task.config, run)
        self._worker, self._topology, self._name, self._ids = worker, topology, name, ids
        self.shared: Shared = {}
        (route,) = topology.routes
        self._leader, self._partners = route.last, topology.partners
        # The embedding of the labels' owner has the head's ids, and is simply told the result.
        self._twin = route.tie.reader if route.tie else None
        self._cached = {key: Cached(cache, name, key, own) for key, own in ids.items()}
        self._forms = {key: overlap.form_of(own) for key, own in ids.items()}
        self._told: set[str] = set()

    def before_load(self) -> None:
        """The model's shape follows from the shared rows, so it is built again if they have changed."""
        channel = RelayedChannel(self._worker.mailbox)
        shared = self._align(channel)
        shared |= self._hold_out(channel, shared)
        if any(not np.array_equal(rows, self.shared.get(key, ())) for key, rows in shared.items()):
            self._task.keep_rows(shared)
            self._worker.build()
            self.shared = shared

    def _hold_out(self, channel: Channel, shared: Shared) -> Shared:
        """The head tells the others which rows are held out, if it has chosen them by their dates."""
        if self._name != self._leader:
            if not channel.receive(self._leader):
                return {}
            return {HELD_OUT: intersection.receive_flags(channel, self._leader, int(np.sum(shared.get(TRAIN, 0))))}
        chosen = self._task.chosen_hold_out(shared)
        for peer in [*self._partners, *filter(None, [self._twin])]:
            channel.send(peer, b"flags follow" if chosen else b"")
            if chosen:
                intersection.send_flags(channel, peer, chosen[HELD_OUT])
        return chosen

    def _align(self, channel: Channel) -> Shared:
        if self._name == self._leader:
            return self._lead(channel)
        channel.send(self._leader, self._lists().SerializeToString())
        theirs = _receive_lists(channel, self._leader)
        if theirs.keys() != self._ids.keys():
            raise ProtocolError(self._leader, "other lists of ids than this party has")
        if self._name == self._twin:
            return {key: intersection.receive_flags(channel, self._leader, len(own)) for key, own in self._ids.items()}
        for key, cached in sorted(self._cached.items()):
            if not cached.token or theirs[key].token != cached.token:
                shared = intersection.follow(channel, self._ids[key], self._leader, theirs[key].count)
                cached.replace(theirs[key].token, shared)
            if not cached.shared.any():
                channel.receive(self._leader)  # It ends the run, with the likely cause.
                raise ProtocolError(self._leader, "more of an intersection that is empty")
        return {key: cached.shared for key, cached in self._cached.items()}

    def _lead(self, channel: Channel) -> Shared:
        others = [*self._partners, *filter(None, [self._twin])]
        theirs = {peer: _receive_lists(channel, peer) for peer in others}
        self._check(theirs)
        ours = self._lists(with_forms=False)
        for key, own in ours.lists.items():
            # The token covers the partners' names, so a job with other owners does not take this result.
            stem = ",".join(self._partners) + " "
            if not own.token.startswith(stem) or any(theirs[peer][key].token != own.token for peer in self._partners):
                own.token = stem + secrets.token_hex(16)
        for peer in others:
            channel.send(peer, ours.SerializeToString())
        for key, cached in sorted(self._cached.items()):
            is_kept = ours.lists[key].token == cached.token
            if not is_kept:
                counts = {peer: theirs[peer][key].count for peer in self._partners}
                cached.replace(ours.lists[key].token, intersection.lead(channel, self._ids[key], counts))
            lists = {self._name: self._lists().lists[key]} | {peer: theirs[peer][key] for peer in self._partners}
            self._report(key, {self._owner(name): one for name, one in lists.items()}, is_kept)
        for key in self._ids if self._twin else ():
            intersection.send_flags(channel, str(self._twin), self._cached[key].shared)
        return {key: cached.shared for key, cached in self._cached.items()}

    def _check(self, theirs: Mapping[str, Mapping[str, pb.IdList]]) -> None:
        for peer, lists in theirs.items():
            if odd := sorted(lists.keys() ^ self._ids.keys()):
                has, lacks = (peer, self._name) if odd[0] in lists else (self._name, peer)
                key = odd[0].removeprefix("data.")
                raise InputError(
                    f"owners.{self._owner(has)}.{key:.20} is set, but not owners.{self._owner(lacks)}.{key:.20}; set it"
                    " at every owner, where it may name the same file as train, or use data.eval_fraction",
                    public=True,
                )
            if peer == self._twin and any(lists[key].count != len(own) for key, own in self._ids.items()):
                raise InputError(
                    f"the {peer} and the {self._name} have different ids; give both the same rows", public=True
                )

    def _report(self, key: str, lists: Mapping[str, pb.IdList], is_kept: bool) -> None:
        count, cached = int(self._cached[key].shared.sum()), self._cached[key]
        sizes = ", ".join(f"{owner} has {one.count:,}" for owner, one in lists.items())
        found, cause = f"{count:,} ids in {key.removeprefix('data.')} ({sizes})", overlap.diagnose(count, lists)
        if not count:
            raise InputError(f"the owners share {found}, so the overlap is empty: {cause}", public=True)
        if cached.token not in self._told:
            self._told.add(cached.token)
            log.info("The owners share %s%s.", found, ", as found before" if is_kept else "")
            if cause:
                log.warning("That overlap may be too small: %s.", cause)

    def _lists(self, with_forms: bool = True) -> pb.IdLists:
        return pb.IdLists(
            lists={
                key: pb.IdList(
                    count=len(own), token=self._cached[key].token, form=self._forms[key] if with_forms else None
                )
                for key, own in self._ids.items()
            }
        )

    def _owner(self, name: str) -> str:
        return str(self._topology.parties[name].owner)


def _receive_lists(channel: Channel, peer: str) -> Mapping[str, pb.IdList]:
    try:
        lists = pb.IdLists.FromString(channel.receive(peer)).lists
    except DecodeError:
        raise ProtocolError(peer, "no description of its ids") from None
    if any(one.count > MAX_IDS for one in lists.values()):
        raise InputError(f"the {peer} has more than the limit of {MAX_IDS:,} ids", public=True)
    return lists
