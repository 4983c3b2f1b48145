"""TVM 0.19's own answers on real logs."""

import itertools
import json
import lzma
from pathlib import Path

import pytest

from tunebook.compat import auto_scheduler, autotvm

SHARED = Path(__file__).parents[3] / "shared"


def answers(name):
    path = SHARED / "expected" / name
    if not path.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"{path} is absent"))]
    return [pytest.param(a, id=a["file"]) for a in map(json.loads, path.read_text().splitlines())]


@pytest.mark.parametrize("expected", answers("ansor.jsonl"))
def test_ansor(expected):
    path = SHARED / "corpus" / expected["file"]
    _, results = auto_scheduler.RecordReader(path).read_lines()
    assert len(results) == expected["records"]
    assert sum(result.error_no != 0 for result in results) == expected["failed"]

    history = auto_scheduler.ApplyHistoryBest(path)
    for query in expected["queries"]:
        history.include_compatible = query["include_compatible"]
        state = history.query(query["target"], query["workload_key"], True, None, "main")
        assert (state and state._line.number) == query["line"], query


@pytest.mark.parametrize("expected", answers("autotvm.jsonl"))
def test_autotvm(expected):
    path = SHARED / "corpus" / expected["file"]
    results = [result for _, result in autotvm.load_from_file(path)]
    assert len(results) == expected["records"]
    assert sum(result.error_no != 0 for result in results) == expected["failed"]

    content = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
    lines, history = content.decode().split("\n"), autotvm.ApplyHistoryBest(path)
    for query in expected["queries"]:
        like, _ = autotvm.record.decode(lines[query["like_line"] - 1])
        config = history._query_inside(like.target, like.task.workload)
        assert (config and config._line.number) == query["line"], query


@pytest.mark.parametrize("folder", ["ansor", "autotvm"])
def test_the_start_of_every_real_log_survives_being_encoded_anew(folder):
    paths = sorted((SHARED / "corpus" / folder).glob("*/*"))
    if not paths:
        pytest.skip(f"{SHARED / 'corpus'} is absent")
    for path in paths:
        with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as file:
            lines = [line for line in itertools.islice(file, 6) if line.startswith("{")]
        for line in lines:
            if folder == "ansor":
                inp, result = auto_scheduler.load_record_from_string(line)
                rebuilt = auto_scheduler.MeasureInput(inp.task, inp.state)
                text = auto_scheduler.dump_record_to_string(rebuilt, result)
                again, outcome = auto_scheduler.load_record_from_string(text)
                assert (again.task, again.state) == (inp.task, inp.state), path
            else:
                inp, result = autotvm.record.decode(line)
                text = autotvm.record.encode(inp, result._replace(timestamp=1))
                again, outcome = autotvm.record.decode(text)
                assert str(again.config) == str(inp.config), path
                assert again.task.workload == inp.task.workload, path
            assert outcome.error_no == result.error_no, path
            assert outcome.error_no or outcome.costs == result.costs, path
