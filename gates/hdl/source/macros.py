"""Expanding macros and `ifdef once, so that every tool reads the same design.

The input is the *staged* files: the copies of the user's files that `staging.py` has made, under
names such as `src0_.sv`. The SystemVerilog compiler slang preprocesses them, and we print its
tokens back as text, which is then elaborated. A macro's expansion stays on the line that uses the
macro, so its gates are reported on that line. Verilator gets this text too, so it never sees code
under `ifdef VERILATOR.
"""

import dataclasses
import re
from pathlib import Path

from pyslang import Diags, DiagSubsystem, SourceLocation
from pyslang.parsing import Token, TriviaKind
from pyslang.syntax import SyntaxKind

from stuckat.gates.hdl.source.diagnostics import design_error
from stuckat.gates.hdl.source.slang import Node, ParsedDesign
from stuckat.gates.hdl.source.staging import Staged
from stuckat.gates.hdl.source.text import as_ascii

# These directives change how the text after them is read, so they stay in the expanded text.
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
_NEEDS_EXPANDING = re.compile(rf"`(?!(?:{'|'.join(KEPT_DIRECTIVES)})\b)")
_MACRO_TEST = r"(`(?:ifn?def|elsif)\s+)"


@dataclasses.dataclass(slots=True)
class _ExpandedFile:
    """The expanded text of a file that the user listed, or of one inclusion of a file.

    Attributes:
        name: The staged name under which the text will be written.
        origin: The staged file that the text comes from.
        root: For an inclusion, the listed file that includes it, directly or not. For a listed
            file, that file itself.
        pieces: The text so far.
        line: The line on which the text so far ends.
    """

    name: str
    origin: str
    root: str
    pieces: list[str] = dataclasses.field(default_factory=list)
    line: int = 1

    def add(self, line: int, text: str) -> None:
        """Append `text`, after enough line ends to put it on `line`."""
        if line > self.line:
            self.pieces.append("\n" * (line - self.line))
        self.pieces.append(text)
        self.line = max(line, self.line) + text.count("\n")


class _Printer:
    """Prints a preprocessed syntax tree back as text, keeping each token's file and line.

    Args:
        parsed: The design.
        unchanged: The listed files that have nothing to expand, and so need not be printed.
        first_number: The first number that is free for a new staged name.
    """

    def __init__(self, parsed: ParsedDesign, unchanged: set[str], first_number: int) -> None:
        self.outputs: dict[int, _ExpandedFile] = {}  # by the ID of slang's buffer
        self._parsed, self._unchanged, self._first_number = parsed, unchanged, first_number
        self._previous_token_end = SourceLocation.NoLocation

    def _output(self, location: SourceLocation) -> _ExpandedFile:
        """Return the output for the file that holds a location, and start it if it is new."""
        key = location.buffer.id
        if key not in self.outputs:
            manager, file = self._parsed.manager, self._parsed.file(location)
            if manager.isIncludedFileLoc(location):
                # Each inclusion gets a copy, since the macros may differ from one to the next.
                directive = manager.getFullyExpandedLoc(manager.getIncludedFrom(location.buffer))
                parent = self._output(directive)
                name = f"src{self._first_number + len(self.outputs)}_.sv"
                parent.add(manager.getLineNumber(directive), f' `include "{name}" ')
                self.outputs[key] = _ExpandedFile(name, file, parent.root)
            else:
                self.outputs[key] = _ExpandedFile(file, file, file)
        return self.outputs[key]

    def _print(self, node: Node) -> None:
        """Print a token, after any kept directives and unparsed text that come before it."""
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
        text = node.rawText
        if text and not node.isMissing:  # A missing token is one that the parser made up.
            manager = self._parsed.manager
            used_at = manager.getFullyExpandedLoc(node.location)
            if text.startswith("\\"):  # An escaped name ends only at white space.
                text += " "
            if node.location != self._previous_token_end:
                text = f" {text}"
            self._output(used_at).add(manager.getLineNumber(used_at), text)
            self._previous_token_end = node.range.end

    def print_tree(self, root: Node) -> None:
        """Print the whole tree under `root` into `outputs`."""
        for member in root.members:
            ends = member.getFirstToken(), member.getLastToken()
            locations = (self._parsed.manager.getFullyExpandedLoc(end.location) for end in ends)
            if all(self._parsed.file(location) in self._unchanged for location in locations):
                # Skipping this member saves most of the time on a large netlist. Its first token is
                # still printed, since the directives before it may belong to another file.
                self._print(ends[0])
            else:
                member.visit(self._print)
        self._print(root.endOfFile)


def _raise_preprocessor_errors(parsed: ParsedDesign, staged: Staged) -> None:
    """Raise the preprocessor's errors, which the expanded text would no longer show."""
    causes = []
    for problem in parsed.trees[0].diagnostics:
        is_lost_by_expanding = (
            problem.code.getSubsystem() in (DiagSubsystem.Preprocessor, DiagSubsystem.Lexer)
            or problem.code == Diags.ParseTreeTooDeep
        )
        if problem.isError() and is_lost_by_expanding:
            position = parsed.position(parsed.manager.getFullyExpandedLoc(problem.location))
            file_and_line = position.rpartition(".")[0]
            causes.append(f"{file_and_line}: {parsed.messages.formatMessage(problem)}")
    if causes:
        raise design_error(staged, causes)


def _with_plain_models(staged: Staged) -> Staged:
    """Choose the plain functional version of cell models that have several, as SkyWater's do.

    Their default version leaves its inputs to be driven by timing checks, which are shipped in
    other files. Their version with power pins has gates that only test the supplies.
    """
    models = {
        name: text
        for name, text in staged.texts.items()
        if name in staged.cell_files or "`celldefine" in text
    }
    has_timing_checks = any("$setuphold" in text for text in models.values())
    for name, text in models.items():
        # `SYNTHESIS` is always defined, and `stuckat_undefined` never is.
        if not has_timing_checks:
            text = re.sub(rf"{_MACRO_TEST}FUNCTIONAL\b", r"\1SYNTHESIS", text)
        if name in staged.cell_files:
            text = re.sub(rf"{_MACRO_TEST}USE_POWER_PINS\b", r"\1stuckat_undefined", text)
        # The user is meant to define this delay, but we ignore delays.
        models[name] = re.sub(r"(?<!#)(\s)`UNIT_DELAY(?=\s+\w+\s*\()", r"\1", text)
    return dataclasses.replace(staged, texts={**staged.texts, **models})


def expand_macros(staged: Staged, folder: Path) -> Staged:
    """Return the sources in ASCII, with no directives left but `include and `KEPT_DIRECTIVES`.

    Args:
        staged: The sources.
        folder: A scratch folder that does not exist yet.

    Raises:
        NetlistError: A macro is unknown, an included file is missing, or the like.
    """
    staged = _with_plain_models(staged)
    code = {name: as_ascii(text) for name, text in staged.texts.items() if name not in staged.data}
    staged = dataclasses.replace(staged, texts={**staged.texts, **code})
    listed = [*staged.files, *staged.cell_models]
    unchanged = {name for name in listed if not _NEEDS_EXPANDING.search(code[name])}
    if len(unchanged) == len(listed):
        return staged
    folder.mkdir()
    staged.write(folder)
    parsed = ParsedDesign(folder, listed)
    _raise_preprocessor_errors(parsed, staged)
    printer = _Printer(parsed, unchanged, first_number=len(staged.texts))
    printer.print_tree(parsed.trees[0].root)
    outputs = [output for output in printer.outputs.values() if output.name not in unchanged]
    texts = {name: staged.texts[name] for name in (*staged.data, *unchanged)}
    texts = {name: texts.get(name, "") for name in (*listed, *sorted(staged.data))}
    copies = {out.name: staged.origins.get(out.origin, Path(out.origin)) for out in outputs}
    cell_outputs = [output.name for output in outputs if output.root in staged.cell_files]
    return dataclasses.replace(
        staged,
        texts=texts | {output.name: "".join(output.pieces) for output in outputs},
        origins={**staged.origins, **copies},
        cell_files=staged.cell_files.union(cell_outputs),
    )
