"""Draw the picture that follows one fault from a gate to a loss curve. `make figures` runs this.

Every panel shows real data for the same fault: its gate in the netlist, the bits that it flips
(its signature in the bundled database), one matmul that goes through the faulty gates, and a run of
`stuckat train`. That run takes a minute.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.csv
import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import stuckat
from stuckat.core.reports.plots import FAULTY, HEALTHY
from stuckat.gates.netlist.faults import fault_of
from stuckat.signatures_db.signature import record_of

PICTURE = Path(__file__).resolve().parent.parent / "docs" / "images" / "gate_to_loss.png"
# The fault's ID, the faulty unit's (core, row, column), and the step at which the fault starts.
FAULT, PLACE, START = "fma_bf16.9ee4f1.n586p0.sa1", (0, 5, 2), 60
STAGES = ("unpack", "multiply", "align", "add", "normalise", "round")
PALE = "#e3e9ef"


def draw_gate(axes: Axes, signature: stuckat.Signature) -> None:
    """Draw the stages of the unit, and below them the faulty gate."""
    axes.set_title("1. One gate of a BF16 multiply-add is stuck")
    axes.set(xlim=(-0.6, len(STAGES) - 0.4), ylim=(0, 1))
    axes.axis("off")
    axes.plot([-0.55, len(STAGES) - 0.45], [0.8, 0.8], color="grey", zorder=0)
    for x, stage in enumerate(STAGES):
        is_faulty = stage == signature["stage"]
        box = {"boxstyle": "round,pad=0.4", "fc": FAULTY if is_faulty else PALE, "ec": "none"}
        colour = "white" if is_faulty else "black"
        axes.text(x, 0.8, stage, ha="center", va="center", bbox=box, color=colour, size=9.5)
    axes.text(-0.55, 0.92, "a, b, c")
    axes.text(len(STAGES) - 0.45, 0.92, "a * b + c", ha="right")

    x, fault = STAGES.index(signature["stage"]), fault_of(FAULT)
    kind = record_of(signature).netlist.kinds[fault.gate].upper()
    axes.plot([x, x], [0.74, 0.5], color="grey", linestyle=":")
    box = {"boxstyle": "round,pad=1.1", "fc": "white"}
    axes.text(x, 0.35, f"gate {fault.gate}\n{kind}", ha="center", va="center", bbox=box)
    axes.plot([x - 1, x], [0.42, 0.42], color=FAULTY, linewidth=3, zorder=0)
    axes.plot([x - 1, x, x, x + 1], [0.28, 0.28, 0.35, 0.35], color="black", zorder=0)
    label = f"always {signature['stuck_at']}"
    axes.text(x - 1.1, 0.42, label, color=FAULTY, ha="right", va="center", weight="bold")
    axes.text(2.5, 0.02, FAULT, ha="center", family="monospace")


def draw_signature(axes: Axes, signature: stuckat.Signature) -> None:
    """Draw how often each bit of a wrong result is flipped."""
    axes.set_title(f"2. It gets {signature['activation']:.1%} of the results wrong: its signature")
    shares = np.add(signature["rises"], signature["falls"]) / signature["wrong"]
    axes.bar(range(16), shares, color=FAULTY)
    axes.axvspan(6.5, 14.5, color=PALE, zorder=0)
    axes.set_xticks([15, 10.5, 3], ["sign", "exponent", "mantissa"])
    axes.set(xlim=(15.6, -0.6), ylabel="wrong results with this bit flipped")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def draw_matmul(axes: Axes) -> None:
    """Draw the output of one linear layer, and mark the values that the fault changes."""
    axes.set_title("3. One unit of the chip corrupts every matmul")
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(256, 96, bias=False), torch.randn(48, 256)
    with torch.no_grad():
        healthy = layer(inputs)
        with stuckat.inject(layer, FAULT, place=PLACE):
            is_wrong = (layer(inputs) != healthy).numpy()
    axes.imshow(is_wrong, cmap=ListedColormap([PALE, FAULTY]), interpolation="nearest")
    axes.set_xticks(np.arange(-0.5, 96, 16), [])
    axes.set_yticks(np.arange(-0.5, 48, 16), [])
    axes.tick_params(length=0)
    axes.grid(color="white", linewidth=2)
    axes.spines[:].set_visible(False)
    axes.set_xlabel("A layer's output, in tiles of 16 by 16. The red values are wrong.")


def draw_training(axes: Axes) -> None:
    """Train the tiny GPT-2 with the fault, and draw its loss beside the healthy run's."""
    axes.set_title("4. Training goes on with no error, and ends worse")
    with tempfile.TemporaryDirectory() as folder:
        options = ["--fault", FAULT, "--place", ",".join(map(str, PLACE)), "--start", str(START)]
        command = [sys.executable, "-m", "stuckat", "train", *options, "--out", folder]
        subprocess.run(command, check=True)
        log = pyarrow.csv.read_csv(Path(folder, "log.csv")).to_pydict()
    assert np.isfinite(log["loss"]).all(), "the panel's title no longer holds for this fault"
    axes.plot(log["step"], log["loss"], color=FAULTY, label="with the fault")
    axes.plot(log["step"], log["clean_loss"], color=HEALTHY, label="healthy")
    axes.axvline(START, color="black", linestyle=":", label="the fault starts")
    axes.set(xlabel="step", ylabel="loss of a tiny GPT-2")
    axes.legend(frameon=False)


def main() -> None:
    """Draw the four panels, and save them."""
    signature = stuckat.open_db().signature(FAULT)
    figure = Figure(figsize=(10.5, 6.4), layout="constrained")
    figure.get_layout_engine().set(hspace=0.1, wspace=0.06)  # type: ignore[union-attr, call-arg]
    panels = figure.subplots(2, 2).ravel()
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    draw_gate(panels[0], signature)
    draw_signature(panels[1], signature)
    draw_matmul(panels[2])
    draw_training(panels[3])
    figure.savefig(PICTURE, dpi=100)
    print(f"wrote {PICTURE}")


if __name__ == "__main__":
    main()
