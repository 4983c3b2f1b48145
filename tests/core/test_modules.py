"""The Rust modules do not use one another in a circle. import-linter checks Python's."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

RUST = Path(__file__).parents[2] / "rust"


def paths_in(file, module):
    """Yield each path that the file's code names, from the crate's root."""
    code = re.sub(r"//.*", "", file.read_text().partition("#[cfg(test)]")[0])
    starts = {"crate": (), "super": module[:-1], "self": module}
    for prefix, ends in re.findall(r"((?:\w+::)+)(\w+|\{[^;]*\})", code):
        first, *middle = prefix.split("::")[:-1]
        for end in re.findall(r"\w+", ends):
            yield *starts.get(first, (*module, first)), *middle, end


@pytest.mark.parametrize("crate", ["core", "runtime", "bindings"])
def test_no_rust_modules_use_one_another_in_a_circle(crate):
    source = RUST / crate / "src"
    files = {
        (file.parent if file.stem == "mod" else file.with_suffix(""))
        .relative_to(source)
        .parts: file
        for file in source.rglob("*.rs")
    }

    def home(path):
        return path if path in files or not path else home(path[:-1])

    uses = {name: set(map(home, paths_in(file, name))) - {name} for name, file in files.items()}
    assert any(used & files.keys() for used in uses.values())
    TopologicalSorter(uses).prepare()  # raises CycleError, which names the modules
