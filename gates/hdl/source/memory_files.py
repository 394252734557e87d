"""Loading `$readmemh` and `$readmemb` files ourselves, where a tool would load them wrongly.

Yosys takes each number as a whole row of an array of several dimensions, and it misplaces the
words of a file that is longer than its array. Verilator stops at such a file. So such a call
becomes one assignment for each word.
"""

import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from pyslang import ast

from stuckat.core.errors import NetlistError
from stuckat.gates.hdl.source.slang import Edit, Node, Parsed
from stuckat.gates.hdl.source.staging import Staged

_BASES = {"$readmemh": ("h", r"[0-9a-fxz]+"), "$readmemb": ("b", r"[01xz]+")}


class _Load(NamedTuple):
    """One call, as one instance makes it."""

    file: str
    bounds: tuple[tuple[int, int], ...]  # each dimension's lowest and highest index
    limits: tuple[int, ...]  # the start and finish addresses, as far as they are given
    width: int  # of a word


def _words(load: _Load, text: str) -> Iterator[tuple[tuple[int, ...] | None, str]]:
    """Yield each number of a file with its indices, or with None if the array is full.

    As IEEE 1800 has it, the last index moves fastest, each from its lowest value to its highest.
    Addresses apply to the first dimension.
    """
    start, finish = (*load.limits, *load.bounds[0][len(load.limits) :])
    step = 1 if start <= finish else -1
    inner = [range(low, high + 1) for low, high in load.bounds[1:]]

    def places_from(row: int) -> Iterator[tuple[int, ...]]:
        low, high = load.bounds[0]
        if not (low <= min(row, finish) and max(row, finish) <= high):
            raise ValueError(f"the address {max(row, finish):#x} is outside the array")
        if not min(start, finish) <= row <= max(start, finish):
            raise ValueError(f"the address {row:#x} is outside the range that is loaded")
        return itertools.product(range(row, finish + step, step), *inner)

    places = places_from(start)
    for word in text.lower().replace("_", "").split():
        if re.fullmatch(r"@[0-9a-f]+", word):
            places = places_from(int(word[1:], 16))
        else:
            yield next(places, None), word


def _load_of(parsed: Parsed, call: Node) -> _Load | None:
    """Give None if the file's name or an address is not known before the design runs."""
    name, target, *limits = call.arguments
    values = [parsed.constant(argument) for argument in (name, *limits)]
    if len(known := [value for value in values if value is not None]) < len(values):
        return None
    file, *addresses = known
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


def _assignments(parsed: Parsed, call: Node, load: _Load, text: str) -> str:
    """Write a load as a statement that acts only in the instances that make that load."""
    name, target, *limits = (parsed.text(argument.sourceRange) for argument in call.arguments)
    conditions = [f'({name}) == "{load.file}"']
    conditions += [f"({limit}) == {at}" for limit, at in zip(limits, load.limits, strict=True)]
    for dimension, (low, high) in enumerate(load.bounds, 1):
        conditions += [f"$low({target}, {dimension}) == {low}"]
        conditions += [f"$high({target}, {dimension}) == {high}"]
    size = load.width * math.prod(high - low + 1 for low, high in load.bounds)
    conditions += [f"$bits({target}) == {size}"]
    base, digits = _BASES[call.subroutineName]
    statements = []
    for indices, word in _words(load, text):
        if not re.fullmatch(digits, word):
            raise ValueError(f"{word[:40]!r} is not a number in that base")
        if indices is not None:
            element = target + "".join(f"[{index}]" for index in indices)
            statements.append(f"{element} = {load.width}'{base}{word};")
    return f"if ({' && '.join(conditions)}) begin {' '.join(statements)} end"


def _rewrite(
    parsed: Parsed, staged: Staged, statements: list[Node], *, with_ranges: bool
) -> list[Edit]:
    """Replace a call, given as each instance makes it, unless the tool gets all of them right."""
    calls = [statement.expr for statement in statements]
    loads = {_load_of(parsed, call): call for call in calls}
    known = {load: call for load, call in loads.items() if load and load.file in staged.data}
    has_rows = any(c.arguments[1].left.type.arrayElementType.isUnpackedArray for c in calls)
    is_too_long = any(
        indices is None for load in known for indices, _ in _words(load, staged.texts[load.file])
    )
    if not (has_rows or is_too_long or (with_ranges and any(load.limits for load in known))):
        return []
    if None in loads or calls[0].arguments[1].left.kind == ast.ExpressionKind.RangeSelect:
        if with_ranges:  # Yosys has taken the call, and the check will show whether both agree.
            return []
        raise ValueError("give it a whole array, and a file's name and addresses that are constant")
    span = statements[0].sourceRange
    branches = [_assignments(parsed, c, load, staged.texts[load.file]) for load, c in known.items()]
    if len(known) < len(loads):  # The tool reports the missing file, if the call is ever reached.
        branches.append(parsed.text(span))
    return parsed.replacement(span, f"begin {' else '.join(branches)} end")


def memory_file_edits(parsed: Parsed, staged: Staged, *, with_ranges: bool = False) -> list[Edit]:
    """Give the edits that replace the calls which need it.

    Args:
        parsed: The design.
        staged: Its sources, with the memory files.
        with_ranges: Also replace a call that has addresses, some of which stop Verilator.
    """
    sites: dict[str, list[Node]] = {}

    def collect(statement: Node) -> None:
        call = statement.expr
        if call.kind == ast.ExpressionKind.Call and call.subroutineName in _BASES:
            sites.setdefault(parsed.position(statement.sourceRange.start), []).append(statement)

    if staged.loads_memories:
        parsed.visit_design({ast.StatementKind.ExpressionStatement: collect})
    edits = []
    for position, statements in sites.items():
        try:
            edits += _rewrite(parsed, staged, statements, with_ranges=with_ranges)
        except ValueError as error:
            where, task = position.rpartition(".")[0], statements[0].expr.subroutineName
            raise NetlistError(staged.in_users_terms(f"{where}: {task}: {error}")) from None
    return edits
