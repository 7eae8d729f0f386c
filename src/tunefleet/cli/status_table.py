"""Formats a tracker's status as the tables that `tunefleet status` prints."""

from collections.abc import Sequence

from tunefleet.core.quantities import counted, format_duration
from tunefleet.net.protocol.fleet import Status
from tunefleet.net.status import ago


def status_lines(status: Status) -> list[str]:
    devices = [
        (
            device.name,
            f"server:{device.key}",
            device.state + (f" for {format_duration(device.state_s)}" if device.state_s else ""),
            ", ".join(device.holders),
            "" if device.held_s is None else format_duration(device.held_s),
            f"{device.last_fault} ({ago(device.last_fault_s or 0)})" if device.last_fault else "",
        )
        for device in status.devices
    ]
    keys = [(each.key, each.total, each.free, each.pending) for each in status.keys]
    lines = [
        "Server List",
        *_table(("server-address", "key", "state", "holder", "held for", "last fault"), devices),
        "",
        "Queue Status",
        *_table(("key", "total", "free", "pending"), keys),
    ]
    if status.waits:
        lines += ["", "Waiting"]
    for wait in status.waits:
        requests = f"{counted(wait.requests, 'request')} for {wait.key!r}"
        if wait.longest_s is not None:
            requests += f" from {wait.client}, for {format_duration(wait.longest_s)}"
        lines.append(f"{requests}: {wait.reason}")
    return lines


def _table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[str(cell).replace("\n", " ") for cell in row] for row in (titles, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    header, *body = ("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    rule = "-" * len(header)
    return [rule, header, rule, *body, rule]
