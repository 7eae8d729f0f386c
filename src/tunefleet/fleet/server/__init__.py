"""`tunefleet serve`: a TVM RPC server that survives whatever its clients run.

A supervisor process holds the connections, and never loads TVM or a kernel. Each RPC session runs
in a worker process that is thrown away afterwards.

- `service.py`: starts the server, and accepts direct clients. Read this first.
- `board.py`: which client has the device.
- `session.py`: forwards one client's calls to its worker.
- `registration.py`: registers with a tracker or a proxy.
- `workers.py`, `fork_server.py`: start and kill workers. `interfaces.py` has their interface, which
  `fleet/attached` implements too.
- `setup.py`: the `--setup` command.

Of tunefleet's other packages, they import `net`, `core` and `device/sensors.py`. Only
`fork_server.py`, which runs as a separate script, imports TVM.
"""
