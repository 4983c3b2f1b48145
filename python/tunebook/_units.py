"""How times and counts are written for people."""

from collections.abc import Sequence


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.4g} {unit}"
    return f"{seconds * 1e6:.4g} us"


def percent(share: float) -> str:
    """Write a share with two significant digits, or three if it has them exactly."""
    value = float(f"{100 * share:.3g}")
    value = value if abs(value - 100 * share) < 1e-9 else float(f"{100 * share:.2g}")
    return f"{value:.10f}".rstrip("0").rstrip(".") + "%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], shown: int) -> str:
    more = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {more} more" if more > 0 else "")


def knobs_text(knobs: dict[str, object]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in knobs.items())
