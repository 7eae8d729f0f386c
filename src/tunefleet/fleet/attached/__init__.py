"""`lend` and `watch`: devices that are attached to this machine, kept alive under a tracker."""
