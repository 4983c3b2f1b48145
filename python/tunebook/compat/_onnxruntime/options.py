"""Reads a session's options and providers: what to compile for, and what only ONNX Runtime does."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args

from tunebook import _real_onnxruntime as real
from tunebook._cache.models import Settings
from tunebook._errors import TunebookError
from tunebook._precision.budget import read_budget

CPU = "CPUExecutionProvider"
# The second serves only operators of its own, and is listed first in every build.
_ON_CPU = {CPU, "AzureExecutionProvider"}
_OURS = "max_error", "db"
_defaults: dict[str, str] = {}


class SessionOptions(real.SessionOptions):  # type: ignore[misc]
    """ONNX Runtime's options. It remembers the calls whose effects those do not show."""

    def __init__(self) -> None:
        super().__init__()
        self._dims: dict[str, int] = {}
        self._obstacle = ""

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        super().add_free_dimension_override_by_name(name, size)
        self._dims[name] = size

    def add_initializer(self, *arguments: Any) -> None:
        super().add_initializer(*arguments)
        self._obstacle = "its options replace some of its weights"

    def add_external_initializers(self, *arguments: Any) -> None:
        super().add_external_initializers(*arguments)
        self._obstacle = "its options replace some of its weights"

    def add_external_initializers_from_files_in_memory(self, *arguments: Any) -> None:
        super().add_external_initializers_from_files_in_memory(*arguments)
        self._obstacle = "its options replace some of its weights"

    def register_custom_ops_library(self, *arguments: Any) -> None:
        super().register_custom_ops_library(*arguments)
        self._obstacle = "its options bring operators of their own"


def obstacle_in(options: Any) -> str:
    """Say why only ONNX Runtime can honour these session options, or return ""."""
    if options.optimized_model_filepath:
        return "its options ask for ONNX Runtime's optimised model"
    if options.enable_profiling:
        return "its options ask for ONNX Runtime's profile"
    return str(getattr(options, "_obstacle", ""))


def set_defaults(given: Mapping[str, object]) -> None:
    chosen = {name: _text(value) for name, value in given.items() if value is not None}
    _settings(chosen)  # a mistake is reported where it was made
    _defaults.clear()
    _defaults.update(chosen)


def _text(value: object) -> str:
    return str(os.fspath(value) if isinstance(value, os.PathLike) else value)


class Providers:
    """The providers that a session was asked for, with our own options taken out of theirs."""

    def __init__(self, providers: Sequence[Any] | None, options: Sequence[Any] | None) -> None:
        available = onnxruntime.get_available_providers()
        names, each = check_and_normalize_provider_args(providers, options, available)
        if providers is None and options:
            names, each = [CPU], [{str(k): _text(v) for k, v in options[0].items()}]
        taken = {key: own.pop(key) for own in each for key in _OURS if key in own}
        self.ours = _defaults | {key: value for key, value in taken.items() if value != "None"}
        usable = {name: own for name, own in zip(names, each, strict=True) if name in available}
        self.options: dict[str, dict[str, str]] = usable | {CPU: usable.get(CPU, {})}

    @property
    def are_on_cpu(self) -> bool:
        """Whether no other provider comes before the CPU's, which takes every node."""
        names = list(self.options)
        return _ON_CPU.issuperset(names[: names.index(CPU)])

    def settings(self, options: Any) -> Settings:
        threads = options.intra_op_num_threads
        dims = getattr(options, "_dims", {})
        return Settings(threads if threads > 0 else None, *_settings(self.ours), dims)


def _settings(ours: Mapping[str, str]) -> tuple[float | None, Path | None]:
    db = Path(ours["db"]).absolute() if "db" in ours else None
    if db and not db.is_dir():
        raise ValueError(f"the option db is {db}, which is no folder. `tunebook tune` makes one.")
    try:
        return read_budget(ours["max_error"]) if "max_error" in ours else None, db
    except TunebookError as error:
        raise ValueError(f"the option max_error is wrong: {error}") from None
