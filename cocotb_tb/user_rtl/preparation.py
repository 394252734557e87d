"""Preparing a user's RTL for Verilator, so that it runs as hardware and does nothing else.

The text has had its macros expanded and its comments removed. Lines stay where they were.
"""

import re
from pathlib import Path

from stuckat.cocotb_tb.user_rtl.corrections import corrections
from stuckat.gates.hdl.mapping.elaborate import file_arguments, top_arguments
from stuckat.gates.hdl.mapping.flow import Mapped
from stuckat.gates.hdl.source.files import STRING
from stuckat.gates.hdl.source.macros import KEPT_DIRECTIVES
from stuckat.gates.hdl.source.memory_files import memory_file_edits
from stuckat.gates.hdl.source.slang import Parsed
from stuckat.gates.hdl.source.text import PARENTHESES, encode_names, octal, replace_code

# The system functions that only compute a value or load a memory, and the timing checks.
_HARMLESS = re.compile(
    r"(?:un)?signed|clog2|bits|size|left|right|low|high|increment|(?:unpacked_)?dimensions"
    r"|count(?:ones|bits)|onehot0?|isun(?:known|bounded)|typename|cast|sformatf|root|unit"
    r"|rtoi|itor|(?:short)?realtobits|bitsto(?:short)?real|ln|log10|exp|sqrt|pow|floor|ceil|hypot"
    r"|a?(?:sin|cos|tan)h?|atan2|past|rose|fell|stable|changed|sampled|readmem[bh]|info"
    r"|setup|hold|setuphold|recovery|removal|recrem|(?:time|full)?skew|period|width|nochange"
)
_DIRECTIVE = re.compile(rf"`(?:{'|'.join(KEPT_DIRECTIVES)}|include)\b")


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


def write_for_verilator(mapped: Mapped, folder: Path, reading: str) -> None:
    """Write a design's staged files into `folder`.

    `reading` is the path of a signal that is high while the outputs are read.
    """
    staged = mapped.staged
    staged.write(folder, lambda _, text: encode_names(text))
    parsed = Parsed(folder, [*file_arguments(staged), *top_arguments(staged, mapped.top)])
    loads = memory_file_edits(parsed, staged, with_ranges=True)
    parsed.apply([*loads, *corrections(parsed, staged.cell_files, reading)])
    for name in staged.texts.keys() - staged.data:
        text = re.sub(
            rf"\balways(?:_ff)?\s*@\s*({PARENTHESES})",
            lambda block: _also_on_levels(block, reading),
            (folder / name).read_text(encoding="ascii"),
        )
        (folder / name).write_text(disarmed(text), encoding="ascii")
