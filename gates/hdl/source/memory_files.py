"""Loading `$readmemh` and `$readmemb` files ourselves, where Yosys or Verilator would go wrong.

For an array of several dimensions, Yosys takes each number in the file as a whole row. It also
misplaces the words of a file that is longer than its array, and Verilator stops at such a file. So
before either tool reads the design, such a call is replaced by one assignment for each word of the
memory.
"""

import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from pyslang import ast

from stuckat.core.errors import NetlistError
from stuckat.gates.hdl.source.slang import Edit, Node, ParsedDesign
from stuckat.gates.hdl.source.staging import Staged

# For each task, the letter of its base in a Verilog number, and the digits that a word may have.
_BASES = {"$readmemh": ("h", r"[0-9a-fxz]+"), "$readmemb": ("b", r"[01xz]+")}


class _Load(NamedTuple):
    """The arguments of one call in one instance. Parameters can make them differ by instance."""

    file: str  # the name of our copy of the memory file, such as `src1_.mem`
    bounds: tuple[tuple[int, int], ...]  # each dimension's lowest and highest index
    limits: tuple[int, ...]  # the start and finish addresses, as far as they are given
    width: int  # the bits in a word


def _indexed_words(load: _Load, text: str) -> Iterator[tuple[tuple[int, ...] | None, str]]:
    """Yield each number in a file with its indices, or with None once the array is full.

    As IEEE 1800 says, the last index moves fastest, and each index goes from its lowest value to
    its highest. Addresses apply to the first dimension.
    """
    # An address that the call leaves out defaults to the array's own bound.
    start, finish = (*load.limits, *load.bounds[0][len(load.limits) :])
    step = 1 if start <= finish else -1
    inner = [range(low, high + 1) for low, high in load.bounds[1:]]

    def indices_from(row: int) -> Iterator[tuple[int, ...]]:
        low, high = load.bounds[0]
        if not (low <= min(row, finish) and max(row, finish) <= high):
            raise ValueError(f"the address {max(row, finish):#x} is outside the array")
        if not min(start, finish) <= row <= max(start, finish):
            raise ValueError(f"the address {row:#x} is outside the range that is loaded")
        rows = range(row, finish + step, step)
        return ((each, *rest) for each in rows for rest in itertools.product(*inner))

    remaining = indices_from(start)
    for word in text.lower().replace("_", "").split():
        if re.fullmatch(r"@[0-9a-f]+", word):
            remaining = indices_from(int(word[1:], 16))
        else:
            yield next(remaining, None), word


def _load_of(parsed: ParsedDesign, call: Node) -> _Load | None:
    """Evaluate a call's arguments, or return None if its file or an address is not a constant."""
    name, target, *limits = call.arguments
    values = [parsed.constant(argument) for argument in (name, *limits)]
    constants = [value for value in values if value is not None]
    if len(constants) < len(values):
        return None
    file, *addresses = constants
    bounds, element = [], target.left.type.canonicalType
    while element.isUnpackedArray:
        bounds.append((element.fixedRange.lower, element.fixedRange.upper))
        element = element.arrayElementType.canonicalType
    return _Load(
        file=file.convertToStr().value,
        bounds=tuple(bounds),
        limits=tuple(int(address.value) for address in addresses),
        width=element.bitstreamWidth,
    )


def _assignments(parsed: ParsedDesign, call: Node, load: _Load, text: str) -> str:
    """Return Verilog assignments that do what `load` does, for a memory file that holds `text`.

    All instances of a module share its source, so the assignments go under an `if` that holds only
    in the instances whose call has the arguments in `load`.
    """
    name, target, *limits = (parsed.text(argument.sourceRange) for argument in call.arguments)
    conditions = [f'({name}) == "{load.file}"']
    for limit, address in zip(limits, load.limits, strict=True):
        conditions.append(f"({limit}) == {address}")
    for dimension, (low, high) in enumerate(load.bounds, 1):
        conditions += [f"$low({target}, {dimension}) == {low}"]
        conditions += [f"$high({target}, {dimension}) == {high}"]
    size = load.width * math.prod(high - low + 1 for low, high in load.bounds)
    conditions += [f"$bits({target}) == {size}"]
    base, digits = _BASES[call.subroutineName]
    statements = []
    for indices, word in _indexed_words(load, text):
        if not re.fullmatch(digits, word):
            raise ValueError(f"{word[:40]!r} is not a number in that base")
        if indices is not None:
            element = target + "".join(f"[{index}]" for index in indices)
            statements.append(f"{element} = {load.width}'{base}{word};")
    return f"if ({' && '.join(conditions)}) begin {' '.join(statements)} end"


def _rewrite(
    parsed: ParsedDesign, staged: Staged, statements: list[Node], *, with_ranges: bool, always: bool
) -> list[Edit]:
    """Return the edit that replaces one call, or none if the tool gets it right in every instance.

    `statements` holds the call's statement as each instance elaborates it.
    """
    calls = [statement.expr for statement in statements]
    loads = {_load_of(parsed, call): call for call in calls}
    readable = {load: call for load, call in loads.items() if load and load.file in staged.data}
    has_rows = any(
        instance_call.arguments[1].left.type.arrayElementType.isUnpackedArray
        for instance_call in calls
    )
    is_too_long = any(
        indices is None
        for load in readable
        for indices, _ in _indexed_words(load, staged.texts[load.file])
    )
    has_ranges = with_ranges and any(load.limits for load in readable)
    if not (always or has_rows or is_too_long or has_ranges):
        return []
    if None in loads or calls[0].arguments[1].left.kind == ast.ExpressionKind.RangeSelect:
        # With `with_ranges`, the edits are for Verilator, and Yosys has accepted the call already.
        # Comparing the netlist with the RTL will show whether the two tools agree.
        if with_ranges or always:
            return []
        raise ValueError("give it a whole array, and a file's name and addresses that are constant")
    span = statements[0].sourceRange
    branches = [
        _assignments(parsed, instance_call, load, staged.texts[load.file])
        for load, instance_call in readable.items()
    ]
    # If an instance's file is missing, its call stays, and the tool reports it if it is reached.
    if len(readable) < len(loads):
        branches.append(parsed.text(span))
    return parsed.replacement(span, f"begin {' else '.join(branches)} end")


def memory_file_edits(
    parsed: ParsedDesign, staged: Staged, *, with_ranges: bool = False, always: bool = False
) -> list[Edit]:
    """Return the edits that replace each `$readmemh` or `$readmemb` that a tool would get wrong.

    Args:
        parsed: The design.
        staged: Its sources, with the memory files.
        with_ranges: Also replace the calls that give start or finish addresses, since some of
            those stop Verilator.
        always: Replace every call whose arguments are constant.

    Raises:
        NetlistError: A file does not suit its array, or a call cannot be replaced.
    """
    statements_at: dict[str, list[Node]] = {}

    def collect(statement: Node) -> None:
        call = statement.expr
        if call.kind == ast.ExpressionKind.Call and call.subroutineName in _BASES:
            statements_at.setdefault(parsed.position(statement.sourceRange.start), []).append(
                statement
            )

    if staged.loads_memories:
        parsed.visit_design({ast.StatementKind.ExpressionStatement: collect})
    edits = []
    for position, statements in statements_at.items():
        try:
            edits += _rewrite(parsed, staged, statements, with_ranges=with_ranges, always=always)
        except ValueError as error:
            where, task = position.rpartition(".")[0], statements[0].expr.subroutineName
            raise NetlistError(staged.in_users_terms(f"{where}: {task}: {error}")) from None
    return edits
