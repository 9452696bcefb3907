"""`image-classification`: one class for an image."""

from splitfl.data.vision.pictures import Pictures
from splitfl.models.auto import AutoModel
from splitfl.tasks import labelled
from splitfl.tasks.metrics import Classified

MODEL = AutoModel("image-classification", "AutoModelForImageClassification", ("ForImageClassification",))
TASK = labelled.task(MODEL, Pictures, Classified, can_be_narrow=True)
