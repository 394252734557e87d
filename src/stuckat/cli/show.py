"""One signature as text."""

import textwrap
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from stuckat.cli.output import spell
from stuckat.core.formats import number_format
from stuckat.core.reports.spelling import percent
from stuckat.signatures_db.shape import Span, spans_of
from stuckat.signatures_db.signature import Signature, record_of, severity_class
from stuckat.signatures_db.storage.schema import OUTCOMES

_BAR = 24


def _bar(share: float) -> str:
    return ("#" * round(share * _BAR) or "." * (share > 0)).ljust(_BAR)


def _span(span: Span) -> str:
    if span.length is None:
        return f"{span.start} to the edge"
    run = f"{span.start}" + (f" to {span.start + span.length - 1}" if span.length > 1 else "")
    return run + (f", again every {span.period}" if span.period else "")


def _net_name(signature: Signature) -> str:
    record = record_of(signature)
    if not record.has_netlist or not record.netlist.names:
        return ""
    name = record.faults.filter(pc.field("id") == signature.id)["net"][0].as_py()
    return f" (on {name})" if name else ""


def _facts(signature: Signature) -> Iterator[tuple[str, str]]:
    info = record_of(signature).info
    yield "fault", f"{signature['site']}{_net_name(signature)} stuck at {signature['stuck_at']}"
    yield "stage", f"{signature['instance']} ({signature['source']})"
    yield "weight", f"{signature['weight']} (the size of its equivalence class)"
    yield "stimulus", textwrap.shorten(info["stimulus"], 80, placeholder=" ...")
    yield "activation", f"{percent(signature['activation'])} of {info['vectors']:,} vectors"
    counts = (f"{signature[name]:,} {name}" for name in OUTCOMES if signature[name])
    yield "outcome", f"{signature['outcome']} (vectors: {', '.join(counts)})"
    yield "confirmed", f"by {info['confirmed_by']}" if signature["confirmed"] else "no"
    if witnesses := [f"{one['vector']} gives {one['output']}" for one in signature["witnesses"]]:
        yield "witnesses", f"vector {', '.join(witnesses)}"
    if signature["severity"] is not None:
        severity = signature["severity"]
        yield "severity", f"{spell(severity)} ({severity_class(severity)})"
    if wrong := signature["wrong"]:
        kinds = {"zeroed": "zeroed", "nans": "NaN", "infs": "Inf"}
        if signature["result_format"]:
            shares = (f"{percent(signature[key] / wrong)} {name}" for key, name in kinds.items())
            yield "wrong results", f"{wrong:,}: {', '.join(shares)}"
            sizes = (spell(signature[column]) for column in ("error_median", "error_max"))
            yield "relative error", "median {}, largest {}".format(*sizes)
        at_once = enumerate(signature["multiplicity"], start=1)
        yield (
            "bits at once",
            ", ".join(f"{n}: {percent(count / wrong)}" for n, count in at_once if count),
        )
        if masks := [f"{each['mask']} ({each['count']})" for each in signature["masks"]]:
            yield "masks", f"{', '.join(masks)}, of {signature['subsample']} sampled"


def _bit_labels(signature: Signature) -> list[str]:
    """Name each entry of `rises`: a number's bit and field, or an output's own bit."""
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
    labels, results = _bit_labels(signature), signature["result_format"]
    size = max(3, *map(len, labels)) + 1
    wrong = f"{results} results" if results else "vectors"
    yield f"Share of wrong {wrong} in which each bit flips:"
    yield f"  {'bit':<{size}} {'0 -> 1':<{_BAR + 9}}1 -> 0"
    for index, label in reversed(list(enumerate(labels))):
        shares = (signature[column][index] / signature["wrong"] for column in ("rises", "falls"))
        bars = "".join(f"{percent(share) if share else '':>7} {_bar(share)} " for share in shares)
        yield f"  {label:<{size}}{bars}".rstrip()


def _drawing(signature: Signature) -> Iterator[str]:
    info = record_of(signature).info
    rows, columns = map(_span, spans_of(signature))
    yield f"Shape: {signature['shape']} (rows {rows}; columns {columns})"
    yield f"  {percent(signature['density'])} of its results are wrong; # marks where any was"
    counts = np.reshape(signature["footprint"], (info["grid_rows"], info["grid_columns"]))
    for row, cells in enumerate(counts):
        yield f"  {row:>3}  " + " ".join("#" if count else "." for count in cells)


def describe(signature: Signature) -> Iterator[str]:
    yield signature.id
    yield from (f"  {name:<15} {text}" for name, text in _facts(signature))
    if signature["wrong"]:
        yield from ("", *_histogram(signature))
    if signature["wrong"] and signature["result_format"]:
        yield from ("", *_drawing(signature))
