import functools

import pytest

from tests.support import objectives


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """From a family, to the settings that start from a tiny chat model of it."""
    return functools.cache(lambda family: objectives.base(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def calls():
    objectives.CALLS.clear()
    return objectives.CALLS
