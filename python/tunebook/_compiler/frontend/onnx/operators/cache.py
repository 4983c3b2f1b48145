"""The two operators that ``decoder`` puts around a language model, to keep its cache in place."""

from tunebook._compiler.frontend.builder.caches import Past
from tunebook._compiler.frontend.builder.sizes import RefusalError
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import OURS, converts


@converts("Past", domain=OURS)
def past(cache: Tensor, marker: Tensor) -> Tensor:
    return Past(cache, marker)


@converts("Kept", domain=OURS)
def kept(logits: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Make sure that the cache now holds what the model gives back for its next call."""
    if not isinstance(before, Past) or before.present is not after:
        raise RefusalError("the model gives back something other than this past with new entries")
    return logits
