"""Is the partner worth it? The head trains the same model on its own owner's columns alone, on the same rows."""

import threading
from pathlib import Path

from splitfl.engines.stage import Update
from splitfl.federation.vertical.aligner import Shared
from splitfl.job.load import build, settings_of, with_owners
from splitfl.runtime import unsplit
from splitfl.runtime.scheduler.decisions import decide
from splitfl.tasks.metrics import Quality
from splitfl.tasks.task import Task
from splitfl.transport.wire import splitfl_pb2 as pb


def compare(
    task: Task, shared: Shared, run: Path, updates: int, joint: Quality, stop: threading.Event
) -> pb.Comparison:
    """`joint` has seen the joint model's last evaluation. The result is empty if a `stop` came first."""
    name, plain = task.party.name, {"privacy.labels": False, "privacy.secret_init": False, "privacy.narrow": None}
    config = unsplit.in_fp32(build(with_owners(settings_of(task.config), [str(task.party.owner)]), plain), name)
    model, done = unsplit.Unsplit(unsplit.load_tasks(config, run, shared=shared), name), 0
    for step in range(1, updates + 1):
        if stop.is_set():
            return pb.Comparison()
        model.accumulate(step)
        vote = pb.Vote(squared_norms=model.stage.squared_norms(1.0))
        if (decision := decide([vote], task.topology.clip_groups, config.optimizer, done)[0]).apply:
            model.stage.apply(Update(done := done + 1, decision.lr, decision.clip_factors))
        model.stage.discard()
    loss, rows = model.evaluate(alone := task.quality())
    score = pb.Score(loss_sum=loss * rows, tokens=rows, quality=alone.figures())
    return pb.Comparison(alone=score, alone_roc=alone.roc(), joint_roc=joint.roc())
