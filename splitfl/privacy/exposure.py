"""Who could read what. The refusal of a job, `splitfl data`, `init` and the report all take it from here."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from splitfl.job import sums
from splitfl.job.load import override
from splitfl.job.names import COORDINATOR, OWNER, PROVIDER
from splitfl.job.schema import CAUSAL_LM, Config
from splitfl.job.topology import Topology, topology_of
from splitfl.tasks.registry import task_of

# A party that is `serving` answers whichever scheduler comes. In `inference`, a command asks its own questions.
Use = Literal["training", "inference", "serving"]
# With fewer owners in a sum, each can subtract its own share and is left with another's.
MIN_OWNERS_IN_A_SUM = 3
_NO_PROVIDER = "start a run without a provider, with model.backbones: 0, if the whole model fits at the owner"
_NOISE = "start a run with differential privacy, as with privacy.dp: {epsilon: 8}"
_SCORECARD = "start a run with model.family: scorecard, which sends only a few numbers for each row"
_ATTESTED = "use a provider in a confidential VM, and list its measurement in privacy.attestation.measurements"


class Exposure(NamedTuple):
    """The site `reader` could read `what` of the site `owner`."""

    owner: str
    reader: str
    what: Literal["text", "images", "rows", "data", "labels", "columns", "gradients", "weights", "prompts and answers"]
    # It completes "the reader could read the owner's text ...".
    how: str
    # What would prevent it, other than trust. Each is an instruction.
    remedies: tuple[str, ...] = ()

    def describe(self) -> str:
        return f"{site_name(self.reader)} could read {site_name(self.owner)}'s {self.what} {self.how}"

    def is_trusted_in(self, config: Config) -> bool:
        return self.reader in config.privacy.trust


def exposures(config: Config, use: Use = "training", sites: Collection[str] | None = None) -> list[Exposure]:
    """Of those `sites`, or of all. A mask, clipping or noise that no audit has measured removes nothing from it."""
    topology = topology_of(config)
    if topology.by_columns:
        found = _between_partners(config, topology, use)
    else:
        found = _to_the_provider(config, topology, use) + _between_owners(config, topology, use)
    return [one for one in found if sites is None or one.owner in sites]


def untrusted(config: Config, use: Use = "training", sites: Collection[str] | None = None) -> list[Exposure]:
    return [one for one in exposures(config, use, sites) if not one.is_trusted_in(config)]


def through_scores(topology: Topology, partner: str, share: float) -> Exposure:
    """Of a scorecard's partner, which has measured that its scores show that `share` of its columns' variance."""
    how = f"from its scores, which show {share:.0%} of their variance"
    remedy = "start a run with more of its columns: a score of very few columns nearly is those columns"
    return Exposure(partner, topology.scheduler_site, "columns", how, (remedy,))


def words_in_sums(config: Config) -> str | None:
    """A sentence, if the job's own settings let a sum of three or more show most of its words, though in no order."""
    model = config.model
    if model.is_custom or model.is_tabular or task_of(config).reads == "images" or has_small_sums(config):
        return None
    leak = sums.leak(config)
    return leak and f"each owner could list many of the others' words {leak.how}; {leak.remedy}, or {_NOISE}"


def safeguard(config: Config) -> str:
    """What a job without any exposure lets other sites read, and why."""
    if config.model.is_scorecard:
        return (
            "partners read nothing. The labels' owner learns part of a partner's columns from its scores: the partner"
            " measures how much before it sends any, and needs trust if that is over 40%"
        )
    if not config.model.backbones:
        return "nothing: there is no provider" + (", and other owners get only sums" if config.owners else "")
    if config.privacy.attestation:
        return "nothing: the provider must prove a listed measurement before anything is sent"
    return "nothing beyond privacy.max_recovered, which an audit must meet before anything is sent"


def has_small_sums(config: Config) -> bool:
    """Whether the owners may take a sum that is too small to hide one's share from another."""
    return (config.federation.min_owners or len(config.owners or ())) < MIN_OWNERS_IN_A_SUM


def limit_of(config: Config) -> float | None:
    """The share of its data that a job lets the provider read. A limit of 1 cannot be missed, and so is none."""
    limits = config.privacy.max_recovered
    return limits.data if limits and limits.data is not None and limits.data < 1 else None


def without_limit(config: Config) -> Config:
    """What a job amounts to for weights that no audit has found within its limit."""
    return override(config, {"privacy.max_recovered": None})


def site_name(site: str) -> str:
    return f"the {site}" if site in (PROVIDER, COORDINATOR, OWNER) else site


def _to_the_provider(config: Config, topology: Topology, use: Use) -> list[Exposure]:
    """Whoever sends under a limit has to show that an audit has met it, or else to ask about `without_limit`."""
    if not topology.has_provider or config.privacy.attestation or limit_of(config) is not None:
        return []
    how = "from what the backbone is sent" + (", but for what is masked" if config.privacy.mask else "")
    owners = [topology.site_of(route.last) for route in topology.routes]
    remedies = [_NO_PROVIDER] if use == "training" else []
    remedies += [_ATTESTED, *_limits(config, use)]
    return [Exposure(owner, PROVIDER, kind_of_data(config), how, tuple(remedies)) for owner in owners]


def _limits(config: Config, use: Use) -> tuple[str, ...]:
    """The gate runs only in training, and passes no model that it has no full attack on.

    No setting that leaves a language model usable meets a limit, so none is advised.
    """
    task = task_of(config)
    if task.unattacked_inputs or task.has_unattacked_text or task.name == CAUSAL_LM:
        return ()
    limit = "a limit that splitfl's audit meets first, such as privacy.max_recovered: 0.2"
    if use != "training":
        return (f"run the training command again with {limit}",)
    if task.can_be_narrow and not config.privacy.narrow:
        return (f"send a narrow cut (privacy.narrow), and set {limit}",)
    return (f"set {limit}",)


def _between_owners(config: Config, topology: Topology, use: Use) -> list[Exposure]:
    owners, federation = topology.row_owners, config.federation
    if use == "serving":
        remedy = "run splitfl generate --live at this site, which needs no coordinator and no splitfl serve here"
        how = "since it passes them on"
        return [Exposure(owner, COORDINATOR, "prompts and answers", how, (remedy,)) for owner in owners]
    if use != "training" or config.privacy.dp or not (topology.ends_are_common and has_small_sums(config)):
        return []
    what: Literal["gradients", "weights"] = "gradients" if federation.ends == "shared" else "weights"
    more = "set federation.min_owners to 3 or more" if len(owners) >= MIN_OWNERS_IN_A_SUM else "bring in a third owner"
    remedies: tuple[str, ...] = more, _NOISE
    if topology.has_provider:
        remedies += ("keep each owner's ends to itself, with federation.ends: private",)
    how = "from a sum of two, by subtracting its own share"
    return [Exposure(owner, other, what, how, remedies) for owner in owners for other in owners if other != owner]


def _between_partners(config: Config, topology: Topology, use: Use) -> list[Exposure]:
    holder, partners = topology.scheduler_site, [topology.site_of(name) for name in topology.partners]
    if config.model.is_scorecard:  # A partner's own rows decide: see `through_scores`.
        return []
    how, safer = (
        "from the activations that it is sent",
        (_SCORECARD,) if use == "training" and config.model.is_tabular else (),
    )
    found = [Exposure(partner, holder, "columns", how, safer) for partner in partners]
    if use == "training" and not config.privacy.labels:
        remedies = ("send partners no gradients, with privacy.labels: true",)
        found += [Exposure(holder, partner, "labels", "from the gradients", remedies) for partner in partners]
    return found


def kind_of_data(config: Config) -> Literal["text", "images", "rows", "data"]:
    """Until a pretrained model has been read, its task may be unknown."""
    model = config.model
    if model.is_tabular:
        return "rows"
    if task_of(config).reads == "images":
        return "images"
    return "data" if model.is_custom or (model.pretrained and not (model.task or model.family)) else "text"
