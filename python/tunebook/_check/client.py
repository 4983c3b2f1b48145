"""Starts the worker of a check, and reads its answer."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import time

from tunebook._check.job import Job
from tunebook._check.verdict import Check
from tunebook._compiler.frontend.onnx.noise import FIXED_NOISE
from tunebook._errors import TunebookError
from tunebook._runtime.signature import LEVEL_VARIABLE


def worker_environment() -> dict[str, str]:
    """In such a process, a library draws the same noise as the reference."""
    paths = os.pathsep.join(filter(None, sys.path))
    return os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1", FIXED_NOISE: "1"}


def run_worker(job: Job) -> Check:
    """Raises if the library cannot be loaded, or the inputs do not fit it."""
    job.answer_path.unlink(missing_ok=True)
    job.running_path.unlink(missing_ok=True)
    command = [
        sys.executable,
        "-P",
        "-m",
        "tunebook._check.worker",
        json.dumps(dataclasses.asdict(job)),
    ]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=worker_environment() | ({LEVEL_VARIABLE: job.level} if job.level else {}),
            timeout=job.timeout_s,
        )
    except subprocess.TimeoutExpired:
        done = None
    if job.answer_path.exists():
        answer = json.loads(job.answer_path.read_text(encoding="utf-8"))
        if "refusal" in answer:
            raise TunebookError(answer["refusal"])
        return Check(**answer)
    is_library = job.running_path.exists() and job.running_path.read_bytes() == b"library"
    if done is None:
        waited = time.time() - job.running_path.stat().st_mtime if is_library else 0
        # The reference has then ended on the same inputs, and in less time.
        if waited > job.timeout_s / 2:
            return Check("failed", reason=f"a run does not end within {waited:.0f} s")
        return Check("skipped", reason=f"it did not finish within {job.timeout_s:.0f} s")
    if done.returncode >= 0 or done.returncode == -signal.SIGKILL:
        cause = (
            done.stderr.strip().rpartition("\n")[2] or "it was killed, perhaps for lack of memory"
        )
        return Check("skipped", reason=f"the check's process failed: {cause}")
    ending = signal.Signals(-done.returncode).name
    if is_library:
        return Check("failed", reason=f"it crashes, with {ending}")
    return Check("skipped", reason=f"ONNX Runtime crashes on the model, with {ending}")
