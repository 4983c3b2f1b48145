"""The pieces that every part of the page is made of.

Text from a log enters the page through ``text`` alone. Every other argument is markup already.
"""

import html
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_LONGEST_TEXT, _MOST_BARS = 2000, 8
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def text(value: object, longest: int = _LONGEST_TEXT) -> str:
    whole = str(value)
    shown = whole if len(whole) <= longest else f"{whole[:longest]}..."
    return html.escape(_UNPRINTABLE.sub("\ufffd", shown))


def facts(values: Mapping[str, str]) -> str:
    """Return a row of large figures, each above its meaning."""
    cells = (f"<div><b>{value}</b><span>{name}</span></div>" for name, value in values.items())
    return f'<div class="cards facts">{"".join(cells)}</div>'


def cards(figures: Sequence[str]) -> str:
    return f'<div class="cards">{"".join(figures)}</div>' if any(figures) else ""


def bar(share: float, full: str = "100%", kind: str = "") -> str:
    return f'<span class="bar {kind}" style="width:calc({full}*{share:.3f})"></span>'


def bars(title: str, values: Mapping[str, Any], show: Callable[[Any], str], kind: str = "") -> str:
    """Return a figure of the largest values. Their names may come from a log."""
    if not values:
        return ""
    entries = sorted(values.items(), key=lambda entry: -entry[1])
    if len(entries) > _MOST_BARS:
        entries[_MOST_BARS - 1 :] = [("others", sum(v for _, v in entries[_MOST_BARS - 1 :]))]
    largest = max(value for _, value in entries)
    rows = (
        f"<tr><th>{text(name, 60)}<td>{bar(value / largest)}<td>{show(value)}"
        for name, value in entries
    )
    table = f'<table class="bars {kind}">{"".join(rows)}</table>'
    return f"<figure><figcaption>{title}</figcaption>{table}</figure>"
