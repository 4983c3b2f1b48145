"""Runs every benchmark once, and writes its table into docs/benchmarks.md. `make bench` calls this.

    python benches/run.py DATA [PART ...]

A part is skipped, and keeps its table, if the folder DATA lacks what it needs:

    zoo/            from zoo.py and samples.py
    families/       from families.py
    llm/            SmolLM2-135M-Instruct in 4 bits, from onnxruntime-genai's builder
    llm.gguf        the same in Q4_0, for llama.cpp; optional
    packages/venv/  an environment with tunebook and the packages that packages.py names

OpenVINO, onnxruntime-genai and llama-bench must be installed too.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import figures
from common import HERE, LIBRARIES, THREADS, WORK

PAGE = HERE.parent / "docs/benchmarks.md"


def parts(data):
    """Return each part's script and arguments. Those that are paths must exist."""
    zoo, gguf = data / "zoo", data / "llm.gguf"
    return {
        "families": ["hunt.py", data / "families"],
        "generation": ["generation.py", data / "llm", *["--gguf", gguf] * gguf.exists()],
        "own kernels": ["own_kernels.py", "--time", "20"],
        "models": ["zoo_speed.py", zoo],
        "sizes": ["ranges.py", zoo],
        "x86-64": ["portable.py", zoo],
        "packages": ["packages.py", data / "packages"],
        "tuners": ["tuner_live.py"],
        "quantised": ["quantised.py", zoo],
        "logs": ["logs.py"],
        "tuning": ["zoo_tuned.py", zoo],
        "regret": [
            "tuner_regret.py",
            "auto",
            "xgb",
            "ga",
            "droplet",
            "ga-dqn",
            "--trials",
            "100",
            "--seeds",
            "3",
        ],
    }


def machine():
    facts = dict(re.findall(r"(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    sets = {"avx2": "AVX2", "avx512f": "AVX-512", "avx512_vnni": "VNNI", "avx512_bf16": "bfloat16"}
    has, lacks = (
        ", ".join(name for flag, name in sets.items() if (flag in facts["flags"].split()) == wanted)
        for wanted in (True, False)
    )
    names = "tunebook", "onnxruntime", "openvino", "onnxruntime-genai"
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in names)
    lacks = lacks and f"; no {lacks}"
    processor = f"{facts['model name']} (family {facts['cpu family']}; {has}{lacks})"
    return f"Taken on {THREADS} cores of an {processor}, with {versions}."


def main(data, *names):
    if not names:
        shutil.rmtree(LIBRARIES, ignore_errors=True)
    os.environ["TUNEBOOK_CACHE_DIR"] = str(LIBRARIES / "cache")
    figures.fill(PAGE, "machine", machine())
    failed = []
    for name, (script, *arguments) in parts(Path(data)).items():
        if name not in (names or [name]):
            continue
        if absent := [a for a in arguments if isinstance(a, Path) and not a.exists()]:
            print(f"Skipped {name}: {absent[0]} is absent.", flush=True)
            continue
        python = arguments[0] / "venv/bin/python" if name == "packages" else sys.executable
        started, command = time.monotonic(), [python, "-B", HERE / script, *arguments]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        print(f"{name}, in {time.monotonic() - started:.0f} s:\n{done.stdout}", flush=True)
        failed += [name] * bool(done.returncode)
        if not done.returncode and "\n|" in done.stdout:
            figures.fill(PAGE, name, done.stdout[done.stdout.index("\n|") :])
        if not done.returncode and name == "models":
            models = json.loads((WORK / "zoo.json").read_bytes())
            figures.fill(HERE.parent / "README.md", "headline", figures.headline(models))
            (PAGE.parent / "speed.svg").write_text(figures.chart(models), encoding="utf-8")
    sys.exit(f"These failed, and keep their old tables: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
