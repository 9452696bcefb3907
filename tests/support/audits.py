"""A tiny pretrained model on real text, which a short audit can read."""

from pydoc_data.topics import topics

from splitfl.privacy.audit.subject import Effort
from tests.support.hub import make_model, on

GRADIENTS = "labels from the head's gradient"
DEAFENING = {"clip": 1, "noise": 1000}
EFFORT = Effort(tokens=512, canaries=0)


def job_on(family, folder, **changes):
    (folder / "own.txt").write_text(" ".join(topics["assignment"].split()))
    job = {"model.pretrained": str(make_model(folder / "model", family, vocab_size=272, **changes))}
    job |= {"model.embedding_blocks": 0, "model.head_blocks": 1}
    job |= {"data.train": str(folder / "own.txt"), "data.tokenizer": "bytes", "data.eval_fraction": None}
    return (
        job | on("torch") | {"data.seq_length": 32, "train.batch_size": 24, "train.micro_batches": 1, "train.steps": 1}
    )
