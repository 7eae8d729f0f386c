"""What failures that are alike have in common."""

import re

from tunefleet.tuner.store.database import Outcome

_LONGEST_CAUSE = 200


def cause_of(outcome: Outcome, detail: str, device: str = "") -> str:
    """TVM says what went wrong last, and the runner first. Numbers differ by the way."""
    lines = detail.splitlines() or [""]
    is_from_tvm = outcome == Outcome.BUILD_ERROR and not device  # or it is a GPU driver's
    return re.sub(r"\d+(\.\d+)?", "N", lines[-1 if is_from_tvm else 0])[:_LONGEST_CAUSE]
