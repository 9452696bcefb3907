"""The owner's text, as the embedding and the head each read it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.batches import Batch
from splitfl.data.files import discovery
from splitfl.data.sampler import LastBatch, Sampler, rows_in_order
from splitfl.data.text import preview, sources
from splitfl.data.text.columns import Columns
from splitfl.data.text.corpus import Corpus, open_corpus
from splitfl.data.text.demo import DemoText
from splitfl.data.text.sources import CorpusFile, Source
from splitfl.data.text.tokenised import Base, Tokenised
from splitfl.data.text.tokenizer import SubwordTokenizer
from splitfl.data.text.writer import Contents
from splitfl.job.resolved import ResolvedJob
from splitfl.privacy import masking
from splitfl.privacy.dp import refusals
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.data_state import DataState

if TYPE_CHECKING:
    from splitfl.privacy.masking.masker import Masker


class TextDataset(Tokenised):
    def __init__(
        self,
        job: ResolvedJob,
        run: Path,
        base: Base | None = None,
        data_state: Mapping[str, str] | None = None,
        demo_name: str | None = None,
        masker: "Masker | None" = None,
    ) -> None:
        """`data_state` is what `data_state()` gave for the run's checkpoints, if it has any."""
        config, data = job.config, job.data
        self._job = job
        self._columns = Columns.of(job, migrations.began_earlier(data_state))
        # What the user should know of what is not read, or is cut or dropped.
        self.warnings: list[str] = []
        # By key: the files that are read, and what else lies in their folders.
        self._files: dict[str, tuple[list[Path], list[Path]]] = {}
        found = {key: self._find(key, run, demo_name) for key in discovery.keys_to_read(job, not demo_name)}
        has_text = any(source.is_text for group in found.values() for source in group)
        super().__init__(job, base, data_state, masker, has_text)
        self.corpora: dict[str, Corpus] = {}
        cache = discovery.cache_folder(config, run)
        for key, group in found.items():
            is_training = key == "data.train"
            fraction = (data.eval_fraction or 0.0) if is_training else 0.0
            excluded = self._excluded(found) if is_training else []
            by_record = is_training and bool(config.privacy.dp)
            parts = open_corpus(group, self._columns, self.encoder, data, cache, fraction, excluded, by_record)
            for name, corpus in zip((key, "data.eval"), parts, strict=False):
                self._add(name, corpus, group[0].name, "data.eval_fraction" if fraction else None)
        self._sampler = Sampler.of(job, self.rows("data.train"), LastBatch.SHORT)
        self.warnings += self.tokenizer_warnings()

    @property
    def tallies(self) -> list[Contents]:
        return [corpus.contents for corpus in self.corpora.values()]

    def describe(self, examples: int) -> dict[str, dict[str, Any]]:
        tokenizer = self.tokenizer if self.tokenizer_name else None
        return {
            key: preview.describe(corpus, tokenizer, examples)
            | ({"masked": self.masker.with_values(corpus.contents.masked)} if self.masker else {})
            for key, corpus in self.corpora.items()
        }

    def data_state(self) -> DataState:
        """What the two readers of the data must agree on. It stays on the owner's side."""
        digests = {key: corpus.contents.digest for key, corpus in self.corpora.items()}
        return self.state_with(digests)

    def readings(self) -> dict[str, migrations.Reading]:
        """By key: what its rows were made from."""
        subword = self.tokenizer if isinstance(self.tokenizer, SubwordTokenizer) else None
        # Rows that are held out of the training files have no tally of their own.
        source = {key: key if key in self._files else "data.train" for key in self.corpora}
        return {
            key: migrations.Reading(
                masking.JUDGED in self.corpora.get(source[key], corpus).contents.masked,
                self.corpora.get(source[key], corpus).contents.is_corrected,
                *self._files.get(key, ([], [])),
                is_text=bool(corpus.contents.documents),
                has_examples=bool(corpus.contents.examples),
                has_own_marks=bool(corpus.contents.marked),
                tokenizer=subword.path if subword else None,
                tokenizer_eod_id=self.tokenizer.eod_id,
                has_extended_tokenizer=bool(subword and subword.listed_tokens),
            )
            for key, corpus in self.corpora.items()
        }

    def rows(self, key: str) -> int:
        return self.corpora[key].contents.rows if key in self.corpora else 0

    def training_batch(self, step: int) -> Batch:
        return self.batch("data.train", self._sampler.rows_of_step(step).tolist(), self._config.train.batch_size)

    def batch_of(self, places: np.ndarray, seed: int) -> Batch:
        return self.batch("data.train", places.tolist(), len(places))

    def evaluation_batch(self, index: int, size: int) -> Batch:
        return self.batch("data.eval", rows_in_order(index, size, self.rows("data.eval")).tolist(), size)

    def batch(self, key: str, indices: list[int], size: int) -> Batch:
        return Batch.from_rows(self.corpora[key].read(indices, size), self._config.data.eod_reset)

    def _find(self, key: str, run: Path, demo_name: str | None) -> list[Source]:
        if not getattr(self._job.data, key.removeprefix("data.")):
            return [DemoText(key == "data.eval", demo_name)]
        found, unread = sources.find(self._job, run, key, self.warnings.append)
        self._files[key] = [file.path for file in found], unread
        return list(found)

    def _excluded(self, found: Mapping[str, list[Source]]) -> list[CorpusFile]:
        """The files whose documents are not to be trained on."""
        if "data.eval" not in self._files:
            return []
        trained, held = (
            {path.resolve() for path in self._files.get(key, ([], []))[0]} for key in ("data.train", "data.eval")
        )
        if trained == held:
            refusals.check_evaluation_of_training_rows(self._job)
            self.warnings.append(
                f"{self._job.key('data.eval')} names the same files as {self._job.key('data.train')},"
                " so its figures are those of training data"
            )
        if trained == held or self._columns.began_earlier:
            return []
        return [source for source in found["data.eval"] if isinstance(source, CorpusFile)]

    def _add(self, key: str, corpus: Corpus, first_source: str, split_by: str | None) -> None:
        name = self._job.key(key)
        notes = [f"{name}: {note}" for note in self._notes(corpus.contents)]
        if corpus.contents.tokens == 0:
            split = f", after {split_by} has shared it out, each record with its copies" if split_by else ""
            raise InputError(
                "; ".join([f"{name} is empty: there is no token to predict in {first_source}{split}", *notes])
            )
        self.corpora[key] = corpus
        self.warnings += notes

    def _notes(self, contents: Contents) -> Iterator[str]:
        yield from contents.file_notes
        for note, (count, place) in contents.example_notes.items():
            yield f"{count:,} of {contents.documents:,} examples {note} (first: {place})"
        if contents.empty:
            yield f"{contents.empty:,} of {contents.documents + contents.empty:,} texts are empty, and are dropped"
        if contents.unwanted:
            yield (
                f"{contents.unwanted:,} records have the label false, and are dropped"
                f" (first: {contents.first_unwanted}); if the label is no verdict on the answer,"
                f" set {self._columns.key}={{label: null}}"
            )
        held = self._job.key("data.eval")
        if contents.repeated:
            what = f"documents are also in {held}" if self._job.data.eval else "files repeat an earlier file"
            yield f"{contents.repeated:,} {what}, and are left out of training (first: {contents.first_repeated})"
        if contents.repeated_rows:
            yield f"{contents.repeated_rows:,} rows are also in {held}, and are left out of training"
        yield from contents.tokenizer_notes
        yield from contents.column_notes
