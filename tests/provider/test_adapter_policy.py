"""The base that an adapter names is subject to the policy, as the adapter is."""

import pytest

from splitfl.core.errors import InputError
from splitfl.job.fingerprint import job_fingerprint
from splitfl.job.load import build
from splitfl.provider.admission import admit
from splitfl.provider.policy import LOCAL_TENANT, Policy
from splitfl.transport.wire import splitfl_pb2 as pb
from tests.support.adapters import make_adapter
from tests.support.hub import load_model


@pytest.fixture(scope="module")
def admitted(pretrained, tmp_path_factory):
    """From the policy's other models, to the job that it admits for the adapter."""
    settings, folder = pretrained("llama"), tmp_path_factory.mktemp("adapter")
    make_adapter(folder, load_model(settings["model.pretrained"]))

    def under(others):
        policy = Policy.model_validate({"models": {"tuned": str(folder)} | others})
        submission = pb.Submission(job="a", fingerprint=job_fingerprint(build(settings)), model="tuned")
        return admit(submission, policy, policy.tenant(LOCAL_TENANT))[0]

    return under


def test_an_adapter_is_admitted_with_its_base(admitted, pretrained):
    assert admitted({"base": pretrained("llama")["model.pretrained"]}).model.pretrained


@pytest.mark.parametrize("entry", [{}, {"BASE": "/another/folder"}, {"BASE@v1": None}])
def test_an_adapter_is_refused_unless_that_very_base_is_listed(admitted, pretrained, entry):
    base = pretrained("llama")["model.pretrained"]
    with pytest.raises(InputError, match="does not list the base of the adapter tuned") as refusal:
        admitted({name.replace("BASE", base): place for name, place in entry.items()})
    assert base not in str(refusal.value)
