"""Extract signatures from FPnew's FMA, with no change to its source, and compare them with ours.

    python examples/fpnew.py [--out FOLDER]

FPnew is an open-source floating-point unit, and a signature records the errors that one fault
causes. This script shows how to give stuckat a real design with packages, includes and parameters.
`fpnew_ports.toml` says what its ports mean. The script prints the comparison that is in
docs/results/faults.md.

FPnew is by ETH Zurich and the University of Bologna, and comes from the PyPI package
pythondata-cpu-cv32e40p. Its file `lzc.sv` may not be redistributed, and the database holds a
netlist that is made from that file. To share the signatures, use `stuckat db export --replay-only`.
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
BF16 = "FpFormat=fpnew_pkg::FP16ALT"  # FP16ALT is FPnew's name for BF16.


def statistics(database: stuckat.Database) -> dict[str, str]:
    """Summarise a unit's faults as rows of the comparison, each with its label.

    Equivalent faults share one signature, so each signature is weighted by their number.

    Args:
        database: A database of one unit, in which every fault was simulated.
    """
    (unit,), rows = database.units.to_pylist(), database.signatures
    weight = rows["weight"].to_numpy()
    wrong = weight @ rows["wrong"].to_numpy()
    activation = rows["activation"].to_numpy()
    catastrophic = rows["severity"].to_numpy() >= 100

    def share_of_wrong_results(counts: np.typing.NDArray[np.int64]) -> str:
        return f"{weight @ counts / wrong:.1%}"

    return {
        "gates": f"{unit['gates']:,}",
        "collapsed faults": f"{unit['collapsed']:,}",
        "confirmed signatures": f"{pc.sum(rows['confirmed']).as_py():,}",
        "masked fault sites": f"{1 - weight.sum() / unit['faults']:.1%}",
        "mean activation, if not masked": f"{weight @ activation / weight.sum():.1%}",
        "catastrophic, if not masked": f"{weight @ catastrophic / weight.sum():.1%}",
        "wrong results: one flipped bit": share_of_wrong_results(
            pc.list_element(rows["multiplicity"], 0).to_numpy()
        ),
        "wrong results: zero": share_of_wrong_results(rows["zeroed"].to_numpy()),
        "wrong results: NaN or Inf": share_of_wrong_results(
            rows["nans"].to_numpy() + rows["infs"].to_numpy()
        ),
    }


def main() -> None:
    """Extract both units, and print their figures side by side."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("build/fpnew"),
        help="the folder in which to write the two databases (default: %(default)s)",
    )
    out = parser.parse_args().out
    ports = Path(__file__).with_name("fpnew_ports.toml")
    designs: dict[str, list[str | Path]] = {
        "FPnew": [*FILES, "-I", CELLS / "include", "-G", BF16, "--ports", ports],
        "fma_bf16": ["fma_bf16"],
    }
    for name, design in designs.items():
        arguments = ["extract", *design, "--all", "--out", out / name]
        subprocess.run([sys.executable, "-m", "stuckat", *arguments], check=True)
    theirs, ours = (statistics(stuckat.open_db(out / name)) for name in designs)
    print(f"{'':<32}{'FPnew':>10}{'fma_bf16':>10}")
    for name in ours:
        print(f"{name:<32}{theirs[name]:>10}{ours[name]:>10}")


if __name__ == "__main__":
    main()
