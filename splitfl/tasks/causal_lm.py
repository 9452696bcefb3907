"""`causal-lm`: any model that predicts a text's next token, of a built-in family or not."""

from pathlib import Path

from splitfl.core.errors import InputError
from splitfl.data.text import tokenizer
from splitfl.data.text.dataset import Base, TextDataset
from splitfl.job.resolved import ResolvedJob, resolve
from splitfl.job.schema import CAUSAL_LM, TRANSFORMERS, Config
from splitfl.job.terms import Terms
from splitfl.models.auto import AutoModel
from splitfl.models.resolve import open_pretrained, with_sizes
from splitfl.models.spec import Pretrained
from splitfl.runs.checkpoints import migrations
from splitfl.tasks.described import DescribedTask, checked
from splitfl.tasks.description import describe
from splitfl.tasks.export import export
from splitfl.tasks.spec import TaskSpec
from splitfl.tasks.task import open_masker


def load(job: ResolvedJob, run: Path | None, history: Terms | None) -> DescribedTask:
    job = checked(job, "added_tokens")
    config, reads = job.config, job.party.reads
    files = open_pretrained(config, tokenizer.FILES if reads else [], described=True)
    feed = open_feed(job, run, files, history) if run and reads else None
    if config.model.family != TRANSFORMERS:
        job = resolve(with_sizes(config, files, feed.vocab_size if feed else None), job.party.name, job.mode)
    if feed:
        job = job.with_settings({"data.eod_id": feed.eod_id, "data.tokenizer": feed.tokenizer_name})
    if feed and files and config.model.added_tokens is None:
        job = job.with_settings({"model.added_tokens": _added_tokens(job.config, feed, files, history) or None})

    task = DescribedTask(TASK, job, files, feed)
    model, length = task.model, config.data.seq_length
    if 0 < model.positions < length:
        raise InputError(f"data.seq_length ({length}) exceeds the model's {model.positions} positions", public=True)
    if feed:
        feed.check_vocabulary(model.vocab_size)
        task.save_preprocessing = feed.save_tokenizer if feed.tokenizer_name else None
    if model.added_tokens and not model.architecture:
        task.data_state |= migrations.ADDED_TOKENS
    return task


def open_dataset(job: ResolvedJob, run: Path, history: Terms | None) -> TextDataset:
    return open_feed(job, run, open_pretrained(job.config, tokenizer.FILES, described=True), history)


def open_feed(job: ResolvedJob, run: Path, files: Pretrained | None, history: Terms | None) -> TextDataset:
    base = None
    if files:
        own = files.folder / tokenizer.FILE
        base = Base(str(own) if own.exists() else None, files.eod_id, files.stated.get("vocab_size"))
    return TextDataset(job, run, base, history, masker=open_masker(job, run, history))


def _added_tokens(config: Config, feed: TextDataset, files: Pretrained, history: Terms | None) -> list[int]:
    rows = describe(config).vocab_size
    if config.model.family != TRANSFORMERS:
        return feed.added_tokens(rows)
    # A model's own tokenizer may list a token that only its larger versions have, as Gemma 3's does for images.
    is_its_own = feed.tokenizer_name == str(files.folder / tokenizer.FILE)
    if is_its_own and all(corpus.contents.max_id < rows for corpus in feed.corpora.values()):
        return []
    return [] if migrations.began_without_added_tokens(history) else feed.added_tokens(rows)


MODEL = AutoModel(CAUSAL_LM, "AutoModelForCausalLM", ("ForCausalLM", "LMHeadModel"), "CAUSAL_LM", has_classes=False)
TASK = TaskSpec(
    name=CAUSAL_LM,
    unit="tokens",
    reads="text",
    load=load,
    open_dataset=open_dataset,
    export=export,
    auto_model=MODEL,
)
