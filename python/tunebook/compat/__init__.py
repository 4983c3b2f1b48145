"""Stand-ins: for ``onnxruntime``, and for the record functions of TVM 0.19's tuners.

In a script that reads or writes tuning logs, change ``from tvm import auto_scheduler, autotvm``
to ``from tunebook.compat import auto_scheduler, autotvm``. ``onnxruntime`` is loaded only when it
is imported from here.
"""

from tunebook.compat import auto_scheduler, autotvm

__all__ = ["auto_scheduler", "autotvm"]
