"""A device as the runner's client, and the transports that reach it."""
