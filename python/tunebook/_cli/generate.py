"""The command that generates text with a language model."""

import re
import time
from pathlib import Path
from typing import Any

import click

from tunebook._cli import options
from tunebook._cli.output import json_option, live_warnings, plain, print_json
from tunebook._units import counted, duration


@click.command()
@click.argument("model", type=click.Path(exists=True, path_type=Path), metavar="FOLDER_OR_MODEL")
@click.option("--prompt", required=True, metavar="TEXT", help="What to answer, or to continue.")
@click.option(
    "--max-tokens",
    type=options.POSITIVE,
    default=256,
    show_default=True,
    metavar="N",
    help="Stop after so many.",
)
@click.option(
    "--temperature",
    type=click.FloatRange(0),
    default=0.0,
    metavar="T",
    help="Draw tokens at random.  [default: take the likeliest]",
)
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1, min_open=True),
    default=1.0,
    metavar="P",
    help="Draw only from the likeliest that add up to this.",
)
@click.option("--seed", type=int, metavar="N", help="Draw the same tokens each time.")
@click.option("--chat/--no-chat", default=True, help="Use the model's chat template, if any.")
@options.max_error
@options.threads
@json_option
def generate(
    model: Path,
    prompt: str,
    chat: bool,
    max_error: float | None,
    threads: int | None,
    as_json: bool,
    **sampling: Any,
) -> None:
    """Generate text with a language model.

    Give the folder that Optimum or onnxruntime-genai's builder wrote, or an ONNX file in it. The
    first run compiles the model, and later ones load it from the cache.

    \b
    Example:
      tunebook generate smollm2 --prompt "Why is the sky blue?"
    """
    from tunebook._generation.export import read_export
    from tunebook._generation.generator import Generator
    from tunebook._generation.text import Tokenizer

    tokenizer = Tokenizer(read_export(model).folder)
    given = tokenizer.encode(prompt, chat)
    with live_warnings():
        generator = Generator(model, threads=threads, max_error=max_error)
    conversation, text_of = generator.conversation(), tokenizer.stream(given)
    tokens, text, times = [], "", [time.perf_counter()]
    for token in conversation.generate(given, **sampling):
        times.append(time.perf_counter())
        tokens.append(token)
        text += (piece := text_of(token))
        if not as_json:
            click.echo(re.sub(r"[^\n\t]+", lambda run: plain(run[0]), piece), nl=False)
    start, first, *later = times if tokens else [*times, time.perf_counter()]
    prompt_s, decode_s = first - start, later[-1] - first if later else 0.0
    if as_json:
        timings = {"prompt_tokens": len(given), "prompt_s": prompt_s, "decode_s": decode_s}
        print_json({"text": text, "tokens": tokens, **timings})
        return
    speed = f", {len(later) / decode_s:.1f} a second" if later else ""
    read = f"{counted(len(given), 'token')} in {duration(prompt_s)}"
    click.echo()
    click.echo(f"Read {read}, and wrote {len(tokens)}{speed}.", err=True)
