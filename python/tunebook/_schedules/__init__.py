"""Schedule spaces: what a kernel computes, and the sketches that can schedule it."""

import tunebook._tvm  # noqa: F401 (it refuses a TVM that would crash)
