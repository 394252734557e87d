"""Rewriting the initial values that Yosys cannot work out.

Yosys runs an `initial` block itself, and knows neither `<=`, nor real numbers, nor what a memory
file has loaded. Its compiler, slang, can evaluate nearly anything within a constant function. So
such a block becomes a function, in which the block's variables are local, and a parameter takes the
function's result. Each instance of the module then gets its own values.
"""

from pyslang import SourceRange
from pyslang.syntax import SyntaxKind

from stuckat.gates.hdl.source.repairs.syntax import (
    Use,
    ancestors,
    edited_copy,
    encloses,
    enclosing_module,
    find_all,
    uses_in,
)
from stuckat.gates.hdl.source.slang import Edit, Node, ParsedDesign, is_generate_branch, spelling

_PREFIX = "stuckat_initial"  # starts each name that we make up
_REAL_TYPES = ("real", "realtime", "shortreal")
_DECLARATIONS = (
    SyntaxKind.DataDeclaration,
    SyntaxKind.PortDeclaration,
    SyntaxKind.ImplicitAnsiPort,
)


def all_blocking(parsed: ParsedDesign, procedure: Node) -> list[Edit]:
    """Return the edits that turn each `<=` of an `initial` block into `=`.

    There are none if that could change a value, because the block reads a variable that it writes
    with `<=`, or also writes it with `=`.
    """
    uses = uses_in(procedure)
    writes = [use for use in uses if use.is_non_blocking]
    if {use.name for use in writes} & {use.name for use in uses if not use.is_non_blocking}:
        return []
    return [
        edit
        for use in writes
        if use.assignment
        for edit in parsed.replacement(use.assignment.operatorToken.range, "=")
    ]


def without_unused_initialiser(parsed: ParsedDesign, declaration: Node) -> list[Edit]:
    """Return the edits that remove the initial values of the variables that nothing names.

    Generated code has such declarations as `logic unused = a & b;`, to keep a linter quiet.
    """
    used = {use.name for use in uses_in(enclosing_module(declaration))}
    return [
        edit
        for variable in find_all(declaration, [SyntaxKind.Declarator])
        if variable.initializer and variable.name.valueText not in used
        for edit in parsed.replacement(variable.initializer.sourceRange, " ")
    ]


def _visible_variables(procedure: Node) -> dict[str, Node]:
    """Return the declarator of each variable or port that is declared outside a block, by name."""
    module = enclosing_module(procedure)
    return {
        variable.name.valueText: variable
        for variable in find_all(module, [SyntaxKind.Declarator])
        if variable.parent.kind in _DECLARATIONS
        and (
            variable.parent.kind == SyntaxKind.ImplicitAnsiPort
            or encloses(variable.parent.parent, procedure)
        )
    }


def _is_loaded(use: Use) -> bool:
    """Tell whether a name is an argument of a call, which may write it as `$readmemh` does."""
    calls = (node for node in ancestors(use.node) if node.kind == SyntaxKind.InvocationExpression)
    return any(spelling(call.left).startswith("$readmem") for call in calls)


def _is_loop_counter(use: Use) -> bool:
    return use.assignment is not None and use.assignment.parent.kind == SyntaxKind.ForLoopStatement


def _written_in(uses: list[Use]) -> set[str]:
    """Name the variables that some uses write or load, apart from the counters of loops."""
    written = {use.name for use in uses if use.assignment or _is_loaded(use)}
    return written - {use.name for use in uses if _is_loop_counter(use)}


def _is_real(declaration: Node) -> bool:
    is_variable = declaration.kind == SyntaxKind.DataDeclaration
    return is_variable and spelling(declaration.type) in _REAL_TYPES


def reals_as_parameters(parsed: ParsedDesign, declaration: Node) -> list[Edit]:
    """Return the edits that turn real variables, which Yosys refuses, into parameters.

    There are none if one of them is written, other than as a local of `as_constant_functions`.
    """

    def is_local(use: Use) -> bool:
        functions = (f for f in ancestors(use.node) if f.kind == SyntaxKind.FunctionDeclaration)
        return any(spelling(function.prototype.name).startswith(_PREFIX) for function in functions)

    variables = find_all(declaration, [SyntaxKind.Declarator])
    written = _written_in(
        [use for use in uses_in(enclosing_module(declaration)) if not is_local(use)]
    )
    if not _is_real(declaration) or any(
        variable.name.valueText in written for variable in variables
    ):
        return []
    text = ""
    for variable in variables:
        zero = "= '{default: 0}" if len(variable.dimensions) else "= 0"
        value = "" if variable.initializer else zero
        text += (
            f"localparam {spelling(declaration.type)} {parsed.text(variable.sourceRange)}{value}; "
        )
    return parsed.replacement(declaration.sourceRange, text)


def as_automatic(parsed: ParsedDesign, function: Node) -> list[Edit]:
    """Return the edit after which Yosys makes no wires for a function's real variables."""
    if function.prototype.lifetime.rawText:
        return []
    return parsed.replacement(function.prototype.keyword.range, "function automatic")


def as_constant_functions(parsed: ParsedDesign, procedure: Node, loads: list[Edit]) -> list[Edit]:
    """Return the edit that has slang compute what an `initial` block writes.

    There is none if another `initial` block writes one of the block's variables, since the order of
    the two is not defined.

    Args:
        parsed: The design.
        procedure: The block.
        loads: The edits that replace the block's `$readmemh` and `$readmemb` calls by assignments.
    """
    uses, visible = uses_in(procedure), _visible_variables(procedure)
    variables = {name: visible[name] for name in visible if any(use.name == name for use in uses)}
    counters = {use.name for use in uses if _is_loop_counter(use)}
    module, written = enclosing_module(procedure), _written_in(uses) & variables.keys()
    for other in find_all(module, [SyntaxKind.InitialBlock]):
        shared = _written_in(uses_in(other)) & (variables.keys() - counters)
        if shared and not encloses(other, procedure):
            return []
    # A real number cannot be handed on, so it must be of no use outside the block.
    reals = {name for name in written if _is_real(variables[name].parent)}
    used_outside = {use.name for use in uses_in(module) if not encloses(procedure, use.node)}
    blocking = all_blocking(parsed, procedure)
    if reals & used_outside or (any(use.is_non_blocking for use in uses) and not blocking):
        return []
    prefix = f"{_PREFIX}{procedure.sourceRange.start.offset}_"
    types, local_variables = "", ""
    for name, variable in variables.items():
        start = parsed.text(variable.initializer.sourceRange) if variable.initializer else ""
        types += f"localparam type {prefix}type_{name} = type({name}); "
        local_variables += f"{prefix}type_{name} {name} {start}; "
    body = edited_copy(parsed, procedure.statement.sourceRange, {*loads, *blocking})
    text = types
    for name in sorted(written - reals):
        kind, function, value = (f"{prefix}{part}_{name}" for part in ("type", "function", "value"))
        # An array is copied word by word, so that Yosys still takes it for a memory.
        indices = [f"{prefix}index{axis}" for axis in range(len(variables[name].dimensions))]
        loop = f"foreach ({name}[{', '.join(indices)}])" if indices else ""
        element = "".join(f"[{index}]" for index in indices)
        text += (
            f"function automatic {kind} {function}(); {local_variables} {body} return {name}; "
            f"endfunction localparam {kind} {value} = {function}(); "
            f"initial {loop} {name}{element} = {value}{element}; "
        )
    span = SourceRange(procedure.keyword.location, procedure.sourceRange.end)
    return parsed.replacement(span, f"begin {text} end" if is_generate_branch(procedure) else text)
