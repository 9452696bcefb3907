"""A job as one party runs it. A process resolves it once, and its task and its dataset ask nothing else."""

from dataclasses import dataclass
from enum import Enum, auto

from splitfl.job.load import Settings, override
from splitfl.job.schema import Config, Data, Owner
from splitfl.job.topology import Party, Topology, topology_of


class Mode(Enum):
    TRAIN = auto()
    # Neither of these reads training rows, and predicting reads no labels.
    EVALUATE = auto()
    PREDICT = auto()
    # It reads no data, and answers requests.
    SERVE = auto()


@dataclass(frozen=True)
class ResolvedJob:
    config: Config
    topology: Topology
    party: Party
    mode: Mode
    # The job's `data`, with the files and the columns of this party's owner in it.
    data: Data

    @property
    def trains(self) -> bool:
        return self.mode is Mode.TRAIN

    @property
    def predicts(self) -> bool:
        return self.mode is Mode.PREDICT

    @property
    def scores_requests(self) -> bool:
        """It predicts for no file, but for rows that it is given while it runs."""
        return self.predicts and not self.data.eval

    def key(self, key: str) -> str:
        """What to call a key of `data` in a message: the key that the user has set, or else the one to set."""
        name = key.removeprefix("data.")
        owner = self.party.owner
        if name == "labels":
            owner = self.config.labels_owner or owner
        if not owner or name not in Owner.model_fields:
            return key
        if name == "eval" and self.config.data.eval:
            return key
        is_the_owners = getattr((self.config.owners or {})[owner], name) is not None
        if not is_the_owners and getattr(self.config.data, name) != Data.model_fields[name].default:
            return key
        return f"owners.{owner}.{name}"

    def with_settings(self, settings: Settings) -> "ResolvedJob":
        """With what the model's files or the data have settled."""
        return resolve(override(self.config, settings), self.party.name, self.mode)


def resolve(config: Config, party: str, mode: Mode | None = None) -> ResolvedJob:
    """Without a `mode` the job trains, unless it has no steps: then it evaluates and saves its first weights."""
    if mode is None:
        mode = Mode.EVALUATE if config.train.steps == 0 else Mode.TRAIN
    topology = topology_of(config)
    own = topology.parties[party]
    return ResolvedJob(config, topology, own, mode, config.as_read_by(own.owner).data)
