"""Answers a first guess at the command line: a file in place of a command, or another word."""

import difflib
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from tunebook._cli.output import plain

_MODEL_SUFFIXES = {".onnx", ".pt2", ".py"}
_CHECKPOINT_SUFFIXES = {".pt", ".pth", ".safetensors", ".ckpt", ".gguf", ".tflite", ".h5", ".pb"}
_LOG_SUFFIXES = {".json", ".jsonl", ".log", ".gz", ".xz", ".zst"}

#: What other tools call each job.
_SYNONYMS = {
    "compile": ("build", "convert", "optimize", "optimise"),
    "check": ("verify", "validate", "test"),
    "tune": ("autotune", "search"),
    "run": ("bench", "benchmark", "time", "infer", "predict"),
    "info": ("inspect", "show", "describe"),
    "tasks": ("kernels", "list"),
    "diff": ("compare",),
    "--help": ("help",),
    "--version": ("version",),
}


def advice_for(word: str, commands: Sequence[str]) -> str:
    """Say what to type in place of ``word``, which is not a command."""
    shown, path = plain(word), Path(word)
    quoted, suffix = shlex.quote(shown), path.suffix.lower()
    if suffix in _MODEL_SUFFIXES:
        library = shlex.quote(plain(f"{path.stem}.so"))
        return _choices(
            f"{shown} looks like a model",
            {
                f"compile {quoted} -o {library}": "make a fast library of it",
                f"tune {quoted} --db db": "search for faster kernels",
            },
        )
    if suffix in _CHECKPOINT_SUFFIXES:
        return (
            f"tunebook cannot read a {suffix} file. Export the model to ONNX, or save it with "
            "torch.export.save, and give that file to `tunebook compile`."
        )
    if suffix in (".so", ".dylib"):
        return _choices(
            f"{shown} looks like a library",
            {
                f"run {quoted}": "time it",
                f"info {quoted}": "see what it takes and gives",
                f"profile {quoted}": "see where its time goes",
            },
        )
    # A command's name has no dot or slash, and a folder may well be named like a misspelt one.
    is_path = bool(suffix) or os.sep in word
    if not is_path and (command := _nearest(word.lower(), commands)):
        return f"there is no command '{shown}'. Did you mean `tunebook {command}`?"
    if suffix in _LOG_SUFFIXES or os.path.isdir(word):  # noqa: PTH112 (it never raises)
        return _choices(
            f"{shown} looks like a tuning log or a database",
            {
                f"stats {quoted}": "count its records",
                f"report {quoted} -o report.html": "see them as a web page",
            },
        )
    return f"there is no command '{shown}'. `tunebook --help` lists the commands."


def _nearest(word: str, commands: Sequence[str]) -> str | None:
    meanings = {other: command for command, others in _SYNONYMS.items() for other in others}
    meanings |= {command: command for command in commands}
    close = difflib.get_close_matches(word, meanings, n=1, cutoff=0.66)
    return meanings[close[0]] if close else None


def _choices(subject: str, purposes: dict[str, str]) -> str:
    width = max(map(len, purposes))
    lines = (f"  tunebook {words:{width}}  # {purpose}" for words, purpose in purposes.items())
    return "\n".join([f"{subject}. Put a command before it:", *lines])
