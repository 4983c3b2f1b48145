"""Reads, writes and lowers TVM's two IRs: Relax graphs and TIR kernels."""

import tunebook._tvm  # noqa: F401 (it refuses a TVM that would crash)
