"""Reads a device's profile out of the files that Linux keeps about it."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from tunefleet.hardware import KNOWN_FEATURES, Profile

BOOT_ID = "/proc/sys/kernel/random/boot_id"
CPU_INFO = "/proc/cpuinfo"
MEMORY_INFO = "/proc/meminfo"
CPU_QUOTA = "/sys/fs/cgroup/cpu.max"
_CACHES = [f"/sys/devices/system/cpu/cpu0/cache/index{index}" for index in range(4)]
_CACHE_FACTS = ("level", "type", "size")
FILES = (
    BOOT_ID,
    CPU_INFO,
    MEMORY_INFO,
    CPU_QUOTA,
    *(f"{cache}/{fact}" for cache in _CACHES for fact in _CACHE_FACTS),
)

# For boards whose kernels do not describe their caches.
_USUAL_CACHE_BYTES = {"1": 32 << 10, "2": 512 << 10}


def read_profile(architecture: str, cores: int, files: Mapping[str, str]) -> Profile:
    fields: dict[str, str] = {}
    for line in files[CPU_INFO].splitlines():
        name, _, value = line.partition(":")
        fields.setdefault(name.strip(), value.strip())
    parts = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
    cpu = " ".join(fields[part] for part in parts if fields.get(part)) or architecture

    caches = dict(_USUAL_CACHE_BYTES)
    for cache in _CACHES:
        level, kind, size = (files[f"{cache}/{fact}"].strip() for fact in _CACHE_FACTS)
        if kind != "Instruction" and (amount := re.fullmatch(r"(\d{1,9})([KM])", size)):
            caches[level] = int(amount[1]) << (10 if amount[2] == "K" else 20)

    # A container may see more cores than it has time on, and spinning threads would use it up.
    if quota := re.fullmatch(r"([1-9]\d{0,17}) ([1-9]\d{0,17})", files[CPU_QUOTA].strip()):
        cores = min(cores, math.ceil(int(quota[1]) / int(quota[2])))
    features = tuple(sorted(KNOWN_FEATURES.intersection(fields.get("flags", "").split())))
    return Profile(
        architecture, cpu, features, max(cores, 1), caches["1"], caches["2"], max(caches.values())
    )


def available_bytes(files: Mapping[str, str]) -> int:
    found = re.search(r"^MemAvailable:\s*(\d{1,15}) kB", files[MEMORY_INFO], re.MULTILINE)
    return int(found[1]) << 10 if found else 0


def this_machine() -> str:
    """Containers and servers on one kernel share this name, as they share its cores."""
    return Path(BOOT_ID).read_text().strip()
