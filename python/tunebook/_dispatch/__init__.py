"""Decides which schedule a kernel gets: its own record, a borrowed one or the default.

A kernel with no record of its own may *borrow* from a *donor*: a record of a similar kernel, or of
another device or tool. ``rule`` says which records are exact, ``donors`` ranks the rest, and
``transfer`` fits a donor's decisions to the kernel. ``lookup`` puts the three together.
"""

import tunebook._tvm  # noqa: F401 (it refuses a TVM that would crash)
