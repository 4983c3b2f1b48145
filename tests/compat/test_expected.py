"""TVM 0.19's own answers on real logs."""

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
