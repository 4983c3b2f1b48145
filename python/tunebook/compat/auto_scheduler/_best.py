"""TVM's table of best records, and the search for a compatible one in it."""

import json
from collections import defaultdict
from typing import Any

from tunebook import _core
from tunebook._records.loading import column
from tunebook.compat._values import frozen
from tunebook.compat.auto_scheduler.utils import decode_workload_key

Key = tuple[Any, tuple[Any, ...] | None]


class Keys:
    """Decodes each workload key once, and finds those that are compatible with another."""

    def __init__(self) -> None:
        self._decoded: dict[str, Key] = {}
        self._unindexed: list[str] = []
        self._index = _core.Log()
        self._by_number: defaultdict[int, set[Key]] = defaultdict(set)

    @staticmethod
    def decode(text: str) -> Key:
        name, args = decode_workload_key(text)
        return frozen(name), frozen(args)

    def add(self, text: str) -> Key:
        if text not in self._decoded:
            self._decoded[text] = self.decode(text)
            self._unindexed.append(text)
        return self._decoded[text]

    def compatible(self, text: str) -> dict[Key, float]:
        if self._unindexed:
            # The core indexes the keys of records, so each key goes in as a record with no result.
            lines = (json.dumps({"i": [[key, ""], []]}) for key in self._unindexed)
            self._index.read("workload keys", content="\n".join(lines).encode())
            for key, number in zip(self._unindexed, column(self._index, "workload"), strict=True):
                self._by_number[number].add(self._decoded[key])
            self._index.clear()
            self._unindexed.clear()
        found = self._index.compatible(text)
        return {key: factor for number, factor in found for key in self._by_number[number]}


class Best:
    """``entries[label][name][arguments]`` is (item, cost). A label is a target key or a model."""

    def __init__(self) -> None:
        self.entries: dict[str, dict[Any, dict[Any, tuple[Any, float]]]] = {}
        self._arrival: dict[tuple[str, Key], int] = {}

    def get(self, label: str, key: Key) -> tuple[Any, float] | None:
        return self.entries.get(label, {}).get(key[0], {}).get(key[1])

    def put(self, label: str, key: Key, item: Any, cost: float) -> None:
        self.entries.setdefault(label, {}).setdefault(key[0], {})[key[1]] = item, cost
        self._arrival.setdefault((label, key), len(self._arrival))

    def offer(self, label: str, key: Key, item: Any, cost: float) -> None:
        held = self.get(label, key)
        if held is None or cost < held[1]:
            self.put(label, key, item, cost)

    def nearest(self, label: str, factors: dict[Key, float]) -> Any:
        """Return the item with the lowest cost x factor, the earliest of equals, or None."""
        keys = (key for key in factors if (label, key) in self._arrival)
        scaled = [
            (held[0], held[1] * factors[key])
            for key in sorted(keys, key=lambda key: self._arrival[label, key])
            if (held := self.get(label, key))
        ]
        return min(scaled, key=lambda entry: entry[1])[0] if scaled else None
