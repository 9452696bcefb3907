import pytest

from splitfl.core.errors import InputError
from splitfl.job.load import build, load
from splitfl.job.topology import topology_of

CHAIN = {"model.backbones": 3}


def test_three_parties_keep_their_names_and_their_links():
    topology = topology_of(build())
    assert topology.nodes == ("backbone", "scheduler", "embedding", "head")
    assert [topology.dialled_by(name) for name in topology.nodes] == [topology.nodes[:n] for n in range(4)]


def test_a_chain_is_linked_along_its_edges_and_the_provider_dials_no_owner():
    topology = topology_of(build(CHAIN))
    assert topology.peers("backbone-2") == ("backbone-1", "backbone-3", "scheduler")
    assert topology.dialled_by("head") == ("backbone-3", "scheduler", "embedding")
    provider = topology.at_site("provider")
    assert provider == ("backbone-1", "backbone-2", "backbone-3")
    assert {peer for name in provider for peer in topology.dialled_by(name)} < set(provider)


def test_a_named_party_overrides_its_role_key_by_key():
    shared = {"parties.backbone": {"engine": "torch", "threads": 2, "loss_scale": {"initial": 8, "window": 5}}}
    config = load(
        pairs=["parties.Backbone-2.threads=4", "parties.backbone-2.loss_scale.initial=2"], base=[CHAIN, shared]
    )
    first, second = config.party("backbone-1"), config.party("backbone-2")
    assert (first.engine, first.threads, first.loss_scale.initial) == ("torch", 2, 8)
    assert (second.engine, second.threads, second.loss_scale.initial, second.loss_scale.window) == ("torch", 4, 2, 5)


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (
            "parties.backbone-4.engine=torch",
            "parties names backbone-4, but this job's parties are embedding, backbone-1",
        ),
        ("parties.backbone-2.engin=torch", r"did you mean parties.backbone-2.engine\?"),
        ("parties.backbone-2.engine=jax", "parties.backbone-2.engine is 'jax'"),
        ("parties.bakbone.engine=torch", r"did you mean parties.backbone.engine\?"),
        ("train.frozen=backbone-9", "train.frozen names backbone-9"),
        ("model.backbones=65", "model.backbones is 65"),
    ],
)
def test_a_wrong_name_is_refused(pair, message):
    with pytest.raises(InputError, match=message):
        topology_of(load(pairs=[pair], base=[CHAIN]))


def test_a_command_needs_a_name_only_where_a_role_has_several():
    topology = topology_of(build(CHAIN))
    assert (topology.find("head", None).name, topology.find("backbone", "Backbone-2").name) == ("head", "backbone-2")
    with pytest.raises(InputError, match="add --name backbone-1 or backbone-2 or backbone-3"):
        topology.find("backbone", None)
    with pytest.raises(InputError, match="no site cloud; its sites are owner, provider"):
        topology.at_site("cloud")
