"""Redraw the two pictures of docs/results/faults.md, and rewrite its tables.

`make figures` runs this script. Everything comes from the bundled database, and `fault_tables.py`
computes the tables. A fault is *masked* if no input vector exposed it, and *silent* if it gave a
wrong result without an alarm. A *stage* is a named part of a unit's RTL, such as `multiply`.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fault_tables import (
    DOCS,
    MIN_EFFECTIVE_FAULTS,
    PAGE,
    current_records,
    effects_of,
    with_current_tables,
)
from stuckat.signatures_db.analysis.statistics import BITS_AT_ONCE, STATUSES, Effects, status_shares
from stuckat.signatures_db.shape import SHAPES
from stuckat.signatures_db.signature import SEVERITY_CLASSES
from stuckat.signatures_db.storage.record import UnitRecord

# Colours for four classes that run from mild to bad, and for classes that have no order.
ORDERED_COLOURS = ("#d9d9d9", "#92c5de", "#f4a582", "#b2182b")
UNORDERED_COLOURS = ("#d9d9d9", "#e69f00", "#56b4e9", "#009e73", "#cc79a7", "#0072b2")
MIN_SAMPLED_FAULTS = 5  # a stage with fewer sampled faults is left blank

# Computes one cell of a heat map, from a stage's sampled faults and the summary of its silent ones.
Measure = Callable[[pa.Table, Effects | None], float]


def _of_silent(measure: Callable[[Effects], float]) -> Measure:
    """Make a measure of a stage's silent faults, which leaves the cell blank if there are none."""
    return lambda _, summary: measure(summary) if summary else np.nan


# The heat maps that `by_stage` draws, keyed by their titles.
MEASURES: dict[str, Measure] = {
    "Faults that are masked": lambda faults, _: status_shares(faults)["masked"],
    "Wrong results with one flipped bit": _of_silent(lambda summary: summary.results["1"]),
    "Median relative error": _of_silent(lambda summary: summary.error_median),
    "Wrong results that became zero": _of_silent(lambda summary: summary.results["zeroed"]),
    "Wrong results that became NaN or Inf": _of_silent(
        lambda summary: summary.results["NaN or Inf"]
    ),
    "Faults that corrupt several elements": _of_silent(
        lambda summary: 1 - summary.shapes.get("element", 0)
    ),
}


def _draw_stacked_bars(
    axes: Axes,
    title: str,
    shares: Sequence[Mapping[str, float]],
    colours: Mapping[str, str],
) -> None:
    """Draw a horizontal bar for each item of `shares`, with a segment for each label."""
    left = np.zeros(len(shares))
    for label, colour in colours.items():
        widths = [unit_shares.get(label, 0) for unit_shares in shares]
        axes.barh(range(len(shares)), widths, left=left, color=colour, label=label)
        left += widths
    axes.set(title=title, xlim=(0, 1))
    axes.set_xticks([0.25, 0.5, 0.75])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.06), ncols=2, frameon=False)


def by_unit(records: Sequence[UnitRecord]) -> Figure:
    """Draw four bar charts: the faults' outcomes, flipped bits, severities and shapes.

    Args:
        records: The units, each of which gets one bar in every chart.
    """
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    panels = figure.subplots(1, 4, sharey=True)
    summaries = [summary for record in records if (summary := effects_of(record))]
    assert len(summaries) == len(records)
    flipped_bits = [
        summary.results if summary.effective_faults >= MIN_EFFECTIVE_FAULTS else {}
        for summary in summaries
    ]
    severities = [summary.severities for summary in summaries]
    contents = {
        "Outcome of a fault": ([status_shares(record.sampled) for record in records], STATUSES),
        "Bits flipped in a wrong result": (flipped_bits, BITS_AT_ONCE),
        "Severity of silent faults": (severities, SEVERITY_CLASSES),
        "Shape of silent faults": ([summary.shapes for summary in summaries], SHAPES[1:]),
    }
    for axes, (title, (shares, labels)) in zip(panels, contents.items(), strict=True):
        colours = ORDERED_COLOURS if len(labels) == len(ORDERED_COLOURS) else UNORDERED_COLOURS
        _draw_stacked_bars(axes, title, shares, dict(zip(labels, colours, strict=True)))
    panels[0].set_yticks(range(len(records)), [record.info["unit"] for record in records])
    panels[0].set_ylim(len(records) - 0.5, -0.5)
    return figure


def by_stage(records: Sequence[UnitRecord]) -> Figure:
    """Draw a heat map for each of `MEASURES`, with a row for each RTL stage.

    Args:
        records: The units, each of which gets one column in every map.
    """
    cells = {}
    for column, record in enumerate(records):
        sampled = record.sampled
        for stage in sampled["stage"].unique().to_pylist():
            faults = sampled.filter(pc.field("stage") == stage)
            if len(faults) >= MIN_SAMPLED_FAULTS:
                summary = effects_of(record, stage)
                cells[stage, column] = [measure(faults, summary) for measure in MEASURES.values()]
    stages = list(dict.fromkeys(stage for stage, _ in cells))
    values = np.full((len(MEASURES), len(stages), len(records)), np.nan)
    for (stage, column), measured in cells.items():
        values[:, stages.index(stage), column] = measured

    figure = Figure(figsize=(12, 12), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey=True).ravel()
    for axes, title, grid in zip(panels, MEASURES, values, strict=True):
        is_error = "error" in title
        norm = LogNorm(1e-7, 1e2, clip=True) if is_error else PowerNorm(0.5, 0, 1)
        image = axes.imshow(grid.clip(1e-9), aspect="auto", norm=norm, cmap="viridis")
        figure.colorbar(image, format=None if is_error else PercentFormatter(1), shrink=0.6)
        axes.set_title(title, fontsize=10)
        axes.set_yticks(range(len(stages)), stages, fontsize=9)
        names = [record.info["unit"] for record in records]
        axes.set_xticks(range(len(records)), names, rotation=90, fontsize=9)
    return figure


def main() -> None:
    """Rewrite the pictures and the page in place."""
    records, pictures = current_records(), DOCS / "images"
    pictures.mkdir(exist_ok=True)
    by_unit(records).savefig(pictures / "faults_by_unit.png", dpi=90)
    by_stage(records).savefig(pictures / "faults_by_stage.png", dpi=90)
    PAGE.write_text(with_current_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    print(f"rewrote {PAGE} and its pictures")


if __name__ == "__main__":
    main()
