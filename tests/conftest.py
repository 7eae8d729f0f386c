from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings
from support.networks import two_layers
from support.processes import Processes
from support.workbench import Workbench

from tunefleet.build.workers import LocalExecutor

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def executor():
    with closing(LocalExecutor(2)) as workers:
        yield workers


@pytest.fixture(scope="session")
def bench(executor):
    with closing(Workbench(executor)) as workbench:
        yield workbench


@pytest.fixture
def processes(tmp_path):
    with closing(Processes(tmp_path)) as started:
        yield started


@pytest.fixture
def small_model(tmp_path):
    return two_layers(tmp_path / "two_layers.onnx")
