"""Parsing a user's RTL with pyslang, and editing its text at the nodes of the syntax tree.

Yosys reads a design with a built-in copy of slang, a SystemVerilog compiler, but shows us neither
the syntax tree nor the types. So we read the same files with pyslang, slang's Python binding. Both
get the same arguments, so they agree on positions and names.

The files are *staged*: they are the copies that `staging.py` has made, and never the user's
originals. The modules that inspect or rewrite a user's RTL all start from a `ParsedDesign`.
"""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pyslang import (
    BumpAllocator,
    Diagnostics,
    Diags,
    SourceLocation,
    SourceManager,
    SourceRange,
    ast,
    driver,
)
from pyslang.parsing import Lexer, LexerOptions, Token, TokenKind
from pyslang.syntax import SyntaxKind

from stuckat.core.errors import ToolError

_LANGUAGE_OPTIONS = (
    "--single-unit --libraries-inherit-macros --allow-lib-module-redef --timescale 1ns/1ns",
    "--allow-use-before-declare --relax-enum-conversions --allow-merging-ansi-ports",
    # A constant index may be out of range in logic that a parameter turns off. It reads an X.
    "-Wno-index-oob -Wno-range-oob -Wno-range-width-oob",
    "--error-limit 0 --threads 1",
)
SKIP = ast.VisitAction.Skip  # A visitor returns this to skip a node's children.
SELECTS = (  # the expressions that select a part of their `value`
    ast.ExpressionKind.ElementSelect,
    ast.ExpressionKind.RangeSelect,
    ast.ExpressionKind.MemberAccess,
)

# pyslang has a class for each of several hundred kinds of node, and its stubs do not narrow them.
Node = Any
Visitors = Mapping[Any, Callable[[Node], object]]  # the function to call for each kind of node


class Lexeme(NamedTuple):
    """The text of one token, and the offset at which it starts."""

    text: str
    offset: int


class Edit(NamedTuple):
    """New text for the characters from `start` up to `end` of a staged file."""

    file: str
    start: int
    end: int
    text: str


def tokenise(text: str) -> list[Lexeme]:
    """Split `text` into tokens with slang's lexer, which expands no macros."""
    # Each character outside ASCII becomes one `?`, so that byte offsets are offsets into `text`.
    ascii_text = text.encode("ascii", errors="replace").decode()
    manager, allocator, problems = SourceManager(), BumpAllocator(), Diagnostics()
    options = LexerOptions()
    options.maxErrors = len(text)  # By default, the lexer gives up after a few errors.
    lexer = Lexer(manager.assignText(ascii_text), allocator, problems, manager, options)
    lexemes = []
    while (token := lexer.lex()).kind != TokenKind.EndOfFile:
        if token.kind != TokenKind.LineContinuation:
            lexemes.append(Lexeme(token.rawText, token.location.offset))
    return lexemes


def without_commas(separated_list: Iterable[Node]) -> list[Node]:
    """Return the nodes of a comma-separated list, which pyslang gives with its commas."""
    return [node for node in separated_list if not isinstance(node, Token)]


def spelling(node: Node) -> str:
    """Return a node's text without white space, for comparing it with another's."""
    return "".join(str(node).split())


def is_generate_branch(member: Node) -> bool:
    """Tell whether an item of a module is a whole branch of a `generate`, without `begin`."""
    return member.parent.kind in (
        SyntaxKind.IfGenerate,
        SyntaxKind.ElseClause,
        SyntaxKind.LoopGenerate,
        SyntaxKind.StandardCaseItem,
        SyntaxKind.DefaultCaseItem,
    )


def events_of(timing_control: Node) -> list[Node]:
    """Return the events in the syntax of a control such as `@(posedge clk or negedge rst_n)`.

    Each event has an `edge` token, an `expr` and an `iffClause`. A delay or `@*` has no events.
    """

    def flatten(event: Node) -> Iterator[Node]:
        if event.kind == SyntaxKind.ParenthesizedEventExpression:
            yield from flatten(event.expr)
        elif event.kind == SyntaxKind.BinaryEventExpression:
            yield from flatten(event.left)
            yield from flatten(event.right)
        elif event.kind == SyntaxKind.SignalEventExpression:
            yield event

    if timing_control.kind == SyntaxKind.EventControlWithExpression:
        return list(flatten(timing_control.expr))
    return list(flatten(timing_control))  # After elaboration, this may be the events without `@`.


def edge_events(procedure: Node) -> list[Node]:
    """Return the events of an `always` block if all are `posedge` or `negedge`, or else none."""
    if procedure.statement.kind != SyntaxKind.TimingControlStatement:
        return []
    events = events_of(procedure.statement.timingControl)
    return events if all(event.edge.rawText in ("posedge", "negedge") for event in events) else []


def write_command_file(path: Path, arguments: Sequence[str]) -> None:
    """Write a command file for slang at `path`, with our language options and `arguments`."""
    # In a command file, a backslash makes the next character plain text.
    quoted = (re.sub(r"[^\w-]", r"\\\g<0>", argument) for argument in arguments)
    path.write_bytes("\n".join([*_LANGUAGE_OPTIONS, *quoted, ""]).encode())


class ParsedDesign:
    """The syntax trees of the staged files in a folder, and the design that they elaborate to.

    The files are parsed immediately, and the design is elaborated when it is first needed.

    Args:
        folder: Holds the files, which must be ASCII.
        arguments: slang's arguments: the files' names, and perhaps the top and its parameters.

    Attributes:
        manager: slang's source manager, which turns locations into files and lines.
        messages: slang's diagnostic engine, which words its errors.
        trees: One syntax tree for all the design's files, then one for each library file.
    """

    def __init__(self, folder: Path, arguments: Sequence[str]) -> None:
        self._folder = folder
        self._driver = driver.Driver()
        self._driver.addStandardArgs()
        command_file = folder / "pyslang.f"
        write_command_file(command_file, ["-DSYNTHESIS=1", *arguments])
        if not (
            self._driver.processCommandFiles(str(command_file), True, False)
            and self._driver.processOptions()
        ):
            raise ToolError("slang did not accept its arguments")
        self._driver.parseAllSources()
        self.manager = self._driver.sourceManager
        self.messages = self._driver.diagEngine
        self.trees: list[Node] = self._driver.syntaxTrees
        self._texts: dict[str, str] = {}  # by file
        self._files: dict[int, str] = {}  # by the ID of slang's buffer

    @functools.cached_property
    def _compilation(self) -> ast.Compilation:
        return self._driver.createCompilation()

    def has_syntax_errors(self) -> bool:
        """Tell whether any of the files failed to parse."""
        return any(problem.isError() for tree in self.trees for problem in tree.diagnostics)

    def failed_checks(self) -> set[str]:
        """Return the positions of the `$error` and `$fatal` calls that elaboration reaches."""
        return {
            self.position(problem.location)
            for problem in self._compilation.getSemanticDiagnostics()
            if problem.code in (Diags.ErrorTask, Diags.FatalTask)
        }

    def visit_syntax(self, visitors: Visitors) -> None:
        """Call `visitors` on the syntax of every file, whether or not the design uses it."""
        for tree in self.trees:
            tree.root.visit(lookup_table=dict(visitors))

    def visit_design(self, visitors: Visitors, once_in: Collection[str] = ()) -> None:
        """Visit the elaborated top module and everything that it instantiates.

        Args:
            visitors: The function to call for each kind of symbol, statement or expression.
            once_in: Files whose modules are visited in their first instance only, unless they have
                parameters. A netlist has thousands of identical copies of each library cell.
        """
        visited: set[str] = set()

        def instance(symbol: Node) -> object:
            name = symbol.definition.name
            if name in visited:
                return SKIP
            if self.file(symbol.definition.location) in once_in and not symbol.body.parameters:
                visited.add(name)
            return None

        def generate_block(block: Node) -> object:
            return SKIP if block.isUninstantiated else None

        table = {ast.SymbolKind.GenerateBlock: generate_block, **visitors}
        if once_in:
            table[ast.SymbolKind.Instance] = instance
        for top in self._compilation.getRoot().topInstances:
            self.visit(top, table)

    def visit(self, root: Node, visitors: Visitors) -> None:
        """Call `visitors` on the elaborated nodes under `root`, skipping dead `if` branches."""

        def if_statement(statement: Node) -> object:
            condition, *others = statement.conditions
            if others or condition.pattern:
                return None
            value = self.constant(condition.expr)
            if value is None:
                return None
            taken = statement.ifTrue if value.isTrue() else statement.ifFalse
            if taken:
                self.visit(taken, visitors)
            return SKIP

        root.visit(lookup_table={ast.StatementKind.Conditional: if_statement, **visitors})

    def constant(self, expression: Node) -> Node | None:
        """Return an expression's value, or None if it is not known before the design runs."""
        value = expression.eval(ast.EvalContext(self._compilation.getRoot()))
        return None if value.value is None else value

    def file(self, location: SourceLocation) -> str:
        """Return the name of the staged file that holds a location."""
        buffer = location.buffer
        if buffer.id not in self._files:
            self._files[buffer.id] = Path(self.manager.getFullPath(buffer)).name
        return self._files[buffer.id]

    def position(self, location: SourceLocation) -> str:
        """Write a location as Yosys's `src` attribute does: file:line.column."""
        line, column = self.manager.getLineNumber(location), self.manager.getColumnNumber(location)
        return f"{self.file(location)}:{line}.{column}"

    def file_text(self, file: str) -> str:
        """Return the whole text of a staged file."""
        if file not in self._texts:
            self._texts[file] = (self._folder / file).read_text(encoding="ascii")
        return self._texts[file]

    def text(self, span: SourceRange) -> str:
        """Return the source of a span on one line, with a final space to end any escaped name."""
        source = self.file_text(self.file(span.start))[span.start.offset : span.end.offset]
        return source.replace("\n", " ") + " "

    def replacement(self, span: SourceRange, text: str) -> list[Edit]:
        """Return the edit that replaces `span` by `text`, or none if `span` crosses files."""
        if span.start.buffer != span.end.buffer:
            return []
        return [Edit(self.file(span.start), span.start.offset, span.end.offset, text)]

    def apply(self, edits: Iterable[Edit]) -> None:
        """Make `edits` in the files, keeping line numbers. An edit inside another is dropped.

        The trees still describe the old text afterwards, so parse again before any further edit.
        """
        pieces: dict[str, list[str]] = {}
        copied_to: dict[str, int] = {}
        outermost_first = sorted(set(edits), key=lambda edit: (edit.file, edit.start, -edit.end))
        for file, start, end, new in outermost_first:
            if start >= copied_to.get(file, 0):
                old = self.file_text(file)
                unchanged = old[copied_to.get(file, 0) : start]
                line_ends = "\n" * old.count("\n", start, end)
                pieces.setdefault(file, []).extend([unchanged, new, line_ends])
                copied_to[file] = end
        for file, parts in pieces.items():
            whole = "".join(parts) + self.file_text(file)[copied_to[file] :]
            (self._folder / file).write_text(whole, encoding="ascii")
