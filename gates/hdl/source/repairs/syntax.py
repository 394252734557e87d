"""Searching a syntax tree for the uses of a variable, and copying a piece of source with edits."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from pyslang import SourceRange
from pyslang.syntax import SyntaxKind

from stuckat.gates.hdl.source.slang import Edit, Node, ParsedDesign

NAMES = (SyntaxKind.IdentifierName, SyntaxKind.IdentifierSelectName)
ASSIGNMENTS = (SyntaxKind.AssignmentExpression, SyntaxKind.NonblockingAssignmentExpression)
_INCREMENTS = (
    SyntaxKind.PostincrementExpression,
    SyntaxKind.PostdecrementExpression,
    SyntaxKind.UnaryPreincrementExpression,
    SyntaxKind.UnaryPredecrementExpression,
)


class Use(NamedTuple):
    """One place where a variable is named.

    Attributes:
        name: The variable, without any index or member.
        node: The syntax of the name, with its indices.
        assignment: The expression that writes it here, or None if it is read.
    """

    name: str
    node: Node
    assignment: Node | None

    @property
    def is_non_blocking(self) -> bool:
        """Whether the variable is written here with `<=`."""
        return self.assignment is not None and self.assignment.operatorToken.rawText == "<="


def find_all(root: Node, kinds: Collection[SyntaxKind]) -> list[Node]:
    """List the nodes of some kinds under `root`, in the order of the source."""
    found: list[Node] = []
    root.visit(lookup_table=dict.fromkeys(kinds, found.append))
    return found


def ancestors(node: Node) -> Iterator[Node]:
    """Yield the nodes that enclose `node`, from its parent outward."""
    while (node := node.parent) is not None:
        yield node


def encloses(outer: Node, inner: Node) -> bool:
    """Tell whether the source of `inner` is part of that of `outer`."""
    outside, inside = outer.sourceRange, inner.sourceRange
    return bool(
        outside.start.buffer == inside.start.buffer
        and outside.start.offset <= inside.start.offset < outside.end.offset
    )


def is_member(name: Node) -> bool:
    """Tell whether a name follows a `.` or a `::`, and so is no variable of its own."""
    return name.parent.kind == SyntaxKind.ScopedName and encloses(name.parent.right, name)


def uses_in(root: Node) -> list[Use]:
    """List the places under `root` where a variable is read or written."""
    uses = []
    for name in find_all(root, NAMES):
        if is_member(name):
            continue
        target = name
        while target.parent.kind in (SyntaxKind.ScopedName, SyntaxKind.ConcatenationExpression):
            target = target.parent
        outer, variable = target.parent, name.identifier.valueText
        is_written = outer.kind in _INCREMENTS or (
            outer.kind.name.endswith("AssignmentExpression") and encloses(outer.left, name)
        )
        if is_written:
            uses.append(Use(variable, name, outer))
        if not is_written or outer.kind not in ASSIGNMENTS:  # `+=` and `++` read it too.
            uses.append(Use(variable, name, None))
    return uses


def enclosing_module(node: Node) -> Node:
    """Return the module or interface that holds a node, or else the root of its tree."""
    outer = list(ancestors(node))
    kinds = (SyntaxKind.ModuleDeclaration, SyntaxKind.InterfaceDeclaration)
    return next((scope for scope in outer if scope.kind in kinds), outer[-1])


def edited_copy(parsed: ParsedDesign, span: SourceRange, edits: Iterable[Edit]) -> str:
    """Return the source of `span` on one line, with `edits` made in it. They must not overlap."""
    text, pieces, copied_to = parsed.file_text(parsed.file(span.start)), [], span.start.offset
    for edit in sorted(edits):
        pieces += [text[copied_to : edit.start], edit.text]
        copied_to = edit.end
    return "".join([*pieces, text[copied_to : span.end.offset], " "]).replace("\n", " ")
