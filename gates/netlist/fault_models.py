"""The fault models: what each kind of defect does to the value at its site.

This is the one definition that the fault list, both engines, exact mode, test generation and the
database look up. A *model* has one or two fault *types*, such as stuck-at-0 and stuck-at-1, and
each site has one fault of each type.

A type is a truth table. It gives the value that the site's readers see, from the value that drives
the site now and the value that drove it in the cycle before. Where nothing came before, as in the
first vector of a stimulus, the two are taken to be equal. Without a clock, a cycle is a vector.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from stuckat.core.errors import unknown_name_error

# The values of `Fault.type`, which index `FAULT_TYPES`. A stuck-at fault's is its stuck value.
SA0, SA1, SLOW_TO_RISE, SLOW_TO_FALL, FLIP = range(5)


class FaultType(NamedTuple):
    """What one fault does to its site while it acts.

    Attributes:
        suffix: The last part of the fault's ID.
        description: The words that follow the site's name in a sentence.
        shows: `shows[before][now]` is the value that the site's readers see, where `now` drives the
            site, and `before` drove it in the previous cycle.
    """

    suffix: str
    description: str
    shows: tuple[tuple[int, int], tuple[int, int]]

    @property
    def has_memory(self) -> bool:
        """Whether what the site shows depends on the cycle before."""
        return self.shows[0] != self.shows[1]


FAULT_TYPES = (
    FaultType("sa0", "stuck at 0", ((0, 0), (0, 0))),
    FaultType("sa1", "stuck at 1", ((1, 1), (1, 1))),
    FaultType("str", "slow to rise", ((0, 0), (0, 1))),
    FaultType("stf", "slow to fall", ((0, 1), (1, 1))),
    FaultType("flip", "inverted for one cycle", ((1, 0), (1, 0))),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class FaultModel:
    """A kind of defect, and the faults that stand for it.

    Attributes:
        name: The model's name in options, in tables and in the names of files.
        description: What a fault does, as the end of a sentence that begins with the fault.
        types: The types of the faults at each site.
        is_permanent: Whether a fault is there in every cycle, and not in just one.
        has_branches: Whether each branch of a net is a site, besides its stem.
        has_clock_sites: Whether the nets that carry a clock are sites. Such a net changes twice in
            a cycle, so it means nothing to delay or to invert it for a whole one.
        equivalent: For each kind of gate, pairs of types. The first on an input pin has the same
            effect as the second on the gate's output.
    """

    name: str
    description: str
    types: tuple[int, ...]
    is_permanent: bool = True
    has_branches: bool = True
    has_clock_sites: bool = False
    equivalent: Mapping[str, tuple[tuple[int, int], ...]] = field(
        default_factory=dict, compare=False, repr=False
    )

    def __str__(self) -> str:
        return self.name

    @property
    def has_memory(self) -> bool:
        """Whether a fault's effect on one vector depends on the vector before, with no clock."""
        return any(FAULT_TYPES[fault_type].has_memory for fault_type in self.types)


STUCK_AT = FaultModel(
    name="stuck-at",
    description="holds one net or pin at 0 or 1",
    types=(SA0, SA1),
    has_clock_sites=True,
    equivalent={
        "and": ((SA0, SA0),),
        "nand": ((SA0, SA1),),
        "or": ((SA1, SA1),),
        "nor": ((SA1, SA0),),
        "buf": ((SA0, SA0), (SA1, SA1)),
        "not": ((SA0, SA1), (SA1, SA0)),
    },
)
TRANSITION = FaultModel(
    name="transition",
    description="makes one net or pin rise, or fall, a cycle late",
    types=(SLOW_TO_RISE, SLOW_TO_FALL),
    equivalent={
        "buf": ((SLOW_TO_RISE, SLOW_TO_RISE), (SLOW_TO_FALL, SLOW_TO_FALL)),
        "not": ((SLOW_TO_RISE, SLOW_TO_FALL), (SLOW_TO_FALL, SLOW_TO_RISE)),
    },
)
# Nothing is merged here. A flip in a flip-flop or a latch changes what it stores, and so can
# outlast a flip of the inverter that reads it.
TRANSIENT = FaultModel(
    name="transient",
    description="inverts one net, flip-flop or storage cell in one cycle",
    types=(FLIP,),
    is_permanent=False,
    has_branches=False,
)

FAULT_MODELS = {model.name: model for model in (STUCK_AT, TRANSITION, TRANSIENT)}
MODEL_OF_TYPE = {kind: model for model in FAULT_MODELS.values() for kind in model.types}


def fault_model_named(name: object) -> FaultModel:
    """Look a fault model up by its name, or raise `UnknownNameError`."""
    if not isinstance(name, str) or name not in FAULT_MODELS:
        raise unknown_name_error("fault model", str(name), FAULT_MODELS)
    return FAULT_MODELS[name]
