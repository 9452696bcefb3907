"""An owner's account of its budget: the plan, and every batch that it has drawn. Each is on the disk before its use."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from splitfl.core import files
from splitfl.core.errors import InputError
from splitfl.privacy.dp.accounting import Plan
from splitfl.runs.checkpoints.record import Record, Step
from splitfl.runs.checkpoints.store import writing

# In the head's folder. It is only ever appended to.
FILE = "dp-ledger.jsonl"


class Entry(Record):
    # How many batches count against the budget, this one included.
    spent: Step
    batch: str | None = None
    plan: Plan | None = None


class Ledger:
    def __init__(self, folder: Path, checkpointed: str | None = None) -> None:
        """`checkpointed` is the `summary` in the newest checkpoint, which stands in for a file that was lost."""
        self._path = folder / FILE
        self.plan: Plan | None = None
        self.spent = 0
        self._batches: set[str | None] = set()
        try:
            for line in self._lines():
                self._take(Entry.model_validate_json(line))
            if checkpointed:
                self._take(Entry.model_validate_json(checkpointed))
        except (ValidationError, OSError):
            raise InputError(f"{self._path} is damaged; restore it from a backup, or choose another --out") from None

    @property
    def summary(self) -> str:
        return Entry(spent=self.spent, plan=self.plan).model_dump_json()

    def spend(self, plan: Plan, batch: str, at_least: int) -> bool:
        """Whether the budget covers that batch. One that was drawn before costs nothing.

        `at_least` is the scheduler's count, which can only make it dearer.
        """
        if batch in self._batches:
            return True
        spent = max(self.spent + 1, at_least)
        if spent > plan.steps:
            return False
        entry = Entry(spent=spent, batch=batch, plan=None if self._batches else plan)
        with writing(self._path):
            files.append(self._path, entry.model_dump_json(exclude_none=True).encode() + b"\n")
            files.sync(self._path)
            if entry.plan:
                files.sync(self._path.parent)
        self._take(entry)
        return True

    def _take(self, entry: Entry) -> None:
        self.plan, self.spent = self.plan or entry.plan, max(self.spent, entry.spent)
        if entry.batch:
            self._batches.add(entry.batch)

    def _lines(self) -> Iterator[bytes]:
        """A last line that a crash cut short is dropped. Its batch was never used."""
        if not self._path.exists():
            return
        whole, end, torn = self._path.read_bytes().rpartition(b"\n")
        if torn:
            with self._path.open("r+b") as file:
                file.truncate(len(whole + end))
        yield from whole.splitlines()
