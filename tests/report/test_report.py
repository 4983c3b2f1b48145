"""The report's figures against a plain reference, and the page in a real browser."""

import json
import re
import shutil
import subprocess
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import tunebook
from tunebook._cli import main
from tunebook._records import notes as notes_file
from tunebook._records.database import Database, Trial
from tunebook._records.loading import load
from tunebook._records.sources import find_sources
from tunebook._report import summary
from tunebook._report.annotations import read_annotations
from tunebook._report.schedules import readable

TESTS = Path(__file__).parents[1]
STORED = TESTS / "release/stored/0.1/db"
CORPUS = TESTS.parents[1] / "shared/corpus"
BROWSER = next(filter(shutil.which, ["chromium", "chromium-browser", "google-chrome"]), None)
HOSTILE = "</pre></title><script>document.body.remove()</script><img src=x>\x1b[2J"


def ansor(name, cost_s, when=1, steps=(), target="llvm"):
    task = [json.dumps([name, 8]), target]
    return json.dumps({"i": [task, [[], list(steps)]], "r": [[cost_s], 0, 1, when]}) + "\n"


def summary_of(path):
    loaded = load(find_sources([path]))
    return summary.summarize(loaded, read_annotations(loaded))


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += f" {data}" if self.tags[-1:] != ["style"] else ""


def page_of(tmp_path, *paths, **options):
    tunebook.report(*paths, output=tmp_path / "report.html", **options)
    return Page((tmp_path / "report.html").read_text())


costs = st.sampled_from([1e-6, 0.001, 0.002, 0.5, 30.0, 1e10])


@given(st.lists(st.tuples(st.sampled_from("abc"), costs), min_size=2, max_size=20))
def test_curves_and_shares_follow_the_best_so_far(tmp_path_factory, trials):
    log = tmp_path_factory.mktemp("log") / "log.json"
    log.write_text("".join(ansor(*trial, when=100 + 2 * n) for n, trial in enumerate(trials)))
    best = {name: cost_s for name, cost_s in reversed(trials) if cost_s < 1e9}
    totals = []
    for name, cost_s in trials:
        best |= {name: min(cost_s, best[name])} if name in best else {}
        totals.append(sum(best.values()))

    (section,) = summary_of(log).sections

    assert bool(section.by_trial) == bool(best)
    for number, total in enumerate(totals if best else (), 1):
        assert [y for x, y in section.by_trial if x <= number][-1] == pytest.approx(total)
    assert section.by_time == [(2 * x - 2, y) for x, y in section.by_trial]
    shares = {json.loads(k.key)[0]: k.share for k in section.kernels if k.share}
    assert shares == pytest.approx({name: cost_s / totals[-1] for name, cost_s in best.items()})
    assert "Kernel" in page_of(log.parent, log).text


def test_our_own_database_shows_every_part(tmp_path):
    page = page_of(tmp_path, STORED)
    (section,) = summary_of(STORED).sections
    for part in ("against trials", "against wall time", "GFLOP/s", "came from", "time went"):
        assert part in page.text
    assert set(summary_of(STORED).seconds) == {"search", "build", "check", "timing"}
    matmul = next(kernel for kernel in section.kernels if kernel.name.startswith("matmul"))
    assert matmul.flops == 2 * 32 * 48 * 64
    assert matmul.best_s == tunebook.read(STORED).best(matmul.key).cost_s
    assert re.search(r"split\(l\d+, None, \d+\)", matmul.schedule)


def with_model_times(tmp_path, name, kernels):
    db = shutil.copytree(STORED, tmp_path / "db")
    times = notes_file.ModelTimes(name, 0.02, 0.03, 1.5, 9, kernels, 2, "2026-02-01T10:00:00")
    with (db / "tunebook_notes.jsonl").open("ab") as file:
        file.write(notes_file.encode_model(times) + b"\n")
    return db


def test_the_models_speed_and_where_its_time_goes_come_first(tmp_path):
    small = [notes_file.KernelInModel(f"small{n}", 1, 1e-4, 2e-4) for n in range(20)]
    kernels = (*small, notes_file.KernelInModel("dense", 6, 3e-3, 4e-3))
    text = " ".join(page_of(tmp_path, with_model_times(tmp_path, "net", kernels)).text.split())
    in_order = [
        "20 ms for a run, now 30 ms with default schedules 1.50\u00d7",
        "dense 6 90.0% 18 ms 24 ms",
        "13 other kernels 13 6.5% 1.3 ms 2.6 ms",
        "against trials",
    ]
    places = [text.index(part) for part in in_order]
    assert places == sorted(places)
    assert "no timing of a whole model" not in text
    assert "sum of best times" not in text


def test_a_models_names_stay_text_and_times_of_zero_do_no_harm(tmp_path):
    for seconds in (1, 0):
        kernels = (notes_file.KernelInModel(f'">{HOSTILE}', 1, seconds, seconds),)
        page = page_of(tmp_path, with_model_times(tmp_path / str(seconds), HOSTILE, kernels))
        assert not {"script", "img"} & set(page.tags)
        assert page.text.count("<script>") == 1 + seconds


def test_with_no_timing_of_a_model_the_page_says_so_and_shows_the_kernels_shares(tmp_path):
    text = page_of(tmp_path, STORED).text
    assert text.index("no timing of a whole model") < text.index("Where the kernels' time goes")
    assert "for a run, now" not in text
    assert "timed in several ways" not in text


def test_a_default_that_was_timed_another_way_is_not_compared_with(tmp_path):
    db = shutil.copytree(STORED, tmp_path / "db")
    notes = [json.loads(line) for line in (db / "tunebook_notes.jsonl").read_text().splitlines()]
    for note in notes:
        if note["notes"]["origin"] != "default":
            note["notes"]["timing"] = "cold"
    (db / "tunebook_notes.jsonl").write_text("\n".join(map(json.dumps, notes)))

    def gains(path):
        return [k.gain for k in summary_of(path).sections[0].kernels if k.origin != "default"]

    assert any(gains(STORED))
    assert not any(gains(db))
    assert "timed in several ways" in page_of(tmp_path, db).text


def test_origins_count_the_kernels_that_are_not_listed_too(monkeypatch):
    (whole,) = summary_of(STORED).sections
    monkeypatch.setattr(summary, "MOST_KERNELS", 1)
    (cut,) = summary_of(STORED).sections
    assert len(cut.kernels) < len(whole.kernels)
    assert cut.origins == Counter(kernel.origin for kernel in whole.kernels)


def test_parts_with_no_data_are_left_out_until_a_model_gives_it(tmp_path):
    db = shutil.copytree(STORED, tmp_path / "db")
    (db / "tunebook_notes.jsonl").unlink()
    text = page_of(tmp_path, db).text
    assert "against trials" in text
    for part in ("wall time", "GFLOP/s", "came from", "time went", "Failures", "matmul"):
        assert part not in text
    text = page_of(tmp_path, db, models=["matmul:32x48x64"]).text
    assert "GFLOP/s" in text
    assert "matmul:32x48x64" in text


def test_a_stale_or_mangled_side_file_attaches_only_what_fits(tmp_path):
    db = shutil.copytree(STORED, tmp_path / "db")
    notes = [json.loads(line) for line in (db / "tunebook_notes.jsonl").read_text().splitlines()]
    for note in notes:
        note["notes"] |= {"weight": "many", "flops": [], "date": 3, "build_s": None}
    (db / "tunebook_notes.jsonl").write_text("\n".join(map(json.dumps, reversed(notes))))

    def origins(path):
        return [
            (k.place.rpartition(":")[2], k.decisions) for k in summary_of(path).sections[0].kernels
        ]

    assert origins(db) == origins(STORED)
    assert "wall time" not in page_of(tmp_path, db).text


def test_old_schedules_read_as_words():
    steps = [["SP", 2, 0, 64, [4, 8], 1], ["AN", 2, 1, 2]]
    assert readable("ansor", ansor("f", 1, steps=steps).encode()).splitlines() == [
        "  0  stage 2: split loop 0 of 64 by [4, 8]",
        "  1  stage 2: mark loop 1 vectorize",
    ]
    config = {"config": {"entity": [["tile_x", "sp", [-1, 4]], ["unroll", "ot", True]]}}
    assert readable("autotvm", json.dumps(config).encode()) == "tile_x = [-1, 4]\nunroll = true"
    assert readable("ansor", ansor("f", 1, steps=[["??"]]).encode()) == ""


def test_a_page_lists_the_heaviest_kernels_and_never_replaces_a_log(tmp_path):
    log, count = tmp_path / "log.json", summary.MOST_KERNELS + 5
    log.write_text("".join(ansor(f"k{n}", 1 + n) for n in range(count)))
    page = page_of(tmp_path, log)
    assert page.tags.count("details") == summary.MOST_KERNELS
    assert f"k{count - 1} " in page.text
    assert "5 more kernels" in page.text
    with pytest.raises(tunebook.TunebookError, match="it is the input"):
        tunebook.report(log, output=log)
    log.write_text("")
    assert "0 trials" in " ".join(page_of(tmp_path, log).text.split())


@pytest.mark.skipif(not CORPUS.exists(), reason="the corpus is not here")
def test_every_real_log_gets_a_page_with_its_schedules(tmp_path):
    for source in load(find_sources([CORPUS]), top=0).sources:
        kernels = [k for section in summary_of(source.path).sections for k in section.kernels]
        timed = [kernel for kernel in kernels if kernel.best_s]
        assert not timed or any(kernel.schedule for kernel in timed), source.path
    assert page_of(tmp_path, CORPUS).tags.count("h2") == summary.MOST_TARGETS


@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_in_a_browser_a_logs_text_stays_text_and_nothing_is_fetched(tmp_path):
    log = tmp_path / "<b>.json"
    lines = (ansor(HOSTILE, 1 / n, n, [["PR", 0, 0, HOSTILE]], "llvm -model=<i>") for n in (1, 2))
    log.write_text("".join(lines))
    tunebook.report(log, STORED, output=tmp_path / "report.html")
    options = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    options += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    command = [BROWSER, *options, (tmp_path / "report.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, check=True).stdout)

    assert not {"script", "img", "i"} & set(page.tags)
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert page.text.count("<script>document.body.remove()</script>") == 3
    assert "\x1b" not in page.text
    assert (page.tags.count("details"), page.tags.count("h2")) == (3, 2)


def test_diff_gives_each_verdict_and_can_fail_a_job(tmp_path):
    before = {"slower": 1, "faster": 1, "same": 1, "broken": 1, "fixed": 1e10, "removed": 1}
    after = {"slower": 1.2, "faster": 0.5, "same": 1.04, "broken": 1e10, "fixed": 1, "added": 1}
    a, b = tmp_path / "a.json", tmp_path / "b.json"
    a.write_text("".join(ansor(*entry) for entry in before.items()))
    b.write_text("".join(ansor(*entry) for entry in after.items()) + ansor("slower", 9))

    result = tunebook.diff(a, b)
    assert [json.loads(k.workload)[0] for k in result.kernels] == [
        k.verdict for k in result.kernels
    ]
    assert (len(result.kernels), result.regressions) == (7, 2)
    assert result.ratio == pytest.approx((1.2 * 0.5 * 1.04) ** (1 / 3))

    def status(*arguments):
        return CliRunner().invoke(main, ["diff", *map(str, arguments)]).exit_code

    assert (status(a, b), status(a, b, "--check"), status(a, a, "--check")) == (0, 1, 0)
    b.write_text(ansor("slower", 1.2, target="llvm -mcpu=skylake"))
    assert (status(a, b, "--check"), status(a, b, "--check", "--threshold", "25%")) == (1, 0)
    assert "across two targets" in tunebook.diff(a, b).warnings[0]
    b.write_text(ansor("other", 1))
    assert status(a, b, "--check") == 1


def searched(folder, tuner, seed, costs_s, elapsed_s):
    """Write a database in which one tuner has found these times for the stored kernel."""
    workload = (STORED / "database_workload.json").read_text().splitlines()[0]
    database = Database(folder)
    database.add_workload(workload, lambda line: True)
    for number, (cost_s, when) in enumerate(zip(costs_s, elapsed_s, strict=True)):
        noted = notes_file.TrialNotes(tuner=tuner, seed=seed, elapsed_s=when)
        trace = [[["GetSBlock", [], [str(number), "main"], ["b0"]]], []]
        database.append(0, Trial(trace, (cost_s,) if cost_s else (), {"kind": "llvm"}, [], noted))


def test_seeds_of_a_tuner_share_a_band_and_other_runs_are_named_by_their_database(tmp_path):
    searched(tmp_path / "a0", "auto", 0, [8.0, 4.0, 6.0], [1, 2, 3])
    searched(tmp_path / "a1", "auto", 1, [9.0, None, 1.0], [1, 2, 3])
    searched(tmp_path / "a2", "auto", 2, [7.0, 5.0], [1, 2])
    searched(tmp_path / "first", HOSTILE, 0, [9.0, 3.0, 2.0], [5, 10, 4])  # it was resumed
    searched(tmp_path / "second", HOSTILE, 0, [9.0, 8.0], [1, 2])

    ((comparison,),) = (section.comparisons for section in summary_of(tmp_path).sections)
    first, auto, second = comparison.contenders
    assert (auto.name, auto.runs, auto.trials) == ("auto", 3, 3)
    assert auto.by_trial == auto.by_time == [(1, 7, 8, 9), (2, 4, 5, 9), (3, 1, 4, 5)]
    assert [(seconds, best) for seconds, _, best, _ in first.by_time] == [(5, 9), (10, 3), (14, 2)]
    assert second.name.startswith(str(tmp_path / "second"))
    page = page_of(tmp_path, tmp_path)
    assert "5 searches of" in page.text
    assert "script" not in page.tags
    assert (tmp_path / "report.html").read_text().count('class="band"') == 2
