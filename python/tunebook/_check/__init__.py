"""Checks a library against a reference: ONNX Runtime, or PyTorch for its own programs.

``verdict`` does the comparing, on inputs from ``inputs`` and with tolerances from ``traits``.
A library may crash, so it runs in ``worker``, a process that ``client`` starts.
"""
