"""Decides which schedule a kernel gets: its own record, a borrowed one or the default."""

import tunebook._tvm  # noqa: F401 (it refuses a TVM that would crash)
