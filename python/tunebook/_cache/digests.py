"""The digest of an ONNX model and its external weights. An unchanged file is read only once."""

import hashlib
import os
import time
from pathlib import Path

from tunebook._cache.store import Cache, Entry, Notes, key_of

# A file that is written twice within one tick of its file system's clock keeps its times.
_TICK_S = 2.0


def stamp_of(path: Path) -> tuple[int, ...]:
    """Return what any change to a file alters. Programs can set its mtime, but not its ctime."""
    found = path.stat()
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def digest_of(model: Path | bytes, cache: Cache) -> str:
    if isinstance(model, bytes):
        return key_of(hashlib.sha256(model).hexdigest(), [])
    own = _of_file(model, cache)
    return key_of(own, [f.is_file() and _of_file(f, cache) for f in _weights(model, own, cache)])


def _weights(model: Path, digest: str, cache: Cache) -> list[Path]:
    def find(_: Path) -> Notes:
        from tunebook._external_weights import locations_in  # onnx is slow to import

        return {"locations": locations_in(model)}

    locations = cache.fetch(key_of("weights", digest), find, _notes)["locations"]
    inside = (os.path.normpath(name) for name in locations)
    # The compiler refuses weights that lie outside the model's folder, so they are not read here.
    return [model.parent / name for name in inside if not name.startswith((os.sep, f"..{os.sep}"))]


def _of_file(path: Path, cache: Cache) -> str:
    def hashed(_: Path) -> Notes:
        with path.open("rb") as file:
            return {"sha256": hashlib.file_digest(file, "sha256").hexdigest()}

    stamp = stamp_of(path)
    if time.time() - stamp[-1] / 1e9 > _TICK_S and os.access(cache.folder, os.W_OK):
        key = key_of("digest", str(path.resolve()), stamp)
        return str(cache.fetch(key, hashed, _notes)["sha256"])
    return str(hashed(path)["sha256"])


def _notes(entry: Entry) -> Notes:
    return entry.notes
