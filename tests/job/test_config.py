import math

import pytest

from splitfl.core.errors import InputError
from splitfl.job.fingerprint import job_fingerprint
from splitfl.job.keys import KEYS
from splitfl.job.load import build, load
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.models import built_in, partition
from splitfl.models.resolve import with_sizes
from tests.support.jobs import ROOT


def parameters_of(config):
    model, parties = built_in.describe(config), topology_of(config).parties.values()
    return [one for party in parties for one in partition.parameters(model, party, config).values()]


def loaded(tmp_path, data, *pairs):
    path = tmp_path / "job.yaml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return load([path], pairs)


def test_the_later_layer_wins_key_by_key(tmp_path):
    (tmp_path / "a.yaml").write_text("train: {steps: 5, batch_size: 2}\nseed: 1")
    (tmp_path / "b.yaml").write_text("train: {steps: 6}\nseed: 2")
    config = load([tmp_path / "a.yaml", tmp_path / "b.yaml"], ["seed=3", "seed=4"])
    assert (config.train.steps, config.train.batch_size, config.seed) == (6, 2, 4)


def test_epochs_in_a_later_layer_replace_steps(tmp_path):
    train = loaded(tmp_path, "train: {steps: 5}", "train.epochs=2").train
    assert (train.steps, train.epochs) == (None, 2)


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbfoptimizer:\n  lr: 0.0001\n  schedule: constant\n",
        b"\r\noptimizer:\r\n\r\n  lr: 1e-4\r\n  schedule: constant\r\n\r\n",
        b"Optimizer:\n  LR: 1E-4\n  Schedule: CONSTANT\nmodel:\n",
        b"optimizer.lr: '1e-4'\noptimizer.schedule: constant",
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, data):
    assert loaded(tmp_path, data) == build({"optimizer.lr": 1e-4, "optimizer.schedule": "constant"})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("train: {step: 5}", r"unknown key train.step in .*job.yaml; did you mean train.steps\?"),
        ("lr: 1", r"did you mean optimizer.lr\?"),
        ("train: {steps: many}", "train.steps is 'many'"),
        ("train: {steps: yes}", "train.steps is True"),
        ("train: {batch_size: 2, micro_batches: 3}", "cannot exceed train.batch_size"),
        ("optimizer: {lr: .nan}", "optimizer.lr"),
        ("parties: {backbone: {address: nowhere}}", "HOST:PORT"),
        ("seed: 1\nseed: 2", "line 2: the key seed is given twice"),
        ("train:\n\tsteps: 1", "line 2 is not valid YAML"),
        ("- 1", "should hold keys and values"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("seed: 1".encode("utf-16"), "not UTF-8"),
        pytest.param("seed: " + "[" * 5000, "nested deeper", id="nesting"),
        pytest.param("#" * 300_000, "longer than the limit", id="size"),
        pytest.param(
            "a0: &a0 [0]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)),
            "more than the limit",
            id="aliases",
        ),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, data)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.hidden_size": 30}, "must be a multiple of model.num_heads"),
        ({"model.head_blocks": 2}, "has 2 blocks, .* leave 0 for model.backbones"),
        ({"model.max_positions": 8}, "exceeds the model's 8 positions"),
    ],
)
def test_an_impossible_shape_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        parameters_of(with_sizes(build(settings), None, 256))


def test_the_demo_file_is_the_job_that_runs_without_a_file():
    resolved = [
        job_fingerprint(with_sizes(config, None, 256)) for config in (load([ROOT / "configs/demo.yaml"]), Config())
    ]
    assert resolved[0] == resolved[1]


@pytest.mark.parametrize(("name", "size"), [("pangu-350m", 0.369e9), ("pangu-2.6b", 2.626e9)])
def test_the_pangu_files_have_the_size_that_they_are_named_for(name, size):
    config = with_sizes(load([ROOT / f"configs/{name}.yaml"]), None, 256)
    assert sum(math.prod(one.shape) for one in parameters_of(config)) == pytest.approx(size, rel=0.002)


def test_site_files_change_nothing_that_parties_must_agree_on():
    sites = sorted((ROOT / "parties").glob("*.yaml"))
    assert len(sites) == 4
    assert job_fingerprint(load(sites)) == job_fingerprint(Config())


def test_the_docs_name_every_key():
    page = (ROOT / "docs" / "configuration.md").read_text()
    leaves = [key for key in KEYS if not any(other.startswith(key + ".") for other in KEYS)]
    names = {key.split(".", 2)[2] if key.startswith("parties.") else key for key in leaves}
    assert [name for name in names if f"`{name}`" not in page] == []
