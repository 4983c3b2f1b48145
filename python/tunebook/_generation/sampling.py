"""Picks the next token from the logits."""

import math

import numpy as np

from tunebook._errors import TunebookError
from tunebook._runtime.arguments import Array


class Sampler:
    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        if not 0 <= temperature < math.inf:
            raise TunebookError(f"the temperature must be 0 or more, not {temperature}")
        if not 0 < top_p <= 1:
            raise TunebookError(f"top_p must be above 0 and at most 1, not {top_p}")
        if seed is not None and seed < 0:
            raise TunebookError(f"the seed must be 0 or more, not {seed}")
        self._temperature, self._top_p, self._rng = temperature, top_p, np.random.default_rng(seed)

    def pick(self, logits: Array) -> int:
        best = int(logits.argmax())  # or the first NaN
        if not math.isfinite(logits[best]):
            raise TunebookError(f"the model gives {logits[best]} as the logit of token {best}")
        if not self._temperature:
            return best
        weights = np.exp((logits - logits[best]).astype("float64") / self._temperature)
        total = weights.sum()
        # Tokens this unlikely cannot be among those that make up top_p, so they are not sorted.
        tokens = np.flatnonzero(weights >= (1 - self._top_p) * total / len(weights))
        if self._top_p < 1:
            tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
            tokens = tokens[: np.searchsorted(weights[tokens].cumsum(), self._top_p * total) + 1]
        sums = weights[tokens].cumsum()
        return int(tokens[np.searchsorted(sums[:-1], self._rng.random() * sums[-1], "right")])
