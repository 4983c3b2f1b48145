"""Brings the workloads and traces of TVM 0.9 to 0.26 up to today's."""

import base64
import json

import tvm

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook._records.destination import is_current
from tunebook._tvm.messages import reason
from tunebook._tvm.upgrade.nodes import rebuild
from tunebook._tvm.upgrade.traces import upgrade_trace
from tunebook._tvm.workloads import workload_module

__all__ = ["read_workload", "upgrade_trace"]


def read_workload(line: str) -> tvm.IRModule:
    """Return a line of a workload file of any release as today's IR, or raise the cause."""
    version = _core.describe_workload(line.encode()).tvm_version
    try:
        if is_current(version):
            return workload_module(line)
        # The table follows its length, which takes eight bytes.
        return rebuild(json.loads(base64.b64decode(json.loads(line)[1])[8:]))
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise TunebookError(f"cannot read a workload of TVM {version}: {reason(error)}") from error
