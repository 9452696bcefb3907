"""The settings that suit a pretrained model and some data. `init` writes them, and a job that lacks them takes them."""

import functools
import math
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from splitfl.data.files import discovery
from splitfl.data.labelled import Labelled
from splitfl.data.text import preview, sources
from splitfl.data.text.answers import Answers
from splitfl.data.text.corpus import Corpus
from splitfl.data.text.dataset import TextDataset
from splitfl.data.text.labelled import Texts
from splitfl.job import defaults
from splitfl.job.load import Settings, override
from splitfl.job.resolved import Mode, resolve
from splitfl.job.schema import CAUSAL_LM, TRANSFORMERS, Config
from splitfl.job.topology import Party, topology_of
from splitfl.models.resolve import open_pretrained, with_sizes
from splitfl.models.spec import ModelSpec
from splitfl.privacy.dp import defaults as dp_defaults
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.store import Store
from splitfl.tasks import registry
from splitfl.tasks.description import describe
from splitfl.tasks.objectives import objective_of
from splitfl.tasks.registry import open_dataset
from splitfl.tasks.task import Dataset

_LONGEST_EXAMPLE, _TEXT_LENGTH, _SHORTEST = 4096, 512, 64
_IMAGE_TOKENS, _LEAST_ROOM, _SAMPLED_ROWS = 512, 128, 1000
# Under `privacy.dp`, every record is padded to the longest.
_LONGEST_RECORD = 1024
_LORA_RANK = 16
# For data that is not seen.
_USUAL_BATCH_SIZE = 4


class Size(NamedTuple):
    """Of the training data, with what will be held out of it."""

    # Of a row, unless it is an image.
    length: int | None
    rows: int
    # Zero for running text.
    examples: int
    is_labelled: bool

    @property
    def can_be_split(self) -> bool:
        return (self.examples or self.rows) >= 2


class Fitting:
    """Each method gives values for keys that are not `stated`. The model and the data are read only if one needs it."""

    def __init__(self, config: Config, stated: Collection[str], readers: Sequence[Party], run: Path | None) -> None:
        """`readers` has a party for each set of training data that is here. The `run` keeps what is downloaded."""
        self._config, self._stated, self._readers, self._run = config, stated, readers, run
        self._objective = objective_of(config.train)

    @functools.cached_property
    def described(self) -> Config:
        return registry.described(self._config)

    @functools.cached_property
    def outline(self) -> ModelSpec:
        """The model, apart from the length of its rows and from any narrow cut."""
        config = override(self.described, {"data.seq_length": 1, "privacy.narrow": None})
        if config.model.family != TRANSFORMERS:
            config = with_sizes(config, open_pretrained(config, [], True), None)
        return describe(config)

    @functools.cached_property
    def size(self) -> Size:
        """Of the reader that has the most."""
        return max(map(self._measure, self._readers), key=lambda size: size.rows)

    @property
    def has_data(self) -> bool:
        return bool(self._readers)

    def lora_rank(self) -> int:
        return _LORA_RANK if any(matrix.is_adapted for matrix in self.outline.matrices.values()) else 0

    def optimizer(self) -> Settings:
        """What needs neither the model nor the data."""
        if self._config.privacy.dp:
            return self.unset({"optimizer.lr": dp_defaults.learning_rate(bool(self._config.lora.rank))})
        adapted, full = self._objective.learning_rates if self._objective else (3e-4, 2e-5)
        return self.unset({"optimizer.lr": adapted if self._config.lora.rank else full})

    def hold_out(self) -> Settings:
        config = self._config
        has_own = any(config.as_read_by(reader.owner).data.eval for reader in self._readers)
        if "data.eval_fraction" in self._stated or has_own or not (self.has_data and self.size.can_be_split):
            return {}
        return {"data.eval_fraction": defaults.eval_fraction(self.size.rows)}

    def shape(self, sees_data: bool, shares_cores: bool = False) -> Settings:
        """Unless it `sees_data`, from the model alone, so that every site comes to the same values."""
        config, found = self._config, self._cuts()
        length, reads_images = config.data.seq_length, registry.task_of(self.described).reads == "images"
        if "data.seq_length" not in self._stated and not reads_images:
            usual = min(_TEXT_LENGTH, self.outline.positions or _TEXT_LENGTH)
            found["data.seq_length"] = length = (self.size.length or usual) if sees_data else usual
        size = config.train.batch_size
        if "train.batch_size" not in self._stated:
            found["train.batch_size"] = size = max(self._batch_size(sees_data), config.train.micro_batches)
        if config.privacy.dp and sees_data and config.train.steps is None and config.train.epochs is None:
            found["train.steps"] = dp_defaults.steps(self.training_rows(), size)
        if "train.micro_batches" not in self._stated:
            tokens = _IMAGE_TOKENS if reads_images else length
            if self._objective:  # Its sequences are packed, and are mostly far shorter than the longest.
                tokens = tokens * self._objective.sequences // 2
            has_gpu = sees_data and all(config.party(name).device == "gpu" for name in topology_of(config).parties)
            count = defaults.micro_batches(size, tokens, shares_cores, has_gpu)
            found["train.micro_batches"] = 1 if self._has_batch_norm else count
        return found

    def training_rows(self) -> int:
        """About how many are left once some are held out."""
        fraction = self.hold_out().get("data.eval_fraction", self._config.data.eval_fraction) or 0
        return max(1, math.ceil(self.size.rows * (1 - fraction)) - self.size.is_labelled)

    def unset(self, settings: Settings) -> Settings:
        return {key: value for key, value in settings.items() if key not in self._stated}

    @property
    def _has_batch_norm(self) -> bool:
        """Its statistics are those of a micro-batch. A frozen one has no count of them."""
        return self.described.model.family == TRANSFORMERS and any(
            name.endswith(".num_batches_tracked") for name in self.outline.weights
        )

    def _batch_size(self, sees_data: bool) -> int:
        if self._config.privacy.dp:
            return dp_defaults.batch_size(self.training_rows()) if sees_data else dp_defaults.USUAL_BATCH_SIZE
        return defaults.batch_size(self.training_rows()) if sees_data else _USUAL_BATCH_SIZE

    def _cuts(self) -> Settings:
        """A block at each end stays with the owner, if the backbones can spare it."""
        model = self._config.model
        keys = self.unset({"model.embedding_blocks": None})
        if model.backbones:
            keys |= self.unset({"model.head_blocks": None})
        if not keys:
            return {}
        left = self.outline.blocks - model.embedding_blocks - model.head_blocks - len(keys)
        return dict.fromkeys(keys, int(left >= max(2, model.backbones)))

    def _measure(self, reader: Party) -> Size:
        with tempfile.TemporaryDirectory() as cache:
            config = override(self._config, self._downloaded(reader, self._run or Path(cache)))
            length = (
                config.data.seq_length
                if "data.seq_length" in self._stated
                else self._cut_length(config, reader, Path(cache))
            )
            limit = _LONGEST_RECORD if config.privacy.dp else _LONGEST_EXAMPLE
            longest = length or min(limit, self.outline.positions or limit)
            probe: Settings = {"data.seq_length": longest, "data.cache_dir": cache, "data.eval_fraction": None}
            probe |= {"train.batch_size": 1, "train.micro_batches": 1}
            # The run's own table must not learn of anything but what the run reads, in the order that it does.
            if config.privacy.mask:
                probe["privacy.mask.table"] = None
            stored = Store(self._run / reader.name).data_state() if self._run else None
            marks = migrations.reader_marks(stored) if migrations.began_earlier(stored) else None
            dataset = open_dataset(resolve(override(config, probe), reader.name, Mode.TRAIN), Path(cache), marks)
            if isinstance(dataset, Answers) and self._objective:
                wanted = max(tally.longest_example for tally in dataset.tallies) + self._objective.new_tokens
                length = length or min(longest, -(-wanted // _SHORTEST) * _SHORTEST)
            return _measured(dataset, length, packs=not config.privacy.dp)

    def _cut_length(self, config: Config, reader: Party, run: Path) -> int | None:
        """Ids that were cut into rows beforehand leave no choice of length."""
        if self.described.model.task not in (None, CAUSAL_LM):
            return None
        job = resolve(config, reader.name)
        for key, patterns in (("data.train", job.data.train), ("data.eval", job.data.eval)):
            for source in sources.find(job, run, key, lambda _: None)[0] if patterns else ():
                block = None if source.is_text else next(source.id_blocks(), None)
                if block is not None and block.ndim == 2 and block.shape[1] > 1:
                    return int(block.shape[1]) - 1
        return None

    def _downloaded(self, reader: Party, run: Path) -> Settings:
        """The reader's files as they lie in the run's cache, where training finds them again."""
        job = resolve(self._config, reader.name)
        given = {"data.train": job.data.train, "data.eval": job.data.eval}
        return {job.key(key): discovery.patterns(job, run, key) for key in given if given[key]}


def _measured(dataset: Dataset, length: int | None, packs: bool) -> Size:
    if isinstance(dataset, TextDataset):
        fitted = [corpus for key, corpus in dataset.corpora.items() if key == "data.train" or corpus.contents.examples]
        length, corpus = length or max(map(_length, fitted)), dataset.corpora["data.train"]
        return Size(length, _rows(corpus, length) if packs else corpus.contents.rows, corpus.contents.examples, False)
    if isinstance(dataset, Texts):
        # A row is padded only to its micro-batch's longest, so room for later inputs costs nothing.
        longest = max(max(len(one.ids), len(one.labels)) for rows in dataset.encoded.values() for one in rows)
        length = length or max(_LEAST_ROOM, -(-longest // _SHORTEST) * _SHORTEST)
    rows = dataset.rows("data.train")
    return Size(length, rows, rows, isinstance(dataset, Labelled))


def _length(corpus: Corpus) -> int:
    """Examples must fit whole. Text can be cut anywhere, so a little of it gets shorter rows and more steps."""
    contents = corpus.contents
    if contents.examples:
        wanted = -(-contents.longest_example // _SHORTEST) * _SHORTEST
    else:
        wanted = min(_TEXT_LENGTH, 2 ** round(math.log2(max(_SHORTEST, contents.tokens / 128))))
    return min(wanted, corpus.seq_length)


def _rows(corpus: Corpus, length: int) -> int:
    """About how many there will be at that length."""
    contents = corpus.contents
    tokens = contents.rows * corpus.seq_length - contents.padding
    if not contents.examples:
        return math.ceil(tokens / length)
    sizes = np.array([len(ids) for ids in preview.documents(corpus, -(-contents.rows // _SAMPLED_ROWS))])
    rows = filled = 0
    for size in np.minimum(sizes, length + 1):
        if not rows or filled + size > length + 1:
            rows, filled = rows + 1, 0
        filled += size
    return math.ceil(rows * tokens / sizes.sum())
