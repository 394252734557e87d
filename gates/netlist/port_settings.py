"""Reading the formats, roles and ties that a user gives to their design's ports.

A *format* says which kind of number a port holds, a *role* says what the port is for, and a *tie*
holds an input at a constant. `docs/reference/rtl-support.md` explains each role.

The settings come from a TOML port file (`--ports`) and from the options `--format`, `--role` and
`--tie`. This module checks each value by itself. `wiring.py` then checks the settings against the
design, and applies them.
"""

import dataclasses
import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stuckat.core.errors import OptionError, StuckatError, unknown_name_error
from stuckat.core.files.text import read_text
from stuckat.core.formats import number_format
from stuckat.gates.netlist.valid import VALID_ROLES

OPERAND_ROLES = ("a", "b", "addend")
INPUT_ROLES = (*OPERAND_ROLES, "reset", "reset_n", "data")
OUTPUT_ROLES = ("result", "data", *VALID_ROLES, "alarm", "alarm_n", "corrected", "status", "ignore")

_MAX_FILE_BYTES = 1 << 20
_VERILOG_NUMBER = re.compile(r"\d*'([bodh])([0-9a-f_]+)")
_BASES = {"b": 2, "o": 8, "d": 10, "h": 16}


def _parse_format(value: object) -> str:
    return number_format(str(value).strip().lower()).name


def _parse_role(value: object) -> str:
    """Accept one role, or several operand roles as a list or with commas between them.

    The role of a valid flag may go on to name outputs, as in "valid:sum,tag".
    """
    if isinstance(value, str) and ":" in value:
        role, _, listed = value.partition(":")
        names = [name.strip().removeprefix("\\") for name in listed.split(",")]
        if role.strip().lower() not in VALID_ROLES or not all(names):
            raise OptionError("only a valid flag's role names outputs, as in valid:PORT,PORT")
        return f"{role.strip().lower()}:{','.join(sorted(set(names)))}"
    parts = value if isinstance(value, list) else str(value).split(",")
    roles = [str(part).strip().lower() for part in parts] or [""]
    allowed = OPERAND_ROLES if len(roles) > 1 else (*INPUT_ROLES, *OUTPUT_ROLES)
    for role in roles:
        if role not in allowed:
            raise unknown_name_error("role", role, allowed)
    return ",".join(roles)


def _parse_tie(value: object) -> int:
    """Accept a boolean, or a number that is not negative, as Python or Verilog would write it."""
    text = str(int(value) if isinstance(value, bool) else value).strip().lower()
    literal = _VERILOG_NUMBER.fullmatch(text)
    try:
        number = int(literal[2], _BASES[literal[1]]) if literal else int(text, 0)
    except ValueError:
        number = None
    if number is None or number < 0:
        raise OptionError(
            f"cannot tie it to {text[:40]!r}; write a number such as 5, 0x1f or 3'b101"
        )
    return number


@dataclass(frozen=True, slots=True, kw_only=True)
class PortSetting:
    """What a user says about one port. The fields are also the keys of a port file.

    Attributes:
        format: The name of the number format of the port's values, such as "bf16" or "int8".
        role: One of `INPUT_ROLES` or `OUTPUT_ROLES`. Several operand roles, joined by commas,
            divide the port's bits equally, and the first role gets the lowest bits. A valid flag's
            role may name the outputs that it qualifies, as `valid.py` describes.
        tie: The constant at which an input is held.
    """

    format: str | None = None
    role: str | None = None
    tie: int | None = None


# Every design has port settings, so they are read without pydantic, which is slow to import.
_PARSERS: dict[str, Callable[[object], Any]] = {
    "format": _parse_format,
    "role": _parse_role,
    "tie": _parse_tie,
}


class _Entry(NamedTuple):
    """One key and value for one port, as the user wrote them."""

    origin: str  # the file or the option, with which an error message starts
    port: str
    key: str
    value: object


def _file_entries(path: Path) -> Iterator[_Entry]:
    """Yield the entries of a port file's one table, `[ports]`."""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise OptionError(f"{path} is too large for a port file: the limit is 1 MiB")
    text = read_text(path, OptionError)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{path} is not valid TOML: {error}") from None
    tables = [table for name, table in document.items() if name.lower() == "ports"]
    if len(document) != 1 or not tables or not isinstance(tables[0], dict):
        raise OptionError(
            f'{path} must hold one table, [ports], with lines such as a_i = {{ format = "bf16" }}'
        )
    for port, table in tables[0].items():
        if not isinstance(table, dict):
            raise OptionError(
                f"{path}: write {port} = {{ tie = 0 }}, or give it a format or a role"
            )
        for key, value in table.items():
            yield _Entry(f"{path}: {port}", port, key.lower(), value)


def _option_entries(key: str, arguments: Sequence[str]) -> Iterator[_Entry]:
    """Yield an entry for each `PORT=VALUE` argument of the option `--key`."""
    value_of: dict[str, str] = {}
    for argument in arguments:
        port, _, value = argument.rpartition("=")
        if not port:
            placeholder = "VALUE" if key == "tie" else key.upper()
            raise OptionError(f"--{key} {argument}: write PORT={placeholder}")
        if value_of.setdefault(port, value) != value:
            raise OptionError(f"--{key} is given twice for {port}")
        yield _Entry(f"--{key} {argument}", port, key, value)


def read_settings(file: Path | None = None, **options: Sequence[str]) -> dict[str, PortSetting]:
    """Read port settings from a file and from options. An option overrides the file.

    Args:
        file: A TOML port file, or None.
        **options: For each of `format`, `role` and `tie`, the option's `PORT=VALUE` arguments.

    Returns:
        The settings by port name, without the backslash of a Verilog escaped name.

    Raises:
        OptionError: The file or an argument is malformed. The message says which.
    """
    entries = list(_file_entries(file)) if file else []
    for key, arguments in options.items():
        entries += _option_entries(key, arguments)
    settings: dict[str, PortSetting] = {}
    for entry in entries:
        try:
            if entry.key not in _PARSERS:
                raise unknown_name_error("key", entry.key, _PARSERS)
            change = {entry.key: _PARSERS[entry.key](entry.value)}
        except (StuckatError, ValueError) as error:  # Python refuses to print a huge integer.
            raise OptionError(f"{entry.origin}: {error}") from None
        port = entry.port.strip().removeprefix("\\")
        settings[port] = dataclasses.replace(settings.get(port, PortSetting()), **change)
    return settings
