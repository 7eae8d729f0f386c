"""A tune's settings, checked before any work is done."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunefleet.devices.urls import DeviceUrl, parse_url
from tunefleet.errors import InputError
from tunefleet.net.tokens import read_token
from tunefleet.quantities import parse_duration, parse_shape
from tunefleet.tensors import Shape

DEFAULT_BUDGET_S = 600.0

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Options:
    model: Path
    output: Path
    devices: tuple[DeviceUrl, ...]
    budget_s: float | None
    trials: int | None
    shapes: dict[str, Shape]
    threads: int | None
    target: dict[str, Any]
    seed: int

    @property
    def is_local(self) -> bool:
        return all(url.scheme == "local" for url in self.devices)


def read_options(
    model: PathLike,
    output: PathLike,
    devices: str | Sequence[str] | None,
    budget: str | float | None,
    trials: int | None,
    shapes: Mapping[str, str | Sequence[int]] | None,
    threads: int | None,
    target: str | Mapping[str, Any] | None,
    seed: int,
    token_file: PathLike | None = None,
) -> Options:
    for flag, count in (("--trials", trials), ("--threads", threads)):
        if count is not None and count < 1:
            raise InputError(f"{flag} is {count}: give 1 or more")
    if not os.fspath(output):
        raise InputError("the output folder's name is empty: give -o a folder")
    token = read_token(token_file)
    urls = [devices] if isinstance(devices, str) else devices or ["local"]
    return Options(
        Path(model).expanduser(),
        Path(output).expanduser(),
        tuple(dict.fromkeys(parse_url(url, token) for url in urls)),
        None if budget is None else parse_duration(budget),
        trials,
        {name: parse_shape(shape) for name, shape in (shapes or {}).items()},
        threads,
        _read_target(target),
        seed,
    )


def _read_target(target: str | Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        attributes = json.loads(target) if isinstance(target, str) else dict(target or {})
    except (ValueError, RecursionError):
        attributes = None
    if not isinstance(attributes, dict) or attributes.get("kind", "llvm") != "llvm":
        raise InputError(
            f"cannot use the target {target!r}: leave --target out, or give an LLVM target as "
            'JSON, such as {"kind": "llvm", "mcpu": "cortex-a72"}'
        )
    return attributes
