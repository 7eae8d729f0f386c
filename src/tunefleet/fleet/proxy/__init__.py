"""`tunefleet proxy`: where clients meet servers that cannot listen."""
