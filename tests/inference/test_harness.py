"""lm-evaluation-harness scores a task through the API as it scores the exported model."""

import pytest

from splitfl.runs.stored import StoredRun
from tests.support.chats import CHAT, JOB, base_model
from tests.support.jobs import train
from tests.support.serving import served
from tests.support.text import write_records

COLOURS = ["turquoise", "crimson", "a parcel"]


@pytest.mark.extended
def test_the_harness_scores_the_api_as_it_scores_the_export(tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    job = JOB | base_model(tmp_path / "base", "llama") | {"data.train": str(CHAT), "train.steps": 20}
    run = train(job, tmp_path / "run")
    StoredRun(run.path).export(tmp_path / "model")
    rows = [
        {"question": f"Van {number} is", "label": number % 3, "colour": COLOURS[number % 3]} for number in range(12)
    ]
    files = {"data_files": {"test": str(write_records(tmp_path / "task.jsonl", rows))}, "cache_dir": str(tmp_path)}
    shared = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_text": "question"}

    def scores(kind, **arguments):
        choice = {
            "task": "choice",
            "output_type": "multiple_choice",
            "doc_to_choice": COLOURS,
            "doc_to_target": "label",
        }
        writing = {"task": "writing", "output_type": "generate_until", "doc_to_target": "colour"}
        writing["generation_kwargs"] = {"until": ["\n"], "max_gen_toks": 8, "do_sample": False}
        tasks = [shared | choice, shared | writing]
        found = lm_eval.simple_evaluate(kind, arguments, tasks=tasks, batch_size=4, device="cpu", bootstrap_iters=0)
        samples = {name: sorted(own, key=lambda one: one["doc_id"]) for name, own in found["samples"].items()}
        logprobs, greedy = zip(*(pair for one in samples["choice"] for pair in one["filtered_resps"]), strict=True)
        texts = [one["filtered_resps"] for one in samples["writing"]]
        return logprobs, (found["results"]["choice"]["acc,none"], greedy, texts)

    model = str(tmp_path / "model")
    expected = scores("hf", pretrained=model, add_bos_token=True)
    with served(run.path, key=None) as client:
        url = f"{client.base_url}completions"
        found = scores(
            "local-completions", model=model, base_url=url, tokenizer_backend="huggingface", add_bos_token=True
        )
    assert len(found[0]) == 36 and found[0] == pytest.approx(expected[0], abs=1e-4)
    assert found[1] == expected[1]
