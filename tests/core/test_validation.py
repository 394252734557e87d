"""Validation with pydantic: what passes, and the exact line that each kind of mistake gets.

`Settings` has a field for each kind of annotation. The tests spell out the expected values and
messages in full.
"""

import subprocess
import sys
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
import pydantic
import pytest

from stuckat.core.errors import OptionError, UnknownNameError
from stuckat.core.validation import (
    Boolean,
    Number,
    OneOf,
    OneOrMore,
    Text,
    Wanted,
    WholeNumber,
    validate_fields,
    validated,
)


def even(number):
    if number % 2:
        raise OptionError(f"{number} is odd")
    return number


@dataclass(frozen=True, slots=True, kw_only=True)
class Port:
    width: Annotated[int, WholeNumber(1, 64), pydantic.AfterValidator(even)]


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    steps: Annotated[int, WholeNumber(1, 1000)] = 1
    rate: Annotated[float, Number(0, 1)] | None = None
    check: Annotated[bool, Boolean()] = False
    title: Annotated[str, Text()] = "untitled"
    formats: Annotated[tuple[Annotated[str, OneOf(("fp16", "bf16"))], ...], OneOrMore()] = ("bf16",)
    tie: Annotated[pydantic.StrictInt | pydantic.StrictStr, Wanted("a number or a name")] = 0
    note: str = ""
    ports: dict[str, Port] = field(default_factory=dict)


def test_values_are_converted_and_defaults_filled_in():
    table = {
        "steps": 1e3,
        "rate": 1,
        "title": " x ",
        "formats": "FP16",
        "ports": {"a": {"width": 2}},
    }
    settings = validated(Settings, table)
    assert settings == Settings(
        steps=1000, rate=1.0, title="x", formats=("fp16",), ports={"a": Port(width=2)}
    )
    assert (type(settings.steps), type(settings.rate)) == (int, float)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"steps": 0}, "steps must be a whole number from 1 to 1,000, not 0"),
        ({"steps": 1.5}, "steps must be a whole number from 1 to 1,000, not 1.5"),
        ({"steps": True}, "steps must be a whole number from 1 to 1,000, not true"),
        ({"rate": "0.5"}, "rate must be a number from 0 to 1, not '0.5'; leave out the quotes"),
        ({"rate": "half"}, "rate must be a number from 0 to 1, not 'half'"),
        ({"rate": float("nan")}, "rate must be a number from 0 to 1, not nan"),
        ({"rate": True}, "rate must be a number from 0 to 1, not true"),
        ({"check": 1}, "check must be true or false, not 1"),
        ({"check": "true"}, "check must be true or false, not 'true'; leave out the quotes"),
        ({"title": " "}, "title must be some text in quotes, not ' '"),
        ({"title": 3}, "title must be some text in quotes, not 3"),
        ({"formats": []}, "formats is an empty list; give a value, or leave it out"),
        ({"formats": ["bf16", "BF16"]}, "formats lists 'bf16' twice"),
        ({"tie": 0.5}, "tie must be a number or a name, not 0.5"),
        ({"note": 3}, "note must be a valid string, not 3"),
        ({"ports": 3}, "ports must be a table of keys and values, not 3"),
        ({"ports": {"a": 3}}, "ports.a must be a table of keys and values, not 3"),
        ({"ports": {"a": {}}}, "ports.a.width is missing"),
        ({"ports": {"a": {"width": 3}}}, "3 is odd"),
    ],
)
def test_a_wrong_value_gets_one_line_with_its_key_and_what_was_wanted(table, message):
    with pytest.raises(OptionError) as raised:
        validated(Settings, table)
    assert str(raised.value) == message


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"step": 1}, r"^unknown key 'step'; .* \(the nearest is steps\)$"),
        ({"ports": {"a": {"widht": 2}}}, r"^unknown key 'widht'; choose from width$"),
        ({"formats": ["fp61"]}, r"^unknown formats 'fp61'; .* \(the nearest is fp16\)$"),
    ],
)
def test_a_mistyped_key_or_choice_is_answered_with_the_nearest(table, message):
    with pytest.raises(UnknownNameError, match=message):
        validated(Settings, table)


def test_a_pydantic_dataclass_is_validated_like_a_plain_one():
    @pydantic.dataclasses.dataclass(frozen=True, config=pydantic.ConfigDict(extra="forbid"))
    class Limits:
        most: Annotated[int, WholeNumber(0, 9)]

    assert validated(Limits, {"most": 9}).most == 9
    with pytest.raises(UnknownNameError, match="unknown key 'mots'; choose from most"):
        validated(Limits, {"mots": 9})


def test_a_dataclass_checks_its_annotated_fields_on_creation():
    @dataclass(frozen=True, slots=True)
    class Site:
        fault: object
        start: Annotated[int, WholeNumber(0, 9, from_float=False)] = 0
        rate: Annotated[float, Number(0, 1)] | None = None

        def __post_init__(self):
            validate_fields(self)

    site = Site(print, np.int64(3), np.float32(0.5))
    assert (site.fault, site.start, site.rate) == (print, 3, 0.5)
    assert (type(site.start), type(site.rate)) == (int, float)
    with pytest.raises(OptionError, match=r"^start must be a whole number from 0 to 9, not 3\.0$"):
        Site(print, 3.0)


def test_the_command_line_starts_without_pydantic():
    code = "from stuckat.cli.main import main; dict(main.commands)\n"
    code += "import sys; sys.exit('pydantic' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
