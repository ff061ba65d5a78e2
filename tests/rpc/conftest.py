import gc

import pytest

from costep import rpc
from tests.rpc.workers import holds_nothing, job_around_this_process

collect_ignore_glob = [] if rpc.is_available() else ["*"]

SIZE = 4


@pytest.fixture(scope="module")
def _job():
    with job_around_this_process(SIZE):
        yield


@pytest.fixture
def job(_job):
    """This process is worker0 of four. A test must leave nothing behind."""
    yield
    if any(rpc.statistics()):
        gc.collect()
    assert holds_nothing(SIZE)
