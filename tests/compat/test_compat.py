import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest

from splitfl.core.imports import import_mindspore
from tests.support.jobs import ROOT

DATA = ROOT / "tests" / "fixtures" / "compat"
UPSTREAM_FILES = ROOT.parent / "shared" / "upstream-yaml"
QUIET = os.environ | {"GLOG_v": "4", "PYTHONPATH": str(ROOT)}
needs_upstream_files = pytest.mark.skipif(not UPSTREAM_FILES.exists(), reason="needs upstream's party files")


@pytest.fixture(scope="module")
def ms():
    return import_mindspore("these tests")


@pytest.fixture(scope="module")
def compat(ms):
    import splitfl.compat

    return splitfl.compat


@pytest.mark.slow
def test_two_parties_have_the_losses_that_they_have_on_the_real_package(ports, tmp_path):
    first, second = ports.take(), ports.take()
    program = [sys.executable, DATA / "two_parties.py", "splitfl.compat"]
    follower = subprocess.Popen([*program, "follower", first, second], env=QUIET, cwd=tmp_path)
    try:
        output = subprocess.check_output([*program, "leader", second, first], env=QUIET, cwd=tmp_path, timeout=120)
        assert follower.wait(60) == 0
    finally:
        follower.kill()
    assert json.loads(output) == pytest.approx(json.loads((DATA / "losses.json").read_text()), abs=1e-4)


@pytest.mark.slow
@pytest.mark.extended
def test_a_wide_and_deep_model_trains_on_joined_data(ports, tmp_path, shell):
    """The label follows from the follower's column, so it is learnt only if the rows match."""
    fields = np.random.default_rng(0).integers(0, 10, (2, 800))
    for role, known, own in (("leader", range(700), fields[0]), ("follower", range(799, 49, -1), fields[1])):
        (tmp_path / role).mkdir()
        lines = [f"id{row},{own[row]},{fields[1, row] % 2 if role == 'leader' else ''}\n" for row in known]
        (tmp_path / role / "part_0").write_text("oaid,field,label\n" + "".join(lines))
        schema = "oaid: {type: string}\nfield: {type: int32}\n" + "label: {type: float32}\n" * (role == "leader")
        (tmp_path / f"{role}.yaml").write_text(schema)
    (tmp_path / "join.yaml").write_text("bucket_num: 1\nshard_num: 2\nthread_num: 0\n")
    program, first, second = [sys.executable, DATA / "wide_and_deep.py"], ports.take(), ports.take()
    follower = shell.start("follower", first, second, command=program, cwd=tmp_path, env=QUIET)
    shell.run("leader", second, first, "--bucket_num", 3, command=program, cwd=tmp_path, env=QUIET)
    follower.wait()
    ours, theirs = (json.loads((tmp_path / f"{role}.json").read_text()) for role in ("leader", "follower"))
    assert ours["ids"] == theirs["ids"] and set(ours["ids"]) <= {f"id{row}" for row in range(50, 700)}
    assert len(ours["ids"]) == 3 * 640 and len(list(tmp_path.glob("joined-follower/*.db"))) == 6
    assert np.mean(ours["losses"][-10:]) < 0.3 < ours["losses"][0]


@pytest.mark.extended
def test_the_upstream_loop_trains_pangu(tmp_path):
    """With upstream's own party files where they are at hand, and otherwise with the example's."""
    options = ["--parties", UPSTREAM_FILES] if UPSTREAM_FILES.exists() else []
    command = [sys.executable, "-m", "examples.upstream_loop", "--steps", "12", *options]
    lines = subprocess.check_output(command, env=QUIET, cwd=tmp_path, text=True).splitlines()
    before, after = (float(line.split()[1]) for line in lines if line.startswith("perplexity"))
    assert after < before / 4
    assert len(list(tmp_path.glob("runs/upstream-loop/*_step_12.ckpt"))) == 3


@needs_upstream_files
def test_upstreams_party_files_are_read(compat):
    files = {path.stem: compat.FLYamlData(path) for path in UPSTREAM_FILES.glob("*.yaml")}
    assert (files["embedding"].embedding_dp_eps, files["head"].role, files["head"].batch_size) == (5.0, "leader", 2)
    assert not hasattr(files["head"], "embedding_dp_eps")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("role: follower", "", "role is missing"),
        ("output: {name: side}", "output: {name: top}", "a gradient names top"),
    ],
)
def test_a_wrong_party_file_is_refused(compat, tmp_path, old, new, message):
    (tmp_path / "a.yaml").write_text((DATA / "follower.yaml").read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        compat.FLYamlData(tmp_path / "a.yaml")


def test_a_scripts_own_optimizer_is_called_and_a_checkpoint_comes_back(compat, ms, tmp_path):
    class Net(ms.nn.Dense):
        def construct(self, x):
            return super().construct(x), x

    calls, first, second = [], Net(2, 2), Net(2, 2)
    party, batch = compat.FLYamlData(DATA / "follower.yaml"), {"x": ms.ops.ones((1, 2))}
    model = compat.FLModel(party, first, optimizers=lambda x, sens: calls.append((x.shape, sens)))
    model.backward_one_step(batch, sens={"loss": 1})
    model.save_ckpt(str(tmp_path))
    restored = compat.FLModel(party, second, eval_network=second)
    restored.load_ckpt("train", str(tmp_path))
    assert calls == [((1, 2), {"loss": 1})] and restored.global_step == 1
    assert np.array_equal(restored.eval_one_step(batch)["features"].asnumpy(), first(batch["x"])[0].asnumpy())


def test_nested_tensors_arrive_and_bit_pack_loses_nothing(compat, ms, ports):
    from splitfl.compat.startup.vertical_federated_local import ServerConfig, VerticalFederatedCommunicator

    ends = [ServerConfig(name, ports.take()) for name in ("a", "b")]
    packing = dict.fromkeys(("whole", "real"), compat.CompressConfig("bit_pack", 3))
    a, b = (VerticalFederatedCommunicator(*pair, compress_configs=packing) for pair in (ends, ends[::-1]))
    arrays = {"whole": np.float16([[-3, 0, 2]]), "real": np.float32([0.3, 7]), "ids": np.int64(5)}
    a.launch(), b.launch()
    with a._stack, b._stack:
        b.send_tensors("a", {"inner": {name: ms.Tensor(np.asarray(array)) for name, array in arrays.items()}})
        arrived = {name: tensor.asnumpy() for name, tensor in a.receive("b")["inner"].items()}
    assert [(x.dtype, x.tolist()) for x in arrived.values()] == [(x.dtype, x.tolist()) for x in arrays.values()]
    with pytest.raises(ConnectionError, match="the link to b has ended"):
        a.receive("b")


def test_the_privacy_mechanisms_flip_at_their_rates(compat, ms):
    ones, one_hot = ms.ops.ones(200_000), ms.Tensor(np.eye(4, dtype=np.float32)[np.zeros(200_000, int)])
    assert compat.privacy.EmbeddingDP()(ms.Tensor([-2.0, 0, 3])).tolist() == [0, 0, 1]
    # The noise has no seed. These bounds are nine deviations wide.
    assert compat.privacy.EmbeddingDP(2)(-ones).asnumpy().mean() == pytest.approx(1 / (math.e + 1), abs=0.01)
    assert compat.privacy.LabelDP(1)(ones).asnumpy().mean() == pytest.approx(math.e / (math.e + 1), abs=0.01)
    expected = np.array([math.e, 1, 1, 1]) / (math.e + 3)
    assert compat.privacy.LabelDP(1)(one_hot).asnumpy().mean(0) == pytest.approx(expected, abs=0.01)


def test_what_is_not_offered_says_so(compat):
    with pytest.raises(NotImplementedError, match="horizontal training"):
        from splitfl.compat import FLServerJob  # noqa: F401
    with pytest.raises(NotImplementedError, match="HTTPS is not offered"):
        compat.VerticalFederatedCommunicator(*[compat.ServerConfig("a", "127.0.0.1:1")] * 2, enable_ssl=True)
