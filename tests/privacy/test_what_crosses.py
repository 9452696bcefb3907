"""Texts are planted in a site's paths, names and settings. No other site is sent one, keeps one or prints one."""

import base64
import json
import logging
import shutil
import socket
import threading
import urllib.parse
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

import splitfl
from examples import customers
from splitfl.core.control import Control
from splitfl.federation.horizontal.secure_group import SecureGroup
from splitfl.job import schema
from splitfl.job.fingerprint import job_fingerprint
from splitfl.job.keys import KEYS
from splitfl.job.load import build
from splitfl.launch.threads import Threads
from splitfl.provider import jobs
from splitfl.transport.link import Trouble
from splitfl.transport.provider_client import ProviderClient
from splitfl.transport.wire import splitfl_pb2 as pb
from tests.support import tasks
from tests.support.columns import TABLES, by_columns, known_to
from tests.support.hub import on
from tests.support.own import own_job
from tests.support.owners import OWNERS, federation, only
from tests.support.service import Provider
from tests.support.sites import PACKERS, Sites, found_in, on_disk
from tests.support.taps import Tap

# Every planted text holds it. Its accent makes the escaped forms differ.
MARK = "zq\u00e9xplantedkv"
# The shared keys that take text of the user's choosing. docs/privacy.md names each.
FREE_TEXT = {
    *("model.family", "model.options", "model.hub_config", "model.rope_scaling", "model.leave_out", "lora.targets"),
    *("model.task", "lora.parties", "train.frozen", "wire.activations", "wire.gradients", "model.adapter_digest"),
    "train.objective",  # Of a function's name, only "custom" is told.
}


def test_the_search_finds_every_encoding():
    text = f"/home/{MARK}/a"
    raw = text.encode()
    forms = [raw, raw.upper(), text.encode("utf-16"), raw.hex().encode(), json.dumps(text).encode()]
    forms += [urllib.parse.quote(text).encode(), *(base64.b64encode(raw[shift:]) for shift in range(3))]
    forms += [pack(raw * 9) for pack in PACKERS]
    assert [form for form in forms if not found_in(b"before" + form + b"after", [MARK])] == []
    assert found_in(b"planted", [MARK]) == []


def filled(kind, prefix="", is_shared=True):
    """The section with its key planted in every private key, valid or not. Also the shared keys that take any text."""
    values, free = {}, set()
    for name, field in kind.model_fields.items():
        key, shared = prefix + name, is_shared and schema.Trait.SHARED in field.metadata
        inner = [one for one in (field.annotation, *getattr(field.annotation, "__args__", ())) if is_section(one)]
        if inner:
            values[name], more = filled(inner[0], f"{key}.", shared)
            free |= more
        elif not shared:
            values[name] = f"{MARK} {key}"
        elif "str" in str(field.annotation).replace("Strict", ""):
            free.add(key)
    required = {name: 1 for name, field in kind.model_fields.items() if field.is_required()}
    return kind.model_construct(**required | values), free


def is_section(kind):
    return type(kind) is type(schema.Section) and issubclass(kind, schema.Section)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
@pytest.mark.parametrize("by", ["rows", "columns"])
def test_no_private_key_of_the_schema_is_in_the_fingerprint(by):
    config, free = filled(schema.Config)
    owner, _ = filled(schema.Owner, "owners.NAME.", False)
    data = config.data.model_copy(update={"eval_fraction": 0.1})
    valid = {
        "owners": {"bank": owner},
        "origins": schema.Origins(),
        "federation": schema.Federation(by=by),
        "data": data,
    }
    config = config.model_copy(update=valid)
    assert {key for key in KEYS if f"{MARK} {key}" in repr(config)} > {"data.labels", "privacy.mask.terms", "mirror"}
    assert found_in(json.dumps(job_fingerprint(config, resolved=True)).encode(), [MARK]) == []
    assert free == FREE_TEXT


def test_a_new_key_is_private_until_it_is_marked():
    class Train(schema.Train):
        note: str = MARK
        patience: schema.Shared[int] = 3

    fingerprint = job_fingerprint(build().model_copy(update={"train": Train()}))
    assert "train.note" not in fingerprint and fingerprint["train.patience"] == "3"


def private_settings(folder):
    return {
        "data.cache_dir": str(folder / f"cache {MARK}"),
        "privacy.trust": ["provider", MARK],
        "mirror": f"file://{folder}/mirror-{MARK}",
    }


def without_data(job):
    """What a site that holds no data is given."""
    return {key: value for key, value in job.items() if key.split(".")[-1] not in ("train", "eval", "labels")}


def renamed(job, folder):
    """With the mark in the names of a labelled task's classes and columns, and in its model's config.json."""
    settings = json.loads((path := Path(job["model.pretrained"], "config.json")).read_text())
    private = {"_name_or_path": str(folder), "finetuning_task": MARK, "label2id": {MARK: 0}}
    path.write_text(json.dumps(settings | {"finetuning_task": MARK, "notes": private}))
    names = [*tasks.COLOURS, "good", "BAD", "B-PER", "B-LOC"]
    for path in [*folder.glob("*/*.json*"), *folder.glob("*/*/")]:
        if path.is_dir() and path.name in names:
            path.rename(path.with_name(f"{path.name}{MARK}"))
        elif path.is_file() and path.parent.name != "model":
            text = path.read_text().replace('"label"', f'"has {MARK}"').replace('"source"', f'"{MARK}"')
            for name in names if '"target"' not in text and '"tokens"' not in text else names[-2:]:
                text = (
                    text.replace(f': "{name}"', f': "{name}{MARK}"')
                    if name[1] != "-"
                    else text.replace(name, name + MARK)
                )
            path.write_text(text)
    return job


@pytest.mark.parametrize(
    "task", [*(pytest.param(task, marks=pytest.mark.slow) for task in tasks.MODELS), "gpt2", "own", "tabular"]
)
def test_a_provider_learns_nothing_planted_in_any_task(tmp_path, pretrained, task):
    (folder := tmp_path / MARK).mkdir()
    more, models = {}, {}
    if task in tasks.MODELS:
        job = renamed(tasks.make_job(folder, task), folder)
        more = {"text-classification": {"data.labels": f"has {MARK}"}, "seq2seq": {"data.columns": {"text": MARK}}}
    elif task == "gpt2":
        job = pretrained("gpt2") | on("torch")
        for key in ("model.pretrained", "data.train"):
            copy = shutil.copytree if key == "model.pretrained" else shutil.copy
            job[key] = str(copy(job[key], folder / f"{MARK}{Path(job[key]).name}"))
    elif task == "own":
        job = own_job(folder, on("torch"))
    else:
        customers.write(folder / f"{MARK}.csv", marked(TABLES["bank"]), np.arange(100))
        job = on("torch") | {"model.family": "tabular", "data.train": str(folder / f"{MARK}.csv")}
        job |= {"data.eval_fraction": 0.2, "train.batch_size": 16}
        more = {task: {"data.labels": f"default {MARK}", "data.id": f"customer {MARK}"}}
    if "model.pretrained" in job:
        models = {"model.pretrained": str(shutil.copytree(job["model.pretrained"], tmp_path / "listed"))}
        settings = json.loads((path := tmp_path / "listed" / "config.json").read_text())
        path.write_text(json.dumps(settings).replace(json.dumps(MARK)[1:-1], "theirs"))
    job |= {"train.steps": 1}
    own = job | more.get(task, {}) | private_settings(folder)
    sites = Sites({"owner": own, "provider": without_data(job) | models}, tmp_path / "sites")
    assert not sites.errors
    assert found_in(on_disk(tmp_path / "sites" / "owner"), [MARK]) == [MARK]
    assert found_in(sites.known_at("provider"), [MARK]) == []


def marked(table):
    """In the name of each column, and in each cell that is text, but for the ids."""
    return {
        f"{name} {MARK}": np.char.add(cells, MARK) if number and cells.dtype.kind == "U" else cells
        for number, (name, cells) in enumerate(table.items())
    }


@pytest.mark.parametrize("fails", [False, True])
def test_owners_of_columns_learn_nothing_planted_at_the_others(tmp_path, fails):
    common = by_columns(tmp_path, list(TABLES)) | {"train.steps": 2}
    common = {key: value for key, value in common.items() if not key.startswith("owners.")}
    common |= {"owners": list(TABLES), "owners.bank.labels": "unknown"}
    own = {}
    for owner, table in TABLES.items():
        (folder := tmp_path / f"{MARK}{owner}").mkdir()
        columns = {f"{name}{owner}": cells for name, cells in marked(table).items()}
        customers.write(folder / "rows.csv", columns, known_to(owner))
        id_, *others = columns
        keys = {"train": str(folder / "rows.csv"), "id": id_, "types": {others[0]: "category"}}
        keys |= {"labels": f"default {MARK}bank"} if owner == "bank" else {"features": others}
        keys |= {"id": f"absent {MARK}shop"} if fails and owner == "shop" else {}
        own[owner] = common | {f"owners.{owner}.{key}": value for key, value in keys.items()}
        own[owner] |= {"data.cache_dir": str(folder), "mirror": f"file://{folder}/mirror"}
    sites = Sites(own, tmp_path / "sites")
    assert len(sites.errors) == 3 * fails
    for owner in ("bank", "insurer") if fails else TABLES:
        planted = [MARK + one for one in TABLES]
        assert set(found_in(sites.known_at(owner), planted)) <= {MARK + owner}
    assert found_in(sites.errors["shop"].encode() if fails else sites.known_at("shop"), [MARK + "shop"])


def test_owners_of_rows_tell_nothing_planted_to_each_other_the_coordinator_or_the_provider(tmp_path):
    common = only(federation(tmp_path)) | {"train.steps": 2, "owners": list(OWNERS)}
    own = {"coordinator": common, "provider": common}
    for owner in OWNERS:
        (folder := tmp_path / f"{MARK}{owner}").mkdir()
        files = {key: value for key, value in federation(folder).items() if key.startswith(f"owners.{owner}.")}
        own[owner] = common | files | {"data.cache_dir": str(folder), "data.labels": f"{MARK}{owner}"}
    sites = Sites(own, tmp_path / "sites")
    assert not sites.errors
    for site in own:
        assert found_in(sites.known_at(site), [MARK + one for one in OWNERS]) == [MARK + site] * (site in OWNERS)


@pytest.mark.slow
def test_owners_with_other_classes_get_no_hash_to_try_guesses_against(tmp_path, monkeypatch):
    job, gathered, gather = tasks.make_job(tmp_path, "text-classification"), [], SecureGroup.all_gather
    monkeypatch.setattr(SecureGroup, "all_gather", lambda *both: gathered.extend(notes := gather(*both)) or notes)
    common = without_data(job) | {"owners": ["a", "b"]}
    classes = {"a": ["good", "bad", "other"], "b": ["good", "bad", MARK]}
    own = {one: common | {f"owners.{one}.train": job["data.train"], "model.classes": classes[one]} for one in classes}
    sites = Sites({"coordinator": common, "provider": common} | own, tmp_path / "sites")
    assert "differ on their classes" in sites.errors["a"] and gathered
    assert found_in(b"".join(gathered) + sites.known_at("a"), [MARK, repr(classes["b"])]) == []


@pytest.mark.slow
def test_a_site_that_waits_in_vain_does_not_tell_its_peers_its_certificates_files(job):
    tap = Tap()

    @contextmanager
    def network(name, topology):
        with tap(name, topology) as endpoint:
            endpoint.trouble["backbone"] = Trouble(f"it did not accept /{MARK}/cert.pem", False)
            yield endpoint

    def wait(mailbox, _):
        mailbox.await_links()

    config = build(job, {"timeouts.wait": 0.2})
    with pytest.raises(splitfl.RunError, match=MARK):
        Threads(config, Control(), network).run(dict.fromkeys(("scheduler", "head"), wait), None)
    aborts = [data for _, _, data in tap.traffic if pb.Frame.FromString(data).HasField("abort")]
    assert aborts and found_in(b"".join(aborts), [MARK]) == []


@pytest.mark.parametrize(
    ("models", "expected"), [(["org/gpt2@v1", "*"], "org/gpt2"), (["org/other"], "."), (["*"], ".")]
)
def test_a_submission_names_a_folder_only_as_the_provider_lists_it(tmp_path, ports, monkeypatch, models, expected):
    (folder := tmp_path / MARK / "gpt2").mkdir(parents=True)
    submitted = []

    def admit(submission, *_):
        submitted.append(submission)
        raise splitfl.InputError("no")

    monkeypatch.setattr("splitfl.provider.admission.admit", admit)
    config = build({"model.pretrained": str(folder), "model.revision": MARK, "data.labels": MARK})
    with Provider(tmp_path, ports, models=models).running() as provider, pytest.raises(splitfl.InputError):
        provider.client("acme", "one").submit(job_fingerprint(config), config, ["backbone"])
    assert submitted[0].model == expected and found_in(submitted[0].SerializeToString(), [MARK]) == []


def test_a_stored_job_keeps_the_folder_that_a_policy_of_every_model_let_it_name(tmp_path, ports, pretrained):
    config = build(pretrained("gpt2"))
    with Provider(tmp_path, ports, models=["*"]).running() as provider:
        client = provider.client("acme", "one")
        with pytest.raises(splitfl.InputError, match="does not list the model in your folder"):
            client.submit(job_fingerprint(config), config, ["backbone"])
        client._ask(
            "Submit",
            pb.Submission(job="one", fingerprint=job_fingerprint(config), model=config.model.pretrained),
            pb.Job,
        )
        client.submit(job_fingerprint(config), config, ["backbone"], run_id="ab")
    (job,) = jobs.kept_in(provider.out)
    assert pb.Submission.FromString(bytes.fromhex(job.submission)).model == config.model.pretrained


def test_a_tenant_is_not_told_the_folder_that_a_listed_name_stands_for(tmp_path, ports):
    (folder := tmp_path / MARK).mkdir()
    config = build({"model.pretrained": "org/broken"})
    with (
        Provider(tmp_path, ports, models={"org/broken": str(folder)}).running() as provider,
        pytest.raises(splitfl.InputError, match="cannot run this job with org/broken") as refusal,
    ):
        provider.client("acme", "one").submit(job_fingerprint(config), config, ["backbone"])
    assert found_in(str(refusal.value).encode(), [MARK]) == []


@contextmanager
def recording(target):
    """A port that passes connections on to `target`. Yields its address, and what each caller has sent."""
    streams = []

    def pump(source, sink, kept):
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                kept += data
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept():
        while True:
            try:
                caller, _ = server.accept()
            except OSError:
                return
            with suppress(OSError):
                callee = socket.create_connection(("127.0.0.1", int(target.rpartition(":")[2])))
                streams.append(bytearray())
                for ends in ((caller, callee, streams[-1]), (callee.dup(), caller.dup(), bytearray())):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{server.getsockname()[1]}", streams
        server.shutdown(socket.SHUT_RDWR)


@pytest.mark.slow
def test_the_services_socket_folder_and_output_hold_nothing_planted(tmp_path, ports, pretrained, caplog):
    (folder := tmp_path / MARK).mkdir()
    job = pretrained("gpt2") | on("torch") | {"train.steps": 1, "data.labels": MARK} | private_settings(folder)
    listed = job["model.pretrained"]
    job["model.pretrained"] = str(shutil.copytree(listed, folder / Path(listed).name))
    job["data.train"] = str(shutil.copy(job["data.train"], folder / f"{MARK}{Path(job['data.train']).name}"))
    with (
        caplog.at_level(logging.INFO, "splitfl.provider"),
        Provider(tmp_path, ports, [], models=[listed]).running() as provider,
        recording(provider.address) as (address, streams),
    ):
        ProviderClient(schema.Service(address=provider.address), patience=20).jobs()
        splitfl.train(job | {"provider.address": address}, out=folder / "zqplantedrun")
    told = "".join(one.getMessage() for one in caplog.records if one.name.startswith("splitfl.provider"))
    wire = b"".join(streams)
    assert b"optimizer.lr" in wire and "submitted" in told and [*provider.out.glob("jobs/*/*/backbone/step-*")]
    seen = wire + on_disk(provider.out) + told.encode()  # The folder holds the backbone's output.
    assert found_in(seen, [MARK, "zqplantedrun"]) == []
