"""What a party does in a step, and in which order: a pipeline schedule, apart from all communication.

A party has two queues of actions, and takes whichever's next action has its inputs first. Each queue keeps its order,
so gradients add up alike whatever the timing.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from splitfl.job.topology import Route, Topology

# The holder of a tied embedding table *sends* a batch's rows of it, with which the reader *reads* its inputs. After
# the last backward the reader *returns* those rows' gradients, and the holder *collects* them.
Kind = Literal["send_rows", "read", "forward", "backward", "return", "collect"]
# So that a backbone's memory does not grow with the owners.
_MAX_FROM_ALL_ROUTES = 32


class Action(NamedTuple):
    kind: Kind
    route: int
    # In training, what concerns the whole batch has 0.
    micro_batch: int
    # It takes one message from each of the sources, and then sends one to each of the targets.
    sources: tuple[str, ...]
    targets: tuple[str, ...]


class Schedule:
    def __init__(self, queues: Sequence[Sequence[Action]], after: dict[Action, Action]) -> None:
        """The earlier queue is preferred. `after` gives, for some actions, one in the other queue that must be done."""
        self._queues = [deque(queue) for queue in queues]
        self._after = after
        self._done: set[Action | None] = {None}

    def ready(self) -> list[Action]:
        """The actions that may come next, once their inputs are there. Empty when the party is done."""
        return [queue[0] for queue in self._queues if queue and self._after.get(queue[0]) in self._done]

    def complete(self, action: Action) -> None:
        self._done.add(next(queue for queue in self._queues if queue and queue[0] == action).popleft())


def training(
    topology: Topology, name: str, micro_batches: int, in_flight: int, returns_rows: bool, only: int | None = None
) -> Schedule:
    """`in_flight` bounds, on each route, the micro-batches whose forward has run and whose backward has not.

    A forward is preferred, so that the parties downstream never starve. The routes take turns, unless `only` one
    is to run.
    """
    routes = topology.routes_through(name) if only is None else {only: topology.routes[only]}
    forwards = [_forward(name, number, route, i) for i in range(micro_batches) for number, route in routes.items()]
    backwards = [Action("backward", *forward[1:3], forward.targets, forward.sources) for forward in forwards]
    opening, closing = [], []
    for number, route in routes.items():
        opening += _send_rows(name, number, route, 0) + _read(name, number, route, 0)
        partner = _partner(name, route) if returns_rows else ()
        if not route.into(name):
            closing.append(Action("return", number, 0, (), partner))
        elif partner:
            closing.append(Action("collect", number, 0, partner, ()))
    # The party that scores has no gradient to wait for.
    lead = max(in_flight, min(in_flight * len(routes), _MAX_FROM_ALL_ROUTES)) if forwards[0].targets else 1
    return Schedule([opening + forwards, backwards + closing], _interlocked(forwards, backwards, lead))


def evaluation(topology: Topology, name: str, micro_batches: Mapping[int, range], in_flight: int) -> Schedule:
    """`micro_batches` is by route. A reader waits for its tied rows, even for none, so they bound what flows."""
    routes = topology.routes_through(name)
    turns = sorted((index, number) for number in routes for index in micro_batches.get(number, ()))
    sends = [send for index, number in turns for send in _send_rows(name, number, routes[number], index)]
    forwards = [_forward(name, number, routes[number], index) for index, number in turns]
    work = [action for one in forwards for action in (*_read(name, one.route, routes[one.route], one.micro_batch), one)]
    return Schedule([sends, work], _interlocked(sends, forwards, in_flight))


def _interlocked(first: Sequence[Action], second: Sequence[Action], lead: int) -> dict[Action, Action]:
    """Each of `second` follows its counterpart in `first`, which runs at most `lead` ahead."""
    return dict(zip(second, first, strict=False)) | dict(zip(first[lead:], second, strict=False))


def _forward(name: str, number: int, route: Route, index: int) -> Action:
    onward = route.out_of(name)
    sources = tuple(edge.source for edge in route.into(name))
    return Action("forward", number, index, sources, (onward.target,) if onward else ())


def _send_rows(name: str, number: int, route: Route, index: int) -> list[Action]:
    holds_table = route.tie and route.tie.holder == name
    return [Action("send_rows", number, index, (), _partner(name, route))] if holds_table else []


def _read(name: str, number: int, route: Route, index: int) -> list[Action]:
    return [] if route.into(name) else [Action("read", number, index, _partner(name, route), ())]


def _partner(name: str, route: Route) -> tuple[str, ...]:
    """The other end of the route's tie, if this party is one."""
    return tuple(other for other in route.tie if other != name) if route.tie and name in route.tie else ()
