"""An ``InferenceSession`` that runs a compiled library, and leaves the rest to ONNX Runtime."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunebook import _real_onnxruntime as real
from tunebook._cache.digests import stamp_of
from tunebook._cache.interface import interface_of
from tunebook._cache.models import Cached, load_cached
from tunebook._cache.store import Notes
from tunebook._errors import TunebookError
from tunebook._runtime.arguments import Array
from tunebook._runtime.model import Model
from tunebook.compat._onnxruntime import feeds
from tunebook.compat._onnxruntime.binding import IOBinding
from tunebook.compat._onnxruntime.metadata import ModelMetadata, NodeArg
from tunebook.compat._onnxruntime.options import Providers, SessionOptions, obstacle_in


class InferenceSession(real.InferenceSession):  # type: ignore[misc]
    """The first session of a model compiles and checks it. Later ones load it from the cache.

    Beside ONNX Runtime's own, a provider's options may give ``max_error`` and ``db``.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
        if isinstance(self._source, Path):
            self._source = self._source.absolute()
        self._sess_options, self._further = sess_options or SessionOptions(), kwargs
        self._enable_fallback = bool(kwargs.get("enable_fallback", True))
        self._start(Providers(providers, provider_options))

    def _start(self, providers: Providers) -> None:
        self._provider_options, self._providers = providers.options, list(providers.options)
        self._library: Model | None = None
        self._real: Any = None
        self._has_warned, self._stamp = False, self._stamp_now()
        settings, cause = providers.settings(self._sess_options), obstacle_in(self._sess_options)
        if providers.are_on_cpu and not cause:
            try:
                cause = self._adopt(load_cached(self._source, settings))
            except (TunebookError, OSError) as error:
                cause = str(error)
        if self._library is None:
            # A model that is not valid raises ONNX Runtime's own error here.
            self._describe(interface_of(session := self._onnxruntime()))
            self._providers = session.get_providers()
            self._provider_options = session.get_provider_options()
            if providers.are_on_cpu:
                self._warn(self._name(), cause, 4)

    def _adopt(self, cached: Cached) -> str:
        """Take a library, or else say why it cannot stand in."""
        if cached.model is None:
            return str(cached.notes["refusal"])
        if "interface" not in cached.notes:
            return "ONNX Runtime can load it only with this session's options"
        self._describe(cached.notes["interface"])
        dtypes = {entry.name: entry.dtype for entry in cached.model.outputs}
        for arg in self._outputs_meta:
            if dtypes.get(arg.name) != feeds.dtype_name(arg):
                return f"a library cannot give its output {arg.name!r} as {arg.type}"
        self._library = cached.model
        return ""

    def _describe(self, interface: Notes) -> None:
        self._inputs_meta, self._outputs_meta, self._overridable_initializers = (
            [NodeArg(*arg) for arg in interface[side]]
            for side in ("inputs", "outputs", "overridable_initializers")
        )
        self._model_meta = ModelMetadata(**interface["metadata"])

    @property
    def is_compiled(self) -> bool:
        """Whether a compiled library runs the model. If not, ONNX Runtime does."""
        return self._library is not None

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        if self._library is None or (run_options is not None and run_options.terminate):
            return list(self._onnxruntime().run(output_names, input_feed, run_options))
        try:
            outputs = self._library(input_feed)
        except TunebookError:
            return self._run_with_care(self._library, output_names, input_feed, run_options)
        return self._chosen(outputs, output_names)

    def _run_into(
        self, places: Mapping[str, Array | None], feed: Mapping[str, Any], run_options: Any
    ) -> list[Any]:
        """As ``run``, but kernels write into these arrays where they can."""
        if self._library is not None and not (run_options is not None and run_options.terminate):
            out = {name: place for name, place in places.items() if place is not None}
            with contextlib.suppress(TunebookError):  # the usual way finds out why
                return self._chosen(self._library(feed, out=out), list(places))
        return self.run(list(places), feed, run_options)

    def _chosen(self, outputs: dict[str, Any], names: Sequence[str] | None) -> list[Any]:
        try:
            return [outputs[name] for name in names or (arg.name for arg in self._outputs_meta)]
        except KeyError as error:
            raise feeds.invalid(f"Invalid output name:{error.args[0]}") from None

    def _run_with_care(
        self, library: Model, names: Sequence[str] | None, feed: Mapping[str, Any], options: Any
    ) -> list[Any]:
        """Serve a call that the library did not take as it was. It is usually a mistake."""
        self._validate_input(list(feed))
        feeds.require_names(feed, [*self._inputs_meta, *self._overridable_initializers], "input")
        arrays = {arg.name: feeds.as_array(feed[arg.name], arg) for arg in self._inputs_meta}
        feeds.require_fit(arrays, self._inputs_meta)
        cause = "the call replaces some of its weights"
        if len(arrays) == len(feed):
            try:
                return self._chosen(library(arrays), names)
            except TunebookError as error:
                cause = str(error)
        # ONNX Runtime raises its own error for a bad index, and takes some sizes that we do not.
        outputs = self._onnxruntime().run(names, feed, options)
        self._warn(f"some calls of {self._name()}", cause, 4)
        return list(outputs)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        if self._library is None:
            run = self._onnxruntime().run_with_ort_values
            return list(run(output_names, input_dict_ort_values, run_options))
        arrays = {name: value.numpy() for name, value in input_dict_ort_values.items()}
        outputs = self.run(output_names, arrays, run_options)
        return list(map(feeds.as_value, outputs))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        self._validate_input(list(input_feed))

        def work(feed: Mapping[str, Any]) -> None:
            try:
                outputs, failure = self.run(output_names, feed, run_options), ""
            except Exception as error:  # the callback is the only way to report it
                outputs, failure = [], str(error)
            callback(outputs, user_data, failure)

        threading.Thread(target=work, args=(dict(input_feed),)).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if isinstance(iobinding, IOBinding):
            iobinding._run(self, run_options)
            return
        self._onnxruntime().run_with_iobinding(iobinding, run_options)
        if self._library is not None:
            self._warn(f"some calls of {self._name()}", "their binding is ONNX Runtime's own", 3)

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
    ) -> None:
        self._start(Providers(providers, provider_options))

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def end_profiling(self) -> str:
        return "" if self.is_compiled else str(self._onnxruntime().end_profiling())

    def __getattr__(self, name: str) -> Any:
        """The methods that are inherited find ONNX Runtime's own state here."""
        if name.startswith("__") or not name.startswith("_") or "_stamp" not in vars(self):
            raise AttributeError(f"'InferenceSession' object has no attribute {name!r}")
        if name.startswith(("_repr_", "_ipython_")):  # a notebook's guesses must not load a model
            raise AttributeError(name)
        return getattr(self._onnxruntime(), name)

    def _onnxruntime(self) -> Any:
        """Return ONNX Runtime's session of the model, which is made at its first use."""
        if self._real is None:
            if self._library is not None and self._stamp_now() != self._stamp:
                raise real.Fail(f"this call needs ONNX Runtime, but {self._name()} has changed")
            source = self._source if isinstance(self._source, bytes) else str(self._source)
            providers = list(self._provider_options.items())
            self._real = real.InferenceSession(
                source, self._sess_options, providers, **self._further
            )
        return self._real

    def _stamp_now(self) -> object:
        is_file = isinstance(self._source, Path) and os.path.exists(self._source)  # noqa: PTH110
        return is_file and stamp_of(Path(self._source))[:-1]  # type: ignore[arg-type]

    def _name(self) -> str:
        return self._model_path or "a model"

    def _warn(self, subject: str, cause: str, level: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"tunebook leaves {subject} to ONNX Runtime: {cause}", stacklevel=level)
