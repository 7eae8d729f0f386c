"""Device URLs."""

from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from tunefleet.errors import InputError
from tunefleet.net.addresses import SERVER_PORT, TRACKER_PORT, Address
from tunefleet.net.tokens import Token

_FORMS = "local, tracker://HOST:PORT/KEY or rpc://HOST:PORT"
_DEFAULT_PORTS = {"tracker": TRACKER_PORT, "rpc": SERVER_PORT}


@dataclass(frozen=True)
class DeviceUrl:
    scheme: str
    host: str = ""
    port: int = 0
    key: str = ""
    token: Token | None = None  # for a tracker

    @property
    def address(self) -> Address:
        return Address(self.host, self.port)

    def __str__(self) -> str:
        if self.scheme == "local":
            return self.scheme
        return f"{self.scheme}://{self.address}" + (f"/{self.key}" if self.key else "")


def parse_url(text: str, token: Token | None = None) -> DeviceUrl:
    if text.strip().lower() in ("local", "local://"):
        return DeviceUrl("local")
    try:
        parts = urlsplit(text.strip(), allow_fragments=False)
        if parts.scheme in _DEFAULT_PORTS and parts.hostname and "@" not in parts.netloc:
            parts.hostname.encode("idna")
            port = _DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port
            key = unquote(parts.path.removeprefix("/").removesuffix("/"))
            if port and not parts.query and not any(map(str.isspace, key + parts.hostname)):
                return DeviceUrl(parts.scheme, parts.hostname, port, key, token)
    except ValueError:
        pass
    raise InputError(f"cannot read the device URL {text!r}: use {_FORMS}")
