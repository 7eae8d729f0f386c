"""The services that share devices among users, in place of TVM's RPC tracker, server and proxy.

- `tracker/`: `tunefleet tracker`, which queues requests and grants devices. The queue is in
  `tracker/queues.py`, and the rules that serve it are in `tracker/state.py`, the file to read
  first.
- `server/`: `tunefleet serve`, an RPC server that runs on a device and survives its kernels'
  crashes.
- `proxy/`: `tunefleet proxy`, for servers that can only dial out.
- `attached/`: `tunefleet lend` and `watch`, which put a device that this machine reaches by ssh or
  adb under a tracker. ssh start-up itself is in `device/shells/`.

They speak TVM's protocols, so any of them can be mixed with TVM's own programs, which the code
calls "stock". A key is the name of a kind of device: servers register under one, and clients ask
for one.

This package may import any other but `tuner` and `cli`. The tracker, the server and the proxy must
run on a small board, so they do not import NumPy or ONNX, and only the script
`server/fork_server.py` imports TVM.
"""
