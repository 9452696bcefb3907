"""Nothing that the backbone or the scheduler is sent holds token ids, labels or the embedding table."""

from contextlib import contextmanager

import numpy as np
import pytest

from tests.support.jobs import LENGTH, snapshot, train
from tests.support.processes import until
from tests.support.taps import Tap
from tests.support.unsplit import rows_of

SECRET_SEED = 987654321987


class PatientTap(Tap):
    """A backbone that is the first to hear of the end would hang up before its neighbours say goodbye."""

    @contextmanager
    def __call__(self, name, topology):
        with super().__call__(name, topology) as endpoint:
            yield endpoint
            if name == "backbone":
                until(lambda: any(frame.HasField("bye") for frame in self.frames(name)))


@pytest.fixture(scope="module")
def tapped(job, tmp_path_factory):
    tap = PatientTap()
    secrets = {"parties.head.seed": SECRET_SEED, "parties.embedding.seed": SECRET_SEED}
    settings = job | secrets | {"train.checkpoint_every": 1, "train.keep_checkpoints": 9}
    return tap, train(settings, tmp_path_factory.mktemp("run"), network=tap)


def table_rows(run):
    return [row.tobytes() for step in run.committed for row in run.weights(step)["word_embedding.weight"]]


def test_the_scheduler_is_sent_no_tensor(tapped):
    tap, _ = tapped
    bodies = {frame.WhichOneof("body") for frame in tap.frames("scheduler")}
    assert bodies == {"join", "ready", "vote", "score", "saved", "released", "bye"}


def test_the_backbone_is_sent_hidden_states_and_document_starts_alone(tapped):
    tap, _ = tapped
    frames = tap.frames("backbone", "embedding") + tap.frames("backbone", "head")
    assert {frame.WhichOneof("body") for frame in frames} == {"activations", "gradients", "chunk", "bye"}
    headers = [header for frame in frames for header in (*frame.activations.tensors, *frame.gradients.tensors)]
    assert {(header.name, tuple(header.shape)) for header in headers} == {
        ("hidden", (4, LENGTH, 32)),
        ("starts", (4, LENGTH)),
    }
    starts = b"".join(payload[-4 * LENGTH :] for payload in tap.payloads("backbone", "embedding", "activations"))
    assert set(starts) == {0, 1}


@pytest.mark.parametrize("receiver", ["backbone", "scheduler"])
def test_no_run_of_ids_no_table_row_and_no_secret_is_in_the_bytes(job, tapped, receiver):
    tap, run = tapped
    rows = rows_of(np.load(job["data.train"]))
    needles = [row[1:7].astype(kind).tobytes() for row in rows for kind in ("u1", "<i2", "<i4", "<i8", "<f4")]
    needles += [*table_rows(run), str(SECRET_SEED).encode(), b"train.npy"]
    received = b"".join(tap.sent(receiver))
    assert [needle for needle in needles if needle in received] == []


def test_the_same_search_finds_the_table_rows_that_the_embedding_is_sent(tapped):
    tap, run = tapped
    received = b"".join(tap.sent("embedding", "head"))
    assert any(row in received for row in table_rows(run))


def test_a_partys_seed_changes_its_weights_alone_and_is_saved_nowhere(job, tapped, tmp_path):
    _, run = tapped
    shared = train(job | {"train.steps": 0}, tmp_path).weights()
    # The first update has a rate of zero, so step 1 still holds the first weights.
    same = {name for name, weight in run.weights(1).items() if weight.ndim == 2 and (weight == shared[name]).all()}
    assert same == {name for name, weight in run.weights(1, ["backbone"]).items() if weight.ndim == 2}
    assert not any(str(SECRET_SEED).encode() in data for data in snapshot(run.path).values())
