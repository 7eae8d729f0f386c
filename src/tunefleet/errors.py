"""Errors, named for whose fault they are."""


class TunefleetError(Exception):
    """A failure that the message explains in full. Commands exit 1."""


class InputError(TunefleetError, ValueError):
    """Something the user gave cannot be used; the message says how to fix it. Commands exit 2."""


class DeviceError(TunefleetError):
    """A device, or the way to it, failed. No candidate is to blame."""


class ClosedError(DeviceError):
    """The peer hung up."""
