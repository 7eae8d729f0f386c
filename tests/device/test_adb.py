"""A simulated phone behind the real adb."""

import subprocess

import pytest
from support.planting import KILLER, outcomes, plant, stored_trials, tune_with, until
from support.processes import tunefleet

pytestmark = pytest.mark.slow


def test_a_phone_that_candidates_crash_finishes_unattended(
    executor, adb, new_phone, one_product, tmp_path
):
    """The first crash reboots it. The second leaves it hung, until it is told to reboot."""
    phone, out = new_phone(), tmp_path / "out"
    url, crashes = adb.plug_in(phone), iter([phone.reboot, lambda: phone.become("wedged")])
    phone.on_crash = lambda: next(crashes)()
    planter = plant(executor, tmp_path, KILLER, 3)
    result = tune_with(planter, one_product, out, trials=12, devices="adb://", boot_s=20)

    assert (outcomes(result), result.device_losses) == ({"ok": 11, "killed_device": 1}, 2)
    assert (result.verified, phone.reboots, result.devices[0].name) == (True, 2, url)
    dynamic = subprocess.check_output(["readelf", "-d", out / "model.so"], text=True)
    assert all(f"[{name}]" in dynamic for name in ("libc.so", "libm.so", "libmodel.so"))
    assert f"Latency on {url}" in tunefleet("run", out, "--device", url).stdout
    assert "tuned for Android" in tunefleet("run", out).stderr


def test_a_phone_on_the_network_goes_offline_and_returns(
    executor, adb, new_phone, one_product, tmp_path
):
    phone, out = new_phone(), tmp_path / "out"

    async def go_offline(_):
        await until(lambda: stored_trials(out))
        phone.become("booting", for_s=2)

    url = f"adb://127.0.0.1:{phone.port}"
    result = tune_with(executor, one_product, out, trials=12, devices=url, beside=go_offline)
    assert (outcomes(result), result.device_losses, result.verified) == ({"ok": 12}, 1, True)
    assert phone.reboots == 0


def test_refusals_name_the_fix(adb, new_phone, tmp_path):
    def said(url):
        failed = tunefleet("doctor", "--device", url)
        assert failed.returncode
        return failed.stdout

    assert "adb sees no phone" in said("adb://")
    urls = {}
    for state in ("unauthorized", "offline"):
        (phone := new_phone(state)).state = state
        urls[state] = adb.plug_in(phone, state)
    assert "allow USB debugging" in said(urls["unauthorized"])
    assert f"{urls['offline']} is offline" in said(urls["offline"])
    assert all(words in said("adb://") for words in ("adb sees 2 phones", *urls.values()))
    assert "adb does not see" in said(f"adb://a b; touch {tmp_path}/ran $(touch {tmp_path}/ran)")
    assert not (tmp_path / "ran").exists()
