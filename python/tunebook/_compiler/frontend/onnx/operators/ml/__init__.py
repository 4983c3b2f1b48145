"""The domain ``ai.onnx.ml``, which scikit-learn, XGBoost and LightGBM export to.

The standard leaves much of it open, above all for two classes. Exporters are written against
ONNX Runtime, so these converters do as that does.
"""

from tunebook._compiler.frontend.onnx.operators.ml import (  # noqa: F401
    features,
    linear_models,
    support_vectors,
    trees,
)
