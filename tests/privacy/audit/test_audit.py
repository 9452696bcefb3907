import json
import math
import shutil
import subprocess
from html.parser import HTMLParser
from pydoc_data.topics import topics

import numpy as np
import pytest
from scipy.stats import norm

from splitfl.job.load import build
from splitfl.privacy.audit.budget import DELTA, epsilons
from splitfl.privacy.audit.context import Context
from splitfl.privacy.audit.run import audit
from splitfl.privacy.audit.subject import Effort
from splitfl.privacy.masking import KINDS
from splitfl.reporting import links
from splitfl.reporting.page import render
from tests.support.commands import command
from tests.support.hub import on
from tests.support.jobs import TEXT, Run, train
from tests.support.stages import Probe

MARKUP = "<script>alert(1)</script><img src=x>"
DEAFENING = {f"privacy.{key}": {"clip": 1, "noise": 1000} for key in ("activations", "gradients")}


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """The owner's text and public text of its kind, which share no paragraph."""
    folder = tmp_path_factory.mktemp("texts")
    paragraphs = list(
        dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    )
    for name, half in (("own.txt", paragraphs[::2]), ("public.txt", paragraphs[1::2])):
        (folder / name).write_text("\n".join(half))
    return folder


def audited(texts, run, **settings):
    train(on("torch") | {"data.train": str(texts / "own.txt"), "train.steps": 3} | settings, run)
    return audit(run, "last", Effort(2048, len(KINDS), (str(texts / "public.txt"),), quotes=True))


def test_a_table_from_the_shared_seed_gives_the_text_away_at_both_cuts(texts, tmp_path):
    findings = audited(texts, tmp_path)
    assert findings == json.loads((tmp_path / "audit.json").read_text())
    assert findings["tokens_recovered"] == max(findings["attacks"].values()) > 0.99 > 0.3 > findings["blind_guess"]
    assert findings["attacks"]["nearest neighbour in the public table"] > 0.99
    assert findings["attacks"]["labels from the head's gradient"] > 0.8
    assert findings["attacks"]["trained inverter"] > 0.95
    assert [sample["original"] == sample["recovered"] for sample in findings["samples"]] == [True] * 3
    assert findings["secrets_recovered"] == findings["names_recovered"] == 1


def test_a_mask_leaves_the_text_readable_and_the_planted_secrets_not(texts, tmp_path):
    (tmp_path / "terms.txt").write_text("Project Nightjar")
    findings = audited(texts, tmp_path, **{"privacy.mask": {"terms": str(tmp_path / "terms.txt"), "model": None}})
    assert findings["tokens_recovered"] > 0.99 and findings["secrets_recovered"] == findings["secrets_read"] <= 0.05
    assert findings["secrets"].keys() == KINDS.keys() and findings["names_recovered"] == 0


@pytest.mark.slow
def test_an_attacker_who_sees_each_row_in_many_epochs_averages_the_noise_away(tmp_path):
    (tmp_path / "own.txt").write_text(topics["assert"][:500])
    noise = {f"privacy.{key}": {"clip": 0.2, "noise": 1} for key in ("activations", "gradients")}
    job = on("torch") | noise | {"data.train": str(tmp_path / "own.txt"), "optimizer.lr": 0}
    once, often = (audit(train(job | {"train.steps": n}, tmp_path).path, "last", Effort(500, 0)) for n in (1, 30))
    assert (once["epochs"], often["epochs"]) == (1, 30) and often["recovered"] > once["recovered"] + 0.3


def test_context_decides_between_tokens_that_are_equally_likely_alone():
    scores = np.array([[9, 0, 0, 0], [0, 5, 4.9, 0], [0, 0, 0, 9]])
    alone, together = Context(np.tile([0, 2, 3, 1], 50), 4, np.arange(3)).guesses(scores.__getitem__)
    assert (alone.tolist(), together.tolist()) == ([0, 1, 3], [0, 2, 3])


def test_a_secret_table_stops_a_look_up_but_not_counting(texts, tmp_path):
    findings = audited(texts, tmp_path, **{"privacy.secret_init": True})
    assert findings["attacks"]["nearest neighbour in the public table"] < findings["blind_guess"]
    assert findings["attacks"]["frequency matching"] > 0.8


def test_pure_noise_gives_no_more_than_a_blind_guess(texts, tmp_path):
    findings = audited(texts, tmp_path, **DEAFENING)
    assert findings["tokens_recovered"] <= findings["blind_guess"] + 0.01


@pytest.mark.extended
@pytest.mark.skipif(not TEXT.exists(), reason="needs WikiText-2 in SPLITFL_WIKITEXT")
@pytest.mark.parametrize(("blocks", "least"), [(0, 0.99), (1, 0.8)])
def test_undefended_distilgpt2_is_read(tmp_path, blocks, least):
    job = {"model.pretrained": "distilbert/distilgpt2", "model.embedding_blocks": blocks, "data.train": str(TEXT)}
    train(job | on("torch") | {"data.seq_length": 128, "train.steps": 0}, tmp_path)
    assert audit(tmp_path, "last", Effort(1024, 0))["attacks"]["inverter of the public layers"] >= least


def test_epsilons_follow_their_formulas():
    config = build({"privacy.embedding_dp.eps": 3, "privacy.gradients": {"clip": 1, "noise": 8}, "data.seq_length": 4})
    found = epsilons(config, width=10, uses=9, vectors=4)
    assert found["embedding_dp"] == {"token": 15, "row": 60, "run": 540}
    for eps, count in zip(found["gradients"].values(), (1, 4, 36), strict=True):
        # Balle and Wang, 2018, theorem 8.
        shift = 2 * math.sqrt(count) / 8
        delta = norm.cdf(shift / 2 - eps / shift) - math.exp(eps) * norm.cdf(-shift / 2 - eps / shift)
        assert delta == pytest.approx(DELTA, rel=1e-3)


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def runs(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    (folder / "a.txt").write_text(MARKUP[:32] * 200)
    marked = on("torch") | {"data.train": str(folder / "a.txt"), "train.steps": 2}
    train(marked, folder / "<b>run")
    with pytest.MonkeyPatch.context() as patch:
        Probe(patch, {2: ("backbone", "backward")})
        for steps in (3, 6):
            train(
                job | on("torch") | {"train.steps": steps, "parties.backbone.loss_scale.initial": 8}, folder / "other"
            )
    return [folder / "<b>run", folder / "other"]


def test_the_commands_audit_and_report_and_markup_stays_text(runs, shell):
    output = shell.run("audit", runs[0], "--quote", "--canaries=4")
    assert "lower bound" in output and "the best blind guess" in output and MARKUP[:32] in output
    assert "demo" not in output and "public text" in output
    assert MARKUP[:32] not in Parsed(render(runs)).text
    shell.run("report", *runs, "--quote")
    page = Parsed((runs[0] / "comparison.html").read_text())
    assert not {"script", "img"} & set(page.tags) and page.tags.count("svg") == 6
    for words in (MARKUP[:32], "<b>run", "Skipped steps", "the scheduler was started again", "embedding to backbone"):
        assert words in page.text


def test_the_report_opens_with_what_a_privacy_officer_asks_and_the_audit_quotes_nothing(runs, tmp_path):
    shutil.copytree(runs[0], run := tmp_path / "run", ignore=shutil.ignore_patterns("audit.json"))
    first_screen = Parsed(render([run])).text.partition("Details, for engineers")[0]
    assert "has not been tested" in first_screen and "There was no link to the provider" in first_screen
    assert "alert" not in command("audit", run, "--canaries=4", "--tokens=256") + (run / "audit.json").read_text()
    links.record(run / "head", {"provider": "plaintext"})
    links.record(run / "head", {"provider": "tls"})
    first_screen = Parsed(render([run])).text.partition("Details, for engineers")[0]
    sent = sum(line["embedding>backbone"] + line["head>backbone"] for line in Run(run).column("bytes"))
    for words in (
        "can read the text, with the identifiers",
        "1 of 1 card numbers",
        "was not encrypted",
        "privacy.mask",
    ):
        assert words in first_screen
    assert f"{sent / 1000:.1f} kB of numbers" in first_screen and "gradient" not in first_screen


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({}, "loopback"),
        ({"parties.backbone.address": "gpu.example:7401"}, "plaintext"),
        ({"parties.head.tls": dict.fromkeys(("ca", "cert", "key"), "kit.pem")}, "tls"),
        ({"provider": {"address": "gpu.example:7400", "kit": "kit"}}, "tls"),
    ],
)
def test_a_link_is_recorded_as_it_is_protected(settings, kind):
    assert links.of(build(settings), build(settings), "head") == {"provider": kind}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_report_opens_in_a_browser_with_nothing_on_its_console(runs, tmp_path):
    (tmp_path / "report.html").write_text(render(runs))
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--no-first-run", "--enable-logging=stderr", *offline]
    options += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    shown = subprocess.run(
        ["chromium", *options, (tmp_path / "report.html").as_uri()], capture_output=True, text=True, check=True
    )
    assert "Held-out perplexity" in shown.stdout and "CONSOLE" not in shown.stderr
