"""Converts an ONNX model to a Relax module.

``files`` reads the model and its weights, ``importer`` walks its graph, and ``operators`` holds a
converter for each operator, which ``node`` registers and calls.
"""
