"""The designs: Lumina's eight parameters, and a protection for each unit."""

from collections.abc import Mapping, Sequence
from typing import Any

from stuckat.core.errors import OptionError, unknown_name
from stuckat.dse.gpu.hardware import Gpu

Design = Mapping[str, Any]  # a value for each name in `VALUES`
Space = Mapping[str, Sequence[Any]]  # the values that a search may give, in order

SIZES: Space = {
    "links": (6, 12, 18, 24),
    "cores": (1, 2, 4, 8, 16, 32, 64, 96, 108, 128, 132, 136, 140, 256),
    "sublanes": (1, 2, 4, 8),
    "systolic_dim": (4, 8, 16, 32, 64, 128),
    "vector_width": (4, 8, 16, 32, 64, 128),
    "sram_kb": (32, 64, 128, 192, 256, 512, 1024),
    "global_buffer_mb": (32, 40, 64, 128, 256, 512, 1024),
    "mem_channels": tuple(range(1, 13)),
}
NONE, PARITY, SECDED, CHECKSUMS, DUPLICATION = (
    "none",
    "parity",
    "secded",
    "checksums",
    "duplication",
)
ARITHMETIC, STORAGE = ("arrays", "alus"), ("registers", "sram", "buffer")  # parts of the area
PROTECTIONS: Space = {
    "protect_arrays": (NONE, CHECKSUMS, DUPLICATION),
    "protect_alus": (NONE, DUPLICATION),
    **{f"protect_{part}": (NONE, PARITY, SECDED, DUPLICATION) for part in STORAGE},
}
VALUES: Space = {**SIZES, **PROTECTIONS}

A100: Design = {
    **dict(zip(SIZES, (12, 108, 4, 16, 32, 192, 40, 5), strict=True)),
    **{f"protect_{part}": NONE for part in ARITHMETIC},
    **{f"protect_{part}": SECDED for part in STORAGE},
}
_LEAST, _MOST = {"sram_kb": 8}, 65_536


def gpu_of(design: Design) -> Gpu:
    return Gpu(**{name: design[name] * 1.0 for name in SIZES})


def key_of(design: Design) -> tuple[Any, ...]:
    return tuple(design[name] for name in VALUES)


def _value(name: str, text: str, *, listed: bool) -> Any:
    if name in PROTECTIONS:
        if text.lower() not in VALUES[name]:
            raise unknown_name(name, text, VALUES[name])
        return text.lower()
    least, number = _LEAST.get(name, 1), int(text) if text.isdecimal() and len(text) < 9 else 0
    if listed and number not in VALUES[name]:
        choices = ", ".join(map(str, VALUES[name]))
        raise OptionError(f"in a search, {name} is one of {choices}; not {text!r}")
    if not least <= number <= _MOST:
        raise OptionError(f"{name} must be a whole number from {least} to {_MOST:,}, not {text!r}")
    return number


def pairs_of(settings: Sequence[str], kind: str, names: Sequence[str]) -> dict[str, str]:
    """Read options of the form NAME=VALUE."""
    pairs = {}
    for each in settings:
        name, sign, text = (part.strip() for part in each.partition("="))
        if not sign:
            raise OptionError(f"give a {kind} as NAME=VALUE, such as {names[1]}=..., not {each!r}")
        if (name := name.lower().replace("-", "_")) not in names:
            raise unknown_name(kind, name, names)
        if name in pairs:
            raise OptionError(f"{name} is given twice")
        pairs[name] = text
    return pairs


def design_from(settings: Sequence[str], *, listed: bool = False) -> Design:
    """Change the A100. With `listed`, a size must be one that a search may give."""
    pairs = pairs_of(settings, "parameter", list(VALUES))
    return {**A100, **{name: _value(name, text, listed=listed) for name, text in pairs.items()}}


def changes(design: Design, base: Design) -> str:
    return ", ".join(f"{n} {base[n]} → {design[n]}" for n in VALUES if design[n] != base[n])
