"""A user's design as a tool is told about it: files, options, and `-f` file lists."""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stuckat.core.errors import NetlistError, OptionError
from stuckat.core.files.text import read_text

IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_$]*"
STRING = r'"(?:[^"\\\n]|\\[\s\S])*"'
# A string, or an expression that can neither call a task nor leave the parentheses around it.
_VALUE = re.compile(
    rf"{STRING}|(?!.*(?://|/\*|\.\s*[A-Za-z_]\w*\s*\())[\w '.:,+*/%<>~(){{}}-]+", re.A
)
_RESET = re.compile(r"([^=\s]+)(?:=([01]))?")


@dataclass(frozen=True, slots=True, kw_only=True)
class Sources:
    """Verilog or SystemVerilog, and the choices that make one design of it."""

    files: tuple[Path, ...]
    top: str | None = None
    include_dirs: tuple[Path, ...] = ()
    defines: tuple[str, ...] = ()  # NAME or NAME=VALUE
    parameters: tuple[str, ...] = ()  # NAME=VALUE
    liberty: tuple[Path, ...] = ()
    cell_models: tuple[Path, ...] = ()
    clock: str | None = None
    resets: tuple[str, ...] | None = None  # PORT or PORT=<active level>; None: infer them

    def __post_init__(self) -> None:
        for path in (*self.files, *self.liberty, *self.cell_models):
            if not path.is_file():
                fault = "a folder, not a file" if path.is_dir() else "no such file"
                raise OptionError(f"{path}: {fault}")
        for path in self.include_dirs:
            if not path.is_dir():
                raise OptionError(f"{path}: no such include folder")
        for what, name in (("top module", self.top), ("clock", self.clock)):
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
        if self.clock and unescaped(self.clock) in levels:
            raise OptionError(f"{self.clock!r} cannot be both the clock and a reset")

    @property
    def reset_levels(self) -> dict[str, int | None]:
        """The named resets, each with its active level if that was given."""
        parts = (reset.partition("=") for reset in self.resets or ())
        return {unescaped(port): int(level) if level else None for port, _, level in parts}


def unescaped(name: str) -> str:
    return name.removeprefix("\\").rstrip()


def _check_define(define: str) -> None:
    name, _, value = define.partition("=")
    if not re.fullmatch(IDENTIFIER, name):
        raise OptionError(f"define {define!r}: write NAME or NAME=VALUE")
    bare = re.sub(STRING, "", value)
    if not value.isprintable() or value.endswith("\\") or "/*" in bare or '"' in bare:
        raise OptionError(f"define {name}: its value must be one whole line of Verilog")


def _check_parameter(parameter: str) -> None:
    name, _, value = parameter.partition("=")
    if not re.fullmatch(IDENTIFIER, name) or not value.strip():
        raise OptionError(f"parameter {parameter!r}: write NAME=VALUE")
    bare, nested = re.sub(STRING, "", value), 1
    while nested:
        bare, nested = re.subn(r"\([^(){}]*\)|\{[^(){}]*\}", "0", bare)
    if not (value.isprintable() and _VALUE.fullmatch(value)) or re.search(r"[(){},]", bare):
        raise OptionError(
            f"parameter {name}: {value!r} is not a constant; "
            """write one such as 8, 4'hf, my_pkg::FAST or "text" (with its quotes)"""
        )


def read_source(path: Path) -> str:
    """Read Verilog or Liberty. Vendors' comments are often Latin-1, so every byte is kept."""
    text = read_text(path, NetlistError, keep_bytes=True)
    return re.sub(r"\r+\n?", "\n", text).rstrip("\x1a")


_WORD = re.compile(r"""(?:#|//).*|/\*[\s\S]*?\*/|\\\n|((?:"[^"\n]*"|(?<!\w)'[^'\n]*'|\S)+)""")
_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|\((\w+)\)|(\w+))")
_OPTION = re.compile(r"(-[IDG])(.*)|(\+incdir|\+define|\+libext)\+(.*)|(--top(?:-module)?)=(.*)")
_TAKES_A_VALUE = ("-I", "-D", "-G", "-f", "-F", "-v", "-y", "--top", "--top-module", "-top")
_HARMLESS = ("-sv", "-sverilog", "+v2k")  # every file is read as SystemVerilog anyway


@dataclass(slots=True)
class _Listed:
    files: list[Path] = field(default_factory=list)
    include_dirs: list[Path] = field(default_factory=list)
    cell_models: list[Path] = field(default_factory=list)
    library_dirs: list[Path] = field(default_factory=list)
    extensions: list[str] = field(default_factory=list)
    defines: list[str] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)
    top: str | None = None


def _words(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each word of a list with its place, quotes still on."""
    text = read_source(path)
    if "\0" in text:
        raise OptionError(f"{path} is not a text file")
    line, counted = 1, 0
    for match in _WORD.finditer(text):
        line, counted = line + text.count("\n", counted, match.start()), match.start()
        if match[1]:
            yield f"{path}:{line}", match[1]


def _expand(place: str, word: str) -> str:
    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2] or match[3]
        if name not in os.environ:
            raise OptionError(f"{place}: the environment variable {name} is not set")
        return os.environ[name]

    return _VARIABLE.sub(value, word)


def _unquote(word: str) -> str:
    return re.sub(r""""([^"]*)"|(?<!\w)'([^']*)'""", lambda match: match[1] or match[2] or "", word)


def _options(path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield (place, option, value); a source file's option is empty."""
    words = _words(path)
    for place, word in words:
        if re.fullmatch(r""""[-+][^"]*"|'[-+][^']*'""", word):
            word = word[1:-1]
        if word in _TAKES_A_VALUE:
            _, value = next(words, (place, ""))
            if not value:
                raise OptionError(f"{place}: {word} needs a value")
            yield place, word, value
        elif match := _OPTION.fullmatch(word):
            option, value = (group for group in match.groups() if group is not None)
            values = re.findall(r'(?:"[^"]*"|[^+])+', value) if option[0] == "+" else [value]
            yield from ((place, option, each) for each in values)
        elif not word.startswith(("-", "+")):
            yield place, "", word
        elif word not in _HARMLESS:
            raise OptionError(
                f"{place}: unknown option {word!r}; a file list may hold source files, "
                "+incdir+, +define+, +libext+, -I, -D, -G, -v, -y, -f, -F and --top"
            )


def _locate(place: str, word: str, folders: Sequence[Path], *, is_folder: bool) -> Path:
    name = _expand(place, _unquote(word))
    exists = os.path.isdir if is_folder else os.path.isfile
    for spelling in (name, name.replace("\\", "/")):
        for folder in folders:
            if exists(path := folder / os.path.expanduser(spelling)):  # noqa: PTH111
                return path
    raise OptionError(
        f"{place}: no {'folder' if is_folder else 'file'} {name!r} in the working folder "
        "or beside the list (a path with spaces needs quotes)"
    )


def _read_list(path: Path, listed: _Listed, within: tuple[Path, ...], own_first: bool) -> None:
    if path.resolve() in map(Path.resolve, within):
        chain = " -> ".join(map(str, (*within, path)))
        raise OptionError(f"file lists include each other: {chain}")
    folders = [path.parent, Path()] if own_first else [Path(), path.parent]
    if not (options := list(_options(path))) and not within:
        raise OptionError(f"{path}: this file list names nothing")
    for place, option, word in options:
        if option in ("", "-v"):
            files = listed.cell_models if option else listed.files
            files.append(_locate(place, word, folders, is_folder=False))
        elif option in ("-I", "+incdir", "-y"):
            dirs = listed.library_dirs if option == "-y" else listed.include_dirs
            dirs.append(_locate(place, word, folders, is_folder=True))
        elif option in ("-f", "-F"):
            nested = _locate(place, word, folders, is_folder=False)
            _read_list(nested, listed, (*within, path), option == "-F")
        elif option == "+libext":
            listed.extensions.append(word)
        elif "top" in option:
            listed.top = _unquote(word)
        else:
            # Double quotes after the `=` make a Verilog string, so they stay.
            setting = _expand(place, _unquote(word) if word[0] in "\"'" else word)
            setting = re.sub(r"""='(".*")'$""", r"=\1", setting.replace('\\"', '"'))
            try:
                (_check_parameter if option == "-G" else _check_define)(setting)
            except OptionError as error:
                raise OptionError(f"{place}: {error}") from None
            (listed.parameters if option == "-G" else listed.defines).append(setting)


def _from_libraries(files: Sequence[Path], listed: _Listed) -> list[Path]:
    """Add the files in `-y` folders that are named after something the design uses."""
    offered: dict[str, Path] = {}
    for folder in listed.library_dirs:
        for extension in listed.extensions or (".v", ".sv"):
            for path in sorted(folder.iterdir()):
                if path.suffix == extension and path.is_file():
                    offered.setdefault(path.stem, path)
    found = list(files)
    for path in found if offered else ():
        code = re.sub(rf"{STRING}|//.*|/\*[\s\S]*?\*/", " ", read_source(path))
        for declared in re.findall(rf"\b(?:module|package|interface)\s+({IDENTIFIER})", code):
            offered.pop(declared, None)
        used = re.findall(rf"({IDENTIFIER})(?=\s*(?:#|::|\.\w+\s+\w)|\s+[\\\w])", code)
        found += [offered.pop(name) for name in used if name in offered]
    return found


def with_file_lists(sources: Sources, lists: Sequence[Path]) -> Sources:
    """Add what `-f` lists name. Their files come first; a setting in `sources` beats theirs."""
    listed = _Listed()
    for path in lists:
        if not path.is_file():
            raise OptionError(f"{path}: no such file list")
        _read_list(path, listed, (), own_first=False)
    return dataclasses.replace(
        sources,
        files=tuple(_from_libraries([*listed.files, *sources.files], listed)),
        top=sources.top or listed.top,
        include_dirs=(*sources.include_dirs, *listed.include_dirs, *listed.library_dirs),
        defines=(*listed.defines, *sources.defines),
        parameters=(*listed.parameters, *sources.parameters),
        cell_models=(*sources.cell_models, *listed.cell_models),
    )
