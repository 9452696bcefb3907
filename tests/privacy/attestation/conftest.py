import functools

import pytest

from splitfl.job.attestation import Attestation
from splitfl.privacy.attestation import verification
from tests.support.confidential import Machine, Root

DATA = bytes(range(64))


def check(machine, evidence=None, now=None, **keys):
    """As an owner whose job lists the machine's measurement and root."""
    evidence = evidence or machine.from_platform(DATA)
    return verification.check(evidence.encode(), DATA, Attestation(**machine.settings() | keys), now)


@pytest.fixture(scope="package")
def roots(tmp_path_factory):
    return functools.cache(functools.partial(Root.create, tmp_path_factory.mktemp("roots")))


@pytest.fixture
def snp(roots):
    return Machine(roots("sev-snp", "Genoa"))


@pytest.fixture
def tdx(roots):
    return Machine(roots("tdx"))


@pytest.fixture(params=["snp", "tdx"])
def machine(request):
    return request.getfixturevalue(request.param)
