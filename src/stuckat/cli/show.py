"""The text that `stuckat db show` prints for one signature.

A signature records the errors that one fault causes. The text has three sections: a list of facts,
a histogram of the bits that flip, and a drawing of where the wrong results lie in the unit's grid
of results. `describe` yields the lines.
"""

import textwrap
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from stuckat.cli.output import spell
from stuckat.core.formats import number_format
from stuckat.core.reports.spelling import percent
from stuckat.gates.netlist.fault_models import FAULT_TYPES
from stuckat.gates.netlist.faults import fault_of
from stuckat.signatures_db.analysis.statistics import SIGNATURE_OUTCOMES
from stuckat.signatures_db.shape import Span, spans_of
from stuckat.signatures_db.signature import Signature, record_of, severity_class

_BAR_WIDTH = 24  # The characters in a bar of 100%.

_Fact = tuple[str, str]  # A label and its text.


def _bar(share: float) -> str:
    """Draw a share as a bar of `#`. A share above 0 that is too small for one `#` gets a dot."""
    bar = "#" * round(share * _BAR_WIDTH)
    if not bar and share > 0:
        bar = "."
    return bar.ljust(_BAR_WIDTH)


def _describe_span(axis: str, span: Span) -> str:
    """Say which rows or columns go wrong, as in "rows 2 to 3". `axis` is "row" or "column"."""
    if span.length is None:
        return f"{axis}s from {span.start} to the edge"
    if span.length > 1:
        text = f"{axis}s {span.start} to {span.start + span.length - 1}"
    else:
        text = f"{axis} {span.start}"
    if span.period:
        text += f", repeating every {span.period}"
    return text


def _net_name(signature: Signature) -> str | None:
    """Give the name that the faulty net has in the user's source, if it has one."""
    record = record_of(signature)
    if not record.has_netlist or not record.netlist.names:
        return None
    name: str | None = record.faults.filter(pc.field("id") == signature.id)["net"][0].as_py()
    return name


def _strike_facts(signature: Signature) -> Iterator[_Fact]:
    """Say what became of a transient fault's strikes, each of which inverts it in one cycle."""
    strikes, seen, latent = (signature[f"strikes{end}"] for end in ("", "_seen", "_latent"))
    silent, detected = signature["strikes_silent"], signature["strikes_detected"]
    counts = {
        "masked": strikes - seen - latent,
        "latent": latent,
        "silent": silent,
        "detected": detected,
        "corrected or undecided": seen - silent - detected,
    }
    parts = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    yield "strikes", f"{strikes:,} ({parts})"
    if (horizon := record_of(signature).info["horizon"]) is None:
        return
    latency, lifetime = (
        f"mean {spell(signature[f'{name}_mean'])}, longest {signature[f'{name}_max']:,}"
        for name in ("latency", "lifetime")
    )
    yield "latency", f"{latency} (the cycles until an output is first wrong)"
    yield "lifetime", f"{lifetime} (the clock edges that the error survives in the state)"
    if cut_off := signature["strikes_cut_off"]:
        yield "", f"{cut_off:,} outlived the {horizon:,} cycles for which they were followed"


def _fault_facts(signature: Signature) -> Iterator[_Fact]:
    """Say where the fault is, how it was measured, and how often it makes an output wrong."""
    info = record_of(signature).info
    site = signature["site"]
    if net := _net_name(signature):
        site += f" (on {net})"
    yield "fault", f"{site} {FAULT_TYPES[fault_of(signature.id).type].description}"
    yield "stage", f"{signature['instance']} ({signature['source']})"
    yield "weight", f"{signature['weight']} (the number of equivalent faults that it stands for)"
    if signature["depth"] is not None:
        longest = f"the unit's longest has {info['depth']:,}"
        yield "depth", f"its longest path has {signature['depth']:,} gates ({longest})"
    yield "stimulus", textwrap.shorten(info["stimulus"], 80, placeholder=" ...")
    activation = percent(signature["activation"])
    if record_of(signature).model.is_permanent:
        yield "activation", f"an output is wrong on {activation} of {info['vectors']:,} vectors"
        counted = "of those vectors"
    else:
        yield "activation", f"an output is wrong after {activation} of the strikes"
        yield from _strike_facts(signature)
        counted = "wrong vectors, in all strikes together"
    counts = (f"{signature[name]:,} {name}" for name in SIGNATURE_OUTCOMES if signature[name])
    yield "outcome", f"{signature['outcome']} ({counted}: {', '.join(counts)})"
    if info["alarm_window"]:
        yield "alarm window", f"{info['alarm_window']:,} (the cycles by which an alarm may be late)"
    if signature["wrong_valid"]:
        yield "valid flags", f"one is wrong on {signature['wrong_valid']:,} vectors"
    yield "confirmed", f"by {info['confirmed_by']}" if signature["confirmed"] else "no"
    witnesses = [
        f"vector {witness['vector']} gives {witness['output']}"
        for witness in signature["witnesses"]
    ]
    for index, cycle in enumerate(signature["witness_strikes"] or ()):
        witnesses[index] += f" (struck in {cycle})"
    if witnesses:
        yield "witnesses", ", ".join(witnesses)
    severity = signature["severity"]
    if severity is not None:
        meaning = "a dot product's largest error, over its typical size"
        yield "severity", f"{severity_class(severity)} ({meaning}, is {spell(severity)})"


def _error_facts(signature: Signature) -> Iterator[_Fact]:
    """Say what the wrong results look like. The signature must have at least one."""
    wrong = signature["wrong"]
    if signature["result_format"]:
        zeroed, nans, infs = (percent(signature[key] / wrong) for key in ("zeroed", "nans", "infs"))
        yield "wrong results", f"{wrong:,}, of which {zeroed} became 0, {nans} NaN and {infs} Inf"
        median, largest = spell(signature["error_median"]), spell(signature["error_max"])
        yield "relative error", f"median {median}, largest {largest} (of the finite results)"
    shares = [
        f"{bits} ({percent(count / wrong)})"
        for bits, count in enumerate(signature["multiplicity"], start=1)
        if count
    ]
    yield "bits flipped", f"how many in one wrong result: {', '.join(shares)}"
    masks = [f"{mask['mask']} ({mask['count']})" for mask in signature["masks"]]
    if masks:
        sample = f"the commonest in a sample of {signature['subsample']}, with their counts"
        yield "XOR masks", f"{sample}: {', '.join(masks)}"


def _bit_labels(signature: Signature) -> list[str]:
    """Label each bit whose flips the signature counts in `rises` (0 to 1) and `falls` (1 to 0).

    If the results are numbers, a label is the bit's position and field, as in "15 sign". Otherwise
    it is the bit's name on its output port, as in "sum_o[3]".
    """
    if signature["result_format"]:
        fmt = number_format(signature["result_format"])
        return [f"{bit:>3} {fmt.field(bit):<8}" for bit in range(fmt.width)]
    names = [
        f"{port['name']}[{bit}]" if len(port["nets"]) > 1 else port["name"]
        for port in record_of(signature).info["outputs"]
        for bit in range(len(port["nets"]))
        if port["role"] == "data"
    ]
    return [names[bit] for bit in signature["bits"]]


def _histogram(signature: Signature) -> Iterator[str]:
    """Draw two bars for each bit: how often it flips from 0 to 1, and from 1 to 0."""
    labels, result_format = _bit_labels(signature), signature["result_format"]
    label_width = max(len("bit"), *map(len, labels)) + 1
    counted = f"{result_format} results" if result_format else "vectors"
    yield f"Share of the wrong {counted} in which each bit flips:"
    yield f"  {'bit':<{label_width}} {'0 -> 1':<{_BAR_WIDTH + 9}}1 -> 0"
    for index, label in reversed(list(enumerate(labels))):
        shares = (signature[column][index] / signature["wrong"] for column in ("rises", "falls"))
        bars = "".join(f"{percent(share) if share else '':>7} {_bar(share)} " for share in shares)
        yield f"  {label:<{label_width}}{bars}".rstrip()


def _shape_drawing(signature: Signature) -> Iterator[str]:
    """Draw the unit's grid of results, and mark the positions that had a wrong one."""
    info = record_of(signature).info
    row_span, column_span = spans_of(signature)
    extent = f"{_describe_span('row', row_span)}; {_describe_span('column', column_span)}"
    yield f"Shape: {signature['shape']} ({extent})"
    density = percent(signature["density"])
    if record_of(signature).model.is_permanent:
        yield f"  Within this shape, {density} of the results are wrong."
    else:
        yield f"  Each position within this shape is corrupted by {density} of the strikes."
    yield "  In the unit's grid of results, # marks each position that had a wrong one:"
    counts = np.reshape(signature["footprint"], (info["grid_rows"], info["grid_columns"]))
    for row, row_counts in enumerate(counts):
        yield f"  {row:>3}  " + " ".join("#" if count else "." for count in row_counts)


def describe(signature: Signature) -> Iterator[str]:
    """Yield the lines that describe a signature, without line endings."""
    yield signature.id
    facts = list(_fault_facts(signature))
    if signature["wrong"]:
        facts += _error_facts(signature)
    for label, text in facts:
        yield f"  {label:<15} {text}"
    if signature["wrong"]:
        yield ""
        yield from _histogram(signature)
        if signature["result_format"]:
            yield ""
            yield from _shape_drawing(signature)
