"""`seq2seq`: an encoder and a decoder rewrite one text as another."""

import numpy as np

from splitfl.core.tensors import PREDICTED, Tensors
from splitfl.data.text.labelled import Pairs
from splitfl.models.auto import AutoModel
from splitfl.tasks import labelled
from splitfl.tasks.metrics import ByToken


class Rewritten(ByToken):
    """Greedy decoding writes a target exactly when each of its tokens is the likeliest after those before."""

    def figures(self) -> dict[str, float]:
        return super().figures() | {"exact_match": self._counts["exact"] / max(1, self._counts["rows"])}

    def predictions(self, outputs: Tensors, targets: Tensors) -> dict[str, list[str]]:
        texts = self._dataset.tokenizer.batch_decode(outputs[PREDICTED].tolist(), skip_special_tokens=True)
        masker = self._dataset.masker
        return {"prediction": list(map(masker.restore, texts)) if masker else texts}

    def _add_row(self, predicted: np.ndarray, labels: np.ndarray) -> None:
        self._counts.update(exact=int((predicted == labels).all()))


MODEL = AutoModel("seq2seq", "AutoModelForSeq2SeqLM", ("ForConditionalGeneration", "MTModel"), "SEQ_2_SEQ_LM", False)
# Its targets are text too, and the head's gradient follows from them.
TASK = labelled.task(MODEL, Pairs, Rewritten, unit="tokens", has_unattacked_text=True)
