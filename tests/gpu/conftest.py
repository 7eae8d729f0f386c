from contextlib import closing

import pytest
from support.workbench import Workbench


@pytest.fixture
def opencl(executor):
    with closing(Workbench(executor, backend="opencl")) as bench:
        yield bench


@pytest.fixture
def jetson(executor, cuda):
    with closing(Workbench(executor, backend="cuda")) as bench:
        yield bench
