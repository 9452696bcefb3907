"""`causal-lm`: any model that predicts a text's next token, of a built-in family or not."""

from pathlib import Path

from splitfl.core.errors import InputError
from splitfl.data.text import tokenizer
from splitfl.data.text.answers import Answers
from splitfl.data.text.dataset import TextDataset
from splitfl.data.text.tokenised import Base, Tokenised
from splitfl.job import sums
from splitfl.job.resolved import ResolvedJob, resolve
from splitfl.job.schema import CAUSAL_LM, TRANSFORMERS, Config
from splitfl.models.auto import AutoModel
from splitfl.models.resolve import open_pretrained, with_sizes
from splitfl.models.spec import Pretrained
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.data_state import DataState
from splitfl.tasks.described import DescribedTask, checked
from splitfl.tasks.description import describe
from splitfl.tasks.export import export
from splitfl.tasks.objectives import objective_of
from splitfl.tasks.objectives.task import ObjectiveTask
from splitfl.tasks.spec import TaskSpec
from splitfl.tasks.task import open_masker


def load(job: ResolvedJob, run: Path | None, data_state: DataState | None) -> DescribedTask:
    job = checked(job, "added_tokens")
    config, reads = job.config, job.party.reads
    files = open_pretrained(config, tokenizer.FILES if reads else [], described=True)
    dataset = _open(job, run, files, data_state) if run and reads else None
    if config.model.family != TRANSFORMERS:
        vocab_size = dataset.tokenizer.vocab_size if dataset else None
        job = resolve(with_sizes(config, files, vocab_size), job.party.name, job.mode)
    if dataset:
        job = job.with_settings({"data.eod_id": dataset.eod_id, "data.tokenizer": dataset.tokenizer_name})
    if dataset and files and config.model.added_tokens is None:
        job = job.with_settings({"model.added_tokens": _added_tokens(job.config, dataset, files, data_state) or None})

    objective = objective_of(config.train)
    task = ObjectiveTask(objective, job, files, dataset, run) if objective else DescribedTask(TASK, job, files, dataset)
    model, length = task.model, config.data.seq_length
    if 0 < model.positions < length:
        raise InputError(f"data.seq_length ({length}) exceeds the model's {model.positions} positions", public=True)
    if dataset:
        dataset.check_vocabulary(model.vocab_size)
        if job.trains and sums.has_few_rows(config, dataset.rows("data.train")):
            dataset.warnings.append(
                f"Privacy: all of {job.key('data.train')} fits in one batch, so the sums show other owners much of"
                " it; add more text, or use privacy.dp."
            )
        task.save_preprocessing = dataset.save_tokenizer if dataset.tokenizer_name else None
    if model.added_tokens and not model.architecture:
        task.data_state |= migrations.ADDED_TOKENS
    return task


def open_dataset(job: ResolvedJob, run: Path, data_state: DataState | None) -> TextDataset | Answers:
    return _open(job, run, open_pretrained(job.config, tokenizer.FILES, described=True), data_state)


def open_text_dataset(
    job: ResolvedJob, run: Path, files: Pretrained | None, data_state: DataState | None
) -> TextDataset:
    return TextDataset(job, run, _base(files), data_state, masker=open_masker(job, run, data_state))


def _open(job: ResolvedJob, run: Path, files: Pretrained | None, data_state: DataState | None) -> TextDataset | Answers:
    if objective := objective_of(job.config.train):
        return Answers(job, run, objective.reader, _base(files), data_state, open_masker(job, run, data_state))
    return open_text_dataset(job, run, files, data_state)


def _base(files: Pretrained | None) -> Base | None:
    if not files:
        return None
    own = files.folder / tokenizer.FILE
    return Base(str(own) if own.exists() else None, files.eod_id, files.stated.get("vocab_size"))


def _added_tokens(config: Config, dataset: Tokenised, files: Pretrained, data_state: DataState | None) -> list[int]:
    rows = describe(config).vocab_size
    if config.model.family != TRANSFORMERS:
        return dataset.added_tokens(rows)
    # A model's own tokenizer may list a token that only its larger versions have, as Gemma 3's does for images.
    is_its_own = dataset.tokenizer_name == str(files.folder / tokenizer.FILE)
    is_unused = dataset.max_id < rows
    if is_its_own and (is_unused or config.privacy.dp):  # There, no one record may decide which rows are trained.
        return []
    return [] if migrations.began_without_added_tokens(data_state) else dataset.added_tokens(rows)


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
