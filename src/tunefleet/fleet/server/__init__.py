"""A TVM RPC server whose supervisor never loads a kernel. Only its workers import TVM."""
