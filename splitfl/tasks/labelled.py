"""The tasks whose examples have labels. Each is a line of one table: what it reads, and how it is judged."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from splitfl.data.labelled import pictures, texts
from splitfl.data.labelled.coco import Objects
from splitfl.data.labelled.dataset import Labelled
from splitfl.engines import torch as engine
from splitfl.job.load import Settings, override
from splitfl.job.resolved import ResolvedJob
from splitfl.job.schema import Config
from splitfl.job.terms import Terms
from splitfl.models import auto
from splitfl.models.hub_model import GENERATION_SETTINGS, HubModel, read_json
from splitfl.tasks import detections
from splitfl.tasks.hub import HubTask, open_files
from splitfl.tasks.metrics import Quality
from splitfl.tasks.task import BASE, open_masker
from splitfl.tasks.text_metrics import Classified, Rewritten, Tags

_FILES = [*texts.FILES, pictures.SETTINGS]
# Of a model's generation settings: all that decide a text that is not sampled, but for its greatest length.
_WRITING = re.compile(
    r"num_beams|early_stopping|min_length|min_new_tokens|.*(penalty|ngram_size|token_id|_ids|suppress_tokens)"
)


class Kind(NamedTuple):
    dataset: Any
    quality: Any


KINDS = {
    "seq2seq": Kind(texts.Pairs, Rewritten),
    "text-classification": Kind(texts.Texts, Classified),
    "token-classification": Kind(texts.Tagged, Tags),
    "image-classification": Kind(pictures.Pictures, Classified),
    "detection": Kind(Objects, detections.Detections),
}


class LabelledTask(HubTask):
    dataset: Labelled | None

    def __init__(self, job: ResolvedJob, run: Path | None, history: Terms | None = None) -> None:
        super().__init__(job, _FILES)
        config = job.config
        if config.model.task == "detection":
            detections.require()
        self._keeps_head, generation = True, None
        if run and self.party.reads:
            self.dataset = dataset = _read(self.job, run, self._files, history)
            found: Settings = {"model.classes": dataset.classes.names} if dataset.has_classes else {}
            found |= {"data.image_processor": dataset.settings} if isinstance(dataset, pictures.Pictures) else {}
            self.config = override(self.config, found)
            self._keeps_head = not dataset.has_classes or dataset.classes.are(_known(config, self._files))
            if job.predicts and not dataset.has_classes and self.party.reads == "labels":
                generation = _generation(config, _base(job, run, self._files))
        self._make_plan(self._keeps_head, generation)

    @classmethod
    def open_dataset(cls, job: ResolvedJob, run: Path, history: Terms | None) -> Labelled:
        engine.require(f"model.task: {job.config.model.task} needs the torch engine, which")
        return _read(job, run, open_files(job.config, _FILES), history)

    def quality(self) -> Quality:
        is_judge = self.dataset and self.party.reads == "labels"
        return KINDS[str(self.config.model.task)].quality(self.dataset) if is_judge else Quality()

    def data_notes(self) -> list[str]:
        if not (self.dataset and self.dataset.has_classes and self.party.reads == "labels"):
            return []
        names, which = (
            self.dataset.classes.names,
            "pretrained head is kept, with its" if self._keeps_head else "head is new, with",
        )
        return [f"The {which} {len(names):,} classes: {', '.join(names[:8]):.300}" + ", ..." * bool(names[8:])]

    def _save_preprocessing(self, folder: Path) -> None:
        if self.dataset:
            self.dataset.save(folder)


def _read(job: ResolvedJob, run: Path, files: HubModel | None, history: Terms | None) -> Labelled:
    dataset = KINDS[str(job.config.model.task)].dataset
    more = [open_masker(job, run, history)] if issubclass(dataset, texts.Texts) else []
    return dataset(job, run, _known(job.config, files), _base(job, run, files), *more)


def _known(config: Config, files: HubModel | None) -> list[str]:
    return auto.classes_of(files.settings, str(config.model.task)) if files else []


def _base(job: ResolvedJob, run: Path, files: HubModel | None) -> Path:
    """The pretrained model's folder, or the copy of its settings that the head keeps."""
    route, *_ = job.topology.routes_through(job.party.name).values()
    return files.folder if files else run / route.last / BASE


def _generation(config: Config, base: Path) -> dict[str, Any]:
    """The model's own way of writing, but never by chance."""
    own = read_json(base / GENERATION_SETTINGS) if (base / GENERATION_SETTINGS).exists() else {}
    kept = {key: value for key, value in own.items() if _WRITING.fullmatch(key)}
    return kept | {"do_sample": False, "max_new_tokens": config.data.seq_length}
