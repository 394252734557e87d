"""Preparing a user's RTL for Verilator, so that it runs as hardware and does nothing else.

`simulation.py` calls this to write the files that it builds. We start from the *staged* text: the
copy of the sources that was mapped to gates, with its macros expanded and its comments removed. The
edits from `corrections.py` are applied to that text, and then `disarmed` takes out whatever could
run a command or write a file. Line numbers are kept.
"""

import re
from pathlib import Path

from stuckat.cocotb_tb.user_rtl.clock_edits import clock_edits
from stuckat.cocotb_tb.user_rtl.corrections import corrections
from stuckat.gates.hdl.mapping.elaborate import file_arguments, top_arguments
from stuckat.gates.hdl.mapping.flow import MappedDesign
from stuckat.gates.hdl.source.files import STRING
from stuckat.gates.hdl.source.macros import KEPT_DIRECTIVES
from stuckat.gates.hdl.source.memory_files import memory_file_edits
from stuckat.gates.hdl.source.slang import ParsedDesign
from stuckat.gates.hdl.source.text import encode_names, octal_escapes, replace_words

# The system functions that only compute a value or load a memory, and the timing checks.
_HARMLESS = re.compile(
    r"(?:un)?signed|clog2|bits|size|left|right|low|high|increment|(?:unpacked_)?dimensions"
    r"|count(?:ones|bits)|onehot0?|isun(?:known|bounded)|typename|cast|sformatf|root|unit"
    r"|rtoi|itor|(?:short)?realtobits|bitsto(?:short)?real|ln|log10|exp|sqrt|pow|floor|ceil|hypot"
    r"|a?(?:sin|cos|tan)h?|atan2|past|rose|fell|stable|changed|sampled|readmem[bh]|info"
    r"|setup|hold|setuphold|recovery|removal|recrem|(?:time|full)?skew|period|width|nochange"
)
_HARMLESS_DIRECTIVE = re.compile(rf"`(?:{'|'.join(KEPT_DIRECTIVES)}|include)\b")
_SUSPECT = re.compile(
    rf"(?P<string>{STRING})"
    r"|(?P<system_task>\$[A-Za-z_][\w$]*)"
    r"|(?P<directive>`\w*)"
    r"|(?P<comment_start>/(?=[/*]))"  # Verilator takes commands from comments.
    r'|(?P<dpi>(?:im|ex)port\s*"[^;]*;?)'
)
# The characters of a string that could start a match of `_SUSPECT` if they were read as code.
_SUSPECT_IN_STRING = re.compile(r"[$`/]|(?<=[ie][mx]por)t")
_TASKS_THAT_STOP = ("$finish", "$stop", "$fatal", "$error", "$warning")


def disarmed(text: str) -> str:
    """Return `text` without anything that could run a command, call C or write a file in Verilator.

    Each system task that is not known to be harmless gets a name that Verilator does not know, and
    `--bbox-sys` makes it skip those. DPI imports and exports are removed.

    This works on characters and not on the syntax tree from our parser, slang, because it must be
    safe even where Verilator reads the text differently from slang. For the same reason, escaped
    names are written in hex, and suspect characters in strings as octal escapes. Text that we take
    for a string is then harmless even if Verilator takes it for code.
    """

    def respell(match: re.Match[str]) -> str:
        word = match[0]
        if match["string"]:
            return _SUSPECT_IN_STRING.sub(lambda char: octal_escapes(char[0]), word)
        if match["system_task"]:
            return word if _HARMLESS.fullmatch(word[1:]) else word.replace("$", "$stuckat_")
        if match["directive"]:
            return word if _HARMLESS_DIRECTIVE.fullmatch(word) else " "
        if match["comment_start"]:
            return "/ "
        return "\n" * word.count("\n")  # Of a DPI declaration, only the line ends are kept.

    text = encode_names(text.replace("`", " `"))
    # Random inputs trip a design's own checks, which must not end the run.
    text = replace_words(text, _TASKS_THAT_STOP, "$info")
    return _SUSPECT.sub(respell, text)


def write_for_verilator(mapped: MappedDesign, folder: Path, reading: str) -> None:
    """Write a design's files for Verilator, after `corrections` and `disarmed` have edited them.

    Args:
        mapped: The design, with the staged text from which its netlist was made.
        folder: Where to write the files, under their staged names.
        reading: The path of a signal that is high while the outputs are read.
    """
    staged = mapped.staged
    staged.write(folder, encode_names)
    parsed = ParsedDesign(folder, [*file_arguments(staged), *top_arguments(staged, mapped.top)])
    loads = memory_file_edits(parsed, staged, with_ranges=True)
    clocks = clock_edits(parsed, mapped, reading)
    parsed.apply([*loads, *clocks, *corrections(parsed, staged.cell_files, reading)])
    for name in staged.texts.keys() - staged.data:
        path = folder / name
        path.write_text(disarmed(path.read_text(encoding="ascii")), encoding="ascii")
