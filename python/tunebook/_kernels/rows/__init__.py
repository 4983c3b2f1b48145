"""Kernels that are bound by memory: element-wise work, softmax, norms and copies."""
