"""The files and options that make up a user's design, from the command line or from `-f` lists.

The command line builds a `Sources`, and `with_file_lists` adds what simulator-style file lists
name. The options are checked here, because their values end up in text that the tools read.
`staging.py` then reads the files.
"""

import bz2
import dataclasses
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stuckat.core.errors import NetlistError, OptionError
from stuckat.core.files.text import read_text

IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_$]*"
STRING = r'"(?:[^"\\\n]|\\[\s\S])*"'
# A parameter's value is pasted into Verilog. So it must be a string, or an expression with no
# comment, no system task, and no `.name(` that could set another parameter.
_PARAMETER_VALUE = re.compile(
    rf"{STRING}|(?!.*(?://|/\*|\.\s*[A-Za-z_]\w*\s*\())[\w '.:,+*/%<>~(){{}}-]+", re.A
)
# How to open a compressed file, by the bytes with which it starts.
_OPENERS: dict[bytes, Callable[[Path], io.BufferedIOBase]] = {
    rb"\x1f\x8b": gzip.GzipFile,
    rb"BZh\d1AY&SY": bz2.BZ2File,
    rb"\xfd7zXZ": lzma.LZMAFile,
}
MAX_EXPANDED_BYTES = 1 << 30
_RESET = re.compile(r"([^=\s]+)(?:=([01]))?")


@dataclass(frozen=True, slots=True, kw_only=True)
class Sources:
    """Verilog or SystemVerilog files, and the options that make one design of them.

    Attributes:
        files: The design's source files.
        top: The top module, or None to take the only module that nothing instantiates.
        include_dirs: The folders in which to look for included files and memory files.
        defines: Macros, each as NAME or NAME=VALUE.
        parameters: Values for the top's parameters, each as NAME=VALUE.
        liberty: Liberty files that describe library cells.
        cell_models: Verilog files that model library cells.
        clocks: The ports that carry the clock. With none, the clock is inferred.
        resets: The resets, each as PORT or as PORT=LEVEL with its active level, or None to infer
            them.

    Raises:
        OptionError: A file is missing, or an option is malformed.
    """

    files: tuple[Path, ...]
    top: str | None = None
    include_dirs: tuple[Path, ...] = ()
    defines: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    liberty: tuple[Path, ...] = ()
    cell_models: tuple[Path, ...] = ()
    clocks: tuple[str, ...] = ()
    resets: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        for path in (*self.files, *self.liberty, *self.cell_models):
            if not path.is_file():
                problem = "a folder, not a file" if path.is_dir() else "no such file"
                raise OptionError(f"{path}: {problem}")
        for path in self.include_dirs:
            if not path.is_dir():
                raise OptionError(f"{path}: no such include folder")
        for what, name in [("top module", self.top), *(("clock", name) for name in self.clocks)]:
            if name is not None and not re.fullmatch(r"[!-~]+ ?", name):
                raise OptionError(f"{name!r} cannot be the name of a {what}")
        for define in self.defines:
            _check_define(define)
        for parameter in self.parameters:
            _check_parameter(parameter)
        for reset in self.resets or ():
            if not _RESET.fullmatch(reset):
                raise OptionError(
                    f"reset {reset!r}: write PORT, or PORT=0 or PORT=1 with its active level"
                )
        levels = self.reset_levels
        if len(levels) < len(set(self.resets or ())):
            raise OptionError(f"a reset is given twice in {', '.join(self.resets or ())}")
        for clock in self.clocks:
            if unescaped(clock) in levels:
                raise OptionError(f"{clock!r} cannot be both the clock and a reset")

    @property
    def reset_levels(self) -> dict[str, int | None]:
        """The named resets, each with its active level if that was given."""
        parts = (reset.partition("=") for reset in self.resets or ())
        return {unescaped(port): int(level) if level else None for port, _, level in parts}


def unescaped(name: str) -> str:
    """Return a name without the backslash and the final space of a Verilog escaped identifier."""
    return name.removeprefix("\\").rstrip()


def _check_define(define: str) -> None:
    name, _, value = define.partition("=")
    if not re.fullmatch(IDENTIFIER, name):
        raise OptionError(f"define {define!r}: write NAME or NAME=VALUE")
    outside_strings = re.sub(STRING, "", value)
    if (
        not value.isprintable()
        or value.endswith("\\")
        or "/*" in outside_strings
        or '"' in outside_strings
    ):
        raise OptionError(f"define {name}: its value must be one whole line of Verilog")


def _check_parameter(parameter: str) -> None:
    name, _, value = parameter.partition("=")
    if not re.fullmatch(IDENTIFIER, name) or not value.strip():
        raise OptionError(f"parameter {parameter!r}: write NAME=VALUE")
    # Collapse the pairs of brackets from the inside out. A bracket or a comma that is then left
    # could end the value early.
    outermost, collapsed = re.sub(STRING, "", value), 1
    while collapsed:
        outermost, collapsed = re.subn(r"\([^(){}]*\)|\{[^(){}]*\}", "0", outermost)
    is_constant = value.isprintable() and _PARAMETER_VALUE.fullmatch(value)
    if not is_constant or re.search(r"[(){},]", outermost):
        raise OptionError(
            f"parameter {name}: {value!r} is not a constant; "
            """write one such as 8, 4'hf, my_pkg::FAST or "text" (with its quotes)"""
        )


def _expanded(path: Path) -> bytes | None:
    """Return the contents of a compressed file, or None if the file is not compressed."""
    with path.open("rb") as file:
        start = file.read(10)
    opener = next((opener for magic, opener in _OPENERS.items() if re.match(magic, start)), None)
    if opener is None:
        return None
    try:
        with opener(path) as expanding:
            # Seeking keeps nothing in memory, so a file that is too large takes none.
            if expanding.seek(MAX_EXPANDED_BYTES + 1) > MAX_EXPANDED_BYTES:
                raise NetlistError(
                    f"{path} expands to over {MAX_EXPANDED_BYTES >> 20:,} MiB, which is the limit "
                    "for a compressed file; expand it yourself, or give a library's smaller "
                    "NLDM version, which has the same functions"
                )
            expanding.seek(0)
            return expanding.read()
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise NetlistError(f"{path} is damaged or cut short ({error}); copy it again") from None


def read_source(path: Path) -> str:
    """Read a Verilog or Liberty file, with Unix line ends. It may be compressed.

    Vendors' comments are often Latin-1, so bytes that are not UTF-8 are kept and not refused.
    """
    if (contents := _expanded(path)) is not None:
        text = contents.decode("utf-8-sig", errors="surrogateescape")
    else:
        text = read_text(path, NetlistError, keep_bytes=True)
    return re.sub(r"\r+\n?", "\n", text).rstrip("\x1a")


# Matches a comment, a continued line or a word of a file list. Only a word is captured, and it may
# hold quoted text.
_WORD = re.compile(
    r"""(?:#|//).*|/\*[\s\S]*?(?:\*/|\Z)|\\\n|((?:"[^"\n]*"|(?<!\w)'[^'\n]*'|\S)+)"""
)
_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|\((\w+)\)|(\w+))")
_OPTION = re.compile(r"(-[IDG])(.*)|(\+incdir|\+define|\+libext)\+(.*)|(--top(?:-module)?)=(.*)")
_TAKES_A_VALUE = ("-I", "-D", "-G", "-f", "-F", "-v", "-y", "--top", "--top-module", "-top")
_MAX_LISTS = 10_000
_MAX_LIST_DEPTH = 100
_IGNORED_OPTIONS = ("-sv", "-sverilog", "+v2k")  # Every file is read as SystemVerilog anyway.


@dataclass(slots=True)
class _ListContents:
    """What the file lists have named so far. The other fields are as in `Sources`.

    Attributes:
        library_dirs: The `-y` folders, in which a file is named after the module that it holds.
        extensions: The suffixes of those files, from `+libext+`.
        lists_read: How many lists have been read. One that is named twice counts twice.
    """

    files: list[Path] = field(default_factory=list)
    include_dirs: list[Path] = field(default_factory=list)
    cell_models: list[Path] = field(default_factory=list)
    library_dirs: list[Path] = field(default_factory=list)
    extensions: list[str] = field(default_factory=list)
    defines: list[str] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)
    top: str | None = None
    lists_read: int = 0


def _words(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the file:line and the text of each word in a list, with its quotes still on."""
    text = read_source(path)
    if "\0" in text:
        raise OptionError(f"{path} is not a text file")
    line, counted = 1, 0
    for match in _WORD.finditer(text):
        line, counted = line + text.count("\n", counted, match.start()), match.start()
        if match[1]:
            yield f"{path}:{line}", match[1]
        elif match[0].startswith("/*") and not match[0].endswith("*/", 2):
            raise OptionError(f"{path}:{line}: this comment is never ended")


def _expand(position: str, word: str) -> str:
    """Replace `$NAME`, `${NAME}` and `$(NAME)` by the environment variable's value."""

    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2] or match[3]
        if name not in os.environ:
            raise OptionError(f"{position}: the environment variable {name} is not set")
        return os.environ[name]

    return _VARIABLE.sub(value, word)


def _unquote(word: str) -> str:
    return re.sub(r""""([^"]*)"|(?<!\w)'([^']*)'""", lambda match: match[1] or match[2] or "", word)


def _options(path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield the file:line, option and value of each entry in a list. A source's option is empty."""
    words = _words(path)
    for position, word in words:
        if re.fullmatch(r""""[-+][^"]*"|'[-+][^']*'""", word):
            word = word[1:-1]
        if word in _TAKES_A_VALUE:
            _, value = next(words, (position, ""))
            if not value:
                raise OptionError(f"{position}: {word} needs a value")
            yield position, word, value
        elif match := _OPTION.fullmatch(word):
            option, value = (group for group in match.groups() if group is not None)
            values = re.findall(r'(?:"[^"]*"|[^+])+', value) if option[0] == "+" else [value]
            yield from ((position, option, value) for value in values)
        elif not word.startswith(("-", "+")):
            yield position, "", word
        elif word not in _IGNORED_OPTIONS:
            raise OptionError(
                f"{position}: unknown option {word!r}; a file list may hold source files, "
                "+incdir+, +define+, +libext+, -I, -D, -G, -v, -y, -f, -F and --top"
            )


def _locate(position: str, word: str, folders: Sequence[Path], *, is_folder: bool) -> Path:
    """Find the file or folder that a word names, in the first of `folders` that has it."""
    name = _expand(position, _unquote(word))
    exists = os.path.isdir if is_folder else os.path.isfile
    for spelling in (name, name.replace("\\", "/")):
        for folder in folders:
            if exists(path := folder / os.path.expanduser(spelling)):  # noqa: PTH111
                return path
    raise OptionError(
        f"{position}: no {'folder' if is_folder else 'file'} {name!r} in the working folder "
        "or beside the list (a path with spaces needs quotes)"
    )


def _read_list(
    path: Path, contents: _ListContents, parent_lists: tuple[Path, ...], list_folder_first: bool
) -> None:
    """Add a file list, and the lists that it names, to `contents`.

    Args:
        path: The list.
        contents: What has been read so far.
        parent_lists: The lists that led to this one, for finding a loop.
        list_folder_first: Look for files beside the list before the working folder, as `-F` asks.
    """
    if any(map(path.samefile, parent_lists)):
        chain = " -> ".join(map(str, (*parent_lists, path)))
        raise OptionError(f"file lists include each other: {chain}")
    contents.lists_read += 1
    if contents.lists_read > _MAX_LISTS or len(parent_lists) >= _MAX_LIST_DEPTH:
        raise OptionError(
            f"{path}: file lists may name {_MAX_LISTS:,} lists in all, and nest "
            f"{_MAX_LIST_DEPTH} deep"
        )
    folders = [path.parent, Path()] if list_folder_first else [Path(), path.parent]
    options = list(_options(path))
    if not options and not parent_lists:
        raise OptionError(f"{path}: this file list names nothing")
    for position, option, word in options:
        if option in ("", "-v"):
            files = contents.cell_models if option else contents.files
            files.append(_locate(position, word, folders, is_folder=False))
        elif option in ("-I", "+incdir", "-y"):
            dirs = contents.library_dirs if option == "-y" else contents.include_dirs
            dirs.append(_locate(position, word, folders, is_folder=True))
        elif option in ("-f", "-F"):
            nested = _locate(position, word, folders, is_folder=False)
            _read_list(nested, contents, (*parent_lists, path), option == "-F")
        elif option == "+libext":
            contents.extensions.append(word)
        elif "top" in option:
            contents.top = _unquote(word)
        else:
            # Double quotes after the `=` make a Verilog string, so they stay.
            setting = _expand(position, _unquote(word) if word[0] in "\"'" else word)
            setting = re.sub(r"""='(".*")'$""", r"=\1", setting.replace('\\"', '"'))
            try:
                if option == "-G":
                    _check_parameter(setting)
                    contents.parameters.append(setting)
                else:
                    _check_define(setting)
                    contents.defines.append(setting)
            except OptionError as error:
                raise OptionError(f"{position}: {error}") from None


def _from_libraries(files: Sequence[Path], contents: _ListContents) -> list[Path]:
    """Return `files`, and the files in `-y` folders that hold the modules and packages they use.

    A file in a `-y` folder is named after what it holds. The sources are not yet preprocessed, so
    we guess that a name is used if `#`, `::`, a modport or another name follows it.
    """
    available: dict[str, Path] = {}
    for folder in contents.library_dirs:
        for extension in contents.extensions or (".v", ".sv"):
            for path in sorted(folder.iterdir()):
                if path.suffix == extension and path.is_file():
                    available.setdefault(path.stem, path)
    needed = list(files)
    if not available:
        return needed
    for path in needed:  # The list grows, so the library files are searched in their turn.
        code = re.sub(rf"{STRING}|//.*|/\*[\s\S]*?(?:\*/|\Z)", " ", read_source(path))
        for declared in re.findall(rf"\b(?:module|package|interface)\s+({IDENTIFIER})", code):
            available.pop(declared, None)
        used = re.findall(rf"({IDENTIFIER})(?=\s*(?:#|::|\.\w+\s+\w)|\s+[\\\w])", code)
        needed += [available.pop(name) for name in used if name in available]
    return needed


def with_file_lists(sources: Sources, lists: Sequence[Path]) -> Sources:
    """Return `sources` with the files and options that the `-f` file `lists` name.

    The lists' files come first. An option in `sources` overrides the same option in a list.

    Raises:
        OptionError: A list is missing, has an unknown option, or names a file that does not exist.
    """
    contents = _ListContents()
    for path in lists:
        if not path.is_file():
            raise OptionError(f"{path}: no such file list")
        _read_list(path, contents, (), list_folder_first=False)
    return dataclasses.replace(
        sources,
        files=tuple(_from_libraries([*contents.files, *sources.files], contents)),
        top=sources.top or contents.top,
        include_dirs=(*sources.include_dirs, *contents.include_dirs, *contents.library_dirs),
        defines=(*contents.defines, *sources.defines),
        parameters=(*contents.parameters, *sources.parameters),
        cell_models=(*sources.cell_models, *contents.cell_models),
    )
