"""What the report's first page states, for each kind of site."""

import html
import json
import re
import shutil
import subprocess
from datetime import date

import pytest

from splitfl.core.errors import InputError
from splitfl.privacy.audit import run as auditing
from splitfl.reporting import findings
from splitfl.reporting.page import render
from tests.support.columns import by_columns
from tests.support.commands import command
from tests.support.hub import on
from tests.support.jobs import tiny_job, train

FOUND = {"recovered": 0.19, "unit": "tokens", "tokens": 64, "blind_guess": 0.05, "attacks": {}, "epsilons": {}}
FOUND |= {"note": "", "samples": []}


def text_of(page):
    return html.unescape(" ".join(re.sub("<[^>]*>", " ", page.replace("<wbr>", "")).split()))


def first_page(run, **options):
    return text_of(render([run], **options).partition("</style>")[2].partition("Details, for engineers")[0])


def verdict(run, **options):
    tone, words = re.search(r'class="verdict (\w+)">([^<]*)', render([run], **options)).groups()
    return tone, html.unescape(words)


def audited(run, step, **found):
    (run / "audit.json").write_text(json.dumps(FOUND | {"step": step} | found))


@pytest.fixture
def job(tmp_path):
    return tiny_job(tmp_path) | on("torch") | {"train.steps": 2, "data.eval": None}


@pytest.fixture
def text_job(job, tmp_path):
    (tmp_path / "chats.txt").write_text("Write to ann@example.org about the order. " * 20)
    unset = dict.fromkeys(("data.eval", "data.eod_id", "model.vocab_size"))
    return job | unset | {"data.train": str(tmp_path / "chats.txt"), "privacy.mask.detect": ["email"]}


def test_an_audit_does_not_speak_for_later_steps(job, tmp_path):
    audited(run := train(job, tmp_path / "run").path, step=2)
    assert verdict(run) == ("mixed", "In our test of step 2, the provider recovered a part of the text: 19%.")
    train(job | {"train.steps": 4}, run)
    assert verdict(run) == (
        "bad",
        "This run was last tested at step 2, and went on to step 4. Assume that the provider can read the text.",
    )
    assert "Test the last step" in first_page(run) and "19.0% recovered at step 2" in render([run])


def test_an_audit_does_not_speak_for_steps_that_had_another_codec(job, tmp_path):
    train(job, run := tmp_path / "run")
    train(job | {"train.steps": 4, "wire.activations": "fp16"}, run)
    audited(run, step=4, defences=json.loads((run / "head" / "history.json").read_text())["defences"][-1])
    assert "does not cover all that was sent" in verdict(run)[1]


def test_a_failed_test_stays_on_the_page_when_the_run_goes_on_without_its_limit(job, tmp_path, monkeypatch):
    def leaks_once_trained(config, run, step, planned, sendings):
        return FOUND | {"step": step, "recovered": 1.0 if step else 0.19}

    monkeypatch.setattr(auditing, "audit_for_gate", leaks_once_trained)
    with pytest.raises(InputError, match="step 2"):
        train(job | {"privacy.max_recovered": 0.4}, run := tmp_path / "run")
    assert "The test at step 2 failed, and the run was stopped there." in first_page(run)
    assert "The provider could read the owner's text" in first_page(run)
    train(job | {"train.steps": 3}, run)
    audited(run, step=3)
    assert verdict(run) == ("bad", "The provider can read the text, with the identifiers in it.")
    assert "The test at step 2 failed, and the run went on without its limit." in first_page(run)


def test_the_page_names_the_date_the_model_the_data_the_provider_the_last_step_and_the_trusted(job, tmp_path):
    first_day, run = date.today(), tmp_path / "run"
    train(job | {"parties.backbone.address": "gpu.example:7401", "privacy.trust": ["provider"]}, run)
    train(job | {"train.steps": 3}, run)
    assert "Provider simulated on this machine" in first_page(run)
    (run / "head" / "links.json").write_text(json.dumps({"provider": "tls"}))
    page = first_page(run)
    for words in "Model pangu", f"Data {job['data.train']}", "Provider gpu.example", "Last step 3":
        assert words in page
    assert first_day <= date.fromisoformat(re.search(r"Date of this page (\S+)", page)[1]) <= date.today()
    assert "The provider could read the owner's text" in page and "chose to trust the provider" in page
    assert "other owner" not in page


def test_a_mask_of_one_kind_is_not_credited_with_the_others(text_job, tmp_path):
    secrets = {
        "email": {"planted": 8, "recovered": 0, "read": 0, "masked": True},
        "card": {"planted": 8, "recovered": 8, "read": 8, "masked": False},
        "name": {"planted": 8, "recovered": 8, "read": 8, "masked": False},
    }
    run = train(text_job, tmp_path / "run").path
    audited(run, step=2, recovered=1.0, secrets=secrets, secrets_recovered=0.0, names_recovered=1.0)
    assert verdict(run) == ("bad", "The provider can read the text, with the card numbers and people's names in it.")
    assert "add card and name to privacy.mask.detect" in first_page(run)
    secrets["card"] = secrets["email"]
    secrets["name"] = {"planted": 8, "recovered": 0, "read": 2, "masked": True}
    audited(run, step=2, recovered=1.0, secrets=secrets, secrets_recovered=0.0, names_recovered=0.0)
    assert verdict(run) == (
        "mixed",
        "The provider can read the text, and the mask missed 2 of our 24 test identifiers.",
    )


@pytest.mark.parametrize("has_history", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_backup_of_the_identifiers_stays_on_the_page_once_the_mirror_is_unset(text_job, tmp_path, has_history):
    run = train(text_job | {"mirror": f"file://{tmp_path}/mirror"}, tmp_path / "run").path
    for path in [] if has_history else run.glob("*/history.json"):
        path.unlink()
    train(text_job | {"train.steps": 3}, run)
    assert f"went to file://{tmp_path}/mirror, with the real identifiers" in first_page(run)


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("federation")
    job = tiny_job(folder) | on("torch") | {"train.steps": 2, "data.train": None, "data.eval": None}
    for owner, held_out in ("north", "eval.npy"), ("south", "train.npy"):
        job |= {f"owners.{owner}.train": str(folder / "train.npy"), f"owners.{owner}.eval": str(folder / held_out)}
    return train(job, folder / "run")


def test_an_owners_page_has_its_own_perplexity_and_tells_of_the_sums(federation):
    command("report", federation.path, "--owner", "north")
    page, last = text_of((federation.path / "north-head" / "report.html").read_text()), federation.lines("eval")[-1]
    assert f"perplexity {last['owners']['north']['ppl']:.2f}" in page and f"{last['ppl']:.2f}" not in page
    assert "The other owners got sums" in page and "Also, south could read this site's gradients." in page


def test_the_coordinators_page_is_no_owners(federation, tmp_path):
    shutil.copytree(federation.path, tmp_path / "run", ignore=shutil.ignore_patterns("north-*", "south-*", "backbone"))
    for run in federation.path, tmp_path / "run":
        assert "The coordinator has no data of its own" in verdict(run)[1]
        assert "North could read south's gradients" in first_page(run) and "train.npy" not in first_page(run)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    return train(by_columns(folder) | {"train.steps": 2, "privacy.labels": True}, folder / "run").path


def test_both_sides_of_shared_customers_are_told_whose_columns_can_be_read(shared, tmp_path):
    assert verdict(shared) == ("bad", "This site can work out insurer's columns.")
    shutil.copytree(shared / "insurer-embedding", tmp_path / "insurer-embedding")
    command("report", tmp_path)
    command("report", shared, "--owner", "insurer")
    for folder in tmp_path, shared / "insurer-embedding":
        assert "Bank can work out this site's columns." in text_of((folder / "report.html").read_text())


def test_an_audit_that_reads_a_partners_columns_is_not_called_the_best_that_can_be_done(shared, tmp_path):
    shutil.copytree(shared, run := tmp_path / "run")
    command("audit", run)
    page = first_page(run)
    assert re.search(r"this site can learn to read \d+% of insurer's columns", page)
    assert "no setting" not in page and "Leave out any of insurer's columns" in page
    assert verdict(run) == ("bad", "This site can work out insurer's columns.")


def test_a_partner_that_is_sent_no_gradients_is_not_said_to_read_the_labels(shared, tmp_path):
    shutil.copytree(shared, run := tmp_path / "run")
    command("audit", run)
    for told in text_of(render([run])), findings.describe(findings.read(run / "audit.json")):
        assert "is sent no gradients" in told and "can read the labels" not in told


# It lists each element that scrolls sideways, and each word that stands on two lines.
MEASURE = r"""
const page = frames[0].document, faults = [], range = page.createRange();
for (const one of page.querySelectorAll("html, div, table"))
  if (one.scrollWidth > one.clientWidth + 1) faults.push(one.textContent.trim().slice(0, 40));
for (let walk = page.createTreeWalker(page.body, NodeFilter.SHOW_TEXT), text; (text = walk.nextNode()); )
  for (const word of text.data.matchAll(/\w+/g)) {
    range.setStart(text, word.index), range.setEnd(text, word.index + word[0].length);
    if (range.getClientRects().length > 1) faults.push(word[0]);
  }
document.title = JSON.stringify([page.querySelectorAll(".verdict").length, faults]);
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_comparison_on_a_phone_hides_no_column_and_breaks_no_word(federation, shared, tmp_path):
    page = html.escape(render([federation.path, federation.path / "north-head", shared]))
    (path := tmp_path / "phone.html").write_text(
        f'<iframe width="390" srcdoc="{page}" onload="{html.escape(MEASURE)}"></iframe>'
    )
    options = ["--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path}/profile"]
    shown = subprocess.run(["chromium", *options, "--dump-dom", path.as_uri()], capture_output=True, text=True)
    assert json.loads(html.unescape(re.search("<title>(.*?)</title>", shown.stdout)[1])) == [3, []]
