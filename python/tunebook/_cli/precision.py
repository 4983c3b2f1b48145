"""Says what came of ``--max-error``."""

from tunebook._cli.output import plain
from tunebook._runtime.signature import Precision
from tunebook._units import counted, percent


def formats(precision: Precision) -> str:
    shares = sorted(precision.shares.items(), key=lambda entry: -entry[1])
    return ", ".join(f"{_rounded(share)} {name}" for name, share in shares)


def _rounded(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def error(precision: Precision) -> str:
    allowed = f"where {percent(precision.max_error)} is allowed"
    if precision.error is None:
        return f"not measured, {allowed}"
    inputs = (
        counted(precision.samples, "held-out sample") if precision.samples else "made-up inputs"
    )
    return f"{percent(precision.error)} against {precision.reference} on {inputs}, {allowed}"


def summary(precision: Precision) -> str:
    lines = [f"Arithmetic: {formats(precision)}."] if precision.is_narrow else []
    lines += [] if precision.error is None else [f"Error: {error(precision)}."]
    return "\n".join(map(plain, filter(None, [*lines, precision.note])))
