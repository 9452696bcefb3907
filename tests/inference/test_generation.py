import numpy as np
import pytest
import torch

from splitfl.core.errors import InputError
from splitfl.data.text.tokenizer import open_tokenizer
from splitfl.engines.picking import pick
from splitfl.engines.torch.splitter.decoding import DECODERS
from splitfl.inference.generation import Generation
from splitfl.inference.session import Session
from splitfl.job.load import override
from splitfl.job.resolved import Mode
from splitfl.runs.stored import StoredRun
from splitfl.runtime.party.logits import pick_for
from splitfl.transport.wire import splitfl_pb2 as pb
from tests.support.columns import read_csv
from tests.support.commands import command
from tests.support.hub import job_for, load_model, make_model, on
from tests.support.jobs import LENGTH, PARTIES, train, write_job
from tests.support.processes import until

# The tiny models know the ids below 96, which as bytes are digits and capitals.
BYTES = {"data.tokenizer": "bytes", "train.steps": 0}


def generated(run, prompt, sites=None, **options):
    stored, pieces = StoredRun(run.path), []
    request = pb.Generate(**{"prompt": prompt, "max_tokens": 20, "top_p": 1} | options)
    (text,) = Session.of(stored, override(stored.config(), sites or {})).generate([request], pieces.append)
    assert text == "".join(pieces)
    return pieces


@pytest.fixture(scope="module")
def run(pretrained, tmp_path_factory):
    return train(pretrained("gpt2") | on("torch") | BYTES, tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_greedy_text_is_that_of_transformers_from_the_export(pretrained, engine, tmp_path, family):
    from transformers import AutoTokenizer

    ends = {"model.embedding_blocks": 1, "model.head_blocks": 1, "train.steps": 20}
    run = train(pretrained(family) | on("torch") | BYTES | ends, tmp_path / "run")
    StoredRun(run.path).export(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert tokenizer("Hé 1").input_ids == list("Hé 1".encode())
    ids = load_model(tmp_path / "model").generate(torch.tensor([list(b"HELLO !#")]), max_new_tokens=20, do_sample=False)
    pieces = generated(run, "HELLO !#", engine)
    assert "".join(pieces) == tokenizer.decode(ids[0, 8:], skip_special_tokens=True)
    assert len(set(pieces)) > 3


@pytest.mark.parametrize("decoder", ["packed", "cached", "stepped", "uncached"])
def test_every_decoder_scores_a_prompt_as_transformers_does(split_model, monkeypatch, decoder):
    run, model = split_model
    monkeypatch.setattr("splitfl.runtime.party.generation.MAX_RUN", 5)
    monkeypatch.setitem(DECODERS, "packed", DECODERS[decoder])
    assert_scores_prompts(run, model)


def test_the_fused_kernels_score_a_prompt_as_transformers_does(run, engine, tmp_path):
    StoredRun(run.path).export(tmp_path / "model")
    assert_scores_prompts(run, load_model(tmp_path / "model"), engine)


@pytest.fixture(scope="module")
def split_model(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    run = train(job_for(job, make_model(folder / "model", "phi")) | on("torch") | BYTES, folder / "run")
    return run, load_model(folder / "model")


def assert_scores_prompts(run, model, sites=None):
    stored, prompts, found = StoredRun(run.path), [b"HELLO 12", b"BYE BYE"], [[], []]
    requests = [pb.Generate(prompt_ids=list(prompt), top_p=1, echo=True, logprobs=0) for prompt in prompts]

    def ask(_, mailbox, step):
        for piece in Generation(mailbox, step).pieces(requests):
            found[piece.text_id] += [token.logprob for token in piece.tokens]

    Session.of(stored, override(stored.config(), sites or {}))._run(Mode.SERVE, ask)
    for prompt, own in zip(prompts, found, strict=True):
        logprobs = model(torch.tensor([list(prompt)])).logits[0].log_softmax(-1)
        assert own[1:] == pytest.approx(logprobs[range(len(prompt) - 1), list(prompt[1:])].tolist(), abs=1e-4)


def test_samples_follow_their_seed_and_text_goes_on_past_the_last_position(run):
    texts = [
        "".join(generated(run, "A" * 40, temperature=0.7, top_k=5, seed=seed, max_tokens=50)) for seed in (1, 2, 1)
    ]
    assert texts[0] == texts[2] != texts[1] and len(texts[0]) == 50


def test_a_prompt_outside_the_vocabulary_is_refused(run):
    with pytest.raises(InputError, match="outside the model's vocabulary"):
        generated(run, "lower case")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, np.array([1, 16, 4, 9]) / 30),
        ({"temperature": 1, "top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(options, expected):
    request = pb.Generate(**{"top_p": 1} | options)
    draws = [pick(np.log([0.1, 0.4, 0.2, 0.3]), pick_for(request, place)) for place in range(3000)]
    assert np.bincount(draws, minlength=4) / 3000 == pytest.approx(expected, abs=0.025)


def test_a_seed_picks_the_same_of_the_top_k_whatever_the_other_logits():
    logits, others = np.random.default_rng(0).standard_normal((2, 5000), np.float32)
    changed = np.where(logits > 2, logits, np.minimum(others, 2))
    request = pb.Generate(temperature=1, top_k=50, top_p=1)
    picks = [pick_for(request, place) for place in range(20)]
    assert [pick(logits, how) for how in picks] == [pick(changed, how) for how in picks]


def test_a_character_of_several_tokens_is_streamed_whole():
    from splitfl.runtime.party.texts import _Stream

    stream = _Stream(open_tokenizer("bytes"), list("漢字漢".encode()))
    assert [stream.add(byte) for byte in "é漢字!".encode()] == ["", "é", "", "", "漢", "", "", "字", "!"]


@pytest.mark.slow
@pytest.mark.extended
def test_live_parties_serve_one_text_after_another_from_their_own_folders(job, tmp_path, shell, ports):
    run = train(job | on("torch") | BYTES | {"train.steps": 20}, tmp_path / "run")
    expected = "".join(generated(run, "01"))
    site = write_job(tmp_path / "site.yaml", ports.addresses())
    servers = []
    for role in PARTIES:
        (tmp_path / role).mkdir()
        (run.path / role).rename(tmp_path / role / role)
        servers.append(shell.start("serve", tmp_path / role, "--role", role, "-c", site))
    until(lambda: all("is serving" in server.output for server in servers))
    for role in ("backbone", "head"):
        assert "serving" in shell.run("status", tmp_path / role)
    asking = ["generate", run.path, "--live", "-c", site, "--max-tokens", 20, "--prompt"]
    assert "outside the model's vocabulary" in shell.run(*asking, "lower case", status=2)
    assert shell.run(*asking, "01").encode().decode("unicode_escape") == expected + "\n"
    for server in servers[::2]:  # The owner's ends, which predict runs itself.
        server.popen.terminate()
        server.wait()
    for role in ("embedding", "head"):
        (tmp_path / role / role).rename(run.path / role)
    predicting = ["predict", run.path, "--live", "-c", site, "--to", tmp_path / "out.csv"]
    (tmp_path / "bad.txt").write_text("01\nlower case\n")
    with pytest.raises(InputError, match="outside the model's vocabulary"):
        command(*predicting, "--data", tmp_path / "bad.txt")
    (tmp_path / "prompts.txt").write_text("01\n23\n")
    command(*predicting, "--data", tmp_path / "prompts.txt")
    first, _ = read_csv(tmp_path / "out.csv")
    assert first["prediction"].lstrip("'") == expected[:LENGTH]
    servers[1].popen.terminate()
    servers[1].wait()
