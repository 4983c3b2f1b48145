"""The command that lists and clears the cache of compiled models."""

import time
from typing import TYPE_CHECKING, Any

import click

from tunebook._cli.output import json_option, plain, print_json, print_table
from tunebook._units import counted, percent

if TYPE_CHECKING:
    from tunebook._cache.store import Entry


@click.command()
@click.option("--clear", is_flag=True, help="Remove every entry. Loaded models go on working.")
@json_option
def cache(clear: bool, as_json: bool) -> None:
    """List or clear the cache of compiled models.

    `generate`, the stand-in for ONNX Runtime and torch.compile keep their libraries there.
    TUNEBOOK_CACHE_DIR moves it, and TUNEBOOK_CACHE_SIZE bounds it.

    \b
    Example:
      tunebook cache
    """
    from tunebook._cache.store import Cache

    store = Cache()
    models = [_described(e) for e in store.entries() if "model" in e.notes or e.library.exists()]
    size = sum(entry.bytes for entry in (store.clear() if clear else store.entries()))
    if as_json:
        totals = {"folder": str(store.folder), "bytes": size, "limit_bytes": store.limit_bytes}
        print_json(totals | {"removed" if clear else "entries": models})
        return
    amount = f"{counted(len(models), 'model')}, {_megabytes(size)}"
    if clear:
        click.echo(plain(f"Removed {amount}, from {store.folder}."))
        return
    if models:
        print_table(("last used", "size", "model", ""), map(_row, models), "<><<")
        click.echo()
    click.echo(plain(f"{store.folder} holds {amount} of at most {_megabytes(store.limit_bytes)}."))


def _described(entry: "Entry") -> dict[str, Any]:
    facts = {name: entry.notes.get(name) for name in ("model", "threads", "max_error", "refusal")}
    library = str(entry.library) if entry.library.exists() else None
    return facts | {"library": library, "bytes": entry.bytes, "used_at": entry.used_at}


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    details = [counted(model["threads"], "thread")] if model["threads"] else []
    details += [f"max error {percent(model['max_error'])}"] if model["max_error"] else []
    details += ["refused"] if model["refusal"] else []
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(model["used_at"]))
    return used, _megabytes(model["bytes"]), model["model"] or "", ", ".join(details)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
