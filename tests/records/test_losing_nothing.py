"""No limit, no damage and no second writer costs a record."""

import gzip
import itertools
import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from records.samples import ADD, MATMUL_32, MATMUL_64, ansor, database, meta, run, write

import tunebook
from tunebook._records.database import workload_key

LARGE_HOLE = 70 << 20  # beyond the limit for a line
A, B, C, D = (ansor(cost=cost).encode() for cost in (1, 2, 3, 4))
pytestmark = pytest.mark.filterwarnings("ignore:Skipped .* damaged")


def texts(path):
    return [record.text for record in tunebook.read(path, strict=True)]


def write_with_hole(path, before, size, after):
    with path.open("wb") as file:
        file.write(before)
        file.seek(size, 1)
        file.write(after)
    return path


def at_once(*jobs):
    barrier = threading.Barrier(len(jobs))

    def start(job):
        barrier.wait()
        return job()

    with ThreadPoolExecutor(len(jobs)) as threads:
        return list(threads.map(start, jobs))


@pytest.mark.parametrize("before", [A + b"\n" + B[:50], b""], ids=["in the middle", "at the start"])
def test_repair_keeps_the_records_around_a_large_hole_in_little_memory(tmp_path, before):
    log = write_with_hole(tmp_path / "log", before, LARGE_HOLE, C + b"\n" + D + b"\n")
    size = log.stat().st_size
    for function in (tunebook.merge, tunebook.distill):
        with pytest.raises(tunebook.TunebookError, match="limit of 64 MiB"):
            function(log, output=log)
    assert log.stat().st_size == size

    tracemalloc.start()
    [done] = tunebook.repair(tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert texts(log) == ([A, C, D] if before else [C, D])
    assert (done.recovered, len(done.removed), peak < LARGE_HOLE / 4) == (1, 1, True)
    assert (tmp_path / "log.rejected").stat().st_size == len(before[-50:] + C) + LARGE_HOLE + 1


def test_a_record_beyond_the_limit_is_set_aside_whole(tmp_path):
    huge = B.replace(b"auto_unroll", b"x" * (65 << 20))
    (tmp_path / "log").write_bytes(b"\n".join([A, huge, C]))
    [done] = tunebook.repair(tmp_path / "log")
    assert done.removed[0].reason == "the line is longer than the limit of 64 MiB"
    assert texts(tmp_path / "log") == [A, C]
    assert (tmp_path / "log.rejected").read_bytes() == huge + b"\n"


def test_a_comment_does_not_hide_the_record_after_a_hole(tmp_path):
    log = write_with_hole(tmp_path / "log", A + b"\n# a comm", 100, B + b"\n")
    tunebook.repair(log)
    assert texts(log) == [A, B]


@pytest.mark.parametrize("command", ["repair", "merge"])
def test_records_are_not_misfiled_after_a_hole_that_may_hide_workloads(tmp_path, command):
    database(tmp_path, [], [meta(0), meta(1), meta(2)])
    before, after = f"{ADD}\n".encode(), f"{MATMUL_64}\n{MATMUL_64}\n".encode()
    write_with_hole(tmp_path / "database_workload.json", before, len(MATMUL_32) + 1, after)
    result = run(command, tmp_path, *(["-o", tmp_path] if command == "merge" else []))
    assert "number 2, is in or after a hole" in result.output
    assert [record.workload for record in tunebook.read(tmp_path)] == [workload_key(ADD)]
    rejected = tmp_path / "database_tuning_record.json.rejected"
    assert rejected.read_text().splitlines() == [meta(1), meta(2)]


def test_what_was_set_aside_before_stays_byte_for_byte(tmp_path):
    log, earlier = tmp_path / "log.gz", b"\x1f\x8b looks packed\rand has no ending"
    (tmp_path / "log.gz.rejected").write_bytes(earlier)
    cuts = [gzip.compress(b"{\n" + (line + b"\n") * 99)[:-9] for line in (A, B)]
    for cut, command in zip(cuts, (["repair", log], ["merge", log, "-o", log]), strict=True):
        log.write_bytes(cut)
        assert "log.gz.original" in run(*command).output
    assert (tmp_path / "log.gz.rejected").read_bytes().startswith(earlier + b"\n{\n")
    copies = ("log.gz.original.rejected", "log.gz.original-2.rejected")
    assert [(tmp_path / name).read_bytes() for name in copies] == cuts


@pytest.mark.parametrize("kind", ["log", "link", "new database", "folder"])
def test_merges_at_once_keep_every_record(tmp_path, kind):
    for number in range(8):
        if kind == "new database":
            database(tmp_path / f"in{number}", [(ADD, MATMUL_32)[number % 2]], [meta(tile=number)])
        else:
            write(tmp_path / f"in{number}", ansor(tile=number))
    for round in range(8):
        output = tmp_path / f"out{round}"
        names = [output, output]
        if kind == "link":
            names[1] = tmp_path / f"link{round}"
            names[1].symlink_to(output)
        if kind == "folder":
            output.mkdir()
            names[1] = output / "records.json"
        at_once(
            *(
                lambda n=n, name=names[n % 2]: tunebook.merge(tmp_path / f"in{n}", output=name)
                for n in range(8)
            )
        )
        assert len(texts(output)) == 8
    assert not list(tmp_path.glob(".*"))


def test_a_database_that_is_renumbered_while_it_is_read_is_read_again(tmp_path):
    database(tmp_path, [ADD, ADD, MATMUL_32], [meta(2)])
    repairs = []

    def repair_after_the_workloads(done, total):
        if done and not repairs:
            repairs.extend(tunebook.repair(tmp_path))

    records = tunebook.read(tmp_path, progress=repair_after_the_workloads)
    assert repairs[0].changed
    assert [record.workload for record in records] == [workload_key(MATMUL_32)]


# The property. Each record is told by its time, which no other record has.

WORKLOADS = [ADD, MATMUL_32, MATMUL_64]
#: What can come between two records. The first leaves them sound.
GAPS = ["\n", "", "\r\n\n", "\n# note\n", '\n{"i": [["', '\n[1,[[[["Spl\n', "\0" * 40, "\n\xff\n"]
logs = st.lists(st.tuples(st.integers(0, 2), st.sampled_from(["\n"] * 4 + GAPS)), max_size=5)
commands = st.tuples(
    st.sampled_from(["merge", "distill", "repair", "split"]), st.integers(0, 2), st.integers(0, 2)
)


def make_log(path, is_database, first, entries, costs):
    """Write a log that starts with a sound record, and return the workload of each time."""
    order, owners, text = WORKLOADS[first:] + WORKLOADS[:first], {}, ""
    for number, gap in [(0, "\n"), *entries]:
        cost = next(costs)
        owners[cost] = workload_key(order[number]) if is_database else json.dumps(["f", number])
        text += (meta(number, cost) if is_database else ansor(["f", number], cost)) + gap
    if is_database:
        # A workload that is there twice makes a rewrite renumber the records.
        database(path, [*order, order[0]], [])
        text, path = text.replace("[0,[", "[3,[", 1), path / "database_tuning_record.json"
    path.write_bytes(text.encode("latin-1"))
    return owners


def readable(path):
    return {record.cost_s: record.workload for record in tunebook.read(path)}


@settings(max_examples=40)
@given(
    is_database=st.booleans(),
    contents=st.tuples(logs, logs, logs),
    steps=st.lists(st.lists(commands, min_size=1, max_size=3), min_size=1, max_size=3),
    costs=st.permutations([number + 0.125 for number in range(10, 28)]),
)
def test_no_sequence_of_rewrites_loses_a_record(
    tmp_path_factory, is_database, contents, steps, costs
):
    folder, costs, owners = tmp_path_factory.mktemp("logs"), iter(costs), {}
    paths, parts = [folder / f"log{number}" for number in range(3)], itertools.count()
    owed = []  # to each log: the times that it must still have, or have set aside
    for number, (path, entries) in enumerate(zip(paths, contents, strict=True)):
        own = make_log(path, is_database, number, entries, costs)
        owners |= own
        owed.append(set(own))
    distilled = set()

    def job(command, source, output, folder_of_parts):
        if command == "repair":
            return lambda: tunebook.repair(paths[output])
        output = folder_of_parts if command == "split" else paths[output]
        return lambda: getattr(tunebook, command)(paths[source], output=output)

    def has_a_better(found, cost):
        return any(other < cost and found[other] == owners[cost] for other in found)

    for step in steps:
        before = [readable(path) for path in paths]
        folders = [folder / f"parts{next(parts)}" for _ in step]
        at_once(*(job(*command, to) for command, to in zip(step, folders, strict=True)))

        thinned_now = {output for command, _, output in step if command == "distill"}
        distilled |= thinned_now
        for (command, source, output), to in zip(step, folders, strict=True):
            if command == "split":
                found = readable(to)
                assert found.items() <= owners.items()
                for cost in before[source].keys() - found.keys():
                    assert source in thinned_now
                    assert has_a_better(found, cost)
            elif command != "repair":
                owed[output] |= before[source].keys()
                if source in thinned_now:
                    distilled.add(output)
        for number, path in enumerate(paths):
            found = readable(path)
            assert found.items() <= owners.items()
            # A record that is part of a damaged line is safe while that line is in either file.
            records = path / "database_tuning_record.json" if is_database else path
            text = b"".join(file.read_bytes() for file in records.parent.glob(f"{records.name}*"))
            for cost in owed[number] - found.keys():
                is_kept = f"[{cost}]".encode() in text
                assert is_kept or (number in distilled and has_a_better(found, cost))
