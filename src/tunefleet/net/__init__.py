"""Connections, and who may make them. It needs nothing that a small board lacks."""
