"""Reads a kernel's trials from a database, so that a run can resume from them.

A database may hold tens of thousands of records, so only the traces of the few best are parsed.
"""

import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from tunebook._dispatch.rule import Rule
from tunebook._records.database import UnparsedTrial
from tunebook._records.notes import WARM, trace_digest, trace_text
from tunebook._tuning.leaderboard import Candidate, trial_samples
from tunebook._tuning.sketch_search import Tried
from tunebook._tuning.tally import Tally
from tunebook._tvm.targets import as_json

# How many of the fastest records to load as candidates. The finals never race this many.
_CONTENDERS = 128
# Among this many fastest records, any that used another timing mode is timed again.
_UNLIKE = 3


@dataclass
class EarlierTrials:
    """The state that a task resumes from."""

    tally: Tally = field(default_factory=Tally)
    #: The points that earlier runs tried, by sketch name.
    tried: dict[str, list[Tried]] = field(default_factory=lambda: defaultdict(list))
    #: The records that enter the leaderboard.
    candidates: list[Candidate] = field(default_factory=list)
    #: Our other successful records.
    others: list[UnparsedTrial] = field(default_factory=list)
    #: Records to time again before the search starts: our best, and the best foreign record.
    leaders: list[Candidate] = field(default_factory=list)


def read_earlier_trials(trials: Sequence[UnparsedTrial], target: Any, timing: str) -> EarlierTrials:
    """Summarize stored trials. The search ignores times from a mode other than ``timing``."""
    found, wanted = EarlierTrials(), as_json(target)
    ours, foreign = list[UnparsedTrial](), list[UnparsedTrial]()
    for trial in trials:
        if trial.target == wanted:
            _take_in(found, trial, timing)
        if trial.run_secs and trial.trace_text:
            is_ours = trial.notes is not None and trial.target == wanted
            (ours if is_ours else foreign).append(trial)

    contenders = _contenders(ours)
    lines = {trial.line for trial in contenders}
    found.candidates = [Candidate(trial, is_ours=True) for trial in contenders]
    found.others = [trial for trial in ours if trial.line not in lines]
    alike = [candidate for candidate in found.candidates if candidate.notes.trial_timing == timing]
    found.leaders = alike[:1] + [c for c in found.candidates[:_UNLIKE] if c not in alike]
    # A record whose stored time was scaled up to rank behind the winner never raced that winner,
    # and may really be faster.
    fastest = min(alike, key=lambda candidate: candidate.cost, default=None)
    if fastest and fastest.scaled_by and not fastest.notes.retimed:
        found.leaders = list(dict.fromkeys([*found.leaders, fastest]))
    if leader := _foreign_leader(foreign, Rule(target)):
        found.candidates.append(Candidate(leader, is_ours=False))
        found.leaders.append(found.candidates[-1])
    # Stock TVM formats numbers differently, so rewrite the trace in our format before hashing it.
    for trial in _fastest([trial for trial in foreign if trial.target == wanted]):
        digest = trace_digest(trace_text(json.loads(trial.trace_text or b"null")))
        found.tally.known[digest] = trial.run_secs if timing == WARM else ()
    return found


def _take_in(found: EarlierTrials, trial: UnparsedTrial, timing: str) -> None:
    tally, notes, times = found.tally, trial.notes, trial_samples(trial)
    is_alike = (notes.trial_timing if notes else WARM) == timing
    if notes is not None:
        if notes.origin != "replay":
            tally.count(notes, times)
        if notes.round is not None and is_alike:
            means = tally.rounds.get(notes.round), fmean(times) if times else None
            tally.rounds[notes.round] = min(filter(None, means), default=None)
        tally.last_round = max(tally.last_round, notes.round or 0)
        # A default that failed gets another try, since the cause was probably not the kernel.
        if not times and notes.origin == "default":
            return
        if notes.program is not None:
            tally.known[notes.program] = times if is_alike else ()
        if notes.sketch is not None and notes.point is not None:
            found.tried[notes.sketch].append(Tried(notes.point, times, is_alike or not times))
    if trial.trace_text and (notes is None or notes.program is None):
        tally.known[trace_digest(trial.trace_text)] = times if is_alike else ()


def _fastest(trials: Sequence[UnparsedTrial]) -> list[UnparsedTrial]:
    return heapq.nsmallest(_CONTENDERS, trials, key=lambda trial: fmean(trial.run_secs))


def _contenders(ours: Sequence[UnparsedTrial]) -> list[UnparsedTrial]:
    """Return the fastest records, then the default and each group's best in every timing mode."""
    kept: dict[tuple[str | None, bool, str], UnparsedTrial] = {}
    for trial in ours:
        assert trial.notes is not None
        kind = trial.notes.group, trial.notes.origin == "default", trial.notes.trial_timing
        if kind not in kept or fmean(trial.run_secs) < fmean(kept[kind].run_secs):
            kept[kind] = trial
    return list({trial.line: trial for trial in (*_fastest(ours), *kept.values())}.values())


def _foreign_leader(foreign: Sequence[UnparsedTrial], rule: Rule) -> UnparsedTrial | None:
    """Return the record that ``compile`` would pick among those of other tools or targets."""
    by_target = defaultdict(list)
    for trial in foreign:
        by_target[repr(trial.target)].append(trial)

    def can_serve(trial: UnparsedTrial) -> bool:
        parsed = trial.parsed()
        return bool(parsed.trace and parsed.trace[0]) and not rule.objection(parsed)

    leaders = [
        leader
        for own in by_target.values()
        if rule.device_rank(own[0].target) is not None
        for leader in itertools.islice(filter(can_serve, _fastest(own)), 1)
    ]
    return min(leaders, key=lambda trial: rule.order(trial.parsed()), default=None)
