"""The record functions of TVM 0.19's ``auto_scheduler`` and ``autotvm``, without TVM.

In a script that reads or writes tuning logs, change ``from tvm import auto_scheduler, autotvm``
to ``from tunebook.compat import auto_scheduler, autotvm``.
"""

from tunebook.compat import auto_scheduler, autotvm

__all__ = ["auto_scheduler", "autotvm"]
