import hashlib
import logging
import queue
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import splitfl
from examples import customers
from splitfl.core.errors import ProtocolError
from splitfl.federation.vertical import intersection
from splitfl.federation.vertical.blinding import Blinder
from splitfl.federation.vertical.overlap import form_of
from tests.support.columns import IDS, INSURER, by_columns, known_to, shared_rows
from tests.support.jobs import assert_same_run, train
from tests.support.taps import Tap


class End:
    def __init__(self, name, queues):
        self.name, self.queues = name, queues

    def send(self, peer, data):
        self.queues[self.name, peer].put(data)

    def receive(self, peer):
        return self.queues[peer, self.name].get(timeout=20)


@settings(max_examples=30)
@given(st.lists(st.sets(st.sampled_from("abcdefghijklé人")), min_size=2, max_size=4))
def test_every_owner_finds_the_ids_that_all_have(sets):
    lists = list(map(sorted, sets))
    queues = {pair: queue.Queue() for peer in range(len(lists)) for pair in ((0, peer), (peer, 0))}
    counts = {peer: len(ids) for peer, ids in enumerate(lists) if peer}
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setattr(intersection, "IDS_A_ROUND", 3)
        patch.setattr(intersection, "_FLAGS_A_MESSAGE", 8)
        results = [pool.submit(intersection.lead, End(0, queues), lists[0], counts)]
        results += [
            pool.submit(intersection.follow, End(peer, queues), lists[peer], 0, len(lists[0])) for peer in counts
        ]
        for ids, result in zip(lists, results, strict=True):
            assert list(result.result()) == [id_ in set.intersection(*sets) for id_ in ids]


def test_an_id_looks_different_in_each_intersection():
    assert Blinder().blind(["00123"]) != Blinder().blind(["00123"])


@pytest.mark.parametrize(("data", "problem"), [(b"\xff" * 32, "no point of the group"), (b"\0" * 31, "31 bytes")])
def test_what_is_no_blinded_id_is_refused(data, problem):
    queues = defaultdict(queue.Queue)
    queues[1, 0].put(data)
    with pytest.raises(ProtocolError, match=problem):
        intersection.lead(End(0, queues), ["a"], {1: 1})


def relayed_bytes(tap):
    return sum(len(frame.relayed_chunk.data) for frame in tap.frames("insurer-embedding"))


def test_no_id_and_no_plain_hash_of_one_crosses_any_link(tmp_path):
    train(by_columns(tmp_path, ("bank", "insurer", "shop")), tmp_path / "run", network=(tap := Tap()))
    traffic = b"".join(data for _, _, data in tap.traffic if len(data) < 20_000)
    assert (
        relayed_bytes(tap) > 32 * len(known_to("bank"))
        and max(len(f.relayed_chunk.data) for f in tap.frames("scheduler")) < 19_000
    )
    for id_ in map(str.encode, IDS):
        digests = [hashlib.new(name, id_).digest()[:8] for name in ("md5", "sha1", "sha256", "sha512", "blake2b")]
        assert not any(part in traffic for part in (id_, *digests, *(one.hex().encode() for one in digests)))
    kinds = {frame.WhichOneof("body") for frame in tap.frames("insurer-embedding")}
    assert kinds.isdisjoint({"data_state", "owner_update", "score", "comparison"})


def test_the_alignment_is_kept_until_the_ids_change(tmp_path):
    job, run = by_columns(tmp_path), tmp_path / "run"
    train(job | {"train.steps": 3}, run)
    customers.write(tmp_path / "insurer.csv", INSURER, known_to("insurer")[::-1])
    train(job | {"train.steps": 5}, run, network=(kept := Tap()))
    customers.write(tmp_path / "insurer.csv", INSURER, shared_rows(["bank", "insurer"]))
    continued = train(job, run, network=(again := Tap()))
    assert relayed_bytes(kept) < 200 < 32 * len(known_to("bank")) < relayed_bytes(again)
    assert continued.losses == train(job, tmp_path / "at once").losses
    customers.write(tmp_path / "insurer.csv", INSURER, known_to("insurer")[:200])
    with pytest.raises(splitfl.InputError, match=r"started with another data\.(train|eval) \(row ids\)"):
        train(job, run)


def test_a_damaged_alignment_is_made_again(tmp_path):
    job = by_columns(tmp_path) | {"train.checkpoint_every": 3, "train.eval_every": 3}
    train(job | {"train.steps": 3}, tmp_path / "run")
    (path,) = tmp_path.glob("run/cache/alignment/insurer-*")
    path.write_text(path.read_text().replace("/", "A"))
    assert_same_run(train(job, tmp_path / "run"), train(job, tmp_path / "at once"))


def with_ids(folder, bank, insurer):
    job = by_columns(folder) | {"train.steps": 1, "data.eval_fraction": None}
    (folder / "bank.csv").write_text("customer,default\n" + "".join(f"{id_},{n % 2}\n" for n, id_ in enumerate(bank)))
    (folder / "insurer.csv").write_text("ID,x\n" + "".join(f"{id_},{n}\n" for n, id_ in enumerate(insurer)))
    return job


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("{}", "some of bank's ids have leading zeros, and none of insurer's"),
        ("C-{:05}", "bank's ids look like #####, and insurer's like x-#####"),
        ("001{:02}", "the ids look alike"),
    ],
)
def test_an_empty_overlap_gets_its_likely_cause(tmp_path, form, cause):
    job = with_ids(tmp_path, (f"{n:05}" for n in range(1, 50)), map(form.format, range(1, 50)))
    with pytest.raises(splitfl.InputError, match=f"share 0 ids in train .*({cause})"):
        train(job, tmp_path / "run")


@pytest.mark.parametrize(
    ("ids", "shape"),
    [
        ([f"\u0930\u093e\u092e\u0301-{n:02}" for n in range(20)], "xx-##"),
        ([f"\u2665\u200d'{n:02}" for n in range(20)], "xxx##"),
        (["o" * n + "@x.org" for n in range(1, 30)], ""),
        (["ann.lee@x.org"], ""),
        ([f"a-{n}" for n in range(10)] + ["b" * n for n in range(1, 12)], ""),
    ],
)
def test_the_usual_format_shows_no_mark_or_symbol_and_is_no_single_customers(ids, shape):
    assert form_of(ids).shape == shape


def test_zeros_that_a_spreadsheet_dropped_are_named_though_most_ids_match(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "splitfl"):
        train(with_ids(tmp_path, (f"{n:02}" for n in range(100)), range(100)), tmp_path / "run")
    assert "share 90 ids" in caplog.text and "may be too small: some of bank's ids have leading zeros" in caplog.text


def test_spaces_and_letter_case_do_not_count_and_an_id_may_span_columns(tmp_path, caplog):
    job = with_ids(tmp_path, [], []) | {"owners.bank.id": ["name", "born"], "owners.insurer.id": ["Who", "Year"]}
    (tmp_path / "bank.csv").write_text("name,born,default\nAnn Lee,1,a\nAnn Lee,2,b\nBo 1,,a\nÉva,3,a\n")
    (tmp_path / "insurer.csv").write_text("year,who,x\n1, ANN  lee ,1\n2,ann lee,2\n1,Bo,3\n3,E\u0301VA,4\n")
    with caplog.at_level(logging.INFO, "splitfl"):
        train(job, tmp_path / "run")
    assert "share 3 ids" in caplog.text


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["a", "b", "A "], r"owners\.insurer\.train: 1 rows have a duplicate id \('a' in .*line 2 and in .*line 4\)"),
        (["a", " ", "N/A"], r"the id is empty in 2 rows \(.*insurer\.csv, line 3; .*line 4\)"),
    ],
)
def test_duplicate_and_empty_ids_are_refused_with_their_lines(tmp_path, ids, message):
    with pytest.raises(splitfl.InputError, match=message):
        train(with_ids(tmp_path, "ab", ids), tmp_path / "run")


def test_held_out_files_at_one_owner_alone_are_refused(tmp_path):
    job = by_columns(tmp_path) | {"data.eval_fraction": None, "owners.bank.eval": str(tmp_path / "bank.csv")}
    with pytest.raises(splitfl.InputError, match=r"owners\.bank\.eval is set, but not owners\.insurer\.eval"):
        train(job, tmp_path / "run")
