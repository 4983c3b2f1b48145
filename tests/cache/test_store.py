"""The cache of libraries, with plain files in their place."""

import json
import os
import stat

import pytest
from click.testing import CliRunner

from tunebook import TunebookError
from tunebook._cache import digests
from tunebook._cache.store import Cache, key_of
from tunebook._cli import main


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.delenv("TUNEBOOK_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TUNEBOOK_CACHE_SIZE", "3.5KB")


def fetch(name, size=1000):
    """Return whether the entry had to be made."""
    made = []

    def make(library):
        made.append(library.write_bytes(bytes(size)))
        return {"model": name}

    assert len(Cache().fetch(key_of(name), make, lambda entry: entry.library.read_bytes())) == size
    return bool(made)


def names():
    return sorted(entry.notes["model"] for entry in Cache().entries())


def test_the_least_recently_used_go_first_and_the_newest_always_stays():
    for age, name in enumerate("abc"):
        assert fetch(name)
        for file in Cache().folder.glob(f"{key_of(name)}.*"):
            os.utime(file, (age, age))
    assert not fetch("a")
    assert fetch("d")
    assert names() == ["a", "c", "d"]
    assert fetch("large", 9000)
    assert names() == ["large"]


@pytest.mark.parametrize(
    "damage", [lambda f: f.write_text("{"), lambda f: f.with_suffix(".so").unlink()]
)
def test_a_damaged_entry_is_made_again(damage):
    fetch("a")
    damage(Cache().folder / f"{key_of('a')}.json")
    assert [fetch("a"), fetch("a")] == [True, False]


def test_a_failure_leaves_nothing_behind():
    with pytest.raises(ZeroDivisionError):
        Cache().fetch(key_of(), lambda library: library.write_text("half") / 0, print)
    assert not list(Cache().folder.iterdir())


def test_it_is_private_even_inside_a_shared_folder(tmp_path, monkeypatch):
    (tmp_path / "tunebook").mkdir(0o755)
    fetch("a")
    paths = [Cache().folder, *Cache().folder.iterdir()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o600, 0o600]
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o777)
    folder = Cache(shared).folder
    assert (folder.parent, stat.S_IMODE(folder.stat().st_mode)) == (shared, 0o700)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(TunebookError, match="is not this user's folder"):
        Cache()


def test_a_file_is_hashed_again_only_after_a_change(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_TICK_S", -1)
    (model := tmp_path / "net.onnx").write_bytes(b"\x08\x07")
    first = digests.digest_of(model, Cache())
    assert first == digests.digest_of(b"\x08\x07", Cache())
    with monkeypatch.context() as patch:
        patch.delattr("hashlib.file_digest")
        assert digests.digest_of(model, Cache()) == first
    model.write_bytes(b"\x08\x07\x28\x01")
    assert digests.digest_of(model, Cache()) != first


def test_the_command_lists_and_clears_only_its_own_files():
    def run(*words):
        result = CliRunner().invoke(main, ["cache", *words])
        assert result.exit_code == 0, result.output
        return result.stdout

    fetch("net.onnx")
    (other := Cache().folder / "mine.so").touch()
    assert "net.onnx" in run()
    assert [entry["model"] for entry in json.loads(run("--json"))["entries"]] == ["net.onnx"]
    assert run("--clear").startswith("Removed 1 model")
    assert list(Cache().folder.iterdir()) == [other]
