from contextlib import closing

import pytest
from support.processes import Processes


@pytest.fixture(scope="module")
def shared_processes(tmp_path_factory):
    with closing(Processes(tmp_path_factory.mktemp("fleet"))) as processes:
        yield processes
