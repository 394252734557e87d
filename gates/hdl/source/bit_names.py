"""Naming the bits of arrays and structs, which Yosys lays out as plain vectors.

`declarations.py` records each variable's `Shape`, which is its nesting of arrays and structs. The
modules in `mapping/` then call `selector`, so that each bit's net is named as the user would write
it, such as `rows[2].valid`.
"""

from dataclasses import dataclass

from stuckat.gates.hdl.source.slang import Node


@dataclass(frozen=True, slots=True)
class Array:
    """A vector or an array, declared `[left:right]`. Its rightmost element has the lowest bits."""

    left: int
    right: int
    element: "Shape"

    @property
    def width(self) -> int:
        return (abs(self.left - self.right) + 1) * width_of(self.element)


@dataclass(frozen=True, slots=True)
class Struct:
    """A struct, as the name and shape of each field. The last field has the lowest bits."""

    fields: tuple[tuple[str, "Shape"], ...]

    @property
    def width(self) -> int:
        return sum(width_of(shape) for _, shape in self.fields)


Shape = Array | Struct | None  # None stands for a single bit.


def width_of(shape: Shape) -> int:
    """Return the number of bits in a shape."""
    return shape.width if shape else 1


def shape_of(declared: Node) -> Shape:
    """Return the shape of a type that pyslang has parsed. A union or an enum counts as a vector."""
    declared = declared.canonicalType
    if declared.isStruct:
        return Struct(tuple((field.name, shape_of(field.type)) for field in declared))
    if declared.isArray and declared.hasFixedRange:
        bounds = declared.fixedRange
        return Array(bounds.left, bounds.right, shape_of(declared.arrayElementType))
    width = declared.bitstreamWidth
    return Array(width - 1, 0, None) if width > 1 else None


def selector(shape: Shape, position: int) -> str:
    """Return the text that follows a variable's name to select one bit, such as `[2].valid`.

    Args:
        shape: The variable's shape.
        position: The bit's index in Yosys's flat vector, where 0 is the lowest.
    """
    if isinstance(shape, Array):
        steps, within = divmod(position, width_of(shape.element))
        index = shape.right + (steps if shape.left >= shape.right else -steps)
        return f"[{index}]{selector(shape.element, within)}"
    if isinstance(shape, Struct):
        for name, field in reversed(shape.fields):
            if position < width_of(field):
                return f".{name}{selector(field, position)}"
            position -= width_of(field)
    return ""
