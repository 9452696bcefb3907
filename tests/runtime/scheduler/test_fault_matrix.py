"""Any process can die, or be cut off, in any phase, and the run ends as an undisturbed one does."""

import functools
import itertools
import os

import pytest

from splitfl.federation.vertical import intersection
from tests.support.columns import by_columns, scorecard
from tests.support.faults import Fault
from tests.support.hub import on
from tests.support.jobs import PARTIES, assert_same_run, train
from tests.support.owners import federation
from tests.support.processes import ROLES
from tests.support.stages import Probe

# The frame that is about to be sent: sender, receiver, body, step, and which such frame it is.
PHASES = {
    "join": ("head", "scheduler", "join", 0, 1),
    "first step": ("backbone", "head", "activations", 1, 1),
    "forward": ("backbone", "head", "activations", 5, 2),
    "backward": ("backbone", "embedding", "gradients", 5, 1),
    "vote": ("head", "scheduler", "vote", 5, 1),
    "decision sent to some": ("scheduler", "backbone", "decision", 5, 1),
    "evaluation": ("backbone", "head", "activations", 4, 4),
    "between checkpoint writes": ("scheduler", "backbone", "save", 6, 1),
    "before the manifest": ("scheduler", "disk", "manifest", 6, 1),
    "release": ("scheduler", "backbone", "release", 6, 1),
    "finish": ("scheduler", "embedding", "finish", 7, 1),
}
CHAIN = {"model.backbones": 3, "model.num_layers": 4, "parties.backbone-3.engine": "torch"}
NODES = ("scheduler", "embedding", "backbone-1", "backbone-2", "backbone-3", "head")
# In a chain, the phases of "the backbone" fall between the middle one and its neighbours.
IN_A_CHAIN = {
    ("backbone", "head"): ("backbone-2", "backbone-3"),
    ("backbone", "embedding"): ("backbone-2", "backbone-1"),
}
IN_A_CHAIN["scheduler", "backbone"] = "scheduler", "backbone-2"
OVERFLOWS = {4: ("backbone", "backward")}
CHAIN_OVERFLOWS = {4: ("backbone-2", "backward")}


def staggered(phases, victims, stride):
    """Each phase with every `stride`th victim, from another one each time. SPLITFL_ALL_FAULTS=1 gives every pair."""
    stride = 1 if os.environ.get("SPLITFL_ALL_FAULTS") else stride
    return [(phase, victim) for number, phase in enumerate(phases) for victim in victims[number % stride :: stride]]


def thinned(cases, stride=2):
    """CI runs every `stride`th, and `make test-extended` the others."""
    return [pytest.param(*case, marks=pytest.mark.extended if n % stride else ()) for n, case in enumerate(cases)]


@pytest.fixture(scope="module")
def settings(job):
    cells = {f"parties.{role}.loss_scale": {"initial": 1000, "factor": 3, "window": 2} for role in PARTIES}
    every = {"train.steps": 7, "train.eval_every": 4, "train.checkpoint_every": 3, "train.keep_checkpoints": 1}
    codecs = {"wire.activations": "q4", "wire.gradients": "q8"}
    return (
        job
        | cells
        | every
        | codecs
        | on("torch", ["head"])
        | {"model.dropout": 0.1, "train.micro_batches": 2, "timeouts.wait": 4}
    )


@pytest.fixture(scope="module")
def undisturbed(settings, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        Probe(monkeypatch, OVERFLOWS)
        run = train(settings, tmp_path_factory.mktemp("undisturbed"))
    assert sum(run.column("skipped")) == 1
    return run


@pytest.mark.parametrize(
    ("phase", "victim"),
    [
        pytest.param(*pair, marks=() if pair in staggered(PHASES, ROLES, 4) else pytest.mark.extended)
        for pair in itertools.product(PHASES, ROLES)
    ],
)
def test_a_killed_process_leaves_no_trace(settings, undisturbed, tmp_path, monkeypatch, victim, phase):
    def ready():
        return phase != "between checkpoint writes" or (tmp_path / "embedding" / "step-00000006").exists()

    Probe(monkeypatch, OVERFLOWS)
    fault = Fault(monkeypatch, victim, PHASES[phase], ready)
    run = fault.train(settings, tmp_path)
    assert fault.fired and fault.starts == {role: 2 if role == victim else 1 for role in ROLES}
    assert_same_run(run, undisturbed)


@pytest.fixture(scope="module", params=["bf16", "fp16", "int8", "nf4"])
def in_a_precision(request, settings, tmp_path_factory):
    """The settings, and their undisturbed run."""
    keys = (
        {"precision": "fp16"} if request.param == "fp16" else {"precision": "bf16", "frozen_precision": request.param}
    )
    own = settings | on("torch") | {"lora.rank": 2}
    own |= {f"parties.{role}.{key}": value for role in PARTIES for key, value in keys.items()}
    with pytest.MonkeyPatch.context() as monkeypatch:
        Probe(monkeypatch, OVERFLOWS)
        run = train(own, tmp_path_factory.mktemp(request.param))
    assert run.column("skipped")[3]
    return own, run


@pytest.mark.slow
@pytest.mark.parametrize(("phase", "victim"), thinned(staggered(PHASES, ROLES, 4), 3))
def test_every_precision_survives_the_same(in_a_precision, tmp_path, monkeypatch, victim, phase):
    Probe(monkeypatch, OVERFLOWS)
    fault, (settings, undisturbed) = Fault(monkeypatch, victim, PHASES[phase]), in_a_precision
    assert_same_run(fault.train(settings, tmp_path), undisturbed)
    assert fault.fired


@pytest.fixture(scope="module")
def undisturbed_chain(settings, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        Probe(monkeypatch, CHAIN_OVERFLOWS)
        run = train(settings | CHAIN, tmp_path_factory.mktemp("chain"))
    assert run.column("overflow")[3] == ["backbone-2"]
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("phase", "victim", "cut"),
    thinned([*((*pair, False) for pair in staggered(PHASES, NODES, 6)), *(("backward", one, True) for one in NODES)]),
)
def test_a_chain_survives_the_same(settings, undisturbed_chain, tmp_path, monkeypatch, victim, phase, cut):
    moment = PHASES[phase]
    Probe(monkeypatch, CHAIN_OVERFLOWS)
    fault = Fault(monkeypatch, victim, IN_A_CHAIN.get(moment[:2], moment[:2]) + moment[2:], cut=cut)
    run = fault.train(settings | CHAIN, tmp_path)
    assert fault.fired and fault.starts == {name: 1 + (name == victim and not cut) for name in NODES}
    assert_same_run(run, undisturbed_chain)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "phase"), thinned(itertools.product(ROLES, ["backward", "decision sent to some", "before the manifest"]))
)
def test_links_that_break_and_heal_leave_no_trace(settings, undisturbed, tmp_path, monkeypatch, caplog, victim, phase):
    Probe(monkeypatch, OVERFLOWS)
    fault = Fault(monkeypatch, victim, PHASES[phase], cut=True)
    run = fault.train(settings, tmp_path)
    assert fault.fired and "Interrupted" in caplog.text and set(fault.starts.values()) == {1}
    assert_same_run(run, undisturbed)


# With three owners, a phase is that of the middle one. Secure aggregation adds its own, whose frames have no step.
AMONG_OWNERS = {
    phase: (*(f"north-{name}" if name in ("embedding", "head") else name for name in moment[:2]), *moment[2:])
    for phase, moment in PHASES.items()
} | {
    "key exchange": ("north-head", "scheduler", "share", 0, 3),
    "share sent by some": ("north-head", "scheduler", "share", 0, 16),
    "sum sent to some": ("scheduler", "north-embedding", "share", 0, 16),
}
VICTIMS = ("scheduler", "backbone", "north-embedding", "north-head", "south-head")


@pytest.fixture(scope="module")
def owners(settings, tmp_path_factory):
    """From the kind of ends, to the job and its undisturbed run."""

    @functools.cache
    def calm(ends, backbones=1):
        folder = tmp_path_factory.mktemp(ends)
        job = federation(folder) | {
            key: value for key, value in settings.items() if not key.startswith(("data.", "train.batch"))
        }
        job |= {"federation.ends": ends, "federation.average_every": 1, "train.micro_batches": 2}
        job["model.backbones"] = backbones
        with pytest.MonkeyPatch.context() as monkeypatch:
            Probe(monkeypatch, OVERFLOWS if backbones else OWN_OVERFLOWS)
            return job, train(job, folder / "run")

    return calm


def cases_among_owners():
    kinds = ("shared", AMONG_OWNERS, 5), ("averaged", AMONG_OWNERS, 10), ("private", PHASES, 10)
    return [(ends, *pair) for ends, phases, stride in kinds for pair in staggered(phases, VICTIMS, stride)]


@pytest.mark.slow
@pytest.mark.parametrize(("ends", "phase", "victim"), thinned(cases_among_owners()))
def test_three_owners_survive_the_same(owners, tmp_path, monkeypatch, ends, phase, victim):
    job, undisturbed = owners(ends)
    Probe(monkeypatch, OVERFLOWS)
    fault = Fault(monkeypatch, victim, AMONG_OWNERS[phase])
    run = fault.train(job, tmp_path)
    assert fault.fired and [name for name, count in fault.starts.items() if count > 1] == [victim]
    assert_same_run(run, undisturbed)


# Without a provider, what the backbone would be sent or send passes between an owner's two ends.
WITHOUT_A_PROVIDER = AMONG_OWNERS | {
    "first step": ("north-embedding", "north-head", "activations", 1, 1),
    "forward": ("north-embedding", "north-head", "activations", 5, 2),
    "backward": ("north-head", "north-embedding", "gradients", 5, 1),
    "decision sent to some": ("scheduler", "north-head", "decision", 5, 1),
    "evaluation": ("north-embedding", "north-head", "activations", 4, 2),
    "between checkpoint writes": ("scheduler", "north-head", "save", 6, 1),
    "release": ("scheduler", "north-head", "release", 6, 1),
}
OWN_VICTIMS = tuple(name for name in VICTIMS if name != "backbone")
OWN_OVERFLOWS = {4: ("south-head", "backward")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ends", "phase", "victim"),
    thinned(
        (ends, *pair)
        for ends, stride in (("shared", 4), ("averaged", 8))
        for pair in staggered(WITHOUT_A_PROVIDER, OWN_VICTIMS, stride)
    ),
)
def test_three_owners_without_a_provider_survive_the_same(owners, tmp_path, monkeypatch, ends, phase, victim):
    job, undisturbed = owners(ends, backbones=0)
    assert sum(undisturbed.column("skipped")) == 1
    Probe(monkeypatch, OWN_OVERFLOWS)
    fault = Fault(monkeypatch, victim, WITHOUT_A_PROVIDER[phase])
    run = fault.train(job, tmp_path)
    assert fault.fired and [name for name, count in fault.starts.items() if count > 1] == [victim]
    assert_same_run(run, undisturbed)


# By columns, "the embedding" is the partner's. The intersection adds its own phases, whose frames have no step.
BY_COLUMNS = {
    phase: (
        *({"embedding": "insurer-embedding", "head": "bank-head"}.get(name, name) for name in moment[:2]),
        *moment[2:],
    )
    for phase, moment in PHASES.items()
} | {
    "evaluation": ("backbone", "bank-head", "activations", 4, 4),
    "intersection": ("insurer-embedding", "scheduler", "relayed_chunk", 0, 4),
    "result sent to some": ("scheduler", "shop-embedding", "relayed_chunk", 0, 6),
    "comparison": ("bank-head", "scheduler", "comparison", 7, 1),
}
COLUMN_VICTIMS = ("scheduler", "backbone", "insurer-embedding", "bank-embedding", "bank-head")


@pytest.fixture(scope="module")
def three_tables(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("columns")
    job = by_columns(folder, ("bank", "insurer", "shop"))
    job |= {
        key: value for key, value in settings.items() if key.startswith(("train.", "wire.", "parties.", "timeouts."))
    }
    job |= {"train.batch_size": 64, "privacy.labels": False}
    with pytest.MonkeyPatch.context() as monkeypatch:
        Probe(monkeypatch, OVERFLOWS)
        return job, train(job, folder / "run")


@pytest.mark.slow
@pytest.mark.parametrize(("phase", "victim"), thinned(staggered(BY_COLUMNS, COLUMN_VICTIMS, 5)))
def test_owners_of_columns_survive_the_same(three_tables, tmp_path, monkeypatch, phase, victim):
    job, undisturbed = three_tables
    monkeypatch.setattr(intersection, "IDS_A_ROUND", 100)
    Probe(monkeypatch, OVERFLOWS)
    fault = Fault(monkeypatch, victim, BY_COLUMNS[phase])
    run = fault.train(job, tmp_path)
    assert fault.fired and [name for name, count in fault.starts.items() if count > 1] == [victim]
    assert_same_run(run, undisturbed)
    assert (run.path / "comparison.json").read_text() == (undisturbed.path / "comparison.json").read_text()


# A round's messages between the backbone and a partner are numbered within their step.
OF_A_SCORECARD = {
    "keys": ("backbone", "shop-embedding", "scorecard", 0, 1),
    "first round": ("insurer-embedding", "backbone", "scorecard", 1, 1),
    "numbers": ("insurer-embedding", "backbone", "scorecard", 2, 2),
    "amounts sent to some": ("backbone", "shop-embedding", "scorecard", 2, 3),
    "vote": ("bank-head", "scheduler", "vote", 2, 1),
    "between checkpoint writes": ("scheduler", "backbone", "save", 2, 1),
    "before the manifest": ("scheduler", "disk", "manifest", 2, 1),
    "evaluation": ("backbone", "bank-head", "activations", 3, 1),
    "comparison": ("bank-head", "scheduler", "comparison", 3, 1),
    "finish": ("scheduler", "insurer-embedding", "finish", 3, 1),
}


@pytest.fixture(scope="module")
def three_owners_scorecard(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scorecard")
    job = scorecard(folder, ("bank", "insurer", "shop")) | {"timeouts.wait": 10}
    return job, train(job, folder / "run")


@pytest.mark.slow
@pytest.mark.parametrize(("phase", "victim"), thinned(staggered(OF_A_SCORECARD, COLUMN_VICTIMS, 5)))
def test_a_scorecard_survives_the_same(three_owners_scorecard, tmp_path, monkeypatch, phase, victim):
    job, undisturbed = three_owners_scorecard
    fault = Fault(monkeypatch, victim, OF_A_SCORECARD[phase])
    run = fault.train(job, tmp_path)
    assert fault.fired and [name for name, count in fault.starts.items() if count > 1] == [victim]
    assert_same_run(run, undisturbed)
    assert (run.path / "comparison.json").read_text() == (undisturbed.path / "comparison.json").read_text()
