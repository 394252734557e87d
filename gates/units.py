"""The built-in units, as `rtl/units.toml` describes them."""

import functools
import json
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import stuckat.rtl
from stuckat.core.errors import unknown_name
from stuckat.core.files import digest

RTL_FOLDER = Path(stuckat.rtl.__file__).resolve().parent


@dataclass(frozen=True, slots=True, kw_only=True)
class Design:
    """RTL sources with their parameters chosen."""

    name: str
    family: str
    format: str
    top: str
    sources: tuple[Path, ...]
    parameters: Mapping[str, int]
    operands: Mapping[str, str]  # column name -> RTL port
    results: Mapping[str, str]

    def source_digest(self) -> str:
        """Hash all that synthesis reads; paths and line endings do not count."""
        settings = [self.top, self.format, self.parameters, self.operands, self.results]
        texts = [source.read_bytes().replace(b"\r\n", b"\n") for source in self.sources]
        return digest(json.dumps(settings), *texts)

    def copy_sources(self, folder: Path) -> list[str]:
        """Copy the sources to where a tool runs, so that no user's path enters its script."""
        for source in self.sources:
            (folder / source.name).write_bytes(source.read_bytes())
        return [source.name for source in self.sources]


@functools.cache
def built_in_units() -> dict[str, Design]:
    manifest = tomllib.loads((RTL_FOLDER / "units.toml").read_text(encoding="utf-8"))
    designs = {}
    for name, unit in manifest["units"].items():
        family = manifest["families"][unit["family"]]
        designs[name] = Design(
            name=name,
            top=family["top"],
            sources=tuple(RTL_FOLDER / source for source in family["sources"]),
            operands=family["operands"],
            results=family["results"],
            **unit,
        )
    return designs


def built_in_unit(name: str) -> Design:
    units = built_in_units()
    if name not in units:
        raise unknown_name("unit", name, units)
    return units[name]
