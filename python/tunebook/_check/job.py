"""What a check's worker is asked to do, and the files through which it answers."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Job:
    #: An empty folder, for the worker's files.
    folder: str
    library: str
    #: The ONNX file to compare with. With none, the library only runs.
    model: str | None = None
    #: An ``.npz`` file, or a folder of them. With none, inputs are made up.
    inputs: str | None = None
    #: The ranges from which made-up inputs take their sizes.
    bounds: dict[str, tuple[int, int]] = field(default_factory=dict)
    threads: int | None = None
    is_timed: bool = False
    finds_cliffs: bool = False
    keeps_outputs: bool = False
    #: The model's values that the library gives, if they are not its outputs.
    values: list[str] | None = None
    #: For a library for ``x86-64``, the level to run. With none, it picks the best.
    level: str | None = None
    #: The worker is stopped after this long.
    timeout_s: float = 300.0

    @property
    def answer_path(self) -> Path:
        return Path(self.folder, "answer.json")

    @property
    def outputs_path(self) -> Path:
        return Path(self.folder, "outputs.npz")

    @property
    def failing_inputs_path(self) -> Path:
        return Path(self.folder, "failing.npz")

    @property
    def running_path(self) -> Path:
        """Holds "library" or "reference", so that a crash or a hang is blamed on the right one."""
        return Path(self.folder, "running")
