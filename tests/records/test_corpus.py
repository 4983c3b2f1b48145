"""Real logs, against their stated counts and TVM 0.19's own answers."""

import json
import re

import pytest
from records.samples import MATMUL_32, SHARED, needs_corpus

import tunebook
from tunebook._records.database import Database, workload_key

pytestmark = needs_corpus
CORPUS = SHARED / "corpus"


def test_every_file_gives_its_stated_counts():
    rows = [line.split(" | ") for line in (CORPUS / "SOURCES.md").read_text().splitlines()]
    rows = [row for row in rows if len(row) == 8 and row[6].isdigit()]
    assert len(rows) == 103
    for row in rows:
        path, count, remarks = CORPUS / row[0].removeprefix("| "), int(row[6]), row[7]
        if path.name.startswith("database_workload"):
            db = Database(path.parent)
            assert sum(map(len, map(db.workloads, db.keys()))) == count, path
            continue
        stats = tunebook.stats(path, strict=True)
        assert stats.records == count, path
        for word, found in (("failed", stats.failed), ("workload", stats.workloads)):
            if stated := re.search(rf"(\d+) {word}", remarks):
                assert found == int(stated[1]), path


@pytest.mark.parametrize("format", ["ansor", "autotvm"])
def test_best_answers_as_tvm_did_on_logs_of_one_target(format, tmp_path):
    asked = 0
    for number, line in enumerate((SHARED / f"expected/{format}.jsonl").read_text().splitlines()):
        case = json.loads(line)
        records = tunebook.read(CORPUS / case["file"])
        if len(set(records.column("target"))) > 1:
            continue
        tunebook.distill(CORPUS / case["file"], output=tmp_path / str(number))
        distilled, by_line = tunebook.read(tmp_path / str(number)), {r.line: r for r in records}
        for query in case["queries"]:
            like = by_line.get(query.get("like_line"))
            key = (like.workload, like.target) if like else (query["workload_key"], query["target"])
            compatible = query.get("include_compatible", False)
            hit = records.best(*key, compatible=compatible)
            assert (hit and hit.line) == query["line"], (case["file"], query)
            again = distilled.best(*key, compatible=compatible)
            assert (again and again.text) == (hit and hit.text)
            asked += 1
    assert asked > 100


def test_a_key_outlives_tvm_releases():
    records = tunebook.read(CORPUS / "metaschedule/UnendingGlory__mlc-learning")  # TVM 0.9 and 0.10
    names = {json.loads(key)[0] for key in records.column("workload")}
    assert names == {json.loads(workload_key(MATMUL_32))[0]}
