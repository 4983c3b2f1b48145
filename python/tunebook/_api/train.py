"""Fits the rank model of the ``round`` tuner to logs."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook._dispatch.history import stored_module
from tunebook._errors import TunebookError
from tunebook._records import files, notes
from tunebook._records.database import trial_of
from tunebook._records.loading import Loaded, load
from tunebook._records.outputs import check_output
from tunebook._records.sources import PathLike, find_sources
from tunebook._schedules.decode import Decoder
from tunebook._tvm import targets
from tunebook.search import RankModel
from tunebook.search._boosted import import_xgboost
from tunebook.search._rank_model import Quality

_progress = logging.getLogger("tunebook.progress")


@dataclass(frozen=True)
class TrainResult:
    """What a rank model was trained on, and how well it ranks workloads that it has not seen."""

    output: str
    #: What the model learnt from. A workload counts once for each target and kind of timing.
    records: int
    workloads: int
    #: Records for each kind of sketch that the model covers, and for each reason to leave some out.
    families: dict[str, int]
    skipped: dict[str, int]
    quality: Quality | None


def train(*paths: PathLike, output: PathLike, seed: int = 0, strict: bool = False) -> TrainResult:
    """Fit a ranker and a validity model to the MetaSchedule records of logs, and write them."""
    check_output(output, paths)
    import_xgboost()
    loaded = load(find_sources(paths), strict=strict)
    log, skipped = loaded.log, Counter({"damaged lines": loaded.bad_lines().total})
    rows: dict[tuple[int, str], list[int]] = defaultdict(list)
    for row in range(len(log)):
        stored = log.row(row)
        if stored.module is not None:
            rows[stored.module, stored.target].append(row)
        elif stored.format == "metaschedule":
            skipped["no workload file"] += 1
        else:
            skipped[f"{stored.format} records"] += 1

    workloads = list[list[tuple[dict[str, Any], float | None]]]()
    families, noted = Counter[str](), _trial_notes(loaded)
    for number, ((module, _), own) in enumerate(rows.items(), 1):
        _progress.info("decoding the records of workload %d of %d", number, len(rows))
        mod = stored_module(log.module_line(module).decode())
        target = targets.from_record(trial_of(log, own[0]).target)
        if mod is None or target is None:
            part = "workload" if mod is None else "target"
            skipped[f"the record has a {part} that this TVM cannot read"] += len(own)
            continue
        decoder, identity = Decoder(mod, target), log.module(module).identity
        # Times of two kinds do not compare, so each kind is ranked by itself.
        by_timing = defaultdict(list)
        for row in own:
            trial, stored = trial_of(log, row), log.row(row)
            decoded = decoder.decode_or_explain(trial.trace)
            if isinstance(decoded, str):
                skipped[f"the record {decoded}"] += 1
                continue
            sketch, point = decoded
            name = identity, notes.trial_id(trial.trace, trial.target)
            note = noted.get(name, notes.TrialNotes())
            cost = None if stored.status else note.steady_s or stored.mean_s
            by_timing[note.trial_timing].append((sketch.features(point), cost))
            families[sketch.family] += 1
        workloads += by_timing.values()
    if not workloads:
        causes = ", ".join(f"{cause}: {count}" for cause, count in (+skipped).items())
        raise TunebookError(
            f"no record can train a model ({causes or 'the logs are empty'}). "
            "Give databases that `tunebook tune` wrote."
        )

    _progress.info("fitting the model to %d records", families.total())
    model = RankModel.fit(workloads, seed=seed)
    with files.Replacement() as replacement:
        replacement.write(Path(output), [model.to_json().encode()])
    return TrainResult(
        output=str(output),
        records=families.total(),
        workloads=len(workloads),
        families=dict(families.most_common()),
        skipped=dict(+skipped),
        quality=model.quality,
    )


def _trial_notes(loaded: Loaded) -> dict[tuple[str, str], notes.TrialNotes]:
    """Return the notes of each trial. They have its time with the machine's drift taken out."""
    found = {}
    for note in notes.read(loaded.sources):
        if (noted := note.notes()) and (noted.steady_s or (note.workload, note.trial) not in found):
            found[note.workload, note.trial] = noted
    return found
