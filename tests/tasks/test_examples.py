"""The two examples on digits."""

import importlib

import numpy as np
import pytest
import yaml

import splitfl
from examples import digits
from splitfl.job.load import read_mapping
from tests.support.jobs import PARTIES, ROOT, Run, train
from tests.support.processes import child, until

STEPS, MOMENT_TOLERANCE = 10, 1e-2


def steps_on_torch(example, weights_after, batches):
    """The losses, and the optimizer's first moments at the end.

    Each loss follows this model's own last update, but each update starts from the split run's weights. Left to
    itself, PointNet under Adam turns the last bit of its first weights into 0.01 of loss within ten steps.
    """
    import torch

    model = torch.nn.ModuleDict({role: example.build(role) for role in PARTIES})
    weights = list(model.parameters())
    groups = [
        {"params": [w for w in weights if (w.ndim > 1) == big], "weight_decay": 0.01 * big} for big in (False, True)
    ]
    optimizer = torch.optim.AdamW(groups, 5e-3, (0.9, 0.95))

    def load(step):
        model.load_state_dict({name: torch.tensor(array) for name, array in weights_after(step).items()})

    def loss_of(images, labels):
        cut = model.backbone(**model.embedding(torch.tensor(images)))
        return model.head(**cut, labels=torch.tensor(labels))["loss"].mean()

    load(0)
    losses = []
    for step, batch in enumerate(batches):
        losses.append(loss_of(*batch).item())
        load(step)
        optimizer.zero_grad()
        loss_of(*batch).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
    return losses, {name: optimizer.state[weight]["exp_avg"].numpy() for name, weight in model.named_parameters()}


def steps_on_mindspore(example, weights_after, batches):
    import mindspore as ms

    first = weights_after(0)
    cells = {role: example.build(role).set_train() for role in PARTIES}
    for role, cell in cells.items():
        for name, weight in cell.parameters_and_names():
            weight.set_data(ms.Tensor(first[f"{role}.{name}"]))
            weight.name = f"{role}.{name}"
    weights = [weight for cell in cells.values() for weight in cell.trainable_params()]
    groups = [
        {"params": [w for w in weights if (w.ndim > 1) == big], "weight_decay": 5e-4 * big} for big in (False, True)
    ]
    optimizer = ms.nn.Momentum(groups, 0.05, 0.9)

    def loss_of(images, labels):
        return cells["head"](**cells["backbone"](**cells["embedding"](images)), labels=labels)["loss"].mean()

    losses = []
    for images, labels in batches:
        loss, gradients = ms.value_and_grad(loss_of, None, optimizer.parameters)(ms.Tensor(images), ms.Tensor(labels))
        optimizer(ms.ops.clip_by_global_norm(gradients, 1.0))
        losses.append(float(loss))
    return losses, {w.name: moment.asnumpy() for w, moment in zip(optimizer.parameters, optimizer.moments, strict=True)}


def differences(name, unsplit, folder, **settings):
    """The largest of the losses, and that of the first moments as a share of their norm.

    Adam's update hardly changes when all gradients are scaled, so only the moments show a wrong clip threshold.
    """
    example, files = importlib.import_module(f"examples.{name}"), digits.write(folder)
    plain = {"data.shuffle": False, "data.eval": None, "optimizer.schedule": "constant", "optimizer.warmup_steps": 0}
    job = example.JOB, files, plain, settings

    def weights_after(steps):
        return splitfl.train(*job, {"train.steps": steps}, out=folder / "stepwise").weights()

    run = Run(splitfl.train(*job, {"train.steps": STEPS}, out=folder / "run").path)
    images, labels = (
        np.load(path)[key][: 32 * STEPS] for path, key in zip(files["data.train"], ("images", "labels"), strict=True)
    )
    losses, moments = unsplit(
        example, weights_after, zip(np.split(images, STEPS), np.split(labels, STEPS), strict=True)
    )
    stored = run.tensors("optimizer")
    ours, theirs = (
        np.concatenate([one.ravel() for one in side])
        for side in ([stored[f"m.{name}"] for name in moments], moments.values())
    )
    return np.abs(np.subtract(run.losses, losses)).max(), np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "unsplit"), [("arcface", steps_on_mindspore), ("pointnet", steps_on_torch)])
def test_an_example_equals_its_unsplit_version_step_for_step(tmp_path, name, unsplit):
    losses, moments = differences(name, unsplit, tmp_path)
    assert losses < 1e-4 and moments < MOMENT_TOLERANCE


@pytest.mark.slow
def test_that_comparison_catches_a_wrong_clip_threshold(tmp_path):
    _, moments = differences("pointnet", steps_on_torch, tmp_path, optimizer={"clip_norm": 1.1})
    assert moments > 5 * MOMENT_TOLERANCE


@pytest.mark.extended
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["arcface", "pointnet"])
def test_an_example_learns_and_survives_a_killed_backbone(tmp_path, shell, name):
    settings = read_mapping(importlib.import_module(f"examples.{name}").JOB | digits.write(tmp_path))
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(settings))
    run = Run(tmp_path / "run")
    launcher = shell.start("launch", "-c", tmp_path / "job.yaml", "--out", run.path, cwd=ROOT)
    until(lambda: len(run.losses) > 110, timeout=400)
    child(launcher, "backbone").kill()
    assert "restart 1 of" in launcher.wait(timeout=400)
    print(run.lines("eval")[-1])
    assert run.lines("eval")[-1]["accuracy"] >= 0.95
    assert (
        run.losses[:130]
        == train(settings | {"train.steps": 130, "train.epochs": None}, tmp_path / "undisturbed").losses
    )
