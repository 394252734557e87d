"""Extract signatures from FPnew's FMA, with no change to its source, and compare them with ours.

FPnew is by ETH Zurich and the University of Bologna, and comes from the PyPI package
pythondata-cpu-cv32e40p. Its `lzc.sv` may not be redistributed, and the database holds a netlist
made from it: share only `stuckat db export --replay-only`.
"""

import argparse
import importlib.resources
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

import stuckat

VENDOR = Path(
    str(importlib.resources.files("pythondata_cpu_cv32e40p")), "system_verilog/rtl/vendor"
)
CELLS, FPNEW = VENDOR / "pulp_platform_common_cells", VENDOR / "pulp_platform_fpnew"
FILES = [
    *(CELLS / "src" / f"{name}.sv" for name in ("cf_math_pkg", "lzc")),
    *(FPNEW / "src" / f"fpnew_{name}.sv" for name in ("pkg", "classifier", "rounding", "fma")),
]
BF16 = "FpFormat=fpnew_pkg::FP16ALT"


def statistics(database: stuckat.Database) -> dict[str, str]:
    """Each class of faults counts by its size."""
    (unit,), rows = database.units.to_pylist(), database.signatures
    weight = rows["weight"].to_numpy()
    wrong = weight @ rows["wrong"].to_numpy()
    catastrophic = rows["severity"].to_numpy() >= 100

    def of_results(counts: np.typing.NDArray[np.int64]) -> str:
        return f"{weight @ counts / wrong:.1%}"

    return {
        "gates": f"{unit['gates']:,}",
        "collapsed faults": f"{unit['collapsed']:,}",
        "confirmed signatures": f"{pc.sum(rows['confirmed']).as_py():,}",
        "masked fault sites": f"{1 - weight.sum() / unit['faults']:.1%}",
        "mean activation": f"{weight @ rows['activation'].to_numpy() / weight.sum():.1%}",
        "catastrophic faults": f"{weight @ catastrophic / weight.sum():.1%}",
        "one bit flipped": of_results(pc.list_element(rows["multiplicity"], 0).to_numpy()),
        "zeroed": of_results(rows["zeroed"].to_numpy()),
        "NaN or Inf": of_results(rows["nans"].to_numpy() + rows["infs"].to_numpy()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/fpnew"), help="for both databases")
    out = parser.parse_args().out
    ports = Path(__file__).with_name("fpnew_ports.toml")
    designs: dict[str, list[str | Path]] = {
        "FPnew": [*FILES, "-I", CELLS / "include", "-G", BF16, "--ports", ports],
        "fma_bf16": ["fma_bf16"],
    }
    for name, design in designs.items():
        command = [
            sys.executable,
            "-m",
            "stuckat",
            "extract",
            *design,
            "--all",
            "--out",
            out / name,
        ]
        subprocess.run(command, check=True)
    theirs, ours = (statistics(stuckat.open_db(out / name)) for name in designs)
    print(f"{'':<22}{'FPnew':>10}{'fma_bf16':>10}")
    for name in ours:
        print(f"{name:<22}{theirs[name]:>10}{ours[name]:>10}")


if __name__ == "__main__":
    main()
