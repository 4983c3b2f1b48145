"""The command that checks an installation."""

import importlib.util
import platform
import shlex
from typing import Any

import click

from tunebook import __version__
from tunebook._cli.output import json_option, plain, print_json
from tunebook._errors import EXTRAS, TunebookError, install_command
from tunebook._runtime import cuda
from tunebook._runtime.threads import thread_count

_NOISY = 0.15


def _version(package: str) -> str | None:
    from importlib import metadata  # slow to import, and every command loads this module

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _examine() -> dict[str, Any]:
    facts: dict[str, Any] = {"tunebook": __version__, "python": platform.python_version()}
    facts |= {"tvm": _version("apache-tvm"), "tvm_ffi": _version("apache-tvm-ffi")}
    facts |= dict.fromkeys(("target", "threads", "noise", "linker", "cuda_lacks"))
    facts["missing_cuda_packages"] = cuda.missing_packages()
    facts["missing_extras"] = [
        e for e, module in EXTRAS.items() if not importlib.util.find_spec(module)
    ]
    facts["problems"] = []
    try:
        from tunebook._compiler import link
        from tunebook._measure.noise import timing_noise
        from tunebook._tvm import targets

        target, threads = targets.resolve(), thread_count()
        hidden = ",".join(map(str, target.attrs.get("mattr", ())))
        options = f"-mcpu={target.attrs['mcpu']}" + (f" -mattr={hidden}" if hidden else "")
        facts |= {"target": f"llvm {options}", "threads": threads}
        facts["cuda_lacks"] = targets.cuda_lack()
        facts["noise"] = timing_noise(target, threads)
        facts["linker"] = shlex.join(link.linker(target))
    except TunebookError as error:
        facts["problems"].append(str(error))
    return facts


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check this installation and this machine.

    \b
    Example:
      tunebook doctor
    """
    facts = _examine()
    if as_json:
        print_json(facts)
    else:
        lines = {"tunebook": facts["tunebook"], "Python": facts["python"]}
        lines |= {"TVM": facts["tvm"] or "missing", "tvm-ffi": facts["tvm_ffi"] or "missing"}
        lines |= {name: facts[name] for name in ("target", "threads", "linker") if facts[name]}
        if (noise := facts["noise"]) is not None:
            advice = "; stop other work, or raise --repeat" if noise > _NOISY else ""
            lines["timing noise"] = f"{noise:.1%} spread{advice}"
        for extra in EXTRAS:
            is_missing = extra in facts["missing_extras"]
            lines[f"extra {extra}"] = (
                f"missing: {install_command(extra)}" if is_missing else "ready"
            )
        lines["extra cuda"] = "ready"
        if packages := facts["missing_cuda_packages"]:
            lines["extra cuda"] = f"missing {', '.join(packages)}: {install_command('cuda')}"
        if facts["cuda_lacks"] is not None:
            lines["CUDA GPU"] = facts["cuda_lacks"] or "ready"
        for name, value in lines.items():
            click.echo(f"{name:15}{plain(str(value))}")
    if facts["problems"]:
        raise click.ClickException(facts["problems"][0])
