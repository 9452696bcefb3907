"""What `splitfl.train` takes beside a job, and what its `Run` gives."""

import functools
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load_file

import splitfl
from splitfl.api.functions import Functions
from tests.support import own
from tests.support.chats import CHAT, JOB, base_model
from tests.support.hub import on
from tests.support.jobs import Run, assert_identical
from tests.support.service import Provider


@pytest.fixture(scope="module")
def tiny(job):
    return job | on("torch")


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    return splitfl.train(tiny, out=tmp_path_factory.mktemp("whole"))


def examples(count):
    arrays = own.arrays(count)
    return [{name: array[row] for name, array in arrays.items()} for row in range(count)]


def test_callbacks_get_every_line_and_true_stops_at_that_step(tiny, whole, tmp_path):
    steps, evaluations = [], []

    def on_step(line):
        steps.append(line)
        return line["step"] == 2 or len(steps)

    run = splitfl.train(tiny, out=tmp_path, on_step=on_step, on_evaluation=evaluations.append)
    assert Run(tmp_path).committed[-1] == len(run.steps) == 2
    splitfl.train(tiny, out=tmp_path, on_step=on_step, on_evaluation=evaluations.append)
    assert (steps, evaluations) == (run.steps, run.evaluations)
    assert_identical(run.weights(), whole.weights())


def test_a_callbacks_exception_is_raised_after_a_checkpoint(tiny, tmp_path):
    with pytest.raises(ZeroDivisionError):
        splitfl.train(tiny, out=tmp_path, on_step=lambda line: 1 / (line["step"] - 3))
    assert Run(tmp_path).committed[-1] == 3


def test_a_notebook_shows_one_bar_that_ends_with_the_last_step(tiny, tmp_path, monkeypatch):
    shown = []

    def display(bundle, raw, display_id):
        shown.append([bundle])
        return types.SimpleNamespace(update=lambda bundle, raw: shown[-1].append(bundle))

    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    run = splitfl.train(tiny, out=tmp_path)
    splitfl.train(tiny, out=tmp_path, progress=False)
    ((*_, last),) = shown
    assert last["text/plain"].startswith(f"step 6/6, loss {run.steps[-1]['loss']:.4f}\neval at step 0")
    assert '<progress value="6" max="6"' in last["text/html"]


def test_a_partial_and_records_train_as_the_named_factory_and_its_file_do(tmp_path):
    job = own.own_job(tmp_path, on("torch")) | {"train.steps": 2}
    named = splitfl.train(job, {"model.options.classes": 4}, out=tmp_path / "named")
    for steps in (1, 2):
        given = {"model.family": functools.partial(own.on_torch, classes=4), "data.train": examples(43)}
        run = splitfl.train(job, given, {"train.steps": steps}, out=tmp_path / "run")
    assert_identical(run.weights(), named.weights())
    assert run.predict(examples(3)) == named.predict(examples(3))

    opened = splitfl.Run(run.path)
    opened.export(tmp_path / "export", dtype="fp16")
    assert load_file(tmp_path / "export" / "model.safetensors")["head.bias"].dtype == "float16"
    with pytest.raises(splitfl.InputError, match=r"call splitfl\.train with it again"):
        opened.evaluate()


def test_two_runs_at_once_each_have_their_own_lambda(tmp_path):
    job = own.own_job(tmp_path, on("torch")) | {"train.steps": 1}

    def classes_of(count):
        run = splitfl.train(job, {"model.family": lambda role: own.on_torch(role, count)}, out=tmp_path / str(count))
        return len(run.weights()["head.bias"])

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(classes_of, (3, 5))) == [3, 5]


def test_functions_get_names_that_differ_and_are_the_same_each_time():
    def names():
        rewards = [lambda: 1, lambda: 2, functools.partial(own.arrays, 1), own.arrays, "mine:reward"]
        return Functions().named(rewards, "train.rewards")

    assert names() == names()
    assert len(set(names())) == 5
    assert names()[3:] == ["tests.support.own:arrays", "mine:reward"]


def test_processes_are_refused_a_function_that_they_cannot_import(tmp_path, monkeypatch):
    def build(role):
        return own.on_torch(role)

    in_script = types.FunctionType(build.__code__, {"__name__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "build", in_script, raising=False)
    for function in (build, in_script):
        with pytest.raises(splitfl.InputError, match=r"model\.family: other processes cannot import build; define"):
            splitfl.train({"model.family": function}, out=tmp_path / "run", processes=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_processes_take_records_a_modules_function_and_a_callback(tmp_path, monkeypatch):
    (tmp_path / "beside_the_script.py").write_text(
        "from tests.support.own import on_torch\n\ndef build(role):\n    return on_torch(role)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from beside_the_script import build

    lines = []
    job = on("torch") | {"model.family": build, "data.train": examples(40), "train.steps": 10**6}
    run = splitfl.train(job, out=tmp_path / "run", processes=True, on_step=lambda line: lines.append(line) or True)
    assert lines == run.steps
    assert Run(run.path).committed[-1] == len(lines) < 10**6


@pytest.mark.slow
def test_a_provider_needs_trust_and_then_gives_the_same_run(tiny, whole, tmp_path, ports):
    with Provider(tmp_path, ports, from_scratch=True).running() as provider:
        options = {"out": tmp_path / "run", "provider": provider.address, "kit": tmp_path / "kits" / "acme"}
        with pytest.raises(splitfl.InputError, match="nothing was sent"):
            splitfl.train(tiny, **options)
        run = splitfl.train(tiny, **options, trust="provider")
    assert [line["loss"] for line in run.steps] == [line["loss"] for line in whole.steps]
    assert not (run.path / "backbone").exists()


@pytest.mark.slow
def test_a_language_model_takes_messages_lists_of_prompts_and_records(tmp_path):
    job = JOB | base_model(tmp_path / "model", "llama") | {"data.train": CHAT, "train.steps": 1}
    run, asked = splitfl.train(job, out=tmp_path / "run"), [{"role": "user", "content": "Where is it?"}]
    answer, text = run.generate("Where is it?", chat=True, max_tokens=4), run.generate("The", max_tokens=4)
    assert run.generate(asked, max_tokens=4) == answer != text
    assert run.generate(["The", asked], max_tokens=4) == [text, answer]
    (row,) = run.predict([{"id": "first", "prompt": "The"}])
    assert row.keys() == {"id", "prediction"}
    assert row["prediction"].startswith(text.rstrip("\ufffd"))

    (tmp_path / "texts.jsonl").write_text('{"text": "The parcel is here."}\n')
    wanted, cached = run.evaluate(tmp_path / "texts.jsonl"), sorted((run.path / "cache").iterdir())
    assert run.evaluate([{"text": "The parcel is here."}]) == wanted
    assert sorted((run.path / "cache").iterdir()) == cached
