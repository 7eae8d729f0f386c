"""Sends programs to devices: whose turn it is, deadlines, verification and blame."""
