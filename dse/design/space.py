"""The design space: the parameters of a GPU design, and the values that a search may give them.

A design is a dictionary of thirteen parameters. Eight are sizes, such as the number of cores, and
are those of the Lumina paper (arXiv 2603.05904). The other five choose how each part of the GPU is
protected against faults. Every design is compared with the A100, and the option `--set` describes a
design as changes to the A100.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from stuckat.core.errors import OptionError, unknown_name_error
from stuckat.dse.gpu.hardware import Gpu

Design = Mapping[str, Any]  # Maps every name in `PARAMETERS` to its value.
Space = Mapping[str, Sequence[Any]]  # The values that a search may give each parameter.

# The values that a search may give each size. The docstring of `Gpu` says what each size means.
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

# The kinds of protection.
NONE = "none"
PARITY = "parity"  # Detects one wrong bit in a stored word.
SECDED = "secded"  # Corrects one wrong bit in a stored word, and detects two.
CHECKSUMS = "checksums"  # The default checks of `stuckat.detect.watch`, which cost only time.
DUPLICATION = "duplication"  # Two copies, whose results are compared.

# The parts of a GPU that can be protected: the systolic arrays, the vector units, the register
# files, each core's SRAM, and the global buffer. `area_parts` in gpu/area.py uses the same names.
ARITHMETIC_PARTS = ("arrays", "alus")
STORAGE_PARTS = ("registers", "sram", "buffer")

PROTECTIONS: Space = {
    "protect_arrays": (NONE, CHECKSUMS, DUPLICATION),
    "protect_alus": (NONE, DUPLICATION),
    **{f"protect_{part}": (NONE, PARITY, SECDED, DUPLICATION) for part in STORAGE_PARTS},
}
PARAMETERS: Space = {**SIZES, **PROTECTIONS}

A100: Design = {
    "links": 12,
    "cores": 108,
    "sublanes": 4,
    "systolic_dim": 16,
    "vector_width": 32,
    "sram_kb": 192,
    "global_buffer_mb": 40,
    "mem_channels": 5,
    **{f"protect_{part}": NONE for part in ARITHMETIC_PARTS},
    **{f"protect_{part}": SECDED for part in STORAGE_PARTS},
}

# A design that is only evaluated is not limited to the values in `SIZES`. Each size may be any
# whole number up to `_MAX_SIZE`. The smallest is 1, except for the sizes in `_MIN_SIZES`.
_MIN_SIZES = {"sram_kb": 8}
_MAX_SIZE = 65_536


def gpu_of(design: Design) -> Gpu:
    """Give a design's sizes as floats for the GPU model. A size may also be an array of sizes."""
    return Gpu(**{name: design[name] * 1.0 for name in SIZES})


def design_key(design: Design) -> tuple[Any, ...]:
    """Give a design in a hashable form, for use in a set or as a dictionary's key."""
    return tuple(design[name] for name in PARAMETERS)


def _parse_value(name: str, text: str, *, for_search: bool) -> Any:
    if name in PROTECTIONS:
        if text.lower() not in PROTECTIONS[name]:
            raise unknown_name_error(name, text, PROTECTIONS[name])
        return text.lower()
    # Anything but a whole number of up to 8 digits becomes 0, and so fails the checks below.
    number = int(text) if text.isdecimal() and len(text) < 9 else 0
    if for_search and number not in SIZES[name]:
        choices = ", ".join(map(str, SIZES[name]))
        raise OptionError(f"in a search, {name} must be one of {choices}, not {text!r}")
    minimum = _MIN_SIZES.get(name, 1)
    if not minimum <= number <= _MAX_SIZE:
        raise OptionError(
            f"{name} must be a whole number from {minimum} to {_MAX_SIZE:,}, not {text!r}"
        )
    return number


def parse_pairs(settings: Sequence[str], kind: str, names: Sequence[str]) -> dict[str, str]:
    """Read command-line settings of the form NAME=VALUE into a dictionary.

    Args:
        settings: The texts. A name may be in any case, and may have "-" for "_".
        kind: What a name stands for, such as "parameter". It is used in messages.
        names: The valid names; at least two.

    Raises:
        OptionError: A setting has no "=", or a name is given twice.
        UnknownNameError: A name is not valid.
    """
    pairs = {}
    for setting in settings:
        name, equals, value = (part.strip() for part in setting.partition("="))
        if not equals:
            raise OptionError(
                f"give a {kind} as NAME=VALUE, such as {names[1]}=..., not {setting!r}"
            )
        name = name.lower().replace("-", "_")
        if name not in names:
            raise unknown_name_error(kind, name, names)
        if name in pairs:
            raise OptionError(f"{name} is given twice")
        pairs[name] = value
    return pairs


def parse_design(settings: Sequence[str], *, for_search: bool = False) -> Design:
    """Give the A100 with the changes that `--set` asks for.

    Args:
        settings: Texts such as "cores=64".
        for_search: Accept only the sizes in `SIZES`, since a search moves among those.
    """
    design = dict(A100)
    for name, text in parse_pairs(settings, "parameter", list(PARAMETERS)).items():
        design[name] = _parse_value(name, text, for_search=for_search)
    return design


def describe_changes(design: Design, base: Design) -> str:
    """Say how `design` differs from `base`, as in "cores 108 → 64, sram_kb 192 → 128".

    Do not change the form of this text. It is stored in the logs of searches, and in the questions
    that `stuckat dse questions` writes for testing a language model.
    """
    return ", ".join(
        f"{name} {base[name]} → {design[name]}" for name in PARAMETERS if design[name] != base[name]
    )
