"""Parses and formats `HOST:PORT` addresses."""

import ipaddress
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlsplit

from tunefleet.core.errors import InputError

TRACKER_PORT = 9190
SERVER_PORT = 9090

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address


class Address(NamedTuple):
    host: str
    port: int

    @property
    def is_loopback(self) -> bool:
        try:
            return plain_ip(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(flag: str, text: str, default_port: int) -> Address:
    try:
        parts = urlsplit("//" + text.strip().removeprefix("tracker://").removesuffix("/"))
        if parts.hostname and not (parts.path or parts.query or "@" in text or " " in parts.netloc):
            parts.hostname.encode("idna")
            return Address(parts.hostname, default_port if parts.port is None else parts.port)
    except ValueError:
        pass
    raise InputError(f"cannot read {flag} {text!r}: give HOST:PORT, or [IPV6]:PORT")


@lru_cache(maxsize=4096)
def plain_ip(host: str) -> IpAddress:
    """Parses an IP address, and unwraps the `::ffff:a.b.c.d` that dual-stack sockets report."""
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address
