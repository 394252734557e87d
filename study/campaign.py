"""Running a study: its clean twins, then their nudged ones, then the faults. Any of it resumes."""

import dataclasses
import itertools
import json
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from stuckat.core.cluster import Lost, Workers, open_workers
from stuckat.core.errors import StudyError
from stuckat.core.files import digest
from stuckat.core.progress import progress, say
from stuckat.core.runs import write_runs
from stuckat.core.seeds import random_words
from stuckat.signatures_db.database import Database, current_units, open_all
from stuckat.study import twins
from stuckat.study.folder import Folder, Manifest, claimed
from stuckat.study.job import Job
from stuckat.study.plan import Run, plan
from stuckat.study.results import Result, read_result, write_result
from stuckat.study.settings import ALL, Conditions
from stuckat.study.sources import source_digest
from stuckat.study.spec import Spec, within
from stuckat.study.table import planned_table, write_tables
from stuckat.study.text import write_windows
from stuckat.study.worker import work

# Raise it when a release would give other results for the same spec, so that none are mixed.
RECIPE = 2

Task = list[tuple[Path, Job]]  # what one worker does in a row, and where each result goes


def _recipe_of(spec: Spec, planned: pa.Table) -> int:
    """Give the oldest recipe that has today's results for a study, so that it can be resumed.

    Since recipe 2 the checks see replayed faults, and faults reach an optimizer's matmuls and a
    mixture's experts, which only a user's own function has.
    """
    replays = any(mode.startswith("replay") for mode in planned["mode"].drop_null().to_pylist())
    return RECIPE if spec.training.function or (spec.detect and replays) else 1


def manifest_of(spec: Spec, planned: pa.Table, db: Database, databases: Sequence[Path]) -> Manifest:
    training, units = spec.training, current_units(db)
    used = sorted(set(planned["unit"].drop_null().to_pylist()) & set(units))
    identity: dict[str, Any] = training.in_use() | {
        "function" if training.function else "text": source_digest(training),
        "sweeps": digest(*(json.dumps(each.to_pylist()) for each in planned.columns)),
        "database": digest(*(str(units[each].info["stimulus_digest"]) for each in used)),
        "[detect]": spec.detect and dataclasses.asdict(spec.detect),
        "release's recipe": _recipe_of(spec, planned),
    }
    del identity["twins"]  # no run depends on them, and all are judged again at the end
    return Manifest(
        title=spec.title,
        training=training,
        detect=spec.detect,
        databases=[str(each) for each in databases],
        sweeps={each.name: each.in_words() for each in spec.sweeps},
        identity=identity,
    )


def checked_plan(spec: Spec, db: Database) -> list[Run]:
    runs = plan(spec, db)
    layers = {(each.conditions.layer, each.conditions.replays) for each in runs}
    if not spec.training.function and (named := sorted(e for e in layers if e[0] != ALL)):
        from stuckat.study.gpt2 import check_layer

        with within(spec.path):
            for layer, replays in named:
                check_layer(spec.training, layer, replays=replays)
    return runs


def _done(
    workers: Workers, title: str, tasks: Sequence[Task]
) -> Iterator[tuple[Path, Job, Result]]:
    if not tasks:
        return
    sizes = [task[0][1].training.steps - task[0][1].conditions.start for task in tasks]
    apart: list[Task] = []  # of a pair that was lost, one run may be sound
    with progress(f"{title} ({sum(map(len, tasks)):,})", sum(sizes)) as advance:
        for index, results in workers.run(work, [[job for _, job in task] for task in tasks]):
            if not isinstance(results, Lost):
                for (path, job), result in zip(tasks[index], results, strict=True):
                    yield path, job, result
            elif len(tasks[index]) == 1:
                yield *tasks[index][0], Result(error=results.reason)
            else:
                apart += [[each] for each in tasks[index]]
            advance(sizes[index])
    yield from _done(workers, "runs that lost their worker", apart)


def _clean_jobs(folder: Folder, runs: Sequence[Run], shared: dict[str, Any]) -> dict[str, Job]:
    by_format = defaultdict(list)
    for run in runs:
        by_format[run.conditions.format].append(run.conditions)
    return {
        fmt: Job(
            conditions=Conditions(format=fmt, nan_check=all(each.nan_check for each in own)),
            twin=folder.weights(fmt),
            saves=tuple(sorted({each.start for each in own})),
            **shared,
        )
        for fmt, own in by_format.items()
    }


def _run_clean_twins(workers: Workers, folder: Folder, cleans: dict[str, Job]) -> None:
    tasks: list[Task] = []
    for fmt, job in cleans.items():
        if not folder.clean(fmt).exists() or not all(each.exists() for each in job.saved_files()):
            job.twin.mkdir(parents=True, exist_ok=True)
            tasks.append([(folder.clean(fmt), job)])
    for path, job, result in _done(workers, "clean twins", tasks):
        twins.check_healthy(job, result)
        if path.exists() and not twins.repeats(result, read_result(path)):
            for each in job.saved_files():
                each.unlink()
            raise StudyError(
                f"the weights in {job.twin} were gone, and training gives others now, so this "
                "study cannot go on; give another --out"
            )
        write_result(path, result)


def _run_resumed_twins(
    workers: Workers, folder: Folder, cleans: dict[str, Job], runs: Sequence[Run]
) -> None:
    """Run the nudged twins, and the controls, which resume with no fault and no nudge."""
    checked = {each.conditions.format for each in runs if each.conditions.nan_check}
    jobs = {}
    for fmt, clean in cleans.items():
        starts = clean.saves or ()
        for start, nudge in itertools.product(starts, [None, *range(clean.training.twins)]):
            jobs[folder.resumed(fmt, start, nudge)] = twins.resumed(clean, start, nudge)
        if clean.training.function and fmt in checked and not clean.conditions.nan_check:
            jobs[folder.checked(fmt)] = twins.with_nan_check(clean, starts[0])
    tasks = [[(path, job)] for path, job in jobs.items() if not path.exists()]
    for path, job, result in _done(workers, "nudged twins", tasks):
        twins.check_healthy(job, result)
        if job.nudge is None:
            fmt = job.conditions.format
            other = job.conditions.nan_check != cleans[fmt].conditions.nan_check
            twins.check_control(result, read_result(folder.clean(fmt)), other_check=other)
        write_result(path, result)


def _run_other_seeds(workers: Workers, folder: Folder, cleans: dict[str, Job], count: int) -> None:
    tasks: list[Task] = []
    for (fmt, clean), at in itertools.product(cleans.items(), range(count)):
        if not (path := folder.other_seed(fmt, at)).exists():
            seed = (clean.training.seed + 1 + at) % 2**63
            training = dataclasses.replace(clean.training, seed=seed, evaluations=1)
            job = dataclasses.replace(clean, training=training, saves=None, alone=True)
            tasks.append([(path, job)])
    for path, job, result in _done(workers, "clean runs of other seeds", tasks):
        twins.check_healthy(job, result)
        write_result(path, result)


def _faulty_tasks(folder: Folder, runs: Sequence[Run], cleans: dict[str, Job]) -> list[Task]:
    """Pair the runs that differ only in the NaN check. Shuffle them, so that those that have ended
    are a fair sample, and the time left can be told."""
    pairs: dict[object, Task] = defaultdict(list)
    for run in sorted(runs, key=lambda each: not each.conditions.nan_check):
        job = dataclasses.replace(
            cleans[run.conditions.format], conditions=run.conditions, saves=None
        )
        key = run.sweep, run.draw, dataclasses.replace(run.conditions, nan_check=False)
        pairs[key].append((folder.run(run.number), job))
    tasks = list(pairs.values())
    return [tasks[at] for at in np.argsort(random_words(0, "order", len(tasks)))]


def run_study(
    spec: Spec, out: Path, *, databases: Sequence[Path], jobs: int, scheduler: str | None
) -> pa.Table:
    """Do the runs that have no result in `out`, or that ended in an error. Give the table."""
    training, folder = spec.training, Folder(out.resolve())
    databases = tuple(each.resolve() for each in databases)
    runs = checked_plan(spec, db := open_all(databases))
    planned = planned_table(runs, training)
    manifest = manifest_of(spec, planned, db, databases)
    shared = {"training": training, "text": folder.text, "databases": databases}
    shared |= {"source": manifest.identity.get("function"), "launch": secrets.token_hex(8)}
    cleans = _clean_jobs(folder, runs, shared | {"watched": spec.detect is not None})
    with open_workers(jobs, scheduler) as workers, claimed(folder, manifest):
        write_runs(folder.plan, planned)
        paths = (folder.run(each.number) for each in runs)
        left = [
            run
            for run, path in zip(runs, paths, strict=True)
            if not path.exists() or read_result(path).error
        ]
        if len(left) < len(runs):
            say(f"{len(runs) - len(left):,} of {len(runs):,} runs are already in {out}")
        starts = {(each.conditions.format, each.conditions.start) for each in runs}
        twinned = all(
            folder.resumed(*e, at).exists() for e in starts for at in range(training.twins)
        )
        if left or not twinned:
            for stale in (folder.table, folder.table.with_suffix(".csv")):
                stale.unlink(missing_ok=True)  # it would pass for the finished study's
            if not training.function and not folder.text.exists():
                write_windows(training, folder.text)
            _run_clean_twins(workers, folder, cleans)
            _run_resumed_twins(workers, folder, cleans, runs)
            _run_other_seeds(workers, folder, cleans, spec.detect.clean_runs if spec.detect else 0)
            for path, _, result in _done(
                workers, "faulty runs", _faulty_tasks(folder, left, cleans)
            ):
                write_result(path, result)
        return write_tables(folder, manifest)
