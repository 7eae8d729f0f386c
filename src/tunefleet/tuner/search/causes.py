"""Reduces a failure's message to its cause, so that like failures can be grouped."""

import re

from tunefleet.tuner.store.database import Outcome

_LONGEST_CAUSE = 200


def cause_of(outcome: Outcome, detail: str, device: str) -> str:
    """Takes the last line of TVM's traceback or the first of a device's reply, less its numbers."""
    lines = detail.splitlines() or [""]
    is_from_tvm = outcome == Outcome.BUILD_ERROR and not device  # or it is a GPU driver's
    return re.sub(r"\d+(\.\d+)?", "N", lines[-1 if is_from_tvm else 0])[:_LONGEST_CAUSE]
