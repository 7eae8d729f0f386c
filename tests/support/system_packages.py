"""The system packages that tests need. As a script, it installs the missing ones if it can.

It runs before there is a virtual environment, so it imports only the standard library.
"""

import os
import platform
import shutil
import subprocess

# For each need: its packages in Debian and Ubuntu, each with a program or file that shows it is
# there. Other distributions name the packages differently, but mostly have the same files.
NEEDS = {
    "cc": {"gcc": "cc", "libc6-dev": "/usr/include/stdio.h"},
    "musl": {"musl-tools": "musl-gcc"},
    "cmake": {"cmake": "cmake", "make": "make"},
    "java": {"default-jdk-headless": "javac"},
    "ip": {"iproute2": "ip"},
    "qemu": {
        "qemu-user": "qemu-aarch64",
        "libc6-dev-arm64-cross": "/usr/aarch64-linux-gnu/lib/Scrt1.o",
        "libc6-dev-armhf-cross": "/usr/arm-linux-gnueabihf/lib/Scrt1.o",
        "libc6-dev-riscv64-cross": "/usr/riscv64-linux-gnu/lib/Scrt1.o",
    },
    "opencl": {
        "pocl-opencl-icd": "/etc/OpenCL/vendors/pocl.icd",
        "ocl-icd-libopencl1": f"/usr/lib/{platform.machine()}-linux-gnu/libOpenCL.so.1",
        "opencl-c-headers": "/usr/include/CL/cl.h",
    },
    "chromium": {
        "chromium": "chromium",
        "fonts-dejavu-core": "/usr/share/fonts/truetype/dejavu/DejaVuSans.ttf",
    },
    "sshd": {"openssh-client": "ssh", "openssh-server": "/usr/sbin/sshd", "busybox": "busybox"},
    "adb": {"adb": "adb", "busybox": "busybox", "mksh": "mksh", "toybox": "toybox"},
}
INSTALL = ["apt-get", "install", "-qq", "--no-install-recommends"]


def missing_packages(*needs):
    signs = {package: sign for need in needs for package, sign in NEEDS[need].items()}
    return [name for name, sign in signs.items() if not shutil.which(sign, os.F_OK)]


def install_command(packages):
    return " ".join(["sudo apt-get install", *packages])


def require(*needs):
    """Skips the calling test if a package is missing. Under CI, where none may be, it fails."""
    import pytest

    if packages := missing_packages(*needs):
        reason = f"needs `{install_command(packages)}`"
        if os.environ.get("CI"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


def install():
    if not (packages := missing_packages(*NEEDS)):
        return
    as_root = ["sudo", "--non-interactive"] * (os.geteuid() != 0)
    prefix = ["env", *as_root, "env", "DEBIAN_FRONTEND=noninteractive"]
    print(f"Installing {' '.join(packages)}", flush=True)
    for step in (["apt-get", "update", "-qq"], [*INSTALL, *packages]):
        if subprocess.run([*prefix, *step], stdout=subprocess.DEVNULL).returncode:
            print(f"Some tests will be skipped until you run `{install_command(packages)}`")
            return


if __name__ == "__main__":
    install()
