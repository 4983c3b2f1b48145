"""Lets one thread at a time use the parts of TVM that keep their state in Python globals.

Those are ``BlockBuilder.function``, and so every importer; the TVMScript parser; and the loading of
tensor intrinsics. Scheduling and generating code need no lock.
"""

import threading

tvm_lock = threading.RLock()
