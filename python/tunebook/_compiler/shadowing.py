"""Python imports ``NAME.so`` as the module ``NAME``, so a library's name can hide a module."""

import importlib.machinery
import sys
from pathlib import Path


def shadowing_warnings(library: Path) -> list[str]:
    name, dot, suffix = library.name.partition(".")
    if dot + suffix not in importlib.machinery.EXTENSION_SUFFIXES or not name.isidentifier():
        return []
    if library.with_name(f"{name}.py").exists():
        hidden = f"{name}.py"
    elif _is_installed(name, library.parent.resolve()):
        hidden = f"the installed module {name}"
    else:
        return []
    return [
        f"{library.name} hides {hidden}: in its folder, `import {name}` finds the library and "
        f"fails. Give it another name, such as {name}-model.so."
    ]


def _is_installed(name: str, folder: Path) -> bool:
    if name in sys.builtin_module_names:  # no file can hide these
        return False
    elsewhere = [entry for entry in sys.path if Path(entry).resolve() != folder]
    usual = importlib.machinery.PathFinder
    # An editable install brings a finder of its own.
    specs = [usual.find_spec(name, elsewhere)]
    specs += (finder.find_spec(name, None) for finder in sys.meta_path if finder is not usual)
    # Any folder passes for a namespace package, so only one in site-packages counts.
    return any(
        spec.origin or "-packages" in str(spec.submodule_search_locations) for spec in specs if spec
    )
