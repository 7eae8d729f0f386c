import os
from pathlib import Path

from tunefleet.device.transports.pipe import file_in_memory


def test_a_file_in_memory_needs_nothing_that_condas_python_lacks(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with file_in_memory(b"runner") as (path, descriptor):
        assert Path(path).read_bytes() == b"runner"
        assert not os.get_inheritable(descriptor)
