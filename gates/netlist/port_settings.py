"""What a user says of their design's ports, in options or in a TOML file."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stuckat.core.errors import OptionError, StuckatError, unknown_name
from stuckat.core.files.text import read_text
from stuckat.core.formats import number_format

OPERAND_ROLES = ("a", "b", "addend")
INPUT_ROLES = (*OPERAND_ROLES, "reset", "reset_n", "data")
OUTPUT_ROLES = ("result", "data", "alarm", "alarm_n", "status", "ignore")

_KEYS = ("format", "role", "tie")
_MAX_FILE_BYTES = 1 << 20
_VERILOG_NUMBER = re.compile(r"\d*'([bodh])([0-9a-f_]+)")
_BASES = {"b": 2, "o": 8, "d": 10, "h": 16}


@dataclass(frozen=True, slots=True, kw_only=True)
class PortSetting:
    format: str | None = None
    role: str | None = None  # operand roles, joined by commas, split a port from its low end
    tie: int | None = None


def _number(value: object) -> int:
    text = str(int(value) if isinstance(value, bool) else value).strip().lower()
    try:
        found = _VERILOG_NUMBER.fullmatch(text)
        number = int(found[2], _BASES[found[1]]) if found else int(text, 0)
    except ValueError:
        number = -1
    if number < 0:
        raise OptionError(
            f"cannot tie it to {text[:40]!r}; write a number such as 5, 0x1f or 3'b101"
        )
    return number


def _role(value: object) -> str:
    parts = value if isinstance(value, list) else str(value).split(",")
    roles = [str(part).strip().lower() for part in parts] or [""]
    known = OPERAND_ROLES if len(roles) > 1 else (*INPUT_ROLES, *OUTPUT_ROLES)
    for role in roles:
        if role not in known:
            raise unknown_name("role", role, known)
    return ",".join(roles)


def _parse(key: str, value: object) -> Any:
    if key not in _KEYS:
        raise unknown_name("key", key, _KEYS)
    if key == "format":
        return number_format(str(value).strip().lower()).name
    return _role(value) if key == "role" else _number(value)


def _read_file(path: Path) -> Mapping[str, Any]:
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
    return tables[0]


def read_settings(file: Path | None = None, **options: Sequence[str]) -> dict[str, PortSetting]:
    """Read a file's `[ports]`, then the `PORT=VALUE` options `format`, `role` and `tie`."""
    given: list[tuple[str, str, str, object]] = []
    for port, table in (_read_file(file) if file else {}).items():
        if not isinstance(table, dict):
            raise OptionError(
                f"{file}: write {port} = {{ tie = 0 }}, or give it a format or a role"
            )
        given += [(f"{file}: {port}", port, key.lower(), value) for key, value in table.items()]
    for key, texts in options.items():
        seen: dict[str, str] = {}
        for text in texts:
            port, _, value = text.rpartition("=")
            if not port:
                raise OptionError(
                    f"--{key} {text}: write PORT={key.upper().replace('TIE', 'VALUE')}"
                )
            if seen.setdefault(port, value) != value:
                raise OptionError(f"--{key} is given twice for {port}")
            given.append((f"--{key} {text}", port, key, value))
    fields: dict[str, dict[str, Any]] = {}
    for place, port, key, unparsed in given:
        try:
            fields.setdefault(port.strip().removeprefix("\\"), {})[key] = _parse(key, unparsed)
        except StuckatError as error:
            raise OptionError(f"{place}: {error}") from None
    return {port: PortSetting(**each) for port, each in fields.items()}
