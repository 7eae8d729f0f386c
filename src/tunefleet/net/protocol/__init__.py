"""Codecs for TVM's protocols and ours. Nothing here does I/O."""
