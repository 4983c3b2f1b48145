"""The classes of ``tunebook.compat.onnxruntime``."""
