import platform
from contextlib import closing

import pytest
from support.fleet import build_kernels, start_tracker
from support.processes import Processes


@pytest.fixture(scope="session")
def kernels(tmp_path_factory):
    return build_kernels(tmp_path_factory.mktemp("kernels"), platform.machine())


@pytest.fixture(scope="module")
def shared_processes(tmp_path_factory):
    with closing(Processes(tmp_path_factory.mktemp("fleet"))) as processes:
        yield processes


@pytest.fixture
def tracker(processes):
    started = start_tracker(processes)
    yield started
    assert "Traceback" not in started.log.read_text()
