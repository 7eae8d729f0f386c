"""`tunefleet lend` and `watch`: put a device that is attached to this machine under a tracker.

This machine registers with the tracker on the device's behalf, using `fleet/server`, and recovers
the device when it fails.

- `base.py`: the loop that both commands share. Read this first.
- `lending.py`: `lend`, which offers our runner on a device that has no TVM.
- `watching.py`: `watch`, which keeps TVM's own server running on the device. It uses
  `stock_servers.py` and `stub_tracker.py`.
- `listing.py`: the list of devices, from flags or a TOML file.

Unlike the rest of `fleet`, `lending.py` imports `compiler` and `measure`, for the health check.
"""
