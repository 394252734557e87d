"""Redraw the pictures and tables of docs/faults.md from the bundled database: `make figures`."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fault_tables import LEAST_EFFECTIVE, PAGE, current_records, effects_of, with_current_tables
from stuckat.signatures_db.analysis.statistics import BITS_AT_ONCE, STATUSES, Effects, status_shares
from stuckat.signatures_db.shape import SHAPES
from stuckat.signatures_db.signature import SEVERITY_CLASSES
from stuckat.signatures_db.storage.record import UnitRecord

RISING = ("#d9d9d9", "#92c5de", "#f4a582", "#b2182b")
DISTINCT = ("#d9d9d9", "#e69f00", "#56b4e9", "#009e73", "#cc79a7", "#0072b2")
LEAST_SAMPLED = 5  # a stage with fewer sampled faults is left blank

Measure = Callable[[pa.Table, Effects | None], float]


def _of_silent(measure: Callable[[Effects], float]) -> Measure:
    return lambda _, found: measure(found) if found else np.nan


MEASURES: dict[str, Measure] = {
    "masked": lambda faults, _: status_shares(faults)["masked"],
    "one bit flipped": _of_silent(lambda found: found.results["1"]),
    "median relative error": _of_silent(lambda found: found.error_median),
    "zeroed": _of_silent(lambda found: found.results["zeroed"]),
    "NaN or Inf": _of_silent(lambda found: found.results["NaN or Inf"]),
    "wider than one element": _of_silent(lambda found: 1 - found.shapes.get("element", 0)),
}


def _stack(
    axes: Axes,
    title: str,
    shares: Sequence[Mapping[str, float]],
    colours: Mapping[str, str],
) -> None:
    left = np.zeros(len(shares))
    for label, colour in colours.items():
        widths = [each.get(label, 0) for each in shares]
        axes.barh(range(len(shares)), widths, left=left, color=colour, label=label)
        left += widths
    axes.set(title=title, xlim=(0, 1))
    axes.set_xticks([0.25, 0.5, 0.75])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.06), ncols=2, frameon=False)


def by_unit(records: Sequence[UnitRecord]) -> Figure:
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    panels = figure.subplots(1, 4, sharey=True)
    found = [each for record in records if (each := effects_of(record))]
    assert len(found) == len(records)
    contents = {
        "All faults": ([status_shares(record.sampled) for record in records], STATUSES),
        "Bits flipped in a wrong result": (
            [each.results if each.effective_faults >= LEAST_EFFECTIVE else {} for each in found],
            BITS_AT_ONCE,
        ),
        "Severity of silent faults": ([each.severities for each in found], SEVERITY_CLASSES),
        "Shape of silent faults": ([each.shapes for each in found], SHAPES[1:]),
    }
    for axes, (title, (shares, labels)) in zip(panels, contents.items(), strict=True):
        colours = RISING if len(labels) == len(RISING) else DISTINCT
        _stack(axes, title, shares, dict(zip(labels, colours, strict=True)))
    panels[0].set_yticks(range(len(records)), [record.info["unit"] for record in records])
    panels[0].set_ylim(len(records) - 0.5, -0.5)
    return figure


def by_stage(records: Sequence[UnitRecord]) -> Figure:
    cells = {}
    for column, record in enumerate(records):
        sampled = record.sampled
        for stage in sampled["stage"].unique().to_pylist():
            faults = sampled.filter(pc.field("stage") == stage)
            if len(faults) >= LEAST_SAMPLED:
                found = effects_of(record, stage)
                cells[stage, column] = [measure(faults, found) for measure in MEASURES.values()]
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
        axes.set_title(title)
        axes.set_yticks(range(len(stages)), stages, fontsize=9)
        names = [record.info["unit"] for record in records]
        axes.set_xticks(range(len(records)), names, rotation=90, fontsize=9)
    return figure


def main() -> None:
    records, pictures = current_records(), PAGE.parent / "images"
    pictures.mkdir(exist_ok=True)
    by_unit(records).savefig(pictures / "faults_by_unit.png", dpi=90)
    by_stage(records).savefig(pictures / "faults_by_stage.png", dpi=90)
    PAGE.write_text(with_current_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    print(f"rewrote {PAGE} and its pictures")


if __name__ == "__main__":
    main()
