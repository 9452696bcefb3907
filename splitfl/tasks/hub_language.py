"""A causal language model of any architecture. It reads text as the built-in ones do."""

from pathlib import Path

from splitfl.core.errors import InputError
from splitfl.data.text import tokenizer
from splitfl.data.text.dataset import Feed
from splitfl.job.load import override
from splitfl.job.resolved import ResolvedJob
from splitfl.job.terms import Terms
from splitfl.tasks.hub import HubTask, open_files
from splitfl.tasks.language import open_feed
from splitfl.tasks.task import TextModel


class HubLanguageTask(HubTask):
    has_demo = True

    def __init__(self, job: ResolvedJob, run: Path | None, history: Terms | None = None) -> None:
        super().__init__(job, tokenizer.FILES)
        feed = open_feed(self.job, run, self._files, history) if run and self.party.reads else None
        self.dataset = self._feed = feed
        if feed:
            self.config = override(self.config, {"data.eod_id": feed.eod_id, "data.tokenizer": feed.tokenizer_name})
        self._make_plan()
        positions = self.analysis.positions
        vocabulary = self.analysis.weights[str(self.analysis.table)].shape[0]
        self.text_model = TextModel(vocabulary, positions, self._table_width, self.lends, takes_ids=True)
        if 0 < positions < (length := job.data.seq_length):
            raise InputError(f"data.seq_length ({length}) exceeds the model's {positions} positions", public=True)
        if feed:
            feed.check_vocabulary(vocabulary)

    @classmethod
    def open_dataset(cls, job: ResolvedJob, run: Path, history: Terms | None) -> Feed:
        return open_feed(job, run, open_files(job.config, tokenizer.FILES), history)

    def _save_preprocessing(self, folder: Path) -> None:
        if self._feed and self._feed.tokenizer_name:
            self._feed.save_tokenizer(folder)
