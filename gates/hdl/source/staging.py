"""Copying a user's sources under plain names, so that no path reaches Yosys or Verilator.

The function `stage` is the first step of mapping a design to gates. It reads the listed files, the
files that they include and the memory files that they load, and names the copies `src0_.sv`,
`src1_.mem` and so on. These are the *staged* files and names. Every later step works on them, and
error messages translate the names back to the user's paths.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stuckat.core.errors import NetlistError
from stuckat.core.files.atomic import digest
from stuckat.gates.hdl.source.files import IDENTIFIER, STRING, Sources, read_source
from stuckat.gates.hdl.source.text import without_comments
from stuckat.gates.netlist.ordering import topological_order

DEFINES = "defines.sv"  # the staged file that holds the macros from -D options
STAGED_NAME = r"src\d+_\.\w+"
# A string, with the `include before it if there is one. An escaped name matches too, so that a
# quote within one is not taken for the start of a string.
_FILE_STRING = re.compile(rf"\\\S+|(`include\s*)?({STRING})")


@dataclass(frozen=True, slots=True, kw_only=True)
class Staged:
    """The copies of a design's files, without comments but with their line numbers kept.

    Attributes:
        texts: The text of each copy, by its staged name.
        origins: The user's path for each staged name.
        files: The design's files in the order to read them: `DEFINES` first, and each package
            before the files that use it.
        cell_models: The files that the user gave as Verilog models of library cells.
        cell_files: The `cell_models`, and the files that only they include.
        data: The memory files, which `$readmemh` or `$readmemb` may load.
        parameters: The value for each of the top's parameters that a -G option sets.
        digest: A hash of the files' contents and the options, but not of their paths.
    """

    texts: Mapping[str, str]
    origins: Mapping[str, Path]
    files: tuple[str, ...]
    cell_models: tuple[str, ...]
    cell_files: frozenset[str]
    data: frozenset[str]
    parameters: Mapping[str, str]
    digest: str

    @property
    def loads_memories(self) -> bool:
        """Whether any file mentions `$readmemh` or `$readmemb`."""
        return any("$readmem" in text for text in self.texts.values())

    def write(self, folder: Path, change: Callable[[str], str] | None = None) -> None:
        """Write the copies into `folder`, passing each Verilog file's text through `change`."""
        for name, text in self.texts.items():
            final = change(text) if change and name not in self.data else text
            (folder / name).write_bytes(final.encode(errors="surrogateescape") + b"\n")

    def in_users_terms(self, message: str) -> str:
        """Replace the staged names in a tool's message by the user's own paths."""
        message = re.sub(rf"{DEFINES}[:\d]*", "a -D option:", message)
        return re.sub(STAGED_NAME, lambda name: str(self.origins.get(name[0], name[0])), message)


class _Copier:
    """Reads files, and gives each a staged name.

    Attributes:
        texts, origins, data: As in `Staged`.
        digests: A hash of each file's contents, in the order in which they were read.
    """

    def __init__(self, sources: Sources) -> None:
        self.texts: dict[str, str] = {}
        self.origins: dict[str, Path] = {}
        self.data: set[str] = set()
        self.digests: list[str] = []
        self._names: dict[Path, str] = {}
        self._includes: dict[str, list[str]] = {}
        roots = (*sources.files, *sources.cell_models)
        self._folders = [*sources.include_dirs, Path(), *dict.fromkeys(p.parent for p in roots)]

    def add(self, path: Path, *, is_data: bool = False) -> str:
        """Copy a file and what it includes, unless it is copied already. Return its staged name."""
        resolved = path.resolve()
        if resolved in self._names:
            return self._names[resolved]
        name = self._names[resolved] = f"src{len(self._names)}_.{'mem' if is_data else 'sv'}"
        text = read_source(path)
        if "\0" in text:
            raise NetlistError(f"{path} is not a text file")
        self.digests.append(digest(text.encode(errors="surrogateescape")))
        self.origins[name] = path
        try:
            self.texts[name] = without_comments(text)
        except ValueError as error:
            raise NetlistError(f"{path}:{error}") from None
        if is_data:
            self.data.add(name)
        else:
            self.rename_files(name, any_string=False)
        return name

    def find(self, spelled: str, folders: Sequence[Path]) -> Path | None:
        """Look for a file in `folders`, and then in the include folders and beside the sources."""
        spelled = re.sub(r"\\+", "/", spelled)
        for folder in (*folders, *self._folders):
            try:
                if (folder / spelled).is_file():
                    return folder / spelled
            except (OSError, ValueError):  # The string may be a message, too long for a path.
                return None
        return None

    def renamed(self, text: str, owner: str, *, any_string: bool) -> str:
        """Copy the files that a text names, and return the text with their staged names.

        Args:
            text: Verilog, or the value of a parameter.
            owner: The staged file that holds the text. Its folder is searched first.
            any_string: Try every string that ends like a file's name, and not only the strings that
                follow `include.
        """
        beside = [self.origins[owner].parent] if owner in self.origins else []

        def rename(match: re.Match[str]) -> str:
            spelled = (match[2] or "")[1:-1]
            wanted = match[1] or (any_string and re.search(r"\.\w+$", spelled))
            if not wanted or spelled in self.texts:
                return match[0]
            path = self.find(spelled, beside)
            if path is None:
                return match[0]
            is_code = match[1] or path.suffix in (".v", ".sv", ".vh", ".svh", ".h", ".inc")
            includes = self._includes.setdefault(owner, [])
            name = self.add(path, is_data=not is_code)
            includes.append(name)
            return f'{match[1] or ""}"{name}"'

        return _FILE_STRING.sub(rename, text)

    def rename_files(self, name: str, *, any_string: bool) -> None:
        """Apply `renamed` to the text of the staged file `name`."""
        self.texts[name] = self.renamed(self.texts[name], name, any_string=any_string)

    def with_includes(self, names: Sequence[str]) -> list[str]:
        """Return the staged files `names`, and all that they include, directly or not."""
        return topological_order(
            names, lambda name: self._includes.get(name, ()), lambda _: False, allow_loops=True
        )


def _packages_first(files: Sequence[str], copier: _Copier) -> list[str]:
    """Order files so that each package is declared before the files that use it."""
    texts = {
        file: "\n".join(copier.texts[name] for name in copier.with_includes([file]))
        for file in files
    }
    declaration = rf"\bpackage\s+(?:automatic\s+|static\s+)?({IDENTIFIER})"
    file_of = {package: file for file in files for package in re.findall(declaration, texts[file])}

    def needs(file: str) -> list[str]:
        used = re.findall(rf"\b({IDENTIFIER})\s*::", texts[file]) if file_of else []
        return [file_of[package] for package in used if package in file_of]

    return topological_order(files, needs, lambda _: False, allow_loops=True)


def stage(sources: Sources) -> Staged:
    """Read a design's files, the files that they include, and those that they load into memories.

    Raises:
        NetlistError: A file is not text, or has a `translate_off` that is never ended.
    """
    copier = _Copier(sources)
    files = list(dict.fromkeys(copier.add(path) for path in sources.files))
    models = [name for name in map(copier.add, sources.cell_models) if name not in files]
    defines = {
        name: value if sign else "1"
        for name, sign, value in (define.partition("=") for define in sources.defines)
    }
    parameters = dict(parameter.split("=", 1) for parameter in sources.parameters)
    copier.texts[DEFINES] = "".join(f"`define {name} {text}\n" for name, text in defines.items())
    # A file's name may reach `$readmemh` or `include through a macro or a parameter. In a design
    # where that is possible, every string that names an existing file is taken to mean that file.
    if any(re.search(r"\$readmem|`include\s*`", text) for text in copier.texts.values()):
        done: set[str] = set()
        while waiting := [name for name in copier.texts if name not in done | copier.data]:
            for name in waiting:
                copier.rename_files(name, any_string=True)
            done.update(waiting)
        parameters = {
            name: copier.renamed(value, "", any_string=True) for name, value in parameters.items()
        }
    settings = [len(files), copier.texts[DEFINES], sorted(parameters.items())]
    return Staged(
        texts=copier.texts,
        origins=copier.origins,
        files=(DEFINES, *_packages_first(files, copier)),
        cell_models=tuple(dict.fromkeys(models)),
        cell_files=frozenset(copier.with_includes(models)) - set(copier.with_includes(files)),
        data=frozenset(copier.data),
        parameters=parameters,
        digest=digest(json.dumps(settings), *copier.digests),
    )
