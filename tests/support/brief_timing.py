"""Times kernels for a tenth as long as a user's tune does. No test believes those times.

As a script, it is `tunefleet` with that change.
"""

import sys

from tunefleet.measure import latency, policy

COMMAND = [sys.executable, __file__]


def shorten():
    for name in ("_WINDOW_S", "_LONG_WINDOW_S", "MODEL_WINDOW_S", "PEER_TURN_S"):
        setattr(policy, name, getattr(policy, name) / 10)
    latency._REST_S = 0


if __name__ == "__main__":
    from tunefleet.cli.main import main

    shorten()
    main()
