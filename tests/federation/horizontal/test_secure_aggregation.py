"""What the relay and the provider get to see of the owners' shares: nothing."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from splitfl.core.errors import RunError
from splitfl.federation.horizontal import fixed_point, masks
from splitfl.federation.horizontal.relay import PIECE_WORDS
from splitfl.job.load import build, load
from splitfl.transport.provision import provision
from splitfl.transport.signatures import Signer
from tests.support.faults import Fault
from tests.support.owners import ENDS, OWNERS, federation, model_of
from tests.support.taps import Tap
from tests.support.unsplit import rows_of


@given(st.integers(1, 64), st.integers(-25, 30), st.integers(0, 99))
def test_a_sum_in_fixed_point_is_as_exact_as_one_in_fp32(count, exponent, seed):
    rng = np.random.default_rng(seed)
    sizes = 10.0 ** (exponent + rng.integers(-3, 4, (count, 3, 1)))
    shares = (rng.standard_normal((count, 3, fixed_point.BLOCK)) * sizes).astype(np.float32)
    shares[:, 2] = np.abs(shares[:, 2]).max(1, keepdims=True)  # The largest sum that these magnitudes allow.
    unit = fixed_point.units(sum(fixed_point.magnitudes(share, 0.3) for share in shares))
    found = fixed_point.decode(sum(fixed_point.encode(share, 0.3, unit) for share in shares), unit)
    exact = 0.3 * shares.sum(0, dtype=np.float64)
    assert (
        np.abs(found - exact).max(1) <= 2.0**-22 * 0.3 * np.abs(shares).max(2).sum(0, dtype=np.float64) + 1e-33
    ).all()


@given(st.integers(1, 70))
def test_neighbours_are_mutual_and_few(count):
    ring = [masks.neighbours(index, count) for index in range(count)]
    assert all(index in ring[other] for index in range(count) for other in ring[index])
    assert set(map(len, ring)) == {min(count - 1, 8)}


@pytest.fixture(scope="module")
def tapped(tmp_path_factory):
    """A run in which a head dies, so that step 2 is taken twice. Also all that was masked, before and after."""
    folder, tap, hidden, revealed = tmp_path_factory.mktemp("tapped"), Tap(), [], []
    settings = federation(folder) | {"train.steps": 3, "model.family": "gpt2", "model.tie_embeddings": False}
    hide, reveal = masks.Masks.hide, masks.Masks.reveal
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            masks.Masks, "hide", lambda self, share: hidden.append((share, sent := hide(self, share))) or sent
        )
        patch.setattr(masks.Masks, "reveal", lambda self, total: revealed.append(plain := reveal(self, total)) or plain)
        fault = Fault(patch, "north-head", ("north-head", "scheduler", "vote", 2, 1), network=tap)
        run = fault.train(settings, folder / "run")
    assert fault.fired
    return settings, run, tap, hidden, revealed


@pytest.mark.parametrize("receiver", ["scheduler", "backbone"])
def test_no_share_sum_weight_or_token_is_in_any_byte_that_they_get(tapped, receiver):
    settings, run, tap, hidden, revealed = tapped
    plain = [words for words in [share for share, _ in hidden] + revealed if len(words) > 2000]
    needles = {
        words[start : start + 3].tobytes()
        for words in plain
        for start in np.flatnonzero(words[:-3] > 2**24)[::500]
        if words[start : start + 3].all()
    }
    needles |= {array.reshape(-1)[:4].tobytes() for array in run.weights(roles=ENDS).values() if array.ndim == 2}
    for owner in OWNERS:
        rows = rows_of(np.load(settings[f"owners.{owner}.train"]))
        needles |= {row[1:8].astype(kind).tobytes() for row in rows for kind in ("u1", "<i2", "<i4", "<i8", "<f4")}
    received = b"".join(tap.sent(receiver))
    assert len(needles) > 300 and not [needle for needle in needles if needle in received]
    unmasked = b"".join(share.tobytes() for share, _ in hidden)
    assert any(needle in unmasked for needle in needles), "the same search finds a share that is not masked"
    assert receiver == "scheduler" or not any(frame.HasField("share") for frame in tap.frames(receiver))


def test_what_the_relay_gets_and_adds_up_is_uniform_and_of_one_size_whichever_rows_were_touched(tapped):
    _, run, tap, hidden, _ = tapped
    assert any((share == 0).mean() > 0.2 for share, _ in hidden if len(share) > 2000), "an owner touches few rows"
    sizes = set()
    for owner in OWNERS:
        for receiver, sender in (("scheduler", f"{owner}-embedding"), (f"{owner}-embedding", "scheduler")):
            shares = [frame.share for frame in tap.frames(receiver, sender) if len(frame.share) > 8000]
            counts = np.bincount(np.frombuffer(b"".join(shares), np.uint8), minlength=256)
            assert stats.chisquare(counts).pvalue > 1e-9
            sizes |= set(map(len, shares))
    assert len(sizes) == 1 and 4 * model_of(run, "east")["transformer.wte.weight"].size <= sizes.pop() < 4 * PIECE_WORDS


def test_no_mask_is_used_twice_though_a_step_is_replayed(tapped):
    long = [(share, sent) for share, sent in tapped[3] if len(share) > 2000]
    assert len({share.tobytes() for share, _ in long}) < len(long), "the same share was sent again"
    words = np.concatenate([(sent - share).view(np.uint64) for share, sent in long])
    assert len(np.unique(words)) == len(words)


def test_a_key_counts_only_with_its_owners_certificate(tmp_path):
    job = {"owners": list(OWNERS)}
    for folder in ("kits", "foreign"):
        provision(tmp_path / folder, build(job), days=1)

    def signer(name, folder="kits"):
        return Signer(load([tmp_path / folder / name / "site.yaml"], base=[job]), name)

    east, signed = signer("east-head"), signer("north-head").sign(b"key")
    east.verify("north-head", b"key", signed)
    for data, signature in (
        (b"another key", signed),
        (b"key", signer("south-head").sign(b"key")),
        (b"key", signer("north-head", "foreign").sign(b"key")),
        (b"key", Signer(build(job), "north-head").sign(b"key")),
    ):
        with pytest.raises(RunError, match="north-head's key for secure aggregation is not signed"):
            east.verify("north-head", data, signature)
