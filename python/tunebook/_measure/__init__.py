"""Has kernels built, checked and timed in worker processes.

The modules here are the client's side. Those in ``worker`` run in the child processes only, and
``jobs`` is the plain data that passes between the two.
"""
