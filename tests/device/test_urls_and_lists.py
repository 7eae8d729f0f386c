"""Devices as people name them, in a URL or in a file."""

import os
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.processes import tunefleet

from tunefleet.core.errors import InputError
from tunefleet.device.urls import RecoverySettings, parse_url
from tunefleet.fleet.attached.listing import Entry, read_listing


@pytest.mark.parametrize(
    ("text", "host", "port", "user"),
    [
        (" SSH://My-Pi/ ", "My-Pi", 0, ""),
        ("ssh://ann@corp.example@pi.local:2222", "pi.local", 2222, "ann@corp.example"),
        ("ssh://[fe80::1%eth0]:22", "fe80::1%eth0", 22, ""),
        ("adb://", "", 0, ""),
        ("adb://192.168.1.5:5555", "192.168.1.5:5555", 0, ""),
        ("adb://My Phone", "My Phone", 0, ""),
        ("qemu://arm64", "aarch64", 0, ""),
    ],
)
def test_urls(text, host, port, user):
    url = parse_url(text)
    assert (url.host, url.port, url.user) == (host, port, user)


@pytest.mark.parametrize(
    "text",
    [
        "ssh://",
        "ssh://-oProxyCommand=id",
        "ssh://a;b",
        "ssh://$(id)@pi",
        "ssh://pi:70000",
        "qemu://mips",
    ],
)
def test_refused_urls(text):
    with pytest.raises(InputError):
        parse_url(text)


@given(st.sampled_from(["ssh", "adb", "qemu"]), st.text("a1:@[]/%- .é", max_size=9))
def test_a_url_reads_back_as_it_is_shown(scheme, rest):
    with suppress(InputError):
        url = parse_url(f"{scheme}://{rest}")
        assert parse_url(str(url)) == url


@pytest.mark.parametrize(
    ("url", "fix"),
    [("ssh://pi", "openssh-client"), ("adb://", "platform tools"), ("qemu://armv7", "qemu-user")],
)
def test_a_missing_program_is_named(url, fix, tmp_path):
    failed = tunefleet("doctor", "--device", url, env=os.environ | {"PATH": str(tmp_path)})
    assert failed.returncode == 2
    assert "is not on the PATH" in failed.stdout
    assert fix in failed.stdout


def test_a_list_from_notepad_with_flags_as_its_defaults(tmp_path):
    text = """
[[device]]
url = "ssh://pi"
allow-reboot = true
boot-time = 30

[[device]]
url = "adb://R58M"
key = "phone"
power-cycle = 'hub off "port 2"'
"""
    (file := tmp_path / "lab.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    listing = read_listing("lend", Entry(key="pi", boot_time="1m"), file)
    assert [(kept.key, kept.url.recovery_settings) for kept in listing] == [
        ("pi", RecoverySettings(True, None, 30)),
        ("phone", RecoverySettings(False, 'hub off "port 2"', 60)),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "from 1 to 100"),
        ("[[device]]\nurl = ssh://pi", "line 2"),
        ('[[devices]]\nurl = "ssh://pi"', "unknown field `devices`"),
        ('[[device]]\nurl = "ssh://pi"', "device 1: the key is missing"),
        ('[[device]]\nurl = "rpc://pi"\nkey = "pi"', "cannot lend rpc://"),
        ('[[device]]\nurl = "ssh://pi"\nkey = "my pi"', "one short word"),
        ('[[device]]\nurl = "ssh://pi"\nkey = "pi"\n' * 2, "device 2: ssh://pi is listed twice"),
        ("format = 2", "Upgrade"),
        ('[[device]]\nurl\N{NO-BREAK SPACE}= "ssh://pi"', "line 2 has a no-break space"),
        pytest.param("a = " + "[" * 100_000, "cannot read", id="nested"),
    ],
)
def test_bad_lists(tmp_path, text, words):
    (file := tmp_path / "lab.toml").write_text(text)
    with pytest.raises(InputError, match=words):
        read_listing("lend", Entry(), file)
