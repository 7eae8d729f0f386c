"""`tunefleet proxy`: connects clients to RPC servers that can only dial out, such as browsers.

Read `pairing.py` first. `websockets.py` lets servers connect over a WebSocket. Of tunefleet's other
packages, they import only `net` and `core`.
"""
