"""The hardware metrics of ISO 26262-5, for a whole design and for each of its blocks.

They are the single-point fault metric (SPFM), the latent fault metric (LFM) and the diagnostic
coverage (DC). Each is a ratio of two counts of faults, by the classes of `fault_classes.py`, and is
uncertain in two separate ways:

- The stimulus leaves some faults *open*: unexposed or undecided. So each metric has a worst case
  and a best case, in which every open fault does the worst or the best that its wiring allows.
- Only a sample of the faults may have been simulated. So each case has a 95% interval.

`stuckat db safety` and `stuckat db report` show the table from `safety_metrics`.
docs/reference/safety-metrics.md states the assumptions.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stuckat.signatures_db.analysis.blocks import Blocks, Grouping
from stuckat.signatures_db.analysis.fault_classes import GROUPS, FaultClass, classify
from stuckat.signatures_db.storage.record import UnitRecord

Floats = NDArray[np.float64]
Classes = Collection[FaultClass]

_ALL = set(FaultClass)
_NOT_VIOLATING = _ALL - {FaultClass.VIOLATING}
_COVERED = {FaultClass.DETECTED, FaultClass.CORRECTED}
_MAY_BE_COVERED = {FaultClass.UNDECIDED, FaultClass.UNEXPOSED}
_MAY_VIOLATE = _MAY_BE_COVERED | {FaultClass.UNEXPOSED_UNCHECKED}

# For each metric, the classes in its numerator and those in its denominator. The plain name is the
# worst case. An open fault is worst for the LFM if it is latent, since a violating one drops out.
METRICS: dict[str, tuple[Classes, Classes]] = {
    "spfm": (_NOT_VIOLATING - _MAY_VIOLATE, _ALL),
    "spfm_best": (_NOT_VIOLATING, _ALL),
    "lfm": (GROUPS["safe"] + GROUPS["detected"], _NOT_VIOLATING),
    "lfm_best": (_NOT_VIOLATING - set(GROUPS["latent"]), _NOT_VIOLATING),
    "dc": (_COVERED, _COVERED | _MAY_VIOLATE | {FaultClass.VIOLATING}),
    "dc_best": (_COVERED | _MAY_BE_COVERED, _COVERED | _MAY_BE_COVERED | {FaultClass.VIOLATING}),
}
COLUMNS = [
    *("unit", "revision", "scope", "instance", "source", "faults", "sampled"),
    *GROUPS,
    *(f"{metric}{end}" for metric in METRICS for end in ("", "_low", "_high")),
]
_Z = 1.96


def _ratio(parts: Floats, wholes: Floats) -> Floats:
    """Divide, and give NaN where `wholes` is 0."""
    ratios: Floats = parts / np.where(wholes > 0, wholes, np.nan)
    return ratios


def _wilson(share: Floats, inverse_size: Floats, correction: Floats) -> tuple[Floats, Floats]:
    """Return Wilson's 95% interval for 1 / the sample's size, with a correction for continuity."""
    spread = _Z**2 * inverse_size

    def bound(sign: int) -> Floats:
        edge = (share + sign * correction).clip(0, 1)
        half_width = np.sqrt(spread * edge * (1 - edge) + spread**2 / 4)
        return np.where(
            edge == (sign > 0), edge, (edge + spread / 2 + sign * half_width) / (1 + spread)
        )

    return np.minimum(bound(-1), share), np.maximum(bound(1), share)


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    """What the sample shows of each block.

    What is sampled is a set of equivalent faults, all of which behave alike. Its *weight* in a
    block is the number of its members that lie there.

    Attributes:
        moments: (3, blocks, classes): the sums of the sampled weights to the powers 0, 1 and 2.
        population: (3, blocks): the same sums over all weights, sampled or not.
        heaviest_unsampled: (blocks,): the largest weight that is not in the sample, or 0.
    """

    moments: Floats
    population: Floats
    heaviest_unsampled: Floats

    def share(self, part: Classes, whole: Classes) -> tuple[Floats, Floats, Floats]:
        """Estimate each block's share of faults in `part` among those in `whole`.

        Returns:
            The estimates, and the lower and upper ends of their 95% intervals.
        """
        count, total, squares = self.moments[..., sorted(whole)].sum(axis=2)
        _, part_total, part_squares = self.moments[..., sorted(part)].sum(axis=2)
        share = _ratio(part_total, total)
        # Unequal weights make a sample less precise, as if it were smaller. We take the smallest of
        # three such sizes: that from the ratio's estimated variance, Kish's from the sample's
        # weights, and Kish's from all weights, which allows for heavy ones that the sample missed.
        deviations = part_squares * (1 - share) ** 2 + (squares - part_squares) * share**2
        all_count, all_total, all_squares = self.population
        inverse_sizes = [
            _ratio(deviations, share * (1 - share) * total**2),
            _ratio(squares, total**2),
            _ratio(all_count * all_squares, all_total**2 * count),
        ]
        unsampled = 1 - _ratio(self.moments[0].sum(axis=1), all_count)
        inverse_size = np.fmax.reduce(inverse_sizes) * unsampled
        # The true share moves in steps, and one heavy weight alone can be a large one.
        step = _ratio(self.heaviest_unsampled * (1 - unsampled), total)
        return share, *_wilson(share, inverse_size, np.maximum(inverse_size / 2, step))


def summarise_sample(
    block_of_fault: NDArray[np.int64],
    collapsed_of_fault: NDArray[np.int64],
    classes: NDArray[np.int64],
    sampled: NDArray[np.bool_],
) -> Sample:
    """Add up the faults of each block.

    Args:
        block_of_fault: For each fault, the number of its block.
        collapsed_of_fault: For each fault, the collapsed fault that it is equivalent to.
        classes: For each collapsed fault, its `FaultClass`.
        sampled: For each collapsed fault, whether it was simulated.
    """
    count = int(block_of_fault.max()) + 1
    pairs, weights = np.unique(collapsed_of_fault * count + block_of_fault, return_counts=True)
    collapsed, blocks = np.divmod(pairs, count)
    cells, powers = blocks * len(_ALL) + classes[collapsed], [weights**power for power in range(3)]
    moments = [
        np.bincount(cells, sampled[collapsed] * terms, count * len(_ALL)) for terms in powers
    ]
    heaviest = np.zeros(count)
    np.maximum.at(heaviest, blocks, np.where(sampled[collapsed], 0.0, weights))
    return Sample(
        heaviest_unsampled=heaviest,
        moments=np.reshape(moments, (3, count, len(_ALL))),
        population=np.array([np.bincount(blocks, terms, count) for terms in powers], np.float64),
    )


def _figures(sample: Sample) -> pa.Table:
    """Build the columns of counts, shares and metrics, with a row for each block."""
    by_class = sample.moments[1]
    columns = {
        "faults": sample.population[1].astype(np.int64),
        "sampled": by_class.sum(axis=1).astype(np.int64),
    }
    shares = {
        group: _ratio(by_class[:, members].sum(axis=1), by_class.sum(axis=1))
        for group, members in GROUPS.items()
    }
    for metric, (part, whole) in METRICS.items():
        names = (metric, f"{metric}_low", f"{metric}_high")
        shares |= dict(zip(names, sample.share(part, whole), strict=True))
    return pa.table(columns | {name: pa.array(v, from_pandas=True) for name, v in shares.items()})


def safety_metrics(record: UnitRecord, by: Grouping, *, most: int | None = None) -> pa.Table:
    """Compute the safety metrics of a unit, which must have its netlist.

    Args:
        record: The unit.
        by: Whether a block is an "instance" or a source "line".
        most: How many of the first blocks to return, or None for all of them.

    Returns:
        A table with the columns `COLUMNS`. The first row, whose `scope` is "design", covers the
        whole unit. The blocks follow, ordered by their numbers of violating faults, and then of
        faults that may be violating. A figure is null if it would divide by zero.
    """
    blocks, collapsed_of_fault = Blocks(record, by), record.fault_list.classes
    known = (collapsed_of_fault, *classify(record))
    design = summarise_sample(np.zeros_like(collapsed_of_fault), *known)
    by_block = summarise_sample(blocks.of_fault, *known)
    counts = by_block.moments[1]
    may_violate = counts[:, sorted(_MAY_VIOLATE)].sum(axis=1)
    order = np.lexsort([-may_violate, -counts[:, FaultClass.VIOLATING]])
    order = order[by_block.population[0, order] > 0][:most]
    figures = pa.concat_tables([_figures(design), _figures(by_block).take(order)])
    labels = {
        "unit": [record.info["unit"]] * len(figures),
        "revision": [record.info["revision"]] * len(figures),
        "scope": ["design", *[by] * len(order)],
        **{name: [None, *values] for name, values in blocks.labels(order.tolist()).items()},
    }
    columns = {name: pa.array(values, pa.string()) for name, values in labels.items()}
    return pa.table(columns | dict(zip(figures.column_names, figures.columns, strict=True)))
