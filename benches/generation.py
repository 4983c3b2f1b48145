"""Race `tunebook.Generator` with onnxruntime-genai, and with llama.cpp if a GGUF file is given.

    python benches/generation.py FOLDER [--gguf FILE]

FOLDER is one that genai's builder wrote. Each engine has its own process and every core, and is
paused while another has its turn. llama.cpp is timed by its own `llama-bench`, from the PATH.
"""

import argparse
import json
import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
from common import headings, row

import tunebook
from tunebook._runtime.limits import measure_rates

CORES, ROUNDS, STEPS, PROMPTS = len(os.sched_getaffinity(0)), 5, 32, (45, 1005)


def ours(folder):
    generator = tunebook.Generator(folder, threads=CORES)
    generator.end_tokens = frozenset()
    return generator.generate


def genai(folder):
    import onnxruntime_genai as og

    config = og.Config(folder)
    options = {"session_options": {"intra_op_num_threads": CORES}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    model = og.Model(config)

    def generate(prompt, count):
        settings, length = og.GeneratorParams(model), len(prompt) + count
        settings.set_search_options(min_length=length, max_length=length)
        generator = og.Generator(model, settings)
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()
            yield generator.get_next_tokens()[0]

    return generate


def serve(engine, folder, pipe):
    generate = engine(folder)
    while length := pipe.recv():
        prompt = np.random.default_rng(0).integers(100, 4000, length).tolist()
        times = [time.perf_counter()]
        times += (time.perf_counter() for _ in generate(prompt, STEPS + 1))
        pipe.send((times[1] - times[0], (times[-1] - times[1]) / STEPS))


def llama_cpp(gguf, length):
    def seconds(*options):
        command = ["llama-bench", "-m", gguf, "-t", CORES, "-r", 1, "-o", "json", *options]
        done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
        return json.loads(done.stdout)[0]["avg_ns"] / 1e9

    return seconds("-p", length, "-n", 0), seconds("-p", 0, "-n", STEPS, "-d", length) / STEPS


def step_bytes(folder, length):
    """A step reads each weight once, and the keys and values so far."""
    decoder = json.loads(Path(folder, "genai_config.json").read_bytes())["model"]["decoder"]
    entries = decoder["num_hidden_layers"] * decoder["num_key_value_heads"] * decoder["head_size"]
    return Path(folder, "model.onnx.data").stat().st_size + 8 * entries * (length + STEPS // 2)


def main(folder, gguf):
    context, turns, processes = multiprocessing.get_context("spawn"), {}, []

    def start(engine):
        here, there = context.Pipe()
        (process := context.Process(target=serve, args=(engine, folder, there))).start()
        there.close()
        processes.append(process)

        def turn(length):
            os.kill(process.pid, signal.SIGCONT)
            here.send(length)
            times = here.recv()
            os.kill(process.pid, signal.SIGSTOP)
            return times

        turn(PROMPTS[0])
        return turn

    try:
        turns = {"tunebook": start(ours), "onnxruntime-genai": start(genai)}
        turns |= {"llama.cpp": lambda length: llama_cpp(gguf, length)} if gguf else {}
        times = {n: [[turn(n) for turn in turns.values()] for _ in range(ROUNDS)] for n in PROMPTS}
    finally:
        for process in processes:
            process.kill()
    headings("Tokens", "Engine", "Prompt", "Ours over it", "Steps a second", "Ours over it")
    for length, rounds in ((n, np.array(own)) for n, own in times.items()):
        for place, engine in enumerate(turns):
            prompt_s, step_s = np.median(rounds[:, place], 0)
            over = [
                f"{np.median(own):.2f} ({own.min():.2f} to {own.max():.2f})" if place else ""
                for own in (rounds[:, place] / rounds[:, 0]).T
            ]
            cells = (
                length,
                engine,
                f"{prompt_s * 1e3:.0f} ms",
                over[0],
                f"{1 / step_s:.0f}",
                over[1],
            )
            row(*cells)
    tunebook.Generator(folder)  # loads the runtime, on whose threads the rates are measured
    print()
    for length, rounds in times.items():
        read = step_bytes(folder, length)
        peak = max(measure_rates(CORES, read).far_bytes for _ in range(3))
        share = read / np.median(np.array(rounds)[:, 0, 1]) / peak
        rate = f"{share:.0%} of the {peak / 1e9:.0f} GB/s that plain reading reaches"
        print(f"After {length} tokens a step reads {read / 1e6:.0f} MB, at {rate}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--gguf")
    main(**vars(parser.parse_args()))
