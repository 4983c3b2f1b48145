"""Draws curves as inline SVG, which needs no script and no plotting library."""

import math
from collections.abc import Callable, Mapping, Sequence

from tunebook._report.curves import Curve
from tunebook._report.runs import Band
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


class _Axes:
    """Places times against trials or seconds."""

    def __init__(self, end: float, low: float, high: float, *, is_time: bool) -> None:
        self._end, self._is_time, self._is_log = end, is_time, high / low > _WIDE
        margin = max(0.08 * (high - low), 0.005 * high)
        self._low, self._high = (
            (low / 1.2, high * 1.2) if self._is_log else (low - margin, high + margin)
        )

    def x(self, value: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * value / self._end

    def y(self, value: float) -> float:
        scale: Callable[[float], float] = math.log if self._is_log else float
        share = (scale(value) - scale(self._low)) / (scale(self._high) - scale(self._low))
        return _BOTTOM - (_BOTTOM - _TOP) * min(share, 1)

    def figure(self, title: str, behind: str, in_front: str) -> str:
        x, y, end = self.x, self.y, self._end
        parts = [
            f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_RIGHT}"/>'
            f'<text x="{_LEFT - 8}" y="{y(tick) + 4:.1f}" text-anchor="end">{duration(tick)}</text>'
            for tick in (_log_ticks if self._is_log else _even_ticks)(self._low, self._high)
        ]
        units = ((3600, 4 * 3600, " h"), (60, 240, " min"), (1, 0, " s"))
        size, _, unit = next(u for u in units if end >= u[1]) if self._is_time else (1, 0, "")
        parts += [
            f'<text x="{x(tick * size):.1f}" y="{_BOTTOM + 18}" text-anchor="middle">'
            f"{tick:,.0f}{unit}</text>"
            for tick in _even_ticks(0, end / size, smallest=1)
        ]
        return (
            f"<figure><figcaption>{title}{' (logarithmic)' if self._is_log else ''}</figcaption>"
            f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">'
            f"{behind}{''.join(parts)}{in_front}</svg></figure>"
        )


def chart(curve: Curve, title: str, *, is_time: bool) -> str:
    """Return a figure. The title must be markup already."""
    axes = _Axes(curve[-1][0], curve[-1][1], curve[0][1], is_time=is_time)
    line = _steps(curve, axes.x, axes.y)
    area = f'<path class="area" d="{line}V{_BOTTOM}H{axes.x(curve[0][0]):.1f}Z"/>'
    return axes.figure(title, area, f'<path class="line" d="{line}"/>')


def colour(number: int) -> str:
    """Return a style that sets the colour of a band. The golden angle keeps any few apart."""
    return f'style="--accent:hsl({(217 + 137.5 * number) % 360:.0f} 70% 46%)"'


def bands(drawn: Mapping[int, Band], title: str, *, is_time: bool) -> str:
    """Return a figure with a line for each median, over the area from the lowest to the highest."""
    end, low = max(b[-1][0] for b in drawn.values()), min(b[-1][1] for b in drawn.values())
    # The first trials can be so slow that they would flatten the part where the searches differ.
    early = (next((high for x, *_, high in b if x >= end / 10), b[-1][3]) for b in drawn.values())
    high = min(max(band[0][3] for band in drawn.values()), max(*early, 2 * low))
    axes, areas, lines = _Axes(end, low, high, is_time=is_time), [], []
    for number, band in reversed(list(drawn.items())):
        lowest, middle, highest = ([(own[0], own[n]) for own in band] for n in (1, 2, 3))
        back = "".join(f"V{axes.y(value):.1f}H{axes.x(at):.1f}" for at, value in reversed(lowest))
        if lowest != highest:
            outline = _steps(highest, axes.x, axes.y) + back
            areas.append(f'<path class="band" {colour(number)} d="{outline}Z"/>')
        lines.append(f'<path class="line" {colour(number)} d="{_steps(middle, axes.x, axes.y)}"/>')
    return axes.figure(title, "".join(areas), "".join(lines))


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
