"""The jobs that measure a choice about a graph, on the part of the graph that it affects."""

from dataclasses import dataclass

from tunebook._kernels.choices import Site

#: The shape and the data type of each input.
Inputs = tuple[tuple[tuple[int, ...], str], ...]


@dataclass(frozen=True)
class BuildCutout:
    """Prepare a cut-out from one pass on, and build it. Gives False if ``site`` does not arise."""

    #: A file with the cut-out and its weights, pickled.
    cutout: str
    first_pass: str
    target: str
    site: Site
    #: Any other site takes its default.
    answers: dict[Site, str]
    #: The logs whose records its kernels take, as they would in ``compile``.
    logs: tuple[str, ...]
    library: str


@dataclass(frozen=True)
class RaceCutouts:
    """Check libraries against the first, and time them in turns.

    Gives each one's samples, or its ``Failure``. Samples in the same place are of the same turn.
    """

    libraries: tuple[str, ...]
    #: One entry for each of the sizes that matter. A sample is the geometric mean over them.
    inputs: tuple[Inputs, ...]
    #: The size of the whole model's weights, which pass through the caches between two uses of one.
    model_bytes: int


def weights_file(library: str) -> str:
    """Return where the weights are that a cut-out's library takes after its inputs."""
    return f"{library}.npz"
