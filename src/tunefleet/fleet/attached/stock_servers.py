"""Starts TVM's own servers on a device: the C++ `tvm_rpc`, or the Android RPC app.

Each is told to register at a port on the device's loopback, which `watch` forwards to its
`StubTracker`.
"""

import re
import shlex

from tunefleet.core.errors import DeviceError, InputError
from tunefleet.device.shells import Shell
from tunefleet.net.programs import Child

_PACKAGE = "org.apache.tvm.tvmrpc"
_KEY = "watched"  # these servers cannot escape a key, and `watch` supplies the real one
_LOCKED = re.compile(r"(mDreamingLockscreen|mShowingLockscreen|isKeyguardShowing)=true")
_WAKE = "input keyevent KEYCODE_WAKEUP; wm dismiss-keyguard; sleep 1; dumpsys window"
# The server lasts as long as the shell's input, and its workers go with it: sshd and adbd give each
# command a process group of its own.
_TVM_RPC = """
trap 'kill -9 0' EXIT HUP PIPE TERM; server={path}
export LD_LIBRARY_PATH="$(dirname "$server")${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
{{ "$server" server --host=127.0.0.1 --tracker=127.0.0.1:{port} --key={key}; kill -9 0
}} </dev/null >&2 & read -r nothing; exit
"""


def start_tvm_rpc(shell: Child, path: str, port: int) -> None:
    quoted = f'"$HOME"/{shlex.quote(path[2:])}' if path.startswith("~/") else shlex.quote(path)
    shell.stream.post(_TVM_RPC.format(path=quoted, port=port, key=_KEY).encode())


async def start_app(shell: Shell, port: int) -> None:
    """Wakes the phone and restarts the app, which works only in the foreground, screen unlocked."""
    if not re.search(r"(?m)^package:/", (await shell.run(f"pm path {_PACKAGE}")).output):
        fix = "Install it, or give --server the path of a tvm_rpc there"
        raise InputError(f"{shell.url} does not have the app {_PACKAGE}", fix)
    if _LOCKED.search((await shell.run(_WAKE)).output):
        raise InputError(f"the screen of {shell.url} is locked", "Set its screen lock to None")
    await shell.run(f"am force-stop {_PACKAGE}")
    extras = f"--es host 127.0.0.1 --ei port {port} --es key {_KEY}"
    # Only root may start the first. The second goes by the settings that were saved in it.
    for activity in (f".RPCActivity {extras}", ".MainActivity"):
        started = await shell.run(f"am start -n {_PACKAGE}/{activity} 2>&1")
        if not (started.failure or re.search(r"Exception|(?m:^Error)", started.output)):
            return
    raise DeviceError(f"cannot start the app on {shell.url}: {started.output or started.failure}")
