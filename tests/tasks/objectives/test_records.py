"""TRL's shapes of data: what is made of them, and which objective they choose."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import splitfl
from splitfl.core.errors import InputError
from splitfl.core.tensors import IDS, LABELS, STARTS, WEIGHTS
from splitfl.data.text.preview import CLOSE, OPEN
from splitfl.data.text.sequences import Example, Packed, RowLimits, Tokens, sequences_of
from splitfl.engines.sequence import positions, visible
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.planning import starter
from splitfl.planning.settling import settle
from splitfl.tasks.registry import open_dataset
from tests.support import objectives
from tests.support.objectives import MODULE
from tests.support.text import write_records

ASKED, GOOD, BAD = (
    {"role": role, "content": text} for role, text in (("user", "12"), ("assistant", "is"), ("assistant", "the"))
)


def dataset_of(settings, rows, folder):
    settings = settings | {"data.train": str(write_records(folder / "rows.jsonl", rows)), "data.seq_length": 32}
    return open_dataset(resolve(build(settings), "head"), folder, None)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": "12", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": "12", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
        {"prompt": "12", "chosen": "is", "rejected": "the", "messages": [ASKED, GOOD]},
        {"Instruction": "12", "Chosen": "is", "Rejected": "the"},
    ],
)
def test_each_spelling_of_a_preference_gives_the_same_two_answers(record, model, tmp_path):
    (shown,) = dataset_of(model("llama") | {"train.objective": "dpo"}, [record], tmp_path).show("data.train", range(1))
    opening = "<|im_start|>system\nBe helpful.<|im_end|>\n<|im_start|>user\n12<|im_end|>\n<|im_start|>assistant\n"
    assert shown.split("\n--\n") == [f"{opening}{OPEN}{answer}<|im_end|>{CLOSE}" for answer in ("is", "the")]


@pytest.mark.parametrize(
    ("objective", "record", "warning"),
    [
        ("dpo", {"prompt": "12", "chosen": " is", "rejected": " is"}, "have the same two answers"),
        ("grpo", {"prompt": "12"}, "have less room than train.max_new_tokens"),
    ],
)
def test_an_example_that_cannot_teach_all_it_should_gets_a_warning(objective, record, warning, model, tmp_path):
    dataset = dataset_of(model("llama") | {"train.objective": objective}, [record], tmp_path)
    assert any(f"1 of 1 examples {warning}" in one for one in dataset.warnings)


def test_a_prompt_that_has_begun_its_answer_is_refused(model, tmp_path):
    with pytest.raises(InputError, match="should end with a message that the assistant is to answer"):
        dataset_of(model("llama") | {"train.objective": "grpo"}, [{"prompt": [ASKED, GOOD]}], tmp_path)


def test_kto_takes_a_pair_as_a_good_and_a_bad_answer(model, tmp_path):
    dataset = dataset_of(model("llama") | {"train.objective": "kto"}, objectives.records("dpo", 2), tmp_path)
    assert [example.values["label"] for example in dataset.contents["data.train"]] == [True, False, True, False]


def test_a_pair_without_room_for_its_answers_is_dropped_with_a_warning(model, tmp_path):
    rows = [{"prompt": " 12" * 40, "chosen": " is", "rejected": " the"}, *objectives.records("dpo", 2)]
    dataset = dataset_of(model("llama") | {"train.objective": "dpo"}, rows, tmp_path)
    assert dataset.rows("data.train") == 2
    assert any("1 of 3 examples have no answer" in warning for warning in dataset.warnings)


@pytest.mark.parametrize(
    ("rows", "given", "objective"),
    [
        (objectives.records("dpo"), {}, "dpo"),
        (objectives.records("kto"), {}, "kto"),
        (objectives.records("grpo"), {"train.rewards": f"{MODULE}:vowels"}, "grpo"),
        (objectives.records("dpo"), {"train.objective": "SFT"}, "sft"),
        ([row | {"label": True} for row in objectives.records("kto")], {}, None),
    ],
)
def test_init_and_a_bare_job_choose_the_objective_by_the_columns(rows, given, objective, model, tmp_path):
    data, base = str(write_records(tmp_path / "rows.jsonl", rows)), model("llama")
    assert starter.write_job(base["model.pretrained"], [data], None, given).config.train.objective == objective
    assert settle([base | given | {"data.train": data}], tmp_path / "run").train.objective == objective


def test_a_party_that_is_started_alone_cannot_choose_for_the_others(model, tmp_path):
    data = str(write_records(tmp_path / "rows.jsonl", objectives.records("dpo")))
    with pytest.raises(InputError, match=r"set train\.objective=dpo at every site"):
        settle([model("llama") | {"data.train": data}], tmp_path / "run", ["head"])


def test_a_continued_run_keeps_the_objective_that_its_data_chose(model, tmp_path):
    settings = objectives.job_of("dpo", model("llama"), tmp_path)
    del settings["train.objective"]
    splitfl.train(settings | {"train.steps": 1}, out=tmp_path / "run")
    first, second = splitfl.train(settings | {"train.beta": 0.1}, out=tmp_path / "run").steps
    assert (first["margin"], second["margin"] != 0) == (0, True)


LENGTHS = st.integers(1, 20)


@given(st.lists(st.tuples(LENGTHS, st.lists(LENGTHS, min_size=1, max_size=5)), max_size=4), st.booleans())
def test_in_packed_rows_each_token_sees_just_what_precedes_it_in_its_sequence(sizes, has_branches):
    ids, examples = iter(range(1, 1000)), []
    for prompt_size, answer_sizes in sizes:
        prompt = np.fromiter(ids, int, prompt_size)
        examples.append(Example([Tokens.of(prompt, np.fromiter(ids, int, size)) for size in answer_sizes], {}))
    packed = Packed(examples, RowLimits(70, has_branches))
    inputs, targets = packed.inputs(), packed.targets()
    counted, places = targets[WEIGHTS] != 0, positions(inputs[STARTS])
    seen = np.where(visible(places)[:, 0], inputs[IDS][:, None], 0)
    labels, seen, places = (packed.by_sequence(array[counted]) for array in (targets[LABELS], seen, places))
    for row, one in enumerate(sequences_of(examples)):
        assert labels[row, packed.mask[row]].tolist() == one.answer.tolist()
        for column, before in enumerate(np.flatnonzero(one.counted)):
            assert [id_ for id_ in seen[row, column] if id_] == one.ids[:before].tolist()
            assert places[row, column] == before - 1
    assert packed.by_token(labels).tolist() == targets[LABELS][counted].tolist()


def test_a_reward_that_is_flat_at_first_does_not_end_the_run(model, tmp_path):
    data = str(write_records(tmp_path / "rows.jsonl", objectives.records("grpo")))
    job = model("llama") | {"data.train": data, "train.rewards": f"{MODULE}:vowels", "train.max_new_tokens": 4}
    config = settle([job], tmp_path / "run")
    assert config.data.eval_fraction and not config.train.early_stopping
