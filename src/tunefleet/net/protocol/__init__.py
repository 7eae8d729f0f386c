"""Codecs for TVM's network protocols and for our extensions to them. Nothing here does I/O.

- `tracker.py`: the JSON messages of TVM's RPC tracker. Read this first.
- `rpc.py`: the binary protocol between a TVM RPC client and server.
- `fleet.py`: the messages that our tracker adds, such as heartbeats and status.

Of tunefleet's other packages, these import only `core`.
"""
