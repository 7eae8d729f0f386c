"""What a device is, and the compiler target that follows from it."""

import hashlib
from typing import Any

import msgspec

from tunefleet.errors import InputError

# The architectures that the runner is built for, with other names that triples give them.
ARCHITECTURES = {"x86_64": ("x86_64", "amd64"), "aarch64": ("aarch64", "arm64")}

_ELF_MACHINES = {3: "x86", 40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv"}
_X86_LEVELS = {
    "x86-64-v4": {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    "x86-64-v3": {"avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm"},
    "x86-64-v2": {"sse4_1", "sse4_2", "ssse3", "popcnt"},
}
# As /proc/cpuinfo spells them.
KNOWN_FEATURES = frozenset().union(*_X86_LEVELS.values())


class Profile(msgspec.Struct, frozen=True):
    """Devices with equal profiles share their results."""

    architecture: str
    cpu: str
    features: tuple[str, ...]
    cores: int
    l1_bytes: int
    l2_bytes: int
    last_cache_bytes: int

    @property
    def summary(self) -> str:
        return f"{self.cpu} ({self.architecture}, {self.cores} cores)"


class Target(msgspec.Struct, frozen=True):
    profile: Profile
    threads: int
    lanes: int  # float32 values in a vector register
    registers: int
    required_features: tuple[str, ...]
    llvm: dict[str, Any]
    # Whether the model pushes its own weights out of the caches, so that kernels meet them cold.
    cold_weights: bool = False

    @property
    def key(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self, order="sorted")).hexdigest()[:24]

    def for_weights(self, size: int) -> "Target":
        """Activations and other programs take their part of the last cache too."""
        return msgspec.structs.replace(self, cold_weights=size > self.profile.last_cache_bytes // 2)


def wrong_architecture(named: str, actual: str) -> InputError:
    return InputError(
        f"--target is for {named}, but the device is {actual}",
        "Leave --target out: the device decides it",
    )


def library_architecture(library: bytes) -> str:
    machine = int.from_bytes(library[18:20], "little")
    return _ELF_MACHINES.get(machine, f"the ELF machine {machine}")


def derive_target(
    profile: Profile, threads: int | None = None, overrides: dict[str, Any] | None = None
) -> Target:
    """`overrides` are the user's own TVM target attributes."""
    threads = threads or profile.cores
    if threads > profile.cores:
        raise InputError(f"--threads is {threads}, but the device allows only {profile.cores}")
    llvm: dict[str, Any] = {"kind": "llvm", "mtriple": f"{profile.architecture}-linux-gnu"}
    required: set[str] = set()
    if profile.architecture == "x86_64":
        levels = [name for name, flags in _X86_LEVELS.items() if flags <= set(profile.features)]
        required = required.union(*(_X86_LEVELS[name] for name in levels))
        llvm["mcpu"] = levels[0] if levels else "x86-64"
        lanes, registers = {"x86-64-v4": (16, 32), "x86-64-v3": (8, 16)}.get(llvm["mcpu"], (4, 16))
    else:
        llvm.update(mcpu="generic", mattr=["+neon"])
        lanes, registers = 4, 32
    llvm = {**llvm, **(overrides or {}), "num-cores": threads}
    named = str(llvm["mtriple"]).split("-")[0]
    if named not in ARCHITECTURES[profile.architecture]:
        raise wrong_architecture(named, profile.architecture)
    return Target(profile, threads, lanes, registers, tuple(sorted(required)), llvm)
