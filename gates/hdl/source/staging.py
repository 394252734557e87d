"""Copies of a user's sources under plain names, so that no path of theirs reaches a tool."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stuckat.core.errors import NetlistError
from stuckat.core.files.atomic import digest
from stuckat.gates.hdl.source.files import IDENTIFIER, STRING, Sources, read_source
from stuckat.gates.hdl.source.text import without_comments
from stuckat.gates.netlist.ordering import walk_back

DEFINES = "defines.sv"
STAGED_NAME = r"src\d+_\.\w+"
_FILE_STRING = re.compile(rf"\\\S+|(`include\s*)?({STRING})")


@dataclass(frozen=True, slots=True, kw_only=True)
class Staged:
    """Names are those of the copies. Lines are where they were, and comments are gone."""

    texts: Mapping[str, str]
    origins: Mapping[str, Path]
    files: tuple[str, ...]  # the macros first, and each package before its users
    cell_models: tuple[str, ...]
    cell_files: frozenset[str]  # the models, with what they include
    data: frozenset[str]  # what $readmemh may load
    parameters: Mapping[str, str]
    digest: str

    @property
    def loads_memories(self) -> bool:
        return any("$readmem" in text for text in self.texts.values())

    def write(self, folder: Path, change: Callable[[str, str], str]) -> None:
        """Write the copies; `change` takes the name and the text of each that holds Verilog."""
        for name, text in self.texts.items():
            final = text if name in self.data else change(name, text)
            (folder / name).write_bytes(final.encode(errors="surrogateescape") + b"\n")

    def in_users_terms(self, message: str) -> str:
        message = re.sub(rf"{DEFINES}[:\d]*", "a -D option:", message)
        return re.sub(STAGED_NAME, lambda name: str(self.origins.get(name[0], name[0])), message)


class _Copier:
    def __init__(self, sources: Sources) -> None:
        self.texts: dict[str, str] = {}
        self.origins: dict[str, Path] = {}
        self.data: set[str] = set()
        self.read: list[str] = []
        self._names: dict[Path, str] = {}
        self._includes: dict[str, list[str]] = {}
        roots = (*sources.files, *sources.cell_models)
        self._folders = [*sources.include_dirs, Path(), *dict.fromkeys(p.parent for p in roots)]

    def add(self, path: Path, *, is_data: bool = False) -> str:
        if (resolved := path.resolve()) in self._names:
            return self._names[resolved]
        name = self._names[resolved] = f"src{len(self._names)}_.{'mem' if is_data else 'sv'}"
        text = read_source(path)
        if "\0" in text:
            raise NetlistError(f"{path} is not a text file")
        self.read.append(digest(text.encode(errors="surrogateescape")))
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
        spelled = re.sub(r"\\+", "/", spelled)
        for folder in (*folders, *self._folders):
            try:
                if (folder / spelled).is_file():
                    return folder / spelled
            except (OSError, ValueError):  # such as a message that is too long for a name
                return None
        return None

    def renamed(self, text: str, owner: str, *, any_string: bool) -> str:
        """Copy the files that a text includes, or that its strings name, and name the copies."""
        beside = [self.origins[owner].parent] if owner in self.origins else []

        def rename(match: re.Match[str]) -> str:
            spelled = (match[2] or "")[1:-1]
            wanted = match[1] or (any_string and re.search(r"\.\w+$", spelled))
            if not wanted or spelled in self.texts or not (path := self.find(spelled, beside)):
                return match[0]
            is_code = match[1] or path.suffix in (".v", ".sv", ".vh", ".svh", ".h", ".inc")
            self._includes.setdefault(owner, []).append(name := self.add(path, is_data=not is_code))
            return f'{match[1] or ""}"{name}"'

        return _FILE_STRING.sub(rename, text)

    def rename_files(self, name: str, *, any_string: bool) -> None:
        self.texts[name] = self.renamed(self.texts[name], name, any_string=any_string)

    def with_includes(self, names: Sequence[str]) -> list[str]:
        return walk_back(
            names, lambda name: self._includes.get(name, ()), lambda _: False, allow_loops=True
        )


def _packages_first(files: Sequence[str], copier: _Copier) -> list[str]:
    texts = {
        file: "\n".join(copier.texts[name] for name in copier.with_includes([file]))
        for file in files
    }
    declaration = rf"\bpackage\s+(?:automatic\s+|static\s+)?({IDENTIFIER})"
    home = {package: file for file in files for package in re.findall(declaration, texts[file])}

    def needs(file: str) -> list[str]:
        used = re.findall(rf"\b({IDENTIFIER})\s*::", texts[file]) if home else []
        return [home[package] for package in used if package in home]

    return walk_back(files, needs, lambda _: False, allow_loops=True)


def stage(sources: Sources) -> Staged:
    """Read a design's files, what they include, and what they load into memories."""
    copier = _Copier(sources)
    files = list(dict.fromkeys(copier.add(path) for path in sources.files))
    models = [name for name in map(copier.add, sources.cell_models) if name not in files]
    defines = {
        name: value if sign else "1"
        for name, sign, value in (each.partition("=") for each in sources.defines)
    }
    parameters = dict(parameter.split("=", 1) for parameter in sources.parameters)
    copier.texts[DEFINES] = "".join(f"`define {name} {text}\n" for name, text in defines.items())
    # A file's name may reach its use through macros and parameters.
    if any(re.search(r"\$readmem|`include\s*`", text) for text in copier.texts.values()):
        done: set[str] = set()
        while waiting := [name for name in copier.texts if name not in done | copier.data]:
            for name in waiting:
                copier.rename_files(name, any_string=True)
            done.update(waiting)
        parameters = {k: copier.renamed(v, "", any_string=True) for k, v in parameters.items()}
    settings = [len(files), copier.texts[DEFINES], sorted(parameters.items())]
    return Staged(
        texts=copier.texts,
        origins=copier.origins,
        files=(DEFINES, *_packages_first(files, copier)),
        cell_models=tuple(dict.fromkeys(models)),
        cell_files=frozenset(copier.with_includes(models)) - set(copier.with_includes(files)),
        data=frozenset(copier.data),
        parameters=parameters,
        digest=digest(json.dumps(settings), *copier.read),
    )
