"""The stored format of a database: the Arrow schema of each table.

A unit is a hardware design, and a revision is one netlist of it. A sample of its faults is
simulated on a set of input vectors.

`folder.py` reads files in this format, `layout.py` names them, and docs/reference/database.md says
what each column means. Within one `VERSION`, a release may add files and nullable columns, and
change nothing else. Version 1 has only stuck-at faults, and no column `fault_model`.
"""

import pyarrow as pa

KIND = "database"
VERSION = 2

OUTCOMES = ("corrected", "detected", "silent")  # from harmless to worst
# What a search for a fault's test found: a vector, a proof that there is none, or neither in time.
PROOFS = ("testable", "untestable", "aborted")

_COUNTS = pa.list_(pa.int64())
# The rows, or the columns, of a unit's results that a fault corrupts. See `Span` in `shape.py`.
_SPAN = pa.struct([("start", pa.int32()), ("length", pa.int32()), ("period", pa.int32())])
_PORT = pa.struct(
    [
        ("name", pa.string()),
        ("role", pa.string()),
        ("format", pa.string()),
        ("nets", pa.list_(pa.int32())),
    ]
)
_STAGE = pa.struct([("name", pa.string()), ("source", pa.string()), ("gates", pa.int64())])

# What became of a site's strikes. Only transient faults have these columns.
_STRIKES = [
    ("strikes", pa.int64()),
    ("strikes_seen", pa.int64()),
    ("strikes_silent", pa.int64()),
    ("strikes_detected", pa.int64()),
    ("strikes_latent", pa.int64()),
    ("strikes_cut_off", pa.int64()),
    ("latency_mean", pa.float32()),
    ("latency_max", pa.int32()),
    ("lifetime_mean", pa.float32()),
    ("lifetime_max", pa.int32()),
]
STRIKE_COLUMNS = [name for name, _ in _STRIKES]

# One row for each fault model of each revision of each unit.
UNITS = pa.schema(
    [
        ("unit", pa.string()),
        ("revision", pa.string()),
        ("fault_model", pa.string()),
        ("current", pa.bool_()),
        ("family", pa.string()),
        ("format", pa.string()),
        ("result_format", pa.string()),
        ("parameters", pa.list_(pa.struct([("name", pa.string()), ("value", pa.string())]))),
        ("gates", pa.int64()),
        ("flip_flops", pa.int64()),
        ("depth", pa.int32()),
        ("faults", pa.int64()),
        ("collapsed", pa.int64()),
        ("sampled", pa.int64()),
        *((proof, pa.int64()) for proof in PROOFS),
        ("vectors", pa.int64()),
        ("seed", pa.int64()),
        ("alarm_window", pa.int64()),
        ("strikes", pa.int64()),
        ("horizon", pa.int64()),
        ("grid_rows", pa.int32()),
        ("grid_columns", pa.int32()),
        ("stimulus", pa.string()),
        ("stimulus_digest", pa.string()),
        ("netlist_digest", pa.string()),
        ("source_digest", pa.string()),
        ("mapped_by", pa.string()),
        ("extracted_by", pa.string()),
        ("confirmed_by", pa.string()),
        ("rtl_check", pa.string()),
        ("notes", pa.list_(pa.string())),
        ("stages", pa.list_(_STAGE)),
        ("inputs", pa.list_(_PORT)),
        ("outputs", pa.list_(_PORT)),
    ]
)

# One row for each sampled fault that some vector exposed.
SIGNATURES = pa.schema(
    [
        ("id", pa.string()),
        ("unit", pa.string()),
        ("revision", pa.string()),
        ("format", pa.string()),
        ("result_format", pa.string()),
        ("stage", pa.string()),
        ("instance", pa.string()),
        ("source", pa.string()),
        ("site", pa.string()),
        ("fault_model", pa.string()),
        ("stuck_at", pa.int8()),
        ("depth", pa.int32()),
        ("weight", pa.int32()),
        ("probability", pa.float64()),
        ("confirmed", pa.bool_()),
        # These columns are exact, and cover all vectors.
        ("outcome", pa.string()),
        ("activation", pa.float64()),
        *((outcome, pa.int64()) for outcome in OUTCOMES),
        ("undecided", pa.int64()),
        ("wrong_valid", pa.int64()),
        ("behaviour", pa.string()),
        *_STRIKES,
        ("strikes_wrong", pa.int64()),
        # These columns are exact, and cover all wrong results.
        ("wrong", pa.int64()),
        ("zeroed", pa.int64()),
        ("nans", pa.int64()),
        ("infs", pa.int64()),
        ("bits", pa.list_(pa.int16())),
        ("rises", _COUNTS),
        ("falls", _COUNTS),
        ("multiplicity", _COUNTS),
        ("footprint", _COUNTS),
        ("shape", pa.string()),
        ("shape_rows", _SPAN),
        ("shape_columns", _SPAN),
        ("density", pa.float32()),
        # These columns come from seeded subsamples. The exception is `witnesses`, which holds a few
        # vectors that expose the fault, with their wrong outputs.
        ("subsample", pa.int16()),
        ("masks", pa.list_(pa.struct([("mask", pa.string()), ("count", pa.int16())]))),
        ("error_median", pa.float32()),
        ("error_max", pa.float32()),
        ("severity", pa.float32()),
        ("witnesses", pa.list_(pa.struct([("vector", pa.int64()), ("output", pa.string())]))),
        ("witness_strikes", pa.list_(pa.int64())),
    ]
)

# One row for each sampled fault that no vector exposed.
MASKED = pa.schema(
    [
        *(SIGNATURES.field(name) for name in ("id", "stage", "weight")),
        ("proof", pa.string()),
        *_STRIKES,
    ]
)

# One row for each collapsed fault of a netlist, in the order of `FaultList.collapsed`. It holds one
# of `PROOFS`, or null if no test was sought.
VERDICTS = pa.schema([MASKED.field("proof")])

# An export for sharing has this table in place of a netlist. A row holds a sample of one fault's
# bit flips, with the fields of `Errors` in `masks.py`.
MASKS = pa.schema(
    [
        ("id", pa.string()),
        ("masks", pa.list_(pa.uint64())),
        ("counts", pa.list_(pa.int32())),
        ("only_rise", pa.uint64()),
        ("only_fall", pa.uint64()),
        ("exposure", pa.float64()),
    ]
)

# A netlist, in which row n is gate n. For each input pin we store n minus the number of the net
# that it reads, because these small distances compress far better than the numbers themselves.
GATES = pa.schema(
    [
        ("kind", pa.string()),
        ("stage", pa.int32()),
        ("back0", pa.int32()),
        ("back1", pa.int32()),
        ("back_more", pa.list_(pa.int32())),
        ("name", pa.string()),
    ]
)

# These columns have few distinct values. They are stored as Arrow dictionaries, and read back as
# plain strings.
CATEGORIES = {
    "unit",
    "revision",
    "fault_model",
    "format",
    "result_format",
    "stage",
    "instance",
    "source",
    "outcome",
    "shape",
    "kind",
    "proof",
}


def conform(table: pa.Table, layout: pa.Schema) -> pa.Table:
    """Return `table` with exactly the columns and types of `layout`. Missing columns are null."""
    columns = [
        table[field.name] if field.name in table.column_names else pa.nulls(len(table), field.type)
        for field in layout
    ]
    return pa.table(columns, layout.names).cast(layout)
