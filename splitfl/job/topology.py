"""A job's parties, and the routes that its batches take through them."""

import functools
import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from splitfl.core.errors import InputError
from splitfl.job.names import BACKBONE, COORDINATOR, EMBEDDING, HEAD, OWNER, PROVIDER, SCHEDULER, Role, owner_of
from splitfl.job.schema import Config

# Of two linked processes, the one whose role comes first listens. So an owner opens no port to the provider.
_LISTENING_ORDER = (BACKBONE, SCHEDULER, EMBEDDING, HEAD)


@dataclass(frozen=True)
class Party:
    name: str
    role: Role
    # The organisation that runs it.
    site: str
    # The part of the model that it holds. Parties that hold copies of the same weights have the same one.
    module: str
    # Its place among the parties that share out its role's blocks, and their number.
    position: tuple[int, int] = (0, 1)

    @property
    def reads(self) -> Literal["inputs", "labels"] | None:
        """What it takes from its site's data."""
        return "inputs" if self.role == EMBEDDING else "labels" if self.role == HEAD else None

    @property
    def owner(self) -> str | None:
        """In a job with `owners`, the one that it belongs to."""
        return owner_of(self.name)

    @property
    def clip_group(self) -> str:
        """Under `optimizer.clip_scope: party`. A chain clips as one backbone does, so that it gives the same result."""
        return self.role

    def is_among(self, names: Iterable[str]) -> bool:
        """A list such as `train.frozen` can name a party or its role."""
        return not {self.name, self.role}.isdisjoint(names)


class Edge(NamedTuple):
    """Activations go from the source to the target, and their gradients come back."""

    source: str
    target: str
    activation_codec: str = "raw"
    gradient_codec: str = "raw"
    # What leaves an owner passes through the job's privacy defences.
    defends_activations: bool = False
    defends_gradients: bool = False
    # Under `privacy.labels`, none leave the labels' owner.
    withholds_gradients: bool = False


class Tie(NamedTuple):
    """Two parties that read the same data. The holder of a tied embedding table sends the reader the rows it needs."""

    holder: str
    reader: str


class Route(NamedTuple):
    """The way of one batch, from the parties that read its inputs to the one that scores it."""

    # In the order of the flow. Each party but the last is the source of one.
    edges: tuple[Edge, ...]
    tie: Tie | None = None

    @property
    def last(self) -> str:
        return self.edges[-1].target

    @property
    def names(self) -> tuple[str, ...]:
        return (*(edge.source for edge in self.edges), self.last)

    @property
    def firsts(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if not self.into(name))

    def into(self, name: str) -> tuple[Edge, ...]:
        return tuple(edge for edge in self.edges if edge.target == name)

    def out_of(self, name: str) -> Edge | None:
        return next((edge for edge in self.edges if edge.source == name), None)

    def before(self, name: str) -> list[str]:
        """The parties whose work reaches `name`."""
        return [found for edge in self.into(name) for found in (*self.before(edge.source), edge.source)]


@dataclass(frozen=True)
class Topology:
    # By name, in the order of the flow.
    parties: dict[str, Party]
    routes: tuple[Route, ...]
    scheduler_site: str
    # As in `federation`.
    ends: str = "private"
    min_owners: int | None = None
    by_columns: bool = False
    # The owners that the current quorum goes without.
    absent: frozenset[str] = frozenset()

    @functools.cached_property
    def owners(self) -> tuple[str, ...]:
        """In the order of their names. A job without that key has none."""
        return tuple(sorted({party.owner for party in self.parties.values() if party.owner}))

    @property
    def ends_are_common(self) -> bool:
        """Whether the owners keep their copies of the embedding and of the head in step."""
        return self.ends != "private"

    @property
    def row_owners(self) -> tuple[str, ...]:
        """The owners, if each has rows and a route of its own."""
        return () if self.by_columns else self.owners

    @property
    def partners(self) -> list[str]:
        """By columns, the embeddings of the owners that do not have the labels."""
        away = [name for name, party in self.parties.items() if party.site != self.scheduler_site]
        return away if self.by_columns else []

    def row_owner(self, name: str) -> str | None:
        return None if self.by_columns else self.parties[name].owner

    @functools.cached_property
    def present(self) -> dict[str, Party]:
        return {name: party for name, party in self.parties.items() if party.owner not in self.absent}

    @functools.cached_property
    def present_routes(self) -> dict[int, Route]:
        """By their numbers."""
        return {number: route for number, route in enumerate(self.routes) if route.last in self.present}

    @property
    def present_owners(self) -> list[str]:
        return [owner for owner in self.owners if owner not in self.absent]

    @property
    def remote_heads(self) -> dict[str, str]:
        """The heads that are present and not at the scheduler's site, each to its own site."""
        sites = {route.last: self.site_of(route.last) for route in self.present_routes.values()}
        return {head: site for head, site in sites.items() if site != self.scheduler_site}

    @functools.cached_property
    def replica_groups(self) -> tuple[tuple[str, ...], ...]:
        """The parties that are present and keep copies of one module in step."""
        modules = dict.fromkeys(party.module for party in self.parties.values() if party.owner and self.ends_are_common)
        return tuple(map(self.copies_of, modules))

    def copies_of(self, module: str) -> tuple[str, ...]:
        return tuple(name for name, party in self.present.items() if party.module == module)

    def is_optional(self, name: str) -> bool:
        """Whether the run can go on without that process."""
        return bool(self.min_owners and owner_of(name))

    def may_go_without(self, owners: Collection[str]) -> bool:
        left = set(self.owners).difference(owners)
        return self.min_owners is not None and len(left) >= self.min_owners and set(owners) <= set(self.owners)

    def without(self, owners: Iterable[str]) -> "Topology":
        return replace(self, absent=frozenset(owners))

    def owner_named(self, name: str) -> str:
        """As a user gave it."""
        if name.lower() not in self.owners:
            known = f"; its owners are {', '.join(self.owners)}" if self.owners else ""
            raise InputError(f"this job has no owner {name:.80}{known}")
        return name.lower()

    @functools.cached_property
    def nodes(self) -> tuple[str, ...]:
        """The parties and the scheduler. Of two that are linked, the earlier listens and the later dials."""
        return tuple(sorted([SCHEDULER, *self.parties], key=lambda name: _LISTENING_ORDER.index(self.role_of(name))))

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(self.site_of, [*self.parties, SCHEDULER])))

    @property
    def clip_groups(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(party.clip_group for party in self.parties.values()))

    def role_of(self, name: str) -> Role:
        return SCHEDULER if name == SCHEDULER else self.parties[name].role

    def site_of(self, name: str) -> str:
        return self.scheduler_site if name == SCHEDULER else self.parties[name].site

    def routes_through(self, name: str) -> dict[int, Route]:
        return {number: route for number, route in self.present_routes.items() if name in route.names}

    @property
    def has_provider(self) -> bool:
        return PROVIDER in self.sites

    def parts_of(self, name: str) -> list[Party]:
        """The modules of a custom model that the party runs, in order. Where no party is a backbone, the head is."""
        party = self.parties[name]
        if party.role != HEAD or any(other.role == BACKBONE for other in self.parties.values()):
            return [party]
        return [replace(party, role=BACKBONE, module=BACKBONE), party]

    def upstream(self, name: str) -> list[Party]:
        return [self.parties[other] for route in self.routes for other in route.before(name)]

    def peers(self, name: str) -> tuple[str, ...]:
        """There is a link along each edge and each tie, and from each party to the scheduler."""
        return tuple(other for other in self.nodes if frozenset((name, other)) in self._links)

    def dialled_by(self, name: str) -> tuple[str, ...]:
        earlier = set(self.nodes[: self.nodes.index(name)])
        return tuple(peer for peer in self.peers(name) if peer in earlier)

    def callers_of(self, name: str) -> tuple[str, ...]:
        later = set(self.nodes[self.nodes.index(name) :])
        return tuple(peer for peer in self.peers(name) if peer in later)

    def at_site(self, site: str) -> tuple[str, ...]:
        """A site's processes. A process's own name stands for a site of that one alone."""
        if found := self._by_site.get(site):
            return tuple(found)
        raise InputError(f"this job has no site {site:.80}; its sites are {', '.join(self.sites)}")

    def find(self, role: str, name: str | None) -> Party:
        """The party that a command line means. It needs a name only where the role has several."""
        holders = [party.name for party in self.parties.values() if party.role == role]
        if name is None and holders[1:]:
            raise InputError(f"this job has several parties in the role {role}; add --name {' or '.join(holders)}")
        name = (name or holders[0]).lower()
        if (name := f"{name}-{role}" if name in self.owners else name) not in holders:
            raise InputError(f"this job has no {role} named {name:.80}, only {', '.join(holders)}")
        return self.parties[name]

    @functools.cached_property
    def _by_site(self) -> dict[str, list[str]]:
        found = {name: [name] for name in self.nodes}
        for name in self.nodes:
            found.setdefault(self.site_of(name), []).append(name)
        return found

    @functools.cached_property
    def _links(self) -> set[frozenset[str]]:
        pairs = [(edge.source, edge.target) for route in self.routes for edge in route.edges]
        pairs += [route.tie for route in self.routes if route.tie]
        return {*map(frozenset, pairs), *(frozenset((SCHEDULER, name)) for name in self.parties)}


def topology_of(config: Config) -> Topology:
    count, host = config.model.backbones, config.labels_owner or PROVIDER
    names = [BACKBONE] if count == 1 else [f"{BACKBONE}-{number}" for number in range(1, count + 1)]
    backbones = [Party(name, BACKBONE, host, name, (index, count)) for index, name in enumerate(names)]
    topology = (_by_columns if config.by_columns else _by_rows)(config, backbones)
    _check_names(config, topology)
    return topology


def _by_rows(config: Config, backbones: list[Party]) -> Topology:
    """A route for each owner, or for the only one."""
    prefixes = {owner: f"{owner}-" for owner in sorted(config.owners)} if config.owners else {OWNER: ""}
    embeddings = [Party(prefix + EMBEDDING, EMBEDDING, site, EMBEDDING) for site, prefix in prefixes.items()]
    heads = [Party(prefix + HEAD, HEAD, site, HEAD) for site, prefix in prefixes.items()]
    routes = tuple(_route(config, [first], backbones, last) for first, last in zip(embeddings, heads, strict=True))
    parties = {party.name: party for party in (*embeddings, *backbones, *heads)}
    site = COORDINATOR if config.owners else OWNER
    return Topology(parties, routes, site, config.federation.ends, config.federation.min_owners)


def _by_columns(config: Config, backbones: list[Party]) -> Topology:
    """One route, which every owner's embedding joins."""
    owners = sorted(name for name, owner in (config.owners or {}).items() if owner.features != [])
    host = str(config.labels_owner)
    embeddings = [Party(f"{owner}-{EMBEDDING}", EMBEDDING, owner, f"{owner}-{EMBEDDING}") for owner in owners]
    head = Party(f"{host}-{HEAD}", HEAD, host, HEAD)
    parties = {party.name: party for party in (*embeddings, *backbones, head)}
    return Topology(parties, (_route(config, embeddings, backbones, head),), host, by_columns=True)


def _route(config: Config, embeddings: list[Party], backbones: list[Party], head: Party) -> Route:
    later = [*backbones, head]
    pairs = [*((first, later[0]) for first in embeddings), *itertools.pairwise(later)]
    tie = next((Tie(head.name, first.name) for first in embeddings if first.site == head.site), None)
    return Route(tuple(_edge(config, *pair, head.site) for pair in pairs), tie)


def _edge(config: Config, source: Party, target: Party, labels_site: str) -> Edge:
    crosses = source.site != target.site
    leaves_owner, leaves_labels = crosses and bool(source.reads), crosses and target.site == labels_site
    # That defence sends signs, which a range of two values holds exactly.
    activations = "min_max:1" if leaves_owner and config.privacy.embedding_dp else config.wire.activations
    withholds = leaves_labels and config.privacy.labels
    return Edge(source.name, target.name, activations, config.wire.gradients, leaves_owner, leaves_labels, withholds)


def _check_names(config: Config, topology: Topology) -> None:
    known = {*topology.nodes, *map(topology.role_of, topology.nodes)}
    adapted = config.lora.parties
    if not config.model.backbones and HEAD in adapted:  # The head has the backbone's blocks.
        adapted = [name for name in adapted if name != BACKBONE]
    uses = {"parties": config.parties.named, "train.frozen": config.train.frozen, "lora.parties": adapted}
    for key, names in uses.items():
        if unknown := [name for name in names if name not in known]:
            raise InputError(f"{key} names {unknown[0]}, but this job's parties are {', '.join(topology.parties)}")
