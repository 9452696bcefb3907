"""Each attack on the owners' sums recovers the text where it is there to be had, and nothing where it is not."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import splitfl
from splitfl.privacy.audit.run import audit
from splitfl.privacy.audit.subject import Effort
from splitfl.privacy.audit.sums import attack, marks
from splitfl.reporting import findings
from tests.support.audits import job_on
from tests.support.chats import base_model, with_added_token
from tests.support.commands import command
from tests.support.hub import make_model, on
from tests.support.jobs import train
from tests.support.owners import OWNERS
from tests.support.tasks import make_job

WIDE = {"llama": {"hidden_size": 128, "num_key_value_heads": 4}, "gpt2": {"n_embd": 128}}
VOCAB = 1000
slow = pytest.mark.slow


def among_three(job):
    files = {f"owners.{owner}.train": job["data.train"] for owner in OWNERS}
    kept = {key: value for key, value in job.items() if key not in ("data.train", "data.eval")}
    return kept | files | {"model.backbones": 0, "train.steps": 2, "train.eval_every": 0, "optimizer.warmup_steps": 0}


def random_ids(folder, family="llama", rows=200, length=8, **changes):
    """No token is commoner than another, so that a blind guess finds next to nothing."""
    model = make_model(folder / "model", family, vocab_size=VOCAB, **WIDE[family], **changes)
    np.save(folder / "ids.npy", np.random.default_rng(0).integers(20, VOCAB, rows * length + 1))
    job = {"model.pretrained": str(model), "data.train": str(folder / "ids.npy"), "data.seq_length": length}
    return among_three(job | on("torch") | {"train.batch_size": 1, "model.embedding_blocks": 1})


def audited(job, folder, canaries=0):
    return audit(train(job, folder / "run").path, "last", Effort(1, canaries), owner="north")["sums"]


def test_precision_is_of_as_many_as_there_are_and_recall_stops_where_precision_falls():
    guess = marks.Guess(np.array([1, 2, 9, 3, 8, 4]), np.array([1, 2, 3, 4]))
    assert marks.mark([guess]) == {"precision": 3 / 4, "recall": 2 / 4}


@slow
@pytest.mark.parametrize("tied", [False, True])
def test_a_trained_table_gives_the_tokens_of_a_batch_that_is_too_large_for_any_span(tied, tmp_path):
    found = audited(random_ids(tmp_path, tie_word_embeddings=tied) | {"train.batch_size": 20}, tmp_path)
    assert found["tokens"] == 2 * 20 * 9 and found["distinct_tokens"] > 128
    assert found["attacks"][attack.TABLE]["recall"] > 0.85 and found["blind_guess"]["recall"] < 0.05
    assert tied or found["attacks"][attack.OUTPUT_TABLE]["recall"] > 0.85


@slow
@pytest.mark.parametrize(("family", "kernels"), [("llama", None), ("gpt2", None), ("llama", "transformers")])
def test_a_high_rank_gives_a_tiny_batch_in_order(family, kernels, tmp_path):
    found = audited(random_ids(tmp_path, family) | {"lora.rank": 32, "model.family": kernels}, tmp_path)
    # A row's last token is only a label.
    assert found["attacks"][attack.SPAN]["recall"] >= 16 / 18 and found["in_order"] >= 16 / 18


@slow
def test_a_rank_that_defeats_the_span_does_not_defeat_sparse_recovery(tmp_path):
    found = audited(random_ids(tmp_path) | {"lora.rank": 2, "train.batch_size": 2}, tmp_path)
    assert found["attacks"][attack.SPAN]["recall"] < 0.5 and not found["in_order"]
    assert found["attacks"][attack.SPARSE]["recall"] > 0.8


@slow
def test_rows_that_come_at_every_step_lift_the_cap_of_the_rank(tmp_path):
    found = audited(random_ids(tmp_path, rows=1) | {"lora.rank": 2, "optimizer.lr": 1e-3}, tmp_path)
    assert found["rows_repeat"] and found["attacks"][attack.SPAN]["recall"] >= 8 / 9


@slow
def test_a_frozen_embedding_leaves_the_next_block_and_the_last_to_attack(tmp_path):
    job = random_ids(tmp_path, length=4) | {"lora.rank": 16, "train.frozen": ["embedding"]}
    attacks = audited(job, tmp_path)["attacks"]
    assert attack.TABLE not in attacks
    assert attacks[attack.LABELS_ATTACK]["precision"] > 0.6 and attacks[attack.SPARSE]["precision"] > 0.2


@slow
def test_averaged_weights_show_the_tokens_of_all_the_steps_between_two_averages(tmp_path):
    job = random_ids(tmp_path, tie_word_embeddings=False) | {"federation.ends": "averaged"}
    found = audited(job | {"federation.average_every": 3}, tmp_path)
    assert (found["what"], found["tokens"]) == ("weights", 2 * 3 * 9)
    assert found["attacks"][attack.TABLE]["recall"] > 0.85


@slow
@pytest.mark.extended
def test_the_noise_of_dp_hides_what_a_trained_table_would_show(tmp_path, monkeypatch):
    """The secrets that draw the batches and the noise are seeded, since among so few tokens some guesses are lucky."""
    monkeypatch.setattr(
        "splitfl.privacy.secret.secrets", SimpleNamespace(token_bytes=lambda count: bytes(range(count)))
    )
    job = random_ids(tmp_path, tie_word_embeddings=False) | {"train.batch_size": 2, "data.seq_length": 16}
    records = np.random.default_rng(0).integers(33, 1000, (200, 4))
    lines = (json.dumps({"text": "".join(map(chr, codes))}) for codes in records)
    (tmp_path / "own.jsonl").write_text("\n".join(lines))
    job |= {f"owners.{owner}.train": str(tmp_path / "own.jsonl") for owner in OWNERS}
    job["data.tokenizer"] = "bytes"
    assert audited(job, tmp_path / "plain")["recovered"] > 0.85
    found = audited(job | {"privacy.dp.epsilon": 1}, tmp_path)
    assert found["dp"] and found["recovered"] < found["blind_guess"]["recall"] + 0.1


@slow
def test_the_rows_of_added_tokens_show_those_tokens_alone(tmp_path):
    base = base_model(tmp_path / "model", "llama")
    job = base | with_added_token(base, tmp_path / "tokenizer") | on("torch") | {"data.seq_length": 64}
    found = audited(among_three(job | {"train.batch_size": 4}), tmp_path)
    assert 0 < found["attacks"][attack.TABLE]["recall"] * found["distinct_tokens"] < 3


@slow
def test_a_classifier_gives_its_words_and_its_classes(tmp_path):
    job = among_three(make_job(tmp_path, "text-classification")) | {"lora.rank": 8, "train.batch_size": 1}
    found = audited(job | {"model.embedding_blocks": 1}, tmp_path)
    assert found["attacks"][attack.SPARSE]["recall"] > 0.8 and found["classes"]["recall"] == 1


@slow
def test_planted_secrets_are_read_unless_a_mask_replaces_them(tmp_path):
    job = among_three(job_on("llama", tmp_path, **WIDE["llama"])) | {"train.batch_size": 1}
    plain = audited(job, tmp_path, canaries=1)["secrets"]
    assert plain["tokens_named"] == plain["in_order"] == plain["planted"] > 0
    mask = {"privacy.mask.detect": ["email"]}
    assert audited(job | mask, tmp_path / "masked", canaries=1)["secrets"]["in_order"] < plain["in_order"]


@slow
def test_without_a_provider_an_owner_audits_the_sums_from_its_own_folders(tmp_path):
    run = train(random_ids(tmp_path) | {"federation.min_owners": 2}, tmp_path / "run").path
    for name in ("north-embedding", "north-head"):
        shutil.copytree(run / name, tmp_path / "site" / name)
    shutil.rmtree(tmp_path / "model")
    printed = command("audit", tmp_path / "site")
    found = json.loads((tmp_path / "site" / "north-head" / findings.FILE).read_text())
    assert found["sums"]["other_owners"] == 1 and found["sums"]["recovered"] > 0.85
    assert findings.NO_PROVIDER in printed and f"finds {found['sums']['recovered']:.1%}" in printed


@slow
def test_with_a_provider_the_cuts_and_the_sums_are_both_attacked(tmp_path):
    job = among_three(job_on("llama", tmp_path)) | {"model.backbones": 1, "train.batch_size": 1}
    run = train(job, tmp_path / "run").path
    shutil.rmtree(run / "backbone")
    found = audit(run, "last", Effort(64, 0), owner="north")
    assert found["recovered"] > 0.9 and found["sums"]["recovered"] > 0.8


@slow
def test_a_run_that_sends_nothing_has_nothing_to_audit(tmp_path):
    run = train(random_ids(tmp_path) | {"federation.ends": "private"}, tmp_path / "run").path
    with pytest.raises(splitfl.InputError, match="sends nothing to attack"):
        command("audit", run, "--owner", "north")
