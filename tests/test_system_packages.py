"""What happens to a test whose system package is missing."""

import pytest
from support import system_packages


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_it_is_skipped_with_the_command_and_under_ci_it_fails(monkeypatch, ci, outcome):
    packages = {"here": "sh", "also-here": __file__, "gone": "no-such-program", "lost": "/no/file"}
    monkeypatch.setitem(system_packages.NEEDS, "made up", packages)
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as raised:
        system_packages.require("made up")
    assert raised.type is outcome.Exception
    assert str(raised.value) == "needs `sudo apt-get install gone lost`"
