"""`text-classification`: one class for a text, or for a pair of texts."""

from splitfl.data.text.labelled import Texts
from splitfl.models.auto import AutoModel
from splitfl.tasks import labelled
from splitfl.tasks.metrics import Classified

MODEL = AutoModel(
    "text-classification", "AutoModelForSequenceClassification", ("ForSequenceClassification",), "SEQ_CLS"
)
TASK = labelled.task(MODEL, Texts, Classified, can_be_narrow=True)
