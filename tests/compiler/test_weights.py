"""Kernels read a library's weights where its file is mapped."""

import ctypes
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest
import tvm
import tvm_ffi.libinfo
from tvm import relax
from tvm_support import HOST, invoke, relax_model, run_executable

import tunebook
from tunebook._compiler import link

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only ELF libraries are laid out")

RNG = np.random.default_rng(0)
# The first has an odd length, so the next needs padding.
SMALL_INTEGERS = RNG.integers(-9, 9, (331, 77), "int8")
TABLE = RNG.random((4099, 3), "float32")
IDS = np.array([330, 0, 7])


def compiled(table=TABLE, target=HOST):
    def outputs(builder, ids):
        arrays = SMALL_INTEGERS, table, table.copy()
        first, second, equal = map(relax.const, arrays)
        rows = [relax.op.take(weight, ids, 0) for weight in (first, second)]
        return [*rows, relax.op.take(equal, relax.op.add(ids, ids), 0), relax.const(-table)]

    return tunebook.compile(relax_model(outputs, ([3], "int64")), target=target)


def assert_right(outputs, table=TABLE):
    expected = SMALL_INTEGERS[IDS], table[IDS], table[2 * IDS], -table
    for found, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.fixture(scope="module")
def model():
    return compiled()


@pytest.fixture(scope="module")
def library(model, tmp_path_factory):
    model.export_library(path := tmp_path_factory.mktemp("weights") / "net.so")
    return path


def test_the_library_is_right_in_stock_tvm_and_in_ours_and_so_is_the_executable(model, library):
    assert_right(run_executable(tvm.runtime.load_module(str(library)), IDS))
    assert_right(tunebook.load(library)(IDS).values())
    assert_right(run_executable(model, IDS))
    assert "tunebook_weight" not in invoke("profile", library, "--repeat", 1).stdout


def test_each_weight_is_stored_once_and_read_in_place_at_an_aligned_address(library):
    module = tvm.runtime.load_module(str(library))
    machine, addresses = relax.VirtualMachine(module, tvm.cpu()), []

    def watch(_, name, is_before, result, *arguments):
        if name == "tunebook_weight" and not is_before:
            addresses.append(result.data_ptr())

    machine.set_instrument(watch)
    machine["main"](tvm.runtime.tensor(IDS))

    assert len(addresses) == 3
    assert addresses[1] == addresses[2]
    assert [address % 64 for address in addresses] == [0] * 3
    assert ctypes.string_at(addresses[1], TABLE.nbytes) == TABLE.tobytes()
    maps = (m for m in psutil.Process().memory_maps(grouped=False) if m.path == str(library))
    ranges = [range(*(int(end, 16) for end in each.addr.split("-"))) for each in maps]
    assert all(any(address in own for own in ranges) for address in addresses)
    assert library.read_bytes().count(TABLE.tobytes()) == 1


def test_a_loaded_model_keeps_its_weights_when_its_file_is_replaced_or_removed(library, tmp_path):
    old = tunebook.load(path := shutil.copy(library, tmp_path / "net.so"))
    compiled(TABLE + 1).export_library(path)
    new = tunebook.load(path)
    path.unlink()
    assert_right(old(IDS).values())
    outputs = new(IDS)
    del new
    assert_right(outputs.values(), TABLE + 1)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_compiler_for_cpp_links_it_too(model, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "g++")
    monkeypatch.setattr(link, "_LARGE_BYTES", 100)
    model.export_library(tmp_path / "net.so")
    assert_right(tunebook.load(tmp_path / "net.so")(IDS).values())


def test_tvms_own_export_still_serves_for_its_options(model, tmp_path):
    model.export_library(tmp_path / "net.so", options=["-O1"])
    assert_right(tunebook.load(tmp_path / "net.so")(IDS).values())


FIRST_WEIGHT = """
#include <dlfcn.h>
#include <stdio.h>
#include <tvm/ffi/c_api.h>
int main(void) {
  TVMFFISafeCallType weight = dlsym(dlopen("./net.so", RTLD_LAZY), "__tvm_ffi_tunebook_weight");
  TVMFFIAny number = {.type_index = kTVMFFIInt}, result = {0};
  if (weight(0, &number, 1, &result) || result.type_index != kTVMFFIDLTensorPtr) return 1;
  DLTensor *tensor = result.v_ptr;
  return !fwrite(tensor->data, tensor->strides[0], tensor->shape[0], stdout);
}
"""


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")),
    reason="gcc-aarch64-linux-gnu and qemu-user are not installed",
)
@pytest.mark.parametrize("is_large", [False, True])
def test_a_library_for_arm_describes_a_weight_as_tvms_headers_do(is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(link, "_LARGE_BYTES", 100)
    compiled(target="llvm -mtriple=aarch64-linux-gnu").export_library(tmp_path / "net.so")
    # Between the code and its tables or its data, 2 GB would put those out of its reach.
    sections = subprocess.check_output(["readelf", "-SW", tmp_path / "net.so"], text=True)
    assert (sections.find(".lrodata") > sections.index(".bss")) == is_large
    (tmp_path / "main.c").write_text(FIRST_WEIGHT)
    headers = [f"-I{folder}" for folder in tvm_ffi.libinfo.include_paths()]
    subprocess.run(["aarch64-linux-gnu-gcc", *headers, "main.c"], cwd=tmp_path, check=True)
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "a.out"]
    assert subprocess.check_output(command, cwd=tmp_path) == SMALL_INTEGERS.tobytes()
