"""Going on from a large database. The times that this takes are in benches/large_database.py."""

import json

import pytest
from tvm_support import BENCHES, LaterIsFaster, notes, tune_with

pytestmark = pytest.mark.usefixtures("shared_forkserver")


def test_a_large_database_counts_in_full_but_few_of_its_traces_are_parsed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHES)
    from large_database import KERNEL, grow

    tune_with(LaterIsFaster, KERNEL, tmp_path, trials=1)
    grow(tmp_path, 1000)
    earlier, parsed, loads = notes(tmp_path), [], json.loads

    def counting(text, **options):
        parsed.append("SampleCategorical" in str(text))
        return loads(text, **options)

    with monkeypatch.context() as patch:
        patch.setattr(json, "loads", counting)
        result = tune_with(LaterIsFaster, KERNEL, tmp_path, trials=1004)

    assert (result.trials, result.new_trials, result.warnings) == (1004, 3, ())
    assert 0 < sum(parsed) < 400
    tried = [(note["sketch"], note["point"]) for note in earlier]
    assert not any((note["sketch"], note["point"]) in tried for note in notes(tmp_path)[1001:])
