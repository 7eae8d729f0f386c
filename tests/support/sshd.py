"""A board behind a real sshd, with BusyBox and nothing else on its PATH."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from support.processes import free_port, listens, wait_until

_TOOLS = ["cat", "chmod", "dd", "dirname", "id", "mkdir", "mv", "rm", "rmdir", "sleep", "uname"]


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def link_tools(folder, box, shell):
    """`reboot` only leaves a file, so that no test can reach the real one."""
    folder.mkdir(parents=True)
    for name in _TOOLS:  # Debian's Toybox is built without the dd that Android's has
        (folder / name).symlink_to(shutil.which("busybox" if name == "dd" else box))
    (folder / "sh").symlink_to(shutil.which(shell))
    write_script(folder / "reboot", 'echo asked >> "$HOME/reboots"')


class Sshd:
    """The user's config calls it Board-1. `client_path` has an ssh that reads that config."""

    url = "ssh://Board-1"

    def __init__(self, processes, folder, shell="dash"):
        self._processes, self.folder, self.port = processes, folder, free_port()
        self.home, self.tools = folder / "pi's $HOME (1)", folder / "tools"
        self.home.mkdir(parents=True)
        link_tools(self.tools, "busybox", shell)
        for name in ("host_key", "user_key"):
            subprocess.run(
                ["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", folder / name], check=True
            )
        (folder / "known_hosts").write_text(f"board {(folder / 'host_key.pub').read_text()}")
        (folder / "banner").write_text("Authorised users only\n")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host_key\nPidFile none\n"
            f"AuthorizedKeysFile {folder}/user_key.pub\nStrictModes no\nBanner {folder}/banner\n"
            f"ForceCommand {folder}/login\nPasswordAuthentication no\n"
        )
        self.log_in_through("")
        self.dial(self.port)
        (client := folder / "client").mkdir()
        write_script(client / "ssh", f'exec {shutil.which("ssh")} -F {folder}/ssh_config "$@"')
        self.client_path = f"{client}:{os.environ['PATH']}"
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        self.start()

    def dial(self, port):
        folder = self.folder
        (folder / "ssh_config").write_text(
            f"Host Board-1\nHostName 127.0.0.1\nPort {port}\nHostKeyAlias board\n"
            f"IdentityFile {folder}/user_key\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {folder}/known_hosts\nRequestTTY force\n"
        )

    def log_in_through(self, wrapper, variables=""):
        home, tools = shlex.quote(str(self.home)), self.tools
        variables += f" HOME={home} TMPDIR={home}/tmp PATH={tools}"
        command = f'env -i {variables} sh -c "$SSH_ORIGINAL_COMMAND"'
        banner = "printf 'Welcome!\\377\\nNo newline follows'"
        write_script(self.folder / "login", f"{banner}; cd {home} && exec {wrapper} {command}")

    def start(self):
        command = ["/usr/sbin/sshd", "-D", "-e", "-f", self.folder / "sshd_config"]
        self.process = self._processes.start(command)
        wait_until(lambda: listens(self.process.pid, self.port), "sshd to listen")

    def kill(self):
        self._processes.kill(self.process)
