"""The command that offers this machine as a remote device."""

import click

from tunebook._cli import options
from tunebook._cli.output import json_option, plain, print_json, warn
from tunebook._units import counted


@click.command()
@click.option("--rpc", metavar="HOST:PORT", help="The RPC tracker to join.")
@click.option("--key", metavar="KEY", help="This device's key.  [default: TVM_TRACKER_KEY]")
@click.option("--host", required=True, help="This machine's address, to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="[default: any free one]"
)
@options.threads
@json_option
def serve(
    rpc: str | None, key: str | None, host: str, port: int, threads: int | None, as_json: bool
) -> None:
    """Be a device of an RPC tracker, and survive kernels that crash.

    It runs any code that it is sent, so listen only on a network that you trust.

    \b
    Example:
      tunebook serve --rpc 10.0.0.5:9190 --key pi5 --host 10.0.0.6
    """
    from tunebook._measure import rpc_server
    from tunebook._measure.tracker import Tracker

    tracker = Tracker.chosen(rpc, key)
    if tracker is None:
        raise click.UsageError("give the tracker with --rpc, and this device's key with --key")

    def on_listening(port: int, threads: int) -> None:
        if as_json:
            print_json({"host": host, "port": port, "key": tracker.key, "threads": threads})
        else:
            on = f"at {host}:{port} with {counted(threads, 'thread')}"
            click.echo(plain(f"Serving {tracker.key} {on}, for {tracker}."))

    def on_failure(cause: str) -> None:
        warn(f"a session failed, and the server goes on: {cause}")

    rpc_server.serve(tracker, host, port, threads, on_listening, on_failure)
