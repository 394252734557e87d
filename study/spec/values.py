"""Checking the values that a spec or a command line gives. Each check takes the key's name."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from stuckat.core.errors import OptionError, unknown_name

Check = Callable[[str, Any], Any]


def _refusal(name: str, wanted: str, value: object) -> OptionError:
    hint = ""
    if isinstance(value, str) and re.fullmatch(r"[\d.e+-]+|true|false", value, re.IGNORECASE):
        hint = "; leave out the quotes"
    shown = str(value).lower() if isinstance(value, bool) else repr(value)[:80]
    return OptionError(f"{name} must be {wanted}, not {shown}{hint}")


def whole(least: int, most: int) -> Check:
    def check(name: str, value: object) -> int:
        number = int(value) if isinstance(value, float) and value.is_integer() else value
        if type(number) is not int or not least <= number <= most:
            raise _refusal(name, f"a whole number from {least:,} to {most:,}", value)
        return number

    return check


def real(least: float, most: float) -> Check:
    def check(name: str, value: Any) -> float:
        if type(value) not in (int, float) or not least <= value <= most:
            raise _refusal(name, f"a number from {least:g} to {most:g}", value)
        return float(value)

    return check


def text(name: str, value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value.strip()) <= 4096 or "\0" in value:
        raise OptionError(f"{name} must be some text in quotes, not {repr(value)[:80]}")
    return value.strip()


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _refusal(name, "true or false", value)
    return value


def one_of(choices: Sequence[str]) -> Check:
    def check(name: str, value: object) -> str:
        if not isinstance(value, str) or value.strip().lower() not in choices:
            raise unknown_name(name, str(value), choices)
        return value.strip().lower()

    return check


def each_of(check: Check, name: str, value: object) -> tuple[Any, ...]:
    """Take one value, or a list of different ones."""
    values = tuple(check(name, each) for each in (value if isinstance(value, list) else [value]))
    if not values:
        raise OptionError(f"{name} is an empty list; give a value, or leave it out")
    seen = set()
    for each in values:
        if each in seen:
            raise OptionError(f"{name} lists {each!r} twice")
        seen.add(each)
    return values
