"""Every party's schedule, played against the others' over channels that keep their order, without a socket."""

import itertools
from collections import Counter, defaultdict, deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitfl.job.topology import Edge, Party, Route, Tie, Topology
from splitfl.runtime import schedule

# What an action sends is taken by this action of the receiver.
TAKEN_BY = {"send_rows": "read", "forward": "forward", "backward": "backward", "return": "collect"}


@st.composite
def topologies(draw):
    """Any number of routes through one chain, each with any number of parties that feed it."""
    backbones = [f"backbone-{number}" for number in range(draw(st.integers(1, 4)))]
    parties, routes = {name: Party(name, "backbone", "provider", name) for name in backbones}, []
    for owner in range(draw(st.integers(1, 4))):
        feeders, head = [f"{owner}.{n}-embedding" for n in range(draw(st.integers(1, 3)))], f"{owner}-head"
        parties |= {name: Party(name, name.partition("-")[2], str(owner), name) for name in (*feeders, head)}
        pairs = [(feeder, backbones[0]) for feeder in feeders] + list(itertools.pairwise([*backbones, head]))
        routes.append(Route(tuple(Edge(*pair) for pair in pairs), draw(st.sampled_from([None, Tie(head, feeders[0])]))))
    return Topology(parties, tuple(routes), "coordinator")


def play(topology, schedules, random):
    """Any party whose inputs have come may move next, and any message may be late. Yields each party's actions."""
    on_the_way, arrived = defaultdict(deque), defaultdict(deque)
    while True:
        moves = [("deliver", link) for link, messages in on_the_way.items() if messages]
        for name, own in schedules.items():
            possible = [action for action in own.ready() if all(arrived[peer, name] for peer in action.sources)]
            moves += [(name, action) for action in possible[:1]]
        if not moves:
            break
        name, action = random.choice(moves)
        if name == "deliver":
            arrived[action].append(on_the_way[action].popleft())
            continue
        for peer in action.sources:
            assert arrived[peer, name].popleft() == action[:3], "a message came out of turn"
        for peer in action.targets:
            assert peer in topology.peers(name), "there is no such link"
            on_the_way[name, peer].append((TAKEN_BY[action.kind], *action[1:3]))
        schedules[name].complete(action)
        yield name, action
    assert not any(own.ready() for own in schedules.values()), "deadlock"
    assert not any(arrived.values()), "a message was never read"


@given(topologies(), st.integers(1, 7), st.integers(1, 8), st.booleans(), st.randoms(use_true_random=True))
def test_training_ends_within_its_bounds_and_in_one_order(topology, count, most, returns_rows, random):
    # Where a route starts, the window follows the link's delay. The bound of the others is the most that it can be.
    bounds = {name: most if topology.upstream(name) else random.randint(1, most) for name in topology.parties}
    schedules = {name: schedule.training(topology, name, count, bound, returns_rows) for name, bound in bounds.items()}
    done, in_flight = defaultdict(list), Counter()
    for name, action in play(topology, schedules, random):
        done[name, action.kind].append((action.micro_batch, action.route))
        in_flight[name] += {"forward": 1, "backward": -1}.get(action.kind, 0)
        assert 0 <= in_flight[name] <= bounds[name] * len(topology.routes_through(name))
    for name in topology.parties:
        expected = list(itertools.product(range(count), topology.routes_through(name)))
        assert done[name, "forward"] == done[name, "backward"] == expected


@given(topologies(), st.integers(0, 9), st.integers(1, 5), st.randoms(use_true_random=True))
def test_an_evaluation_ends_and_a_tie_bounds_it(topology, count, bound, random):
    batches = {number: range(3, 3 + random.randint(0, count)) for number in range(len(topology.routes))}
    schedules = {name: schedule.evaluation(topology, name, batches, bound) for name in topology.parties}
    done = defaultdict(list)
    for name, action in play(topology, schedules, random):
        done[name, (number := action.route)] += [action.micro_batch] * (action.kind == "forward")
        route = topology.routes[number]
        assert not route.tie or len(done[route.tie.reader, number]) - len(done[route.last, number]) <= bound
    for number, route in enumerate(topology.routes):
        assert all(done[name, number] == list(batches[number]) for name in route.names)


@given(topologies(), st.randoms(use_true_random=True))
def test_the_game_finds_a_deadlock_where_there_is_one(topology, random):
    schedules = {name: schedule.training(topology, name, 2 + ("head" in name), 4, False) for name in topology.parties}
    with pytest.raises(AssertionError, match="deadlock"):
        list(play(topology, schedules, random))
