"""A compiled language model, and the conversations that are held with it."""

import math
import operator
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tunebook._cache.models import Decoder, Settings, load_cached
from tunebook._errors import TunebookError
from tunebook._generation.export import read_export
from tunebook._generation.sampling import Sampler
from tunebook._precision.budget import read_budget
from tunebook._runtime.arguments import Array
from tunebook._runtime.model import Model, call_unchecked

# A prompt is read in parts, so that memory does not grow with the square of its length.
_LONGEST_PART = 256
# The runtime would copy a cache that is not aligned to this, and the new entries would be lost.
_ALIGNMENT = 64


class Generator:
    """A language model, from the folder that its exporter wrote or from its ONNX file.

    It is compiled and checked once, and then loads from the cache of compiled models.

    >>> generator = tunebook.Generator("SmolLM2-135M-Instruct")  # doctest: +SKIP
    >>> tokens = list(generator.generate(prompt_tokens, max_tokens=64))  # doctest: +SKIP
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        threads: int | None = None,
        max_error: float | str | None = None,
    ) -> None:
        export = read_export(Path(model))
        budget = None if max_error is None else read_budget(max_error)
        decoder = Decoder(_LONGEST_PART, export.heads, export.head_size)
        cached = load_cached(export.model, Settings(threads, budget, decoder=decoder))
        if cached.model is None:
            raise TunebookError(f"{export.model}: {cached.notes['refusal']}")
        self._model = cached.model
        #: The tokens that end a text, and the most tokens in a conversation, if the export says.
        self.end_tokens, self.limit = export.end_tokens, export.limit

    def conversation(self) -> "Conversation":
        """Begin a conversation. Several may run at once, each on a thread of its own."""
        return Conversation(self._model, self.end_tokens, self.limit)

    def generate(
        self,
        tokens: Iterable[int],
        max_tokens: int | None = None,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """As ``Conversation.generate``, in a new conversation."""
        chosen = {"temperature": temperature, "top_p": top_p}
        return self.conversation().generate(tokens, max_tokens, **chosen, seed=seed)


class Conversation:
    """One sequence of tokens, with the keys and values of those that the model has read."""

    def __init__(self, model: Model, end_tokens: frozenset[int], limit: int | None) -> None:
        self._model, self._end_tokens, self._limit = model, end_tokens, limit or math.inf
        self._tokens: list[int] = []
        self._vocabulary = (model.outputs[0].shape or [None])[-1]
        self._read, self._room = 0, 0
        shapes = ([n if isinstance(n, int) else 0 for n in e.shape or ()] for e in model.inputs[2:])
        self._caches = [np.empty(shape, "float32") for shape in shapes]

    @property
    def tokens(self) -> list[int]:
        """All that were given and generated so far, end tokens included."""
        return list(self._tokens)

    def generate(
        self,
        tokens: Iterable[int] = (),
        max_tokens: int | None = None,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Add these tokens, and yield those that follow, one by one.

        It stops after ``max_tokens``, at the model's limit, or at an end token, which it does not
        yield. With a ``temperature`` of 0 it takes the likeliest token. Otherwise it draws one from
        the likeliest that together have the probability ``top_p``.
        """
        sampler, added = Sampler(temperature, top_p, seed), self._checked(tokens)
        if max_tokens is not None and operator.index(max_tokens) < 0:
            raise TunebookError(f"max_tokens must be 0 or more, not {max_tokens}")
        self._tokens += added
        return self._following(math.inf if max_tokens is None else max_tokens, sampler)

    def _checked(self, tokens: Iterable[int]) -> list[int]:
        try:
            added = list(map(operator.index, tokens))
        except TypeError:
            raise TunebookError("a prompt is a flat list of token ids, from a tokenizer") from None
        highest = self._vocabulary - 1 if isinstance(self._vocabulary, int) else math.inf
        if unknown := [token for token in added if not 0 <= token <= highest]:
            raise TunebookError(f"there is no token {unknown[0]}: the model has 0 to {highest}")
        if not (length := len(self._tokens) + len(added)):
            raise TunebookError("the prompt is empty; a model needs at least one token to follow")
        if length > self._limit:
            raise TunebookError(f"{length} tokens are more than the model's limit of {self._limit}")
        return added

    def _following(self, count: float, sampler: Sampler) -> Iterator[int]:
        while count > 0 and len(self._tokens) < self._limit:
            self._tokens.append(token := sampler.pick(self._read_on()))
            if token in self._end_tokens:
                return
            count -= 1
            yield token

    def _read_on(self) -> Array:
        """Read the tokens that are new to the model, and return the logits after the last."""
        # If picking a token failed, the last one is read again.
        self._read = min(self._read, len(self._tokens) - 1)
        if len(self._tokens) > self._room:
            self._grow(int(min(max(2 * len(self._tokens), _LONGEST_PART), self._limit)))
        parts = math.ceil((len(self._tokens) - self._read) / _LONGEST_PART)
        for left in range(parts, 0, -1):
            count = math.ceil((len(self._tokens) - self._read) / left)
            new = np.array([self._tokens[self._read : self._read + count]], "int64")
            marker = _aligned((self._read,), "uint8")
            (logits,) = call_unchecked(self._model, [new, marker, *self._caches])
            self._read += count
        return logits.reshape(-1)

    def _grow(self, room: int) -> None:
        for place, old in enumerate(self._caches):
            self._caches[place] = new = _aligned((*old.shape[:2], room, old.shape[3]), "float32")
            new[:, :, : self._read] = old[:, :, : self._read]
        self._room = room


def _aligned(shape: tuple[int, ...], dtype: str) -> Array:
    block = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, "uint8")
    return np.ndarray(shape, dtype, block, -block.ctypes.data % _ALIGNMENT)
