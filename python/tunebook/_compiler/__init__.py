"""Turns a model into fused kernels, and scheduled kernels into a library."""

import tunebook._tvm  # noqa: F401 (it refuses a TVM that would crash)
