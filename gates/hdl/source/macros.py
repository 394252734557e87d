"""Expanding macros and `ifdef once, so that every tool reads the same design.

What a macro expands to stays on the line that uses it, which gives its gates that line. Verilator
gets this text too, and so never sees what the design keeps for it under `ifdef VERILATOR.
"""

import dataclasses
import re
from pathlib import Path

from pyslang import Diags, DiagSubsystem, SourceLocation
from pyslang.parsing import Token, TriviaKind
from pyslang.syntax import SyntaxKind

from stuckat.gates.hdl.source.diagnostics import design_error
from stuckat.gates.hdl.source.slang import Node, Parsed
from stuckat.gates.hdl.source.staging import Staged
from stuckat.gates.hdl.source.text import as_ascii

# These change how the text after them is read, so they stay in it.
KEPT_DIRECTIVES = {
    "timescale": SyntaxKind.TimeScaleDirective,
    "default_nettype": SyntaxKind.DefaultNetTypeDirective,
    "celldefine": SyntaxKind.CellDefineDirective,
    "endcelldefine": SyntaxKind.EndCellDefineDirective,
    "resetall": SyntaxKind.ResetAllDirective,
    "begin_keywords": SyntaxKind.BeginKeywordsDirective,
    "end_keywords": SyntaxKind.EndKeywordsDirective,
    "unconnected_drive": SyntaxKind.UnconnectedDriveDirective,
    "nounconnected_drive": SyntaxKind.NoUnconnectedDriveDirective,
}
_TO_EXPAND = re.compile(rf"`(?!(?:{'|'.join(KEPT_DIRECTIVES)})\b)")


@dataclasses.dataclass(slots=True)
class _Output:
    """The expanded text of a listed file, or of one inclusion of a file."""

    name: str
    origin: str  # the staged file that it comes from
    root: str  # the listed file that includes it
    pieces: list[str] = dataclasses.field(default_factory=list)
    line: int = 1

    def add(self, line: int, text: str) -> None:
        if line > self.line:
            self.pieces.append("\n" * (line - self.line))
        self.pieces.append(text)
        self.line = max(line, self.line) + text.count("\n")


class _Printer:
    def __init__(self, parsed: Parsed, unchanged: set[str], first_number: int) -> None:
        self.outputs: dict[int, _Output] = {}  # by slang's buffer
        self._parsed, self._unchanged, self._first_number = parsed, unchanged, first_number
        self._end = SourceLocation.NoLocation  # of the last token

    def _output(self, location: SourceLocation) -> _Output:
        if (key := location.buffer.id) not in self.outputs:
            manager, file = self._parsed.manager, self._parsed.file(location)
            if manager.isIncludedFileLoc(location):
                # Each inclusion gets a copy, since the macros may differ from one to the next.
                at = manager.getFullyExpandedLoc(manager.getIncludedFrom(location.buffer))
                parent = self._output(at)
                name = f"src{self._first_number + len(self.outputs)}_.sv"
                parent.add(manager.getLineNumber(at), f' `include "{name}" ')
                self.outputs[key] = _Output(name, file, parent.root)
            else:
                self.outputs[key] = _Output(file, file, file)
        return self.outputs[key]

    def _print(self, node: Node) -> None:
        if not isinstance(node, Token):
            return
        for trivia in node.trivia:
            if trivia.kind == TriviaKind.SkippedTokens:  # a syntax error, which Yosys will report
                for token in trivia.getSkippedTokens():
                    self._print(token)
            elif trivia.kind == TriviaKind.SkippedSyntax or (
                trivia.kind == TriviaKind.Directive
                and trivia.syntax().kind in KEPT_DIRECTIVES.values()
            ):
                trivia.syntax().visit(self._print)
        if (text := node.rawText) and not node.isMissing:  # The parser makes up the missing ones.
            manager = self._parsed.manager
            used_at = manager.getFullyExpandedLoc(node.location)
            text = text if node.location == self._end else f" {text}"
            text += " " if text.lstrip().startswith("\\") else ""
            self._output(used_at).add(manager.getLineNumber(used_at), text)
            self._end = node.range.end

    def print_tree(self, root: Node) -> None:
        for member in root.members:
            ends = member.getFirstToken(), member.getLastToken()
            locations = (self._parsed.manager.getFullyExpandedLoc(end.location) for end in ends)
            if all(self._parsed.file(location) in self._unchanged for location in locations):
                # This skips the bulk of a large netlist. What precedes it may be another file's.
                self._print(ends[0])
            else:
                member.visit(self._print)
        self._print(root.endOfFile)


def _check(parsed: Parsed, staged: Staged) -> None:
    """Raise the preprocessor's errors, which the expanded text would no longer show."""
    causes = [
        f"{parsed.position(at).rpartition('.')[0]}: {parsed.messages.formatMessage(problem)}"
        for problem in parsed.trees[0].diagnostics
        if problem.isError()
        and (
            problem.code.getSubsystem() in (DiagSubsystem.Preprocessor, DiagSubsystem.Lexer)
            or problem.code == Diags.ParseTreeTooDeep
        )
        for at in [parsed.manager.getFullyExpandedLoc(problem.location)]
    ]
    if causes:
        raise design_error(staged, causes)


def expand_macros(staged: Staged, folder: Path) -> Staged:
    """Give the sources in ASCII, with no directive but `include and `KEPT_DIRECTIVES`.

    Args:
        staged: The sources.
        folder: A new scratch folder.
    """
    code = {name: as_ascii(text) for name, text in staged.texts.items() if name not in staged.data}
    staged = dataclasses.replace(staged, texts={**staged.texts, **code})
    listed = [*staged.files, *staged.cell_models]
    unchanged = {name for name in listed if not _TO_EXPAND.search(code[name])}
    if len(unchanged) == len(listed):
        return staged
    folder.mkdir()
    staged.write(folder, lambda _, text: text)
    parsed = Parsed(folder, listed)
    _check(parsed, staged)
    printer = _Printer(parsed, unchanged, first_number=len(staged.texts))
    printer.print_tree(parsed.trees[0].root)
    outputs = [output for output in printer.outputs.values() if output.name not in unchanged]
    texts = {name: staged.texts[name] for name in (*staged.data, *unchanged)}
    texts = {name: texts.get(name, "") for name in (*listed, *sorted(staged.data))}
    copies = {out.name: staged.origins.get(out.origin, Path(out.origin)) for out in outputs}
    of_cells = [output.name for output in outputs if output.root in staged.cell_files]
    return dataclasses.replace(
        staged,
        texts=texts | {output.name: "".join(output.pieces) for output in outputs},
        origins={**staged.origins, **copies},
        cell_files=staged.cell_files.union(of_cells),
    )
