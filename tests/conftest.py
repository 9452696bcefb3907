import functools
import os

import pytest
from hypothesis import settings

# Tests run side by side, and on tiny models more threads only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

pytest.register_assert_rewrite("tests.support")

# Ahead of the parties' threads: CPython 3.11.7 can fail when two parse source at once, as pytest's importer does.
import transformers.modeling_utils  # noqa: E402, F401

from splitfl.core.imports import import_bitsandbytes  # noqa: E402
from tests.support.hub import job_for, make_model, on  # noqa: E402
from tests.support.jobs import tiny_job  # noqa: E402
from tests.support.peers import Peers  # noqa: E402
from tests.support.processes import Ports, Shell  # noqa: E402
from tests.support.s3 import serving_s3  # noqa: E402

# Ahead of peft, under which it would ask the hub for a kernel.
import_bitsandbytes("the tests")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    return tiny_job(tmp_path_factory.mktemp("data"))


@pytest.fixture(params=["mindspore", "torch"])
def engine(request):
    """The settings that put all three parties on one engine."""
    return on(request.param)


@pytest.fixture(scope="session")
def pretrained(job, tmp_path_factory):
    """From a family, to a job that starts from a tiny model of it."""
    return functools.cache(lambda family: job_for(job, make_model(tmp_path_factory.mktemp(family), family)))


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    shell.close()


@pytest.fixture
def ports():
    with Ports() as ports:
        yield ports


@pytest.fixture
def peers(ports):
    with Peers(ports.addresses()) as peers:
        yield peers


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """An S3 server, which the environment points to."""
    with serving_s3(tmp_path_factory.mktemp("aws")) as server:
        yield server


@pytest.fixture
def bucket(server):
    """A client of that server, and a new bucket's URL."""
    return server.new_bucket()
