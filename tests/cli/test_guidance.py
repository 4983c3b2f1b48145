"""What the command line tells a user who does not know it yet."""

import fnmatch
import json
import logging
import re
import shlex
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from tunebook._cli import example_of, libraries, main, verbose


def answer(*words, status=2):
    result = CliRunner().invoke(main, words, prog_name="tunebook", catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_the_help_gives_every_command_an_example_and_cuts_nothing():
    shown = answer("--help", status=0).stdout
    assert max(map(len, shown.splitlines())) <= 80
    assert "...\n" not in shown.partition("\n")[2]
    listed = dict(re.findall(r"^  (\w+) +.*\n +tunebook (\w+)", shown, re.MULTILINE))
    assert listed == {name: name for name in main.commands}


@pytest.mark.parametrize(
    ("name", "commands"),
    [
        ("my model.onnx", ["compile", "tune"]),
        ("net.PT2", ["compile", "tune"]),
        ("lib.so", ["run", "info", "profile"]),
        ("log.json", ["stats", "report"]),
        ("log.json.gz", ["stats", "report"]),
        ("db", ["stats", "report"]),
    ],
)
def test_a_file_in_place_of_a_command_gets_commands_that_parse(
    tmp_path, monkeypatch, name, commands
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).touch() if "." in name else (tmp_path / name).mkdir()
    offered = re.findall(r"^  tunebook (.*)", answer(name).stderr, re.MULTILINE)
    lines = [shlex.split(line, comments=True) for line in offered]
    assert [line[:2] for line in lines] == [[command, name] for command in commands]
    for command, *words in lines:
        main.commands[command].make_context(command, words)


@pytest.mark.parametrize(
    ("word", "wanted"),
    [
        ("compiel", "`tunebook compile`"),
        ("TUNE", "`tunebook tune`"),
        ("distil", "`tunebook distill`"),
        ("build", "`tunebook compile`"),
        ("benchmark", "`tunebook run`"),
        ("help", "`tunebook --help`"),
        ("xyzzy", "`tunebook --help` lists"),
        ("weights.safetensors", "Export the model to ONNX"),
        ("a\x1b[2Jb", "'a\\x1b[2Jb'"),
    ],
)
def test_another_word_gets_the_command_that_was_meant(word, wanted):
    assert wanted in answer(word).stderr
    assert wanted in json.loads(answer(word, "--json").stdout)["error"]


def test_an_error_says_what_to_do_next(tmp_path):
    assert example_of(main.commands["compile"]) in answer("compile", "model.onnx").stderr
    log = tmp_path / "log.json"
    assert "Check the path" in answer("stats", str(log), status=1).stderr
    log.write_text(json.dumps({"i": [['["f"]', "llvm"], [[], []]], "r": [[1], 0, 1, 1]}) + "\n{\n")
    assert "`tunebook repair`" in answer("stats", str(log), "--strict", status=1).stderr


@pytest.mark.parametrize("length", [1, 40, 41, 200])
def test_a_shortened_name_still_selects_its_kernel(length):
    name = ("fused_matmul_add" * 20)[:length]
    assert len(libraries._as_glob(name)) == min(length, 40)
    assert fnmatch.fnmatchcase(name, libraries._as_glob(name))


def test_progress_names_every_late_step_and_thins_out_a_count(monkeypatch, capsys):
    steps = {0.5: "early", 3: "part %d", 3.1: "part %d", 5.5: "part %d", 5.6: "linking"}
    monkeypatch.setattr(verbose, "time", SimpleNamespace(monotonic=iter([0, *steps]).__next__))
    handler = verbose._Progress()
    for number, step in enumerate(steps.values()):
        fields = {"msg": step, "args": (number,) * step.count("%"), "levelno": logging.INFO}
        handler.emit(logging.makeLogRecord(fields))
    shown = [line.partition(" s  ")[2] for line in capsys.readouterr().err.splitlines()]
    assert shown == ["part 1", "part 3", "linking"]
