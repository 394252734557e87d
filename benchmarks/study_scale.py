"""Planning and reporting a study of 10,000 runs, over one of 1,000.

Training them would take hours, so each run's file is a copy of a real one from a small study with
the same twins. The report is timed on its slower path, which judges every run again.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from stuckat import open_db
from stuckat.cli.output import print_table
from stuckat.core.study_tables import write_runs
from stuckat.core.workers.parallel import available_cores
from stuckat.study.analysis.estimates import grouped
from stuckat.study.analysis.table import planned_table
from stuckat.study.run.campaign import run_study
from stuckat.study.spec.plan import plan
from stuckat.study.spec.reading import read_spec
from stuckat.study.storage.folder import Folder
from timing import measured

MOST_SECONDS, MOST_MEGABYTES = 60, 2048
SPEC = """
[training]
batch = 1
twins = 2
[[sweep]]
sample = {draws}
units = ["fma", "systolic", "tensor_h100"]
oversample = {{ catastrophic = 6 }}
format = ["fp16", "bf16"]
phase = ["fwd_outputs", "bwd_grad_inputs", "bwd_grad_weights"]
rate = [0.1, 1.0]
start = [0, 100]
place = "random"
nan_check = [false, true]
paired = ["nan_check"]
"""


def spec_of(folder: Path, runs: int) -> Path:
    (path := folder / f"{runs}.toml").write_text(SPEC.format(draws=runs // 2))
    return path


def main() -> int:
    rows = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        small = read_spec(spec_of(scratch, 48))
        table = run_study(
            small, scratch / "real", databases=(), jobs=available_cores(), scheduler=None
        )
        real = grouped(table.to_pylist(), "format", "start")
        for size in (1000, 10_000):
            spec = read_spec(spec_of(scratch, size))
            planning = measured(["study", "run", str(spec.path), "--dry-run"], 1)
            folder = Folder(shutil.copytree(scratch / "real", scratch / str(size)))
            folder.table.unlink()
            write_runs(folder.plan, planned := planned_table(plan(spec, open_db()), spec.training))
            for row in planned.to_pylist():
                alike = real[row["format"], row["start"]]
                source = Folder(scratch / "real").run(alike[row["run"] % len(alike)]["run"])
                shutil.copy(source, folder.run(row["run"]))
            reporting = measured(["study", "report", str(folder.path)], 1)
            rows.append(
                {"runs": size, "plan_s": planning[0], "report_s": reporting[0]}
                | {
                    "total_s": planning[0] + reporting[0],
                    "MB": round(max(planning[1], reporting[1])),
                }
            )
    ratios = {key: rows[1][key] / rows[0][key] for key in rows[0]}
    print_table([*rows, ratios | {"runs": "ratio"}], list(ratios))
    return int(rows[1]["total_s"] > MOST_SECONDS or rows[1]["MB"] > MOST_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
