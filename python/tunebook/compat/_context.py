"""The nesting of ``with ApplyHistoryBest(...)`` blocks."""

from typing import ClassVar, Self


class Context:
    """Asked first, and then the contexts that were open when it was made or entered."""

    # Each subclass has a list of its own, outermost first.
    _open: ClassVar[list["Context"]]

    def __init__(self) -> None:
        self._outer = self._open[::-1]

    def _chain(self) -> list[Self]:
        return [self, *self._outer]  # type: ignore[list-item]

    def __enter__(self) -> Self:
        self._outer = self._open[::-1]
        self._open.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._open.pop()
