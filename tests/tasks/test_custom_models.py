"""Models of the user's own, and their data."""

import importlib

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import splitfl
from splitfl.core.errors import InputError, ProtocolError
from splitfl.data.examples import Examples
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.job.topology import topology_of
from splitfl.launch.verify import compare
from splitfl.tasks.metrics import Metrics
from splitfl.transport.wire import chunks
from splitfl.transport.wire import splitfl_pb2 as pb
from tests.support import own
from tests.support.hub import on
from tests.support.jobs import assert_identical, assert_same_run, train
from tests.support.own import arrays, on_torch, own_job
from tests.support.stages import Probe
from tests.support.taps import Tap
from tests.support.tasks import predicted

TORCH = on("torch")
PARTIES = topology_of(build()).parties


def test_several_tensors_at_a_cut_give_the_unsplit_model(engine, tmp_path):
    settings = own_job(tmp_path, engine) | {"train.micro_batches": 2, "parties.backbone.loss_scale.initial": 64}
    comparison = compare(build(settings), 12, tmp_path / "run")
    assert comparison.beyond(1e-5) == []
    assert comparison.losses[10][0] < comparison.losses[0][0] - 0.1


def test_buffers_are_checkpointed_and_a_skipped_step_leaves_them_alone(engine, tmp_path, monkeypatch):
    Probe(monkeypatch, {3: ("embedding", "forward")})
    settings = own_job(tmp_path, engine) | {
        "train.checkpoint_every": 1,
        "train.keep_checkpoints": 9,
        "train.eval_every": 4,
    }
    settings |= {"optimizer.ema_decay": 0.5}
    straight = train(settings, tmp_path / "straight")
    assert straight.column("skipped")[2]
    assert_identical(straight.weights(3), straight.weights(2))
    assert any(array.any() for name, array in straight.weights(2).items() if name.endswith("_mean"))
    train(settings | {"train.steps": 4}, tmp_path / "resumed")
    assert_same_run(train(settings, tmp_path / "resumed"), straight)
    assert splitfl.Run(straight.path).evaluate() == straight.lines("eval")[-1]
    assert straight.lines("eval")[-1].keys() >= {"accuracy", "auc"} and straight.column("tokens", "eval") == [21] * 3


def test_each_party_may_write_its_module_in_its_own_framework(tmp_path):
    settings = own_job(tmp_path, on("mindspore")) | {"model.family": "tests.support.own:mixed", "train.steps": 11}
    with pytest.raises(InputError, match=r"no mindspore\.nn\.Cell; set parties\.backbone\.engine"):
        train(settings, tmp_path / "run")
    losses = train(settings | on("torch", ["backbone"]), tmp_path / "run").losses
    assert losses[10] < losses[0] - 0.1


def test_an_export_starts_another_run_with_named_parameters_left_out(tmp_path):
    settings = own_job(tmp_path, TORCH)
    first = splitfl.train(settings, out=tmp_path / "first")
    first.export(tmp_path / "model")
    assert_identical(load_file(tmp_path / "model" / "model.safetensors"), first.weights())
    settings |= {"model.pretrained": tmp_path / "model", "model.options.classes": 5, "train.steps": 0}
    with pytest.raises(InputError, match=r"head\.weight .* name it in model\.leave_out"):
        splitfl.train(settings, out=tmp_path / "second")
    second = splitfl.train(settings, {"model": {"leave_out": "head"}}, out=tmp_path / "second").weights()
    assert second.pop("head.weight").shape == (5, 8) and second.pop("head.bias").shape == (5,)
    assert_identical(second, {name: array for name, array in first.weights().items() if name in second})


def test_a_run_does_not_continue_with_other_options_or_other_code(tmp_path, monkeypatch):
    settings = own_job(tmp_path, TORCH)
    train(settings | {"train.steps": 1}, tmp_path / "run")
    with pytest.raises(InputError, match=r"started with model\.options = null"):
        train(settings | {"model.options.classes": 3}, tmp_path / "run")
    monkeypatch.setattr(on_torch, "__defaults__", (5,))
    with pytest.raises(InputError, match=r"head\.bias is \(3,\) in the checkpoint, but \(5,\) in the model"):
        train(settings, tmp_path / "run")


def test_the_head_sends_a_digest_of_its_row_ids_and_none_of_its_labels(tmp_path):
    tap = Tap()
    train(own_job(tmp_path, TORCH), tmp_path / "run", network=tap)
    sent = {key for frame in tap.frames("embedding", "head") for key in frame.data_state.values}
    of_rows = {"data.train.row_ids", "data.train.kept_rows", "data.eval.row_ids"}
    assert sent == of_rows | {"data.eval_fraction", "rows_version"}


def test_inputs_and_labels_in_separate_files_cannot_drift_apart(tmp_path):
    settings, rows = own_job(tmp_path, TORCH) | {"data.eval": None, "data.shuffle": True}, arrays(43)
    apart = settings | {"data.train": [str(tmp_path / "inputs.npz"), str(tmp_path / "labels.npz")]}
    np.savez(tmp_path / "inputs.npz", x=rows["x"], ids=rows["ids"])
    for labels, message in (
        ({"ids": rows["ids"][::-1]}, r"differ on data\.train \(row ids\)"),
        ({}, 'holds labels alone, so it needs an array "ids"'),
    ):
        np.savez(tmp_path / "labels.npz", labels=rows["labels"], **labels)
        with pytest.raises(InputError, match=message):
            train(apart, tmp_path / "apart")
    np.savez(tmp_path / "labels.npz", labels=rows["labels"], ids=rows["ids"])
    assert_same_run(train(apart, tmp_path / "apart"), train(settings, tmp_path / "together"))


def test_a_share_of_the_rows_is_held_out_and_a_stray_file_is_named(tmp_path):
    (folder := tmp_path / "data").mkdir()
    np.savez(folder / "rows.npz", **arrays(40))
    (folder / "more.csv").touch()
    config = build({"data.train": str(folder), "data.eval_fraction": 0.25, "train.batch_size": 30})
    examples = Examples(resolve(config, "embedding"), tmp_path)
    examples.keep()
    parts = [batch.arrays["x"][:, 0] for batch in (examples.training_batch(1), examples.evaluation_batch(0, 99))]
    assert list(map(len, parts)) == [30, 10] and sorted(np.concatenate(parts)) == sorted(arrays(40)["x"][:, 0])
    assert examples.warnings == [f"data.train: not read: {folder / 'more.csv'}"]


def test_a_folder_of_images_gives_pixels_to_the_embedding_and_classes_to_the_head(tmp_path):
    for index, (kind, colour) in enumerate([("red", (255, 0, 0)), ("blue", (0, 0, 255))] * 2):
        (tmp_path / "images" / kind).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4 + index, 3), colour).save(tmp_path / "images" / kind / f"{index}.PNG")
    settings = {"data.train": str(tmp_path / "images"), "train.batch_size": 4, "data.shuffle": False}
    with pytest.raises(InputError, match=r"differ in size; set data\.image_size"):
        Examples(resolve(build(settings), "embedding"), tmp_path)
    inputs, labels = (
        Examples(resolve(build(settings | {"data.image_size": [2, 3]}), role), tmp_path)
        for role in ("embedding", "head")
    )
    inputs.keep(), labels.keep()
    images = inputs.training_batch(1).arrays["images"]
    assert images.shape == (4, 3, 2, 3) and images[:, 0].mean((1, 2)).tolist() == [1, 0, 1, 0]
    assert {name: a.tolist() for name, a in labels.training_batch(1).arrays.items()} == {"labels": [1, 0, 1, 0]}
    assert inputs.data_state()["data.train.row_ids"] == labels.data_state()["data.train.row_ids"]


def with_margin(role, engine, in_scores=True):
    """The head takes 2 from the true class's score. Unless that is `in_scores`, its scores are the plain ones."""
    module = getattr(own, f"on_{engine}")(role)
    if role != "head":
        return module
    method = {"torch": "forward", "mindspore": "construct", "tensorflow": "call"}[engine]
    plain, tensor = getattr(module, method), importlib.import_module(engine)
    convert = getattr(tensor, {"torch": "tensor", "mindspore": "Tensor", "tensorflow": "constant"}[engine])

    def forward(hidden, penalty, labels):
        outputs = plain(hidden, penalty, labels)
        margins = convert(2 * np.eye(3, dtype=np.float32)[labels.numpy()])
        return outputs | {"scores": outputs["scores"] - margins * float(in_scores)}

    setattr(module, method, forward)
    return module


def margin_job(folder, engine):
    return own_job(folder, on(engine)) | {"model.family": f"{__name__}:with_margin", "model.options.engine": engine}


@pytest.mark.parametrize("name", ["torch", "mindspore", pytest.param("tensorflow", marks=pytest.mark.slow)])
def test_scores_that_depend_on_the_labels_give_no_accuracy_and_no_prediction(name, tmp_path, caplog):
    run = train(margin_job(tmp_path, name), tmp_path / "run")
    assert "loss" in run.lines("eval")[-1] and not run.lines("eval")[-1].keys() & {"accuracy", "auc"}
    assert sum("depend on the labels" in text for text in caplog.messages) == 1
    with pytest.raises(InputError, match=r'depend on the labels.* only in the "loss"'):
        predicted(run.path, tmp_path / "eval.npz", tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_a_mended_head_predicts_from_the_same_weights_with_the_accuracy_that_is_reported(tmp_path, monkeypatch):
    run = train(margin_job(tmp_path, "torch"), tmp_path / "run")
    monkeypatch.setattr(with_margin, "__defaults__", (False,))
    guesses = [int(row["prediction"]) for row in predicted(run.path, tmp_path / "eval.npz", tmp_path / "out.csv")]
    right = np.mean(guesses == arrays(21, seed=1)["labels"])
    assert splitfl.Run(run.path).evaluate()["accuracy"] == pytest.approx(right)


def test_predict_refuses_inputs_on_another_scale(tmp_path):
    run = train(own_job(tmp_path, TORCH), tmp_path / "run")
    np.savez(tmp_path / "new.npz", x=arrays(9, seed=2)["x"] * 255)
    with pytest.raises(InputError, match=r"new\.npz: x reaches about .* in training"):
        predicted(run.path, tmp_path / "new.npz", tmp_path / "out.csv")


def test_what_the_embedding_knows_of_its_inputs_stays_with_it(tmp_path):
    tap = Tap()
    train(own_job(tmp_path, TORCH) | {"train.steps": 1}, tmp_path / "run", network=tap)
    sent = {key for frame in tap.frames("head", "embedding") for key in frame.data_state.values}
    assert sent and "arrayranges" not in sent


@pytest.mark.parametrize(
    ("change", "files", "message"),
    [
        ({"model.family": "absent.module:build"}, {}, "No module named 'absent'"),
        ({"model.family": "tests.support.own:absent"}, {}, "has no function absent"),
        ({"model.options.width": 3}, {}, "unexpected keyword argument 'width'"),
        ({"model.num_layers": 3}, {}, "model.num_layers does not apply"),
        ({"model.leave_out": "head.nothing"}, {}, "has no parameter head.nothing"),
        ({"data.labels": "y"}, {}, "holds no labels for the head"),
        ({"data.labels": "y", "data.eval": None}, {"y": np.zeros(43), "labels": None}, "with hidden, penalty, y: "),
        ({"train.batch_size": 50}, {}, "fewer rows than train.batch_size"),
        ({}, {"x": np.array([{}] * 43)}, "not a .npz file of plain arrays"),
        ({}, {"x": np.full((43, 6), np.nan)}, "x holds a value that is not finite"),
        ({}, {"x": np.zeros((40, 6))}, "with 43 rows"),
        ({}, {"ids": np.arange(43) % 41}, "2 ids name more than one row, such as '0'"),
    ],
)
def test_a_mistake_is_named(tmp_path, change, files, message):
    settings = own_job(tmp_path, TORCH)
    np.savez(tmp_path / "train.npz", **{name: a for name, a in (arrays(43) | files).items() if a is not None})
    with pytest.raises(splitfl.InputError, match=message):
        splitfl.train(settings, change, out=tmp_path / "run")


@pytest.mark.parametrize(
    "tensor",
    [{"shape": [2**40]}, {"shape": [0, 2**63]}, {"dtype": "object"}, {"name": "labels.labels"}, {"shape": [1] * 9}],
)
def test_a_cut_past_a_limit_is_refused_before_anything_is_allocated(tensor):
    header = pb.Tensors(tensors=[pb.TensorHeader(**{"name": "x", "dtype": "float32", "shape": [2]} | tensor)])
    with pytest.raises(ProtocolError, match=r"limit|cannot carry"):
        chunks.within(header, 1 << 30, "peer")


@pytest.mark.parametrize("classes", [1, 4])
def test_accuracy_and_auc_are_scikit_learns(classes):
    from scipy.special import softmax
    from sklearn.metrics import roc_auc_score

    rng, metrics = np.random.default_rng(0), Metrics()
    labels = rng.integers(max(2, classes), size=90)
    scores = rng.standard_normal((90, classes)) + (labels[:, None] == np.arange(classes) + (classes == 1))
    scores = scores.round() if classes == 1 else scores
    for part in np.array_split(np.arange(90), 4):
        metrics.add(scores[part], labels[part])
    guesses, chances = (scores[:, 0] > 0, scores[:, 0]) if classes == 1 else (scores.argmax(1), softmax(scores, 1))
    expected = {"accuracy": (guesses == labels).mean(), "auc": roc_auc_score(labels, chances, multi_class="ovr")}
    assert metrics.figures() == pytest.approx(expected)
