"""Preparing a user's RTL for Verilator, so that it runs as hardware and does nothing else.

The text has had its macros expanded and its comments removed. Lines stay where they were.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from pyslang import SourceRange, ast
from pyslang.syntax import SyntaxKind

from stuckat.gates.hdl.elaborate import file_arguments, top_arguments
from stuckat.gates.hdl.macros import KEPT_DIRECTIVES
from stuckat.gates.hdl.mapping import Mapped
from stuckat.gates.hdl.slang import SELECTS, Edit, Node, Parsed
from stuckat.gates.hdl.sources import STRING
from stuckat.gates.hdl.text import PARENTHESES, encode_names, octal, replace_code

# The system functions that only compute a value or load a memory, and the timing checks.
_HARMLESS = re.compile(
    r"(?:un)?signed|clog2|bits|size|left|right|low|high|increment|(?:unpacked_)?dimensions"
    r"|count(?:ones|bits)|onehot0?|isun(?:known|bounded)|typename|cast|sformatf|root|unit"
    r"|rtoi|itor|(?:short)?realtobits|bitsto(?:short)?real|ln|log10|exp|sqrt|pow|floor|ceil|hypot"
    r"|a?(?:sin|cos|tan)h?|atan2|past|rose|fell|stable|changed|sampled|readmem[bh]|info"
    r"|setup|hold|setuphold|recovery|removal|recrem|(?:time|full)?skew|period|width|nochange"
)
_DIRECTIVE = re.compile(rf"`(?:{'|'.join(KEPT_DIRECTIVES)}|include)\b")
# Verilator refuses much of the language of assertions, even when it is told to ignore them.
_ASSERTIONS = (
    SyntaxKind.ConcurrentAssertionMember,
    SyntaxKind.AssertPropertyStatement,
    SyntaxKind.AssumePropertyStatement,
    SyntaxKind.CoverPropertyStatement,
    SyntaxKind.CoverSequenceStatement,
    SyntaxKind.RestrictPropertyStatement,
    SyntaxKind.PropertyDeclaration,
    SyntaxKind.SequenceDeclaration,
)


def disarmed(text: str) -> str:
    """Give text that cannot run a command, call C or write a file when Verilator builds it.

    Each system task that is not known to be harmless gets a name that Verilator does not know, and
    `--bbox-sys` has it skip those. DPI imports go. Strings and escaped names are respelled too, so
    that this holds even where Verilator would end a string at another place than we do.
    """

    def respell(match: re.Match[str]) -> str:
        word = match[0]
        if word.startswith('"'):
            return re.sub(r"[$`/]|(?<=[ie][mx]por)t", lambda char: octal(char[0]), word)
        if word.startswith("$"):
            return word if _HARMLESS.fullmatch(word[1:]) else word.replace("$", "$stuckat_")
        if word.startswith("`"):
            return word if _DIRECTIVE.fullmatch(word) else " "
        return "/ " if word == "/" else "\n" * word.count("\n")

    text = encode_names(text.replace("`", " `"))
    # Random inputs trip a design's own checks, which must not end the run.
    text = replace_code(r"\$(?:finish|stop|fatal|error|warning)\b", "$info", text)
    foreign = r'(?:im|ex)port\s*"[^;]*;?'
    return re.sub(rf"{STRING}|\$[A-Za-z_][\w$]*|`\w*|/(?=[/*])|{foreign}", respell, text)


def _also_on_levels(block: re.Match[str], reading: str) -> str:
    """An asynchronous reset acts for as long as it is active, but Verilog sees only its edge: not
    one that is active from power-up, nor a set that outlasts a reset."""
    events = re.split(r"\bor\b|,", block[1][1:-1].replace("\n", " "))
    edges = [re.fullmatch(r"\s*(pos|neg)edge\b(.*)", event) for event in events]
    if len(edges) < 2 or not all(edges) or re.search(r"\biff\b", block[1]):
        return block[0]
    # The clock is idle while outputs are read, so its own term never fires.
    active = " || ".join(f"{'!' * (edge[1] == 'neg')}({edge[2]} )" for edge in edges if edge)
    return f"{block[0][:-1]} or posedge ({reading} && ({active})))"


def _range_checks(parsed: Parsed, target: Node) -> Iterator[str]:
    """Yield the conditions under which an assignment's left side exists."""
    while target.kind in SELECTS:
        whole = target.value
        if (
            target.kind == ast.ExpressionKind.ElementSelect
            and whole.type.hasFixedRange
            and whole.type.fixedRange.lower >= 0
            and parsed.constant(target.selector) is None
        ):
            array, index = parsed.text(whole.sourceRange), parsed.text(target.selector.sourceRange)
            if not re.search(r"\+\+|--", array + index):  # It must not be stepped twice.
                yield f"$unsigned({index}) >= $low({array}) && $unsigned({index}) <= $high({array})"
        target = whole


def _delayed_output(parsed: Parsed, primitive: Node, reading: str) -> list[Edit]:
    """Pass a sequential primitive's output through a non-blocking assignment.

    Verilator writes it with a blocking one, so a flip-flop could see its neighbour's new value.
    """
    if not primitive.primitiveType.isSequential:
        return []
    instance, statement = primitive.syntax, primitive.syntax.parent.sourceRange
    output = instance.connections[0].sourceRange
    now, late = (f"stuckat_{name}{output.start.offset}" for name in ("now", "late"))
    is_array = instance.decl is not None and len(instance.decl.dimensions) > 0
    bits = f"[$bits({parsed.text(output)}) - 1:0]" if is_array else ""
    relay = (
        f"wire {bits} {now}; reg {bits} {late}; assign {parsed.text(output)} = {late}; "
        f"always @({now} or posedge {reading}) {late} <= {now}; "
    )
    before = SourceRange(statement.start, statement.start)
    return [*parsed.replacement(before, relay), *parsed.replacement(output, now)]


def _edits(parsed: Parsed, cell_files: Collection[str], reading: str) -> list[Edit]:
    edits: list[Edit] = []

    def drop(assertion: Node) -> None:
        in_a_list = assertion.kind in _ASSERTIONS[-2:]
        is_member = assertion.kind == SyntaxKind.ConcurrentAssertionMember
        nothing = "" if in_a_list else "initial begin end" if is_member else "begin end"
        edits.extend(parsed.replacement(assertion.sourceRange, nothing))

    def guard(statement: Node) -> None:
        """A write past the end of an array does nothing, but Verilator wraps its index around."""
        is_assignment = statement.expr.kind == ast.ExpressionKind.Assignment
        if is_assignment and (checks := list(_range_checks(parsed, statement.expr.left))):
            guarded = f"begin if ({' && '.join(checks)}) {parsed.text(statement.sourceRange)} end"
            edits.extend(parsed.replacement(statement.sourceRange, guarded))

    for tree in parsed.trees:
        tree.root.visit(lookup_table=dict.fromkeys(_ASSERTIONS, drop))

    def delay(primitive: Node) -> None:
        edits.extend(_delayed_output(parsed, primitive, reading))

    visitors = {
        ast.StatementKind.ExpressionStatement: guard,
        ast.SymbolKind.PrimitiveInstance: delay,
    }
    parsed.visit_design(visitors, once_in=cell_files)
    return edits


def write_for_verilator(mapped: Mapped, folder: Path, reading: str) -> None:
    """Write a design's staged files into `folder`.

    `reading` is the path of a signal that is high while the outputs are read.
    """
    staged = mapped.staged
    staged.write(folder, lambda _, text: encode_names(text))
    parsed = Parsed(folder, [*file_arguments(staged), *top_arguments(staged, mapped.top)])
    parsed.apply(_edits(parsed, staged.cell_files, reading))
    for name in staged.texts.keys() - staged.data:
        text = re.sub(
            rf"\balways(?:_ff)?\s*@\s*({PARENTHESES})",
            lambda block: _also_on_levels(block, reading),
            (folder / name).read_text(encoding="ascii"),
        )
        (folder / name).write_text(disarmed(text), encoding="ascii")
