"""`tunefleet tracker`: queues clients' requests, and grants each a device under its key.

The rules are a state machine that does no I/O, so they can be tested without sockets or waiting.

- `state.py`: the state machine, which matches requests to free devices. Read this first.
- `queues.py`: the queue of waiting requests, ordered by priority and then by arrival.
- `records.py`: devices, requests and leases, and the instructions that the state machine returns.
- `registry.py`: the known devices, across reconnections.
- `service.py`: the sockets. It feeds the state machine, and relays RPC sessions.
- `views.py`, `web.py`, `activity.py`: the status, the web page and the metrics.
- `protected_keys.py`: the file of keys under which only token holders may serve.

Of tunefleet's other packages, they import only `net` and `core`.
"""
