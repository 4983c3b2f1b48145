"""Runs the manual's examples as written, but on a small model, briefly, and on 127.0.0.1."""

import contextlib
import json
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from language_models import by_concat, decoder, export, write_tokenizer
from onnx import TensorProto, helper
from tvm_support import Net, invoke

import tunebook
from tunebook._cli import example_of, main
from tunebook._measure.tracker import Tracker

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = re.compile(r"^```(console|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
#: The pages whose printed sentences do not depend on what a search happens to find.
STEADY = {"README.md", "models.md", "precision.md", "serving.md", "troubleshooting.md"}
MATMUL = ["matmul_add", 1024, 1024, 1024, "float32"]


def stand_in_for_minilm():
    """Has MiniLM's inputs and output, and next to no work."""
    net = Net()
    names = "input_ids", "attention_mask", "token_type_ids"
    shape = ["batch_size", "sequence_length"]
    net.inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, shape) for name in names]
    words = net.op("Gather", net.weights(8000, 384), "input_ids")
    for name in names[1:]:  # the graph must relate their sizes, or each would have its own
        words = net.op("Add", words, net.op("Gather", net.weights(128, 384), name))
    return net.model(net.op("Tanh", words, name="last_hidden_state"))


@pytest.fixture(scope="module")
def belongings(tmp_path_factory):
    """What the examples take a reader to have."""
    folder = tmp_path_factory.mktemp("belongings")
    net = Net(input=[1, 3, 224, 224])
    net.op("Conv", "input", net.weights(8, 3, 2, 2), strides=[8, 8], name="logits")
    onnx.save(net.model("logits"), folder / "model.onnx")
    net = Net(states=["batch", "length", 8])
    onnx.save(net.model(net.op("Tanh", "states")), folder / "encoder.onnx")
    onnx.save(stand_in_for_minilm(), folder / "minilm.onnx")
    sizes = "--dim", "batch_size=1", "--dim", "sequence_length=1..512"
    invoke("compile", folder / "minilm.onnx", *sizes, "--no-check", "-o", folder / "minilm.so")
    for name in "smollm2", "smollm2-4bit":
        write_tokenizer(export(folder / name, decoder(by_concat)))
    np.savez(folder / "in.npz", input=np.ones((1, 3, 224, 224), "float32"))
    (folder / "samples").mkdir()
    names = "input_ids", "attention_mask", "token_type_ids"
    np.savez(folder / "samples/0.npz", **dict.fromkeys(names, np.arange(128)[None]))
    (folder / "logs").mkdir()
    ansor = {"i": [[json.dumps(MATMUL), "llvm"], [[], []]], "r": [[0.1], 0, 1, 1]}
    config = {"index": 1, "code_hash": None, "entity": [["tile_x", "sp", [-1, 4]]]}
    autotvm = {"input": ["llvm", "dense", [8], {}], "config": config, "result": [[0.1], 0, 1, 1]}
    (folder / "logs/ansor.json").write_text(json.dumps(ansor) + "\n")
    (folder / "cut.json").write_text(f"{json.dumps(ansor)}\n{json.dumps(ansor)[:30]}")
    (folder / "logs/autotvm.log").write_text(json.dumps(autotvm | {"version": 0.2}) + "\n")
    shutil.copytree(ROOT / "tests/api/data/tvm-0.26", folder / "old-db")
    shutil.copytree(ROOT / "tests/release/stored/0.1/db", folder / "other-db")
    shutil.copytree(folder / "other-db", folder / "db")
    return folder


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def adapted(text):
    text = re.sub(r"10\.0\.0\.\d+", "127.0.0.1", text.replace("\\\n", ""))
    text = re.sub(r"--time \w+", "--trials 1", re.sub(r"time_s=\d+", "trials=1", text))
    text = re.sub(r"llvm -mtriple=aarch64[^'\"]*", "llvm", text)
    ports = defaultdict(free_port)
    text = re.sub(r"--port (9190|9090)", r"\g<0> --port-end 65536", text)
    return re.sub(r"\b(9190|9090|8786)\b", lambda port: ports[port[0]], text)


def stop(process):
    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def wait_for_port(server, port):
    while all(c.laddr.port != port for c in psutil.net_connections() if c.status == "LISTEN"):
        assert server.poll() is None
        time.sleep(0.1)


def wait_for_devices(words):
    host, _, port = words[words.index("--rpc") + 1].partition(":")
    for _ in range(600):
        with contextlib.suppress(tunebook.TunebookError):
            return Tracker(host, int(port), words[words.index("--key") + 1]).count_devices()
        time.sleep(0.1)
    raise AssertionError("the documented commands started no device")


def wording(line):
    """Return a printed line without its numbers and units, which differ from run to run."""
    return re.sub(r"\d([\d.,e+-]*\d)?( [um]?s\b)?|(?<=thread)s|(?<=run)s", "", line)


def run_command(line, servers):
    """Return what a command of ours printed."""
    program, *words = shlex.split(line, comments=True)
    path = Path(sys.executable).with_name(program)
    if program == "tunebook" and words[-1] != "&":
        if "--rpc" in words:
            wait_for_devices(words)
        return invoke(*words).stdout
    if words[-1] == "&":
        assert "--host 127.0.0.1" in line
        environment = os.environ | {"TMPDIR": str(Path.cwd())}
        servers.callback(stop, server := subprocess.Popen([path, *words[:-1]], env=environment))
        if "--port" in words:
            wait_for_port(server, int(words[words.index("--port") + 1]))
    elif program not in ("pip", "curl", "make"):  # .ci/try-package installs and downloads
        subprocess.run([path, *words], check=True)
    return ""


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCKS.search(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run_in_order(
    page, belongings, tmp_path, monkeypatch, capsys, request
):
    if page.name in STEADY | {"templates.md"}:
        request.getfixturevalue("shared_forkserver")
    monkeypatch.chdir(shutil.copytree(belongings, tmp_path / "work"))
    names = {}
    with contextlib.ExitStack() as servers:
        for language, block in BLOCKS.findall(adapted(page.read_text())):
            if language == "python":
                exec(compile(block, page.name, "exec"), names)
                said = re.findall(r"^print\(.*\)  # (.*)", block, re.MULTILINE)
                assert set(said) <= set(capsys.readouterr().out.splitlines())
            for line, shown in re.findall(r"^\$ (.*)\n((?:[^$\n].*\n|\n)*)", block, re.MULTILINE):
                printed = run_command(line, servers).splitlines()
                # A stand-in has no layer that would gain from fewer bits.
                if page.name in STEADY and not re.search("tunebook tune|--max-error", line):
                    sentences = re.findall(r"^(?!.*--max-error)[A-Z].*\w\.$", shown, re.MULTILINE)
                    assert set(map(wording, sentences)) <= set(map(wording, printed))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("shared_forkserver")
def test_the_examples_of_the_help_run_in_order(belongings, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(belongings, tmp_path / "work"))
    for name, command in main.commands.items():
        if name != "serve":  # it never ends; the page on other machines runs it
            invoke(*shlex.split(adapted(example_of(command)))[1:])


@pytest.mark.usefixtures("shared_forkserver")
def test_the_demo_compiles_checks_tunes_and_calls_a_model(tmp_path, capsys):
    demo, printed = runpy.run_path(str(ROOT / "examples/demo.py")), []
    demo["main"](tmp_path, lambda line: printed.append(invoke(*adapted(line).split()[1:]).stdout))
    assert "".join(printed).count("It matches ONNX Runtime") == 3
    assert "a random image is of class" in capsys.readouterr().out
    assert "Tuning report" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("script", "arguments", "expected"),
    [
        ("own_pipeline.py", ["db", "2"], "matches NumPy"),
        ("mine_logs.py", ["logs"], "matmul"),
        ("tune_function.py", [], "block"),
        ("own_template.py", ["runs", "2", "1"], "matches NumPy"),
    ],
)
@pytest.mark.usefixtures("shared_forkserver")
def test_the_example_scripts_run(
    belongings, tmp_path, monkeypatch, capsys, script, arguments, expected
):
    monkeypatch.chdir(shutil.copytree(belongings, tmp_path / "work"))
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    assert expected in capsys.readouterr().out


def test_the_reference_has_every_command_flag_and_name():
    text = (ROOT / "docs/reference.md").read_text()
    flags = {flag for command in main.commands.values() for p in command.params for flag in p.opts}
    wanted = {*main.commands, *tunebook.__all__, *tunebook.search.__all__}
    wanted |= {flag for flag in flags if flag.startswith("--")}
    assert {word for word in wanted if not re.search(rf"(?<![\w-]){word}(?![\w-])", text)} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https:)([^#)]*)#?([^)]*)\)", BLOCKS.sub("", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
