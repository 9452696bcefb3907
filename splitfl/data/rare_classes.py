"""An export names its classes. Under `privacy.dp`, a name comes from the data only if many records share it."""

from collections import Counter
from collections.abc import Collection, Mapping

from splitfl.core.errors import InputError
from splitfl.data.labelled import Labelled

MIN_RECORDS = 10


def refuse(counts: Mapping[str, int], key: str) -> None:
    """`counts` are the records of each class, and `key` is where a job can list them."""
    for name, count in counts.items():
        if count < MIN_RECORDS:
            raise InputError(
                f"under privacy.dp, the class {name!r:.60} has too few records ({count}) for an export to name it;"
                f" list every class that could occur in {key}"
            )


def refuse_in(dataset: Labelled, known: Collection[str]) -> None:
    """`known` are the names that the pretrained model has already. A name that no record spells is the files' own."""
    if dataset.job.config.model.classes or not dataset.has_classes:
        return
    examples = (example for examples in dataset.examples_of.values() for example in examples)
    counts = Counter(label for example in examples for label in set(example.labels or ()))
    refuse(
        {name: counts[name] for name in dataset.classes.names if counts[name] and name not in known}, "model.classes"
    )
