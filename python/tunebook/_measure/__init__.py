"""Builds, checks and times kernels in worker processes.

The modules here run in the tuner's process. Those in ``worker`` run in the child processes only,
and ``jobs`` is the plain data that passes between the two. ``tunebook._tuning`` defines the terms,
such as race, challenger and rival.
"""
