"""ONNX Runtime's own classes, which stay the same once the stand-in has taken their names."""

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession, IOBinding, OrtValue
from onnxruntime.capi.onnxruntime_pybind11_state import (
    Fail,
    GraphOptimizationLevel,
    InvalidArgument,
    RunOptions,
    SessionOptions,
)

__all__ = [
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
]
