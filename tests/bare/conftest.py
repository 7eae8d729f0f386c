import asyncio
from contextlib import ExitStack, closing

import pytest
from support.phone import AdbServer, Phone
from support.sshd import Sshd

from tunefleet.devices.transports.local import this_platform
from tunefleet.runtime.binaries import program_for


@pytest.fixture(scope="session")
def compiled_runner():
    """Or its first build would count against some test's patience."""
    asyncio.run(program_for(this_platform(), print))


@pytest.fixture
def sshd(processes, tmp_path, monkeypatch, compiled_runner):
    started = Sshd(processes, tmp_path / "board")
    monkeypatch.setenv("PATH", started.client_path)
    return started


@pytest.fixture
def adb(processes, tmp_path, monkeypatch, compiled_runner):
    server = AdbServer(processes, tmp_path)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)
    return server


@pytest.fixture
def new_phone(tmp_path):
    with ExitStack() as phones:
        yield lambda name="phone": phones.enter_context(closing(Phone(tmp_path / name)))
