"""`seq2seq`: an encoder and a decoder rewrite one text as another."""

import numpy as np

from splitfl.core.tensors import WRITTEN, Tensors
from splitfl.data.labelled import Example
from splitfl.data.text.pairs import Pairs
from splitfl.models.auto import AutoModel
from splitfl.tasks import labelled
from splitfl.tasks.metrics import ByToken


class Rewritten(ByToken):
    """A match is exact if the text that `splitfl predict` would write is the target's own."""

    _dataset: Pairs

    def figures(self) -> dict[str, float]:
        return super().figures() | {"exact_match": self._counts["exact"] / max(1, self._counts["rows"])}

    def predictions(self, outputs: Tensors, targets: Tensors) -> dict[str, list[str]]:
        texts, masker = list(map(self._dataset.text_of, outputs[WRITTEN].tolist())), self._dataset.masker
        return {"prediction": list(map(masker.restore, texts)) if masker else texts}

    def _add_row(self, example: Example, predicted: np.ndarray, labels: np.ndarray, written: np.ndarray | None) -> None:
        # Greedy decoding writes a target's tokens if each is the likeliest after those before.
        if written is None and (predicted == labels).all():
            written = labels
        if written is not None and example.labels:
            self._counts.update(exact=int(self._dataset.text_of(written.tolist()).strip() == example.labels[0].strip()))


MODEL = AutoModel("seq2seq", "AutoModelForSeq2SeqLM", ("ForConditionalGeneration", "MTModel"), "SEQ_2_SEQ_LM", False)
# Its targets are text too, and the head's gradient follows from them.
TASK = labelled.task(MODEL, Pairs, Rewritten, unit="tokens", has_unattacked_text=True)
