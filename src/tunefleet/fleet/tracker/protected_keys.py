"""Stores the protected keys in a file beside the token, so that they survive a restart.

A key becomes protected once a server that holds the token has registered under it. From then on,
servers without the token may not use that key.
"""

import logging
from pathlib import Path

import msgspec

from tunefleet.core.errors import InputError
from tunefleet.core.files import replace_file
from tunefleet.net.tokens import Token

FORMAT = 1


class _Stored(msgspec.Struct):
    format: int
    keys: list[str]


def _path(token: Token) -> Path:
    return token.path.with_name(token.path.name + ".keys")


def load(token: Token | None) -> list[str]:
    if token is None or not _path(token).exists():
        return []
    try:
        stored = msgspec.json.decode(_path(token).read_text("utf-8-sig"), type=_Stored)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {_path(token)} ({error}). Mend or delete it") from None
    if stored.format > FORMAT:
        raise InputError(f"{_path(token)} is from a newer tunefleet. Upgrade this one")
    return stored.keys


def save(token: Token, keys: set[str]) -> None:
    try:
        replace_file(_path(token), msgspec.json.encode(_Stored(FORMAT, sorted(keys))) + b"\n")
    except OSError as error:
        logging.getLogger("tunefleet").warning(
            "Cannot write %s (%s), so a restart will forget which keys need the token",
            _path(token),
            error.strerror,
        )
