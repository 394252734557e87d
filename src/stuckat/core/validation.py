"""Check what a user wrote with pydantic, and report the first mistake in one plain line.

Settings, such as those in a study's TOML file or the options of `inject`, are declared once each,
as an `Annotated` field of a frozen dataclass. The annotations below cover the usual checks, and
pydantic's own annotations can be used too:

    @dataclass(frozen=True)
    class Training:
        steps: Annotated[int, WholeNumber(1, 1000)] = 200
        device: Annotated[str, OneOf(("cpu", "cuda"))] = "cpu"

`validated(Training, table)` builds such a dataclass from a file's contents. A dataclass can also
check itself, by calling `validate_fields(self)` in its `__post_init__`. A validator function may
raise one of our errors, which reaches the user unchanged. Importing pydantic is slow, so the
command line imports this module only inside its commands.
"""

import dataclasses
import functools
import numbers
import re
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import ConfigDict, GetCoreSchemaHandler, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, core_schema

from stuckat.core.errors import OptionError, StuckatError, unknown_name_error

_CONFIG = ConfigDict(extra="forbid", arbitrary_types_allowed=True)
_UNKNOWN_KEY_ERRORS = ("unexpected_keyword_argument", "extra_forbidden")
_NOT_A_TABLE_ERRORS = ("dataclass_type", "dict_type")
_NUMBER_OR_BOOLEAN = re.compile(r"[\d.e+-]+|true|false", re.IGNORECASE)
_MAX_TEXT_CHARS = 4096


def _refusing(schema: CoreSchema, wanted: str, *, unquoted: bool = False) -> CoreSchema:
    """Replace any error of `schema` by one that says what was `wanted`.

    `unquoted` marks a number or a boolean, which users often put in quotes by mistake.
    """
    return core_schema.custom_error_schema(
        schema,
        "wanted",
        custom_error_message="must be {wanted}",
        custom_error_context={"wanted": wanted, "unquoted": int(unquoted)},
    )


@dataclass(frozen=True, slots=True)
class Wanted:
    """An annotation that sets the error message to "KEY must be `phrase`, not VALUE".

    It covers the type and the annotations that come before it. Put one after a union, or pydantic
    reports an error for each of the union's members.
    """

    phrase: str

    def __get_pydantic_core_schema__(self, kind: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return _refusing(handler(kind), self.phrase)


@dataclass(frozen=True, slots=True)
class WholeNumber:
    """An `int` from `least` to `most`, both included. NumPy's integers pass, and booleans do not.

    Attributes:
        least: The smallest value.
        most: The largest value.
        from_float: Whether a float without a fraction passes, such as 1e3 in a TOML file.
    """

    least: int
    most: int
    from_float: bool = True

    def _as_int(self, value: object) -> object:
        if isinstance(value, numbers.Integral) and not isinstance(value, bool):
            return int(value)
        if self.from_float and isinstance(value, float) and value.is_integer():
            return int(value)
        return value

    def __get_pydantic_core_schema__(self, kind: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        bounded = core_schema.int_schema(ge=self.least, le=self.most, strict=True)
        return _refusing(
            core_schema.no_info_before_validator_function(self._as_int, bounded),
            f"a whole number from {self.least:,} to {self.most:,}",
            unquoted=True,
        )


@dataclass(frozen=True, slots=True)
class Number:
    """A `float` from `least` to `most`, both included. Integers pass; booleans and NaN do not."""

    least: float
    most: float

    def __get_pydantic_core_schema__(self, kind: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        bounded = core_schema.float_schema(ge=self.least, le=self.most, strict=True)
        return _refusing(bounded, f"a number from {self.least:g} to {self.most:g}", unquoted=True)


@dataclass(frozen=True, slots=True)
class Boolean:
    """True or false, and nothing that merely converts to them, such as 1 or "yes"."""

    def __get_pydantic_core_schema__(self, kind: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return _refusing(core_schema.bool_schema(strict=True), "true or false", unquoted=True)


@dataclass(frozen=True, slots=True)
class Text:
    """A string of 1 to 4,096 characters without a NUL, once the spaces around it are stripped."""

    @staticmethod
    def _stripped(value: object) -> str:
        # pydantic's `str` would refuse a path that is not UTF-8, which Python holds as surrogates.
        text = value.strip() if isinstance(value, str) else ""
        if not 0 < len(text) <= _MAX_TEXT_CHARS or "\0" in text:
            raise ValueError  # `_refusing` supplies the message
        return text

    def __get_pydantic_core_schema__(self, kind: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        stripped = core_schema.no_info_plain_validator_function(self._stripped)
        return _refusing(stripped, "some text in quotes")


@dataclass(frozen=True, slots=True)
class OneOf:
    """One of a few names. The error for any other value suggests the nearest name.

    Attributes:
        choices: The names.
        noun: What the message calls such a name, as in "unknown severity". By default, the key.
        any_case: Whether to strip the value and put it in lower case first. If not, a value that
            passes is returned as the very same object.
    """

    choices: tuple[str, ...]
    noun: str = ""
    any_case: bool = True

    def _chosen(self, value: object) -> str:
        if isinstance(value, str):
            name = value.strip().lower() if self.any_case else value
            if name in self.choices:
                return name
        context = {"choices": self.choices, "noun": self.noun}
        raise PydanticCustomError("unknown_choice", "is not one of the choices", context)

    def __get_pydantic_core_schema__(self, kind: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(self._chosen)


@dataclass(frozen=True, slots=True)
class OneOrMore:
    """Lets a `tuple[X, ...]` be written as a list that is not empty, or as one bare value.

    Attributes:
        distinct: Whether it is a mistake to list a value twice.
        if_empty: What the message about an empty list tells the user to do.
    """

    distinct: bool = True
    if_empty: str = "give a value, or leave it out"

    def _listed(self, value: object) -> Sequence[object]:
        items = value if isinstance(value, list | tuple) else [value]
        if not items:
            raise PydanticCustomError("plain", "is an empty list; {fix}", {"fix": self.if_empty})
        return items

    def _without_repeats(self, items: tuple[object, ...]) -> tuple[object, ...]:
        seen = set()
        for item in items if self.distinct else ():
            if item in seen:
                raise PydanticCustomError("plain", "lists {item} twice", {"item": repr(item)})
            seen.add(item)
        return items

    def __get_pydantic_core_schema__(self, kind: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        items = core_schema.no_info_before_validator_function(self._listed, handler(kind))
        return core_schema.no_info_after_validator_function(self._without_repeats, items)


def validated(kind: Any, value: object, name: str = "") -> Any:
    """Check a value against a type, and return it converted to that type.

    Args:
        kind: Any type that pydantic accepts. A dataclass is built from a dict, in which an
            unknown key is a mistake.
        value: What the user wrote.
        name: What messages call the value. A key inside the value is added after a dot, as in
            `units.fma`.

    Raises:
        UnknownNameError: A key or a choice is unknown. The message names the nearest.
        OptionError: Any other mistake.
    """
    try:
        return _adapter(kind).validate_python({name: value})[name]
    except ValidationError as error:
        # A mistyped key is reported first, because it also makes the intended key go missing.
        first = min(error.errors(), key=lambda details: details["type"] not in _UNKNOWN_KEY_ERRORS)
    raise _plain_error(first, kind)


def validate_fields(instance: Any) -> None:
    """Check a frozen dataclass from its `__post_init__`, and store the converted values in it.

    Only the fields whose type holds an `Annotated` are checked. It raises as `validated` does.
    """
    for name, kind in annotated_fields(instance.__class__).items():
        object.__setattr__(instance, name, validated(kind, getattr(instance, name), name))


@functools.cache
def annotated_fields(cls: type) -> dict[str, Any]:
    """Give the types of a dataclass's fields by name, for the types that hold an `Annotated`."""
    kinds = typing.get_type_hints(cls, include_extras=True)
    names = [field.name for field in dataclasses.fields(cls)]
    return {name: kinds[name] for name in names if _holds_annotated(kinds[name])}


def _holds_annotated(kind: Any) -> bool:
    return typing.get_origin(kind) is Annotated or any(map(_holds_annotated, typing.get_args(kind)))


@functools.lru_cache(maxsize=256)
def _adapter(kind: Any) -> TypeAdapter[dict[str, Any]]:
    """Build a validator of `{name: value}`.

    The dict puts the name at the start of each error's location. It also hands `_CONFIG` down to
    a plain dataclass, for which `TypeAdapter` would refuse a config.
    """
    return TypeAdapter(dict[str, kind], config=_CONFIG)


def _keys_at(kind: Any, path: Sequence[int | str]) -> list[str]:
    """List the keys of the dataclass that lies at `path` within a value of type `kind`."""
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        if not path:
            return [field.name for field in dataclasses.fields(kind)]
        return _keys_at(typing.get_type_hints(kind).get(str(path[0])), path[1:])
    if typing.get_origin(kind) in (dict, list, tuple):
        path = path[1:]  # the key or the index of an item
    return [key for inner in typing.get_args(kind) for key in _keys_at(inner, path)]


def _plain_error(details: ErrorDetails, kind: Any) -> StuckatError:
    """Turn one of pydantic's errors, about a value of type `kind`, into one of ours."""
    problem, location, value = details["type"], details["loc"], details["input"]
    context = details.get("ctx", {})
    keys = [part for part in location if isinstance(part, str) and part not in ("", "[key]")]
    name = ".".join(keys) or "it"
    if isinstance(context.get("error"), StuckatError):
        return typing.cast(StuckatError, context["error"])
    if problem in _UNKNOWN_KEY_ERRORS:
        return unknown_name_error("key", str(location[-1]), _keys_at(kind, location[1:-1]))
    if problem == "unknown_choice":
        return unknown_name_error(context["noun"] or name, str(value), context["choices"])
    if problem == "missing":
        return OptionError(f"{name} is missing")
    if problem == "plain":
        return OptionError(f"{name} {details['msg']}")
    if problem in _NOT_A_TABLE_ERRORS:
        complaint = "must be a table of keys and values"
    else:  # pydantic words most of its own errors as "Input should be a valid string"
        complaint = re.sub(r"^\w+ should", "must", details["msg"])
    shown = str(value).lower() if isinstance(value, bool) else repr(value)[:80]
    message = f"{name} {complaint}, not {shown}"
    if context.get("unquoted") and isinstance(value, str) and _NUMBER_OR_BOOLEAN.fullmatch(value):
        message += "; leave out the quotes"
    return OptionError(message)
