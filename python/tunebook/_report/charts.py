"""Draws curves as inline SVG, which needs no script and no plotting library."""

import math
from collections.abc import Callable, Sequence

from tunebook._report.summary import Curve
from tunebook._units import duration, percent

_WIDTH, _HEIGHT = 520, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 502, 12, 204
# Times that span more than this factor get a logarithmic axis.
_WIDE = 8


def _steps(curve: Curve, x: Callable[[float], float], y: Callable[[float], float]) -> str:
    rest = "".join(f"H{x(at):.1f}V{y(value):.1f}" for at, value in curve[1:])
    return f"M{x(curve[0][0]):.1f} {y(curve[0][1]):.1f}{rest}"


def _even_ticks(low: float, high: float, smallest: float = 0) -> list[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(smallest, next(n * power for n in (1, 2, 5, 10) if n * power * 5 >= high - low))
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    leads = (1, 2, 5) if high / low < 200 else (1,)
    ticks = [n * 10.0**power for power in powers for n in leads if low <= n * 10.0**power <= high]
    return ticks[:: 1 + len(ticks) // 8]


def chart(curve: Curve, title: str, *, is_time: bool) -> str:
    """Return a figure. The title must be markup already."""
    end, high, low = curve[-1][0], curve[0][1], curve[-1][1]
    is_log = high / low > _WIDE
    margin = max(0.08 * (high - low), 0.005 * high)
    high, low = (high * 1.2, low / 1.2) if is_log else (high + margin, low - margin)
    scale: Callable[[float], float] = math.log if is_log else float

    def x(value: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * value / end

    def y(value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (scale(value) - scale(low)) / (scale(high) - scale(low))

    parts = [
        f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_RIGHT}"/>'
        f'<text x="{_LEFT - 8}" y="{y(tick) + 4:.1f}" text-anchor="end">{duration(tick)}</text>'
        for tick in (_log_ticks if is_log else _even_ticks)(low, high)
    ]
    units = ((3600, 4 * 3600, " h"), (60, 240, " min"), (1, 0, " s"))
    size, _, unit = next(u for u in units if end >= u[1]) if is_time else (1, 0, "")
    parts += [
        f'<text x="{x(tick * size):.1f}" y="{_BOTTOM + 18}" text-anchor="middle">'
        f"{tick:,.0f}{unit}</text>"
        for tick in _even_ticks(0, end / size, smallest=1)
    ]
    line = _steps(curve, x, y)
    return (
        f"<figure><figcaption>{title}{' (logarithmic)' if is_log else ''}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">'
        f'<path class="area" d="{line}V{_BOTTOM}H{x(curve[0][0]):.1f}Z"/>{"".join(parts)}'
        f'<path class="line" d="{line}"/></svg></figure>'
    )


def scatter(points: Sequence[tuple[float, float]], budget: float, title: str) -> str:
    """Return a figure of errors and speeds, with the last point filled and the budget marked."""
    end = 1.08 * min(max(budget, *(error for error, _ in points)), _WIDE * budget)
    speeds = [speed for _, speed in points]
    low, high = 0.95 * min(speeds), 1.05 * max(speeds)

    def x(error: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * min(error / end, 1)

    def y(speed: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (speed - low) / (high - low)

    parts = [
        f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_RIGHT}"/>'
        f'<text x="{_LEFT - 12}" y="{y(tick) + 4:.1f}" text-anchor="end">{tick:.3g}&times;</text>'
        for tick in _even_ticks(low, high)
    ]
    parts += [
        f'<text x="{x(tick):.1f}" y="{_BOTTOM + 18}" text-anchor="middle">{percent(tick)}</text>'
        for tick in _even_ticks(0, end)
    ]
    parts += [
        f'<path class="limit" d="M{x(budget):.1f} {_TOP}V{_BOTTOM}"/>'
        f'<text x="{x(budget) - 6:.1f}" y="{_BOTTOM - 6}" text-anchor="end">allowed</text>'
    ]
    parts += [
        f'<circle class="{"kept" if number == len(points) else "line"}" r="5" cx="{x(error):.1f}" '
        f'cy="{y(speed):.1f}"><title>{percent(error)}, {speed:.2f}&times;</title></circle>'
        for number, (error, speed) in enumerate(points, 1)
    ]
    return (
        f"<figure><figcaption>{title}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">'
        f"{''.join(parts)}</svg></figure>"
    )


def sparkline(curve: Curve) -> str:
    if not curve:
        return ""
    end, low = curve[-1][0], curve[-1][1]
    # A gain of a few percent should look small, so the scale spans at least a factor of 1.5.
    span = max(math.log(curve[0][1] / low), math.log(1.5))
    line = _steps(
        curve, lambda at: 80 * at / end, lambda value: 18 - 16 * math.log(value / low) / span
    )
    return f'<svg viewBox="0 0 80 20" aria-hidden="true"><path class="line" d="{line}"/></svg>'
