"""Replacing the constructs that slang's front end for Yosys refuses, misreads or crashes on.

slang is the SystemVerilog compiler through which Yosys reads a design. `mapping/elaborate.py`
parses our copies of the user's files, applies the edits from `synthesis_edits`, and hands the
result to Yosys. No edit changes the line numbers, or the hardware that the code describes.

Verilator gets the text without these edits. So a wrong edit can show up when the netlist is
compared with Verilator's simulation of the RTL.
"""

import re
from collections import defaultdict

from pyslang import SourceRange
from pyslang.syntax import SyntaxKind

from stuckat.gates.hdl.source.set_reset import single_load_edits
from stuckat.gates.hdl.source.slang import SKIP, Edit, Node, ParsedDesign, without_commas

# A file that starts with this directive may use SystemVerilog's keywords as names.
VERILOG_2005_KEYWORDS = '`begin_keywords "1364-2005"'

# Each of these patterns is matched against one name from the syntax tree.
_SIMULATOR_TASK = re.compile(
    r"\$(?:f?(?:display|write|strobe|monitor)[bho]?|dump\w+|timeformat|finish|stop|fflush)"
)

_SEVERITY_TASKS = ("$fatal", "$error", "$warning", "$info")
_PLUSARG_QUERIES = ("$test$plusargs", "$value$plusargs")
_MEANINGFUL_ATTRIBUTES = ("blackbox", "full_case", "init")
_SUPPLY_VALUES = {"supply0": "'0", "supply1": "'1"}
_REPEAT_COUNTER = "stuckat_repeats"


def _is_complete(node: Node) -> bool:
    """Tell whether a node was closed in the source. After an error, the parser invents its end.

    An incomplete node is never removed, since that would hide the error from the user.
    """
    return not node.getLastToken().isMissing


def _marks_full_case(attribute: Node) -> bool:
    """Tell whether an attribute holds `full_case`, alone or set to a plain number other than 0."""
    for spec in without_commas(attribute.specs):
        if spec.name.valueText == "full_case":
            value = "1" if spec.value is None else str(spec.value.expr).strip()
            return value.isdigit() and int(value) != 0
    return False


def _pin_of(timing_check_argument: Node) -> str:
    """Return the signal in an argument of a timing check, without its edge and its condition."""
    if timing_check_argument.kind == SyntaxKind.TimingCheckEventArg:
        return "".join(str(timing_check_argument.terminal).split())
    return "".join(str(timing_check_argument).split())


class _Rewriter:
    """Collects edits. Each public method visits one kind of syntax node."""

    def __init__(self, parsed: ParsedDesign, load_prefix: str) -> None:
        self.edits: list[Edit] = []
        self.load_edits: dict[str, list[Edit]] = defaultdict(list)  # by file
        self.severity_calls: list[Node] = []
        self._parsed, self._load_prefix = parsed, load_prefix

    def _replace(self, span: SourceRange, text: str) -> None:
        self.edits += self._parsed.replacement(span, text)

    def remove_call(self, call: Node) -> None:
        """Remove a call that is a whole statement, and leave its semicolon."""
        statement = call.parent
        if statement.kind != SyntaxKind.ExpressionStatement:
            return
        if _is_complete(call) and _is_complete(statement):
            self._replace(call.sourceRange, " ")
            if statement.parent.kind == SyntaxKind.FinalBlock:  # `final ;` is not legal.
                self._replace(statement.parent.keyword.range, "initial")

    def system_name(self, name: Node) -> None:
        """Remove printing and dumping, and make every query for a plusarg answer "absent"."""
        task = name.systemIdentifier.valueText
        call = name.parent if name.parent.kind == SyntaxKind.InvocationExpression else name
        if _SIMULATOR_TASK.fullmatch(task):
            self.remove_call(call)
        elif task in _SEVERITY_TASKS:
            self.severity_calls.append(call)
        elif task in _PLUSARG_QUERIES and _is_complete(call):
            if call.parent.kind == SyntaxKind.VoidCastedCallStatement:
                cast = call.parent
                self._replace(
                    SourceRange(cast.voidKeyword.location, cast.closeParen.range.end), " "
                )
            else:
                self._replace(call.sourceRange, "0 ")

    def attribute(self, attribute: Node) -> object:
        """Remove an attribute, unless it changes the hardware.

        A netlist that Yosys wrote has `src` and `hdlname` attributes, which would replace the
        positions and names that we need.
        """
        if not _is_complete(attribute):
            return SKIP
        full_case = self._full_case_attribute(attribute.parent)
        start = attribute.sourceRange.start
        if full_case is not None and start == full_case.sourceRange.start:
            # slang obeys `full_case` only in `always_comb`, but its synonym `priority` anywhere.
            self._replace(attribute.sourceRange, " priority ")
        elif full_case is not None and start.offset > full_case.sourceRange.start.offset:
            self._replace(attribute.sourceRange, " ")  # No attribute may follow `priority`.
        elif not attribute.specs or attribute.specs[0].name.valueText not in _MEANINGFUL_ATTRIBUTES:
            self._replace(attribute.sourceRange, " ")
        return SKIP

    def _full_case_attribute(self, statement: Node) -> Node | None:
        """Return the attribute of a `case` statement that can be replaced by `priority`, if any."""
        if statement.kind != SyntaxKind.CaseStatement or statement.uniqueOrPriority:
            return None
        file = self._parsed.file(statement.caseKeyword.location)
        if self._parsed.file_text(file).startswith(VERILOG_2005_KEYWORDS):
            return None  # `priority` is an ordinary name in this file.
        return next(filter(_marks_full_case, statement.attributes), None)

    def loop(self, loop: Node) -> None:
        """Turn a `repeat` loop, which slang cannot unroll, into a `for` loop."""
        counts_events = loop.statement.getFirstToken().rawText == "@"
        if loop.repeatOrWhile.rawText != "repeat" or counts_events or loop.closeParen.isMissing:
            return
        counter = _REPEAT_COUNTER
        self._replace(loop.repeatOrWhile.range, f"for (integer {counter} = $unsigned")
        self._replace(loop.closeParen.range, f"); {counter} > 0; {counter} = {counter} - 1)")

    def specify_block(self, block: Node) -> object:
        """Remove a `specify` block, and drive the nets that it drove with plain assignments.

        `$setuphold` and `$recrem` drive their eighth and ninth arguments with delayed copies of
        their first two.
        """
        pin_of_copy: dict[str, str] = {}
        for check in block.items:
            is_check = check.kind == SyntaxKind.SystemTimingCheck
            if is_check and check.name.valueText in ("$setuphold", "$recrem"):
                pins = [_pin_of(argument) for argument in without_commas(check.args)]
                pin_of_copy.update(zip(pins[7:], pins[:2], strict=False))
        if _is_complete(block):
            assignments = (f"assign {copy} = {pin} ;" for copy, pin in pin_of_copy.items() if copy)
            self._replace(block.sourceRange, " ".join(assignments) + " ")
        return SKIP

    def net_declaration(self, declaration: Node) -> None:
        """Turn one-bit `supply0` and `supply1` nets, which crash slang, into constant wires."""
        value = _SUPPLY_VALUES.get(declaration.netType.rawText)
        if value is None or declaration.delay or str(declaration.type).strip():
            return
        nets = without_commas(declaration.declarators)
        if any(net.dimensions or net.initializer for net in nets):
            return
        self._replace(declaration.netType.range, "wire")
        for net in nets:
            self._replace(net.name.range, f"{self._parsed.text(net.name.range)}= {value}")

    def always_block(self, procedure: Node) -> None:
        """Merge the asynchronous sets and resets of a register, if it has several."""
        file = self._parsed.file(procedure.keyword.location)
        wire = f"{self._load_prefix}{file.partition('.')[0]}{len(self.load_edits[file])}"
        self.load_edits[file] += single_load_edits(self._parsed, procedure, wire)


def synthesis_edits(parsed: ParsedDesign, load_prefix: str) -> list[Edit]:
    """Return the edits after which Yosys can read a design.

    Args:
        parsed: The design, with its macros expanded and its escaped names encoded.
        load_prefix: The prefix for the name of each wire that merges a register's sets and resets.
    """
    rewriter = _Rewriter(parsed, load_prefix)
    parsed.visit_syntax(
        {
            SyntaxKind.SystemName: rewriter.system_name,
            SyntaxKind.AttributeInstance: rewriter.attribute,
            SyntaxKind.LoopStatement: rewriter.loop,
            SyntaxKind.SpecifyBlock: rewriter.specify_block,
            SyntaxKind.NetDeclaration: rewriter.net_declaration,
            SyntaxKind.AlwaysBlock: rewriter.always_block,
            SyntaxKind.AlwaysFFBlock: rewriter.always_block,
        }
    )
    # Yosys refuses `$error` and `$fatal` in procedural code, where they check signals. But one in a
    # constant function checks parameters. If such a check fails, it stays, for Yosys to report.
    failed_checks = parsed.failed_checks() if rewriter.severity_calls else set()
    for call in rewriter.severity_calls:
        if parsed.position(call.sourceRange.start) not in failed_checks:
            rewriter.remove_call(call)
    return rewriter.edits + [edit for edits in rewriter.load_edits.values() for edit in edits]
