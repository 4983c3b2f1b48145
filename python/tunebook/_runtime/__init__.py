"""Loads, calls and times compiled libraries, with TVM's runtime library and not its compiler."""
