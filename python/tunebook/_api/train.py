"""Fits the rank model of the ``round`` tuner to logs."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from tunebook._dispatch.history import stored_module
from tunebook._errors import TunebookError
from tunebook._records import files, notes
from tunebook._records.loading import Loaded, load
from tunebook._records.outputs import check_output
from tunebook._records.sources import PathLike, find_sources
from tunebook._schedules.decode import Decoder
from tunebook._tvm import targets
from tunebook.search import RankModel
from tunebook.search._boosted import import_xgboost
from tunebook.search._rank_model import Quality


@dataclass(frozen=True)
class TrainResult:
    output: str
    #: What the model learnt from. A workload counts once for each target.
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

    workloads, families, steady = [], Counter[str](), _steady_times(loaded)
    for (module, _), own in rows.items():
        mod, points = stored_module(log.module_line(module).decode()), []
        target = targets.from_record(json.loads(log.text(own[0]))[1][2])
        decoder = None if mod is None or target is None else Decoder(mod, target)
        for row in own:
            decoded = decoder and decoder.decode(json.loads(log.text(row))[1][0])
            if not decoded:
                skipped["unknown sketch" if decoder else "unreadable workload or target"] += 1
                continue
            sketch, point = decoded
            stored = log.row(row)
            name = log.module(module).identity, notes.record_id(log.text(row))
            cost_s = None if stored.status else steady.get(name, stored.mean_s)
            points.append((sketch.features(point), cost_s))
            families[sketch.family] += 1
        workloads += [points] * bool(points)
    if not workloads:
        causes = ", ".join(f"{cause}: {count}" for cause, count in (+skipped).items())
        raise TunebookError(f"training needs MetaSchedule records, and found none ({causes or 0})")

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


def _steady_times(loaded: Loaded) -> dict[tuple[str, str], float]:
    """Return the times that our runs noted with the machine's drift taken out."""
    found = {}
    for note in notes.read(loaded.sources):
        seconds = (note.fields() or {}).get("notes", {}).get("steady_s")
        if isinstance(seconds, float) and seconds > 0:
            found[note.workload, note.trial] = seconds
    return found
