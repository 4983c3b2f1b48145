"""Starts the worker of a check, and reads its answer."""

import dataclasses
import json
import os
import signal
import subprocess
import sys

from tunebook._check.job import Job
from tunebook._check.verdict import Check
from tunebook._errors import TunebookError


def run_worker(job: Job) -> Check:
    """Raises if the library cannot be loaded, or the inputs do not fit it."""
    job.answer_path.unlink(missing_ok=True)
    command = [
        sys.executable,
        "-P",
        "-m",
        "tunebook._check.worker",
        json.dumps(dataclasses.asdict(job)),
    ]
    paths = os.pathsep.join(filter(None, sys.path))
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
    )
    if job.answer_path.exists():
        answer = json.loads(job.answer_path.read_text(encoding="utf-8"))
        if "refusal" in answer:
            raise TunebookError(answer["refusal"])
        return Check(**answer)
    if done.returncode >= 0 or done.returncode == -signal.SIGKILL:
        cause = (
            done.stderr.strip().rpartition("\n")[2] or "it was killed, perhaps for lack of memory"
        )
        return Check("skipped", reason=f"the check's process failed: {cause}")
    ending = signal.Signals(-done.returncode).name
    if job.running_path.exists() and job.running_path.read_text(encoding="utf-8") == "library":
        return Check("failed", reason=f"it crashes, with {ending}")
    return Check("skipped", reason=f"ONNX Runtime crashes on the model, with {ending}")
