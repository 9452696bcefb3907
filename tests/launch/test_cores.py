import threading

import pytest

from splitfl.launch import cores
from tests.support.hub import on
from tests.support.jobs import PARTIES
from tests.support.stages import task_of


@pytest.fixture
def tasks(job, monkeypatch):
    """From the model's depth, to its parties' tasks on two cores."""
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(cores, "available", lambda: [0, 1])
    monkeypatch.setattr("os.sched_setaffinity", lambda *_: None)
    settings = job | on("torch") | {"train.micro_batches": 2} | {f"parties.{role}.threads": None for role in PARTIES}
    sizes = {"model.hidden_size": 32, "model.ffn_hidden_size": 128, "model.vocab_size": 384}
    return lambda layers: [task_of(settings | sizes | {"model.num_layers": layers}, role) for role in PARTIES]


def overlap(first, second, patience):
    """Whether the second can have its turn during the first one's."""
    entered = threading.Event()

    def enter():
        with second():
            entered.set()

    thread = threading.Thread(target=enter)
    with first():
        thread.start()
        found = entered.wait(patience)
    thread.join()
    return found


@pytest.mark.parametrize(("layers", "threads", "at_once"), [(3, [1, 1, 1], True), (12, [None] * 3, False)])
def test_even_work_divides_the_cores_and_uneven_work_takes_turns(tasks, tmp_path, layers, threads, at_once):
    assert [cores.take_share(task, PARTIES).local.threads for task in tasks(layers)] == threads
    backbone, head = (cores.turn_of(task, PARTIES, tmp_path) for task in tasks(layers)[1:])
    assert overlap(backbone, head, 60 if at_once else 0.3) == at_once
