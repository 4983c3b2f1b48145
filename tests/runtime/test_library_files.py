"""A library's file may be damaged, or written over while it is loaded."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from tvm import relax
from tvm_support import invoke, relax_model

import tunebook
from tunebook import TunebookError, _scratch
from tunebook._runtime import copies, elf

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they are about ELF libraries")

# Long enough for the checksum to be shared among threads.
TABLE, IDS = np.random.default_rng(0).random((20000, 64), "float32"), np.array([0, 19999])


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    """Two libraries of one length, which take rows of TABLE and of TABLE + 1."""
    path, found = tmp_path_factory.mktemp("libraries") / "net.so", []
    for table in TABLE, TABLE + 1:
        rows = lambda _, ids, table=table: [relax.op.take(relax.const(table), ids, 0)]  # noqa: E731
        tunebook.compile(relax_model(rows, ([2], "int64"))).export_library(path)
        found.append(path.read_bytes())
    return found


@pytest.fixture
def library(contents, tmp_path):
    (tmp_path / "net.so").write_bytes(contents[0])
    return tmp_path / "net.so"


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


def version_of(model):
    (rows,) = model(IDS).values()
    return [np.array_equal(rows, TABLE[IDS] + n) for n in (0, 1)].index(True)


@pytest.mark.parametrize("mode", ["wb", "r+b"], ids=["as cp does", "in place"])
@pytest.mark.parametrize("has_folder", [True, False])
def test_writing_over_a_loaded_library_changes_only_later_loads(
    mode, has_folder, library, contents, monkeypatch
):
    if not has_folder:
        monkeypatch.setattr(os, "ST_NOEXEC", -1)
    old = tunebook.load(library)
    with library.open(mode) as file:
        assert version_of(old) == 0
        file.write(contents[1])
    assert [version_of(old), version_of(tunebook.load(library))] == [0, 1]


def test_a_load_that_overlaps_a_rename_does_not_mislead_later_ones(library, contents, monkeypatch):
    read_layout = elf.read_layout

    def renaming(file):
        library.with_name("new.so").write_bytes(contents[1])
        library.with_name("new.so").replace(library)
        return read_layout(file)

    with monkeypatch.context() as patch:
        patch.setattr(elf, "read_layout", renaming)
        overlapped = tunebook.load(library)
    assert [version_of(overlapped), version_of(tunebook.load(library))] == [0, 1]


def test_a_library_that_changes_while_it_is_copied_is_refused(library, temporary, monkeypatch):
    share = copies._share

    def changing(*arguments):
        with library.open("r+b") as file:
            os.pwrite(file.fileno(), b"changed", TABLE.nbytes // 2)
        share(*arguments)

    monkeypatch.setattr(copies, "_share", changing)
    with pytest.raises(TunebookError, match="damaged"):
        tunebook.load(library)
    assert not list(temporary.iterdir())


SERVICE = "import sys, tunebook; model = tunebook.load(sys.argv[1]); print(flush=True); input()"


def test_processes_share_one_copy_which_goes_with_the_last(library, contents, temporary):
    command, pipes = [sys.executable, "-c", SERVICE, library], {"stdin": -1, "stdout": -1}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        assert first.stdout.readline() == second.stdout.readline() == b"\n"
        (copy,) = temporary.iterdir()
        for service in first, second:
            assert copy in [Path(m.path) for m in psutil.Process(service.pid).memory_maps()]
        first.communicate(b"\n")
        assert copy.exists()
        second.kill()
    # What a killed process leaves is not trusted.
    copy.write_bytes(contents[1])
    model = tunebook.load(library)
    assert version_of(model) == 0
    del model
    assert not list(temporary.iterdir())


def zeroed(content, start, length):
    return content[:start] + bytes(length) + content[start + length :]


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def test_any_damage_is_refused(library, contents):
    whole, size = contents[0], len(contents[0])
    mark = whole.index(b"GNU\0tnb1")
    damages = [
        *(lambda n=n: zeroed(whole, size - n, n) for n in (64, 4096, size // 2, size - 64)),
        *(lambda n=n: zeroed(whole, n, 512) for n in (64, mark // 512 * 512, 4096, size // 2)),
        *(lambda n=n: flipped(whole, n) for n in (*range(4, 64), mark + 8, mark + 20, size - 1)),
        *(lambda n=n: flipped(whole, n) for n in range(70, size, size // 10)),
        lambda: whole.replace(b"\n", b"\r\n"),
        lambda: whole.replace(b"\r\n", b"\n"),
        lambda: whole.replace(b"\r", b"\n"),
        lambda: whole[: size // 2] + contents[1][size // 2 :],
    ]
    good = tunebook.load(library)  # its copy must not hide the damage
    for damage in damages:
        library.write_bytes(damage())
        with pytest.raises(TunebookError, match=r"damaged|cut short|processors"):
            tunebook.load(library)
    for command in "info", "run", "profile":
        assert "damaged" in invoke(command, library, status=1).output
    assert version_of(good) == 0


def test_a_stripped_library_loads_and_is_still_checked(library):
    subprocess.run(["strip", library], check=True)
    assert version_of(tunebook.load(library)) == 0
    library.write_bytes(flipped(library.read_bytes(), TABLE.nbytes // 2))
    with pytest.raises(TunebookError, match="checksum"):
        tunebook.load(library)


KILLED = """
import os, pathlib, sys
from tunebook import _scratch

with _scratch.replacing(pathlib.Path(sys.argv[1])) as draft:
    draft.write_bytes(b"weights")
    os.kill(os.getpid(), 9)
"""


def test_compiling_keeps_the_mode_syncs_first_and_clears_up_after_a_killed_one(
    library, monkeypatch
):
    library.chmod(0o640)
    subprocess.run([sys.executable, "-c", KILLED, library])
    assert len(list(library.parent.iterdir())) == 2
    old, synced, sync = library.stat().st_ino, [], os.fsync

    def noting(file):
        synced.append((os.fstat(file).st_ino, library.stat().st_ino))
        sync(file)

    monkeypatch.setattr(os, "fsync", noting)
    with _scratch.Folder(library.parent) as in_use:
        invoke("compile", "softmax:1x2", "-o", library)
        assert {*library.parent.iterdir()} == {library, in_use}
    assert (library.stat().st_ino, old) in synced
    assert library.stat().st_mode & 0o777 == 0o640


FULL_DISK = """
import resource, sys
from tunebook._cli import main

resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
main(sys.argv[1:])
"""


def test_outputs_that_cannot_be_written_leave_the_earlier_file(library, temporary):
    (folder := library.parent / "outputs").mkdir()
    (link := folder / "link.npz").symlink_to(outputs := folder / "outputs.npz")
    arguments = ["run", library, "--repeat", "1", "--outputs", link]
    invoke(*arguments)
    earlier, model = outputs.read_bytes(), tunebook.load(library)  # so that its copy is there
    done = subprocess.run([sys.executable, "-c", FULL_DISK, *arguments], capture_output=True)
    assert b"link.npz: File too large" in done.stderr
    assert (outputs.read_bytes(), {*folder.iterdir()}) == (earlier, {link, outputs})
    assert version_of(model) == 0
