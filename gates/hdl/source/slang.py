"""Reading staged sources with pyslang, for what the slang front end of Yosys does not tell us.

Both are given the same files and the same arguments, so they agree on positions and names.
"""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pyslang import SourceLocation, SourceRange, ast, driver

from stuckat.core.errors import ToolError

_LANGUAGE_OPTIONS = (
    "--single-unit --libraries-inherit-macros --allow-lib-module-redef --timescale 1ns/1ns",
    "--allow-use-before-declare --relax-enum-conversions --allow-merging-ansi-ports",
    "--threads 1",
)
SKIP = ast.VisitAction.Skip  # what a visitor returns to leave out a node's children
SELECTS = (  # the expressions that take a part of their `value`
    ast.ExpressionKind.ElementSelect,
    ast.ExpressionKind.RangeSelect,
    ast.ExpressionKind.MemberAccess,
)

# pyslang has a class for each of several hundred kinds of node, and its stubs do not narrow them.
Node = Any


class Edit(NamedTuple):
    """New text for the characters from `start` up to `end` of a file."""

    file: str
    start: int
    end: int
    text: str


def write_command_file(path: Path, arguments: Sequence[str]) -> None:
    """Write slang's arguments, with the options that say how we read the language."""
    # In a command file, a backslash makes the next character plain text.
    plain = (re.sub(r"[^\w-]", r"\\\g<0>", argument) for argument in arguments)
    path.write_bytes("\n".join([*_LANGUAGE_OPTIONS, *plain, ""]).encode())


class Parsed:
    """The syntax trees of the ASCII files in a folder, and the design that they elaborate to."""

    def __init__(self, folder: Path, arguments: Sequence[str]) -> None:
        self.folder = folder
        self._driver = driver.Driver()
        self._driver.addStandardArgs()
        write_command_file(commands := folder / "pyslang.f", ["-DSYNTHESIS=1", *arguments])
        if not (
            self._driver.processCommandFiles(str(commands), True, False)
            and self._driver.processOptions()
        ):
            raise ToolError("slang did not accept its arguments")
        self._driver.parseAllSources()
        self.manager = self._driver.sourceManager
        self.messages = self._driver.diagEngine
        self.trees: list[Node] = self._driver.syntaxTrees
        self._texts: dict[str, str] = {}

    @functools.cached_property
    def _compilation(self) -> ast.Compilation:
        return self._driver.createCompilation()

    def visit_design(
        self, visitors: Mapping[Any, Callable[[Node], object]], once_in: Collection[str] = ()
    ) -> None:
        """Call the visitor for each kind of node, in all that the top module instantiates.

        A module from the files `once_in` is visited in its first instance only, since a netlist
        has thousands of copies of each library cell.
        """
        seen: set[str] = set()

        def instance(symbol: Node) -> object:
            if (name := symbol.definition.name) in seen:
                return SKIP
            if self.file(symbol.definition.location) in once_in and not symbol.body.parameters:
                seen.add(name)
            return None

        def generate_block(block: Node) -> object:
            return SKIP if block.isUninstantiated else None

        table = {ast.SymbolKind.GenerateBlock: generate_block, **visitors}
        table |= {ast.SymbolKind.Instance: instance} if once_in else {}
        for top in self._compilation.getRoot().topInstances:
            self.visit(top, table)

    def visit(self, root: Node, visitors: Mapping[Any, Callable[[Node], object]]) -> None:
        """Call the visitor for each kind of node, but not in a branch that can never be taken."""

        def branch(statement: Node) -> object:
            (condition, *others) = statement.conditions
            if others or condition.pattern or (value := self.constant(condition.expr)) is None:
                return None
            if taken := statement.ifTrue if value.isTrue() else statement.ifFalse:
                self.visit(taken, visitors)
            return SKIP

        root.visit(lookup_table={ast.StatementKind.Conditional: branch, **visitors})

    def constant(self, expression: Node) -> Node | None:
        """Give an expression's value, if it is known before the design runs."""
        value = expression.eval(ast.EvalContext(self._compilation.getRoot()))
        return None if value.value is None else value

    def file(self, location: SourceLocation) -> str:
        return Path(self.manager.getFullPath(location.buffer)).name

    def position(self, location: SourceLocation) -> str:
        """Spell a location as Yosys's `src` attribute does: file:line.column."""
        line, column = self.manager.getLineNumber(location), self.manager.getColumnNumber(location)
        return f"{self.file(location)}:{line}.{column}"

    def _text_of(self, file: str) -> str:
        if file not in self._texts:
            self._texts[file] = (self.folder / file).read_text(encoding="ascii")
        return self._texts[file]

    def text(self, span: SourceRange) -> str:
        """Give a node's source, on one line, and with a space to end an escaped name."""
        spelled = self._text_of(self.file(span.start))[span.start.offset : span.end.offset]
        return spelled.replace("\n", " ") + " "

    def replacement(self, span: SourceRange, text: str) -> list[Edit]:
        """Give the edit that replaces a node. There is none if an `include splits the node."""
        if span.start.buffer != span.end.buffer:
            return []
        return [Edit(self.file(span.start), span.start.offset, span.end.offset, text)]

    def apply(self, edits: Iterable[Edit]) -> None:
        """Change the files. Lines stay where they were, and an edit within another is dropped."""
        pieces: dict[str, list[str]] = {}
        done: dict[str, int] = {}
        for file, start, end, new in sorted(set(edits), key=lambda e: (e.file, e.start, -e.end)):
            if start >= done.get(file, 0):
                old = self._text_of(file)
                kept = old[done.get(file, 0) : start]
                pieces.setdefault(file, []).extend([kept, new, "\n" * old.count("\n", start, end)])
                done[file] = end
        for file, parts in pieces.items():
            whole = "".join(parts) + self._text_of(file)[done[file] :]
            (self.folder / file).write_text(whole, encoding="ascii")
