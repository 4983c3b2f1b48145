"""What programs and people rely on: names, signatures, flags, and how commands behave."""

import dataclasses
import importlib
import importlib.util
import inspect
import json
import os
import pkgutil
import re
import shlex
import subprocess
import sys
import typing
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import tunebook
from tunebook._cli import main

PINNED = Path(__file__).with_name("interface.txt")
STORED = Path(__file__).parent / "stored/0.1/db"
NEVER_BUILT_BY_USERS = {
    "Found",
    "KernelResult",
    "Knobs",
    "RankModel",
    "Record",
    "Records",
    "TuneResult",
}
PROGRAM = Path(sys.executable).with_name("tunebook")


def public_modules():
    found = pkgutil.walk_packages(tunebook.__path__, "tunebook.")
    return ["tunebook", *(module.name for module in found if "._" not in module.name)]


def signature(function):
    bare = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in bare.parameters.values()]
    text = str(bare.replace(parameters=parameters, return_annotation=bare.empty))
    return re.sub(r"<[^<>]*>", "...", text)


def members(name, value, seen):
    """Describe a class or function, and the result classes that it hands out."""
    if inspect.ismodule(value) or not callable(value) or value in seen:
        yield name
        return
    seen.add(value)
    value = getattr(value, "_cls", value)  # TVM wraps its databases
    if inspect.isclass(value):
        is_result = name.startswith("result ") or value.__name__ in NEVER_BUILT_BY_USERS
        is_built = "__init__" in vars(value) and not is_result
        yield f"{name}{signature(value.__init__) if is_built else ''}"
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        fields = {field.name: field.type for field in fields if not field.name.startswith("_")}
        own = {n: m for n, m in vars(value).items() if not n.startswith("_")}
        for member in sorted({*fields, *own}):
            method = getattr(own.get(member), "__func__", own.get(member))
            yield f"{name}.{member}{signature(method) if inspect.isfunction(method) else ''}"
        kinds = fields.values()
    else:
        yield f"{name}{signature(value)}"
        kinds = [inspect.signature(value).return_annotation]
    for kind in (inner for outer in kinds for inner in (outer, *typing.get_args(outer))):
        if dataclasses.is_dataclass(kind) and kind not in seen:
            yield from members(f"result {kind.__name__}", kind, seen)


def interface():
    seen = set()
    for name in public_modules():
        module = importlib.import_module(name)
        for export in module.__all__:
            yield from members(f"{name}.{export}", getattr(module, export), seen)
    for name, command in sorted(main.commands.items()):
        for parameter in command.params:
            spellings = "/".join(parameter.opts + parameter.secondary_opts)
            choices = "|".join(getattr(parameter.type, "choices", ()))
            yield f"$ tunebook {name} {spellings} {choices}".rstrip()


def test_the_public_names_signatures_and_flags_are_the_pinned_ones():
    """A release may add lines and optional arguments, and remove only names that no manual showed.

    To pin a change, run this file as a script. A removal also goes in the changelog.
    """
    assert list(interface()) == PINNED.read_text().splitlines()


@pytest.mark.parametrize("name", main.commands)
def test_each_help_fits_80_columns_and_has_an_example_that_parses(name, tmp_path, monkeypatch):
    shown = CliRunner().invoke(main, [name, "--help"], prog_name="tunebook").stdout
    assert max(map(len, shown.splitlines())) <= 80
    assert "--json" in shown
    words = shlex.split(re.search(rf"Example:\n +tunebook {name}(.*)", shown)[1])
    monkeypatch.chdir(tmp_path)
    for word in (word for word in words if re.fullmatch(r"[\w-]+\.\w+", word)):
        Path(word).touch()
    Path("smollm2").mkdir()  # the model's folder in the example of `generate`
    main.commands[name].make_context(name, words)


def test_an_option_means_the_same_in_every_command():
    kinds = {}
    for command in main.commands.values():
        for option in (p for p in command.params if isinstance(p, click.Option)):
            kind = option.name, option.is_flag, option.multiple, option.type.name
            if option.name not in ("output", "inputs"):  # a file for some, a folder for others
                assert kinds.setdefault(option.opts[-1], kind) == kind, (command.name, option.name)


def test_version_completion_and_a_closed_pipe():
    def run(*arguments, **settings):
        env = os.environ | settings
        return subprocess.run([PROGRAM, *arguments], env=env, capture_output=True, text=True).stdout

    assert run("--version") == f"tunebook, version {tunebook.__version__}\n"
    assert "complete -o nosort" in run(_TUNEBOOK_COMPLETE="bash_source")
    words = {"COMP_WORDS": "tunebook tune m.onnx --tuner dr", "COMP_CWORD": "4"}
    assert run(_TUNEBOOK_COMPLETE="bash_complete", **words) == "plain,droplet\n"

    for command in (["export"], ["stats"], ["best", "--json"]):
        reader, writer = os.pipe()
        os.close(reader)
        done = subprocess.run([PROGRAM, *command, STORED], stdout=writer, stderr=subprocess.PIPE)
        os.close(writer)
        assert done.stderr == b""


def test_doctor_reports_the_machine_and_names_what_is_missing(monkeypatch):
    facts = json.loads(CliRunner().invoke(main, ["doctor", "--json"]).stdout)
    assert facts["tvm"].startswith("0.27")
    assert facts["target"].startswith("llvm -mcpu=")
    assert facts["noise"] > 0
    # The tests need every extra but PyTorch's.
    missing = [] if importlib.util.find_spec("onnxscript") else ["torch"]
    assert (facts["problems"], facts["missing_extras"]) == ([], missing)

    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.setenv("CXX", "absent")
    examined = CliRunner().invoke(main, ["doctor"])
    refused = CliRunner().invoke(main, ["stats", str(STORED), "--cluster", "tcp://127.0.0.1:1"])
    assert (examined.exit_code, refused.exit_code) == (1, 1)
    assert "needs a C compiler" in examined.stderr
    assert "pip install 'tunebook[dask]'" in examined.stdout
    assert "pip install 'tunebook[dask]'" in refused.stderr


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in interface()))
