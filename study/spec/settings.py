"""The settings of a run, each declared once with the values that it may take.

`Training` is what all the runs of a study share, `Conditions` is what differs between them, and
`Detect` says how the detectors are scored. A spec, the options of `stuckat train` and a stored
`study.json` are all checked against these classes. `site_of` turns a run's conditions into the
`FaultSite` (a fault, with where and when it acts) that the injector takes.
"""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, PlainValidator

from stuckat.core.chip import Chip, Place, checked_place, parse_chip
from stuckat.core.errors import OptionError, unknown_name_error
from stuckat.core.trace import PHASES
from stuckat.core.validation import (
    Boolean,
    Number,
    OneOf,
    Text,
    WholeNumber,
    annotated_fields,
    validated,
)
from stuckat.detect.statistics.calibration import runs_needed
from stuckat.injector.baselines import BitFlip
from stuckat.injector.faults import look_up
from stuckat.injector.site import FaultSite
from stuckat.signatures_db.database import Database

MAX_STEPS = 10_000_000
FORMATS = ("fp32", "fp16", "bf16", "fp8")
# How a fault is injected. "exact" sends the model's operands through the faulty gates. "replay"
# copies recorded errors. "matched" corrupts the same outputs as "exact", but with other errors. The
# part after the colon says which errors: those recorded for whole dot products ("chain", replay's
# default), those recorded for single results ("mask"), or a flip of one random bit ("flip").
MODES = ("exact", "replay", "replay:mask", "matched:chain", "matched:mask", "matched:flip")
ALL, RANDOM, BIT_FLIP = "all", "random", "bit_flip"
DEFAULT_CHIP, DEFAULT_PLACE = "1x16x16", "0,0,0"

Seed = Annotated[int, WholeNumber(0, 2**63 - 1)]


@dataclass(frozen=True, slots=True, kw_only=True)
class Preset:
    """One size of the built-in GPT-2.

    Attributes:
        layers: The number of transformer blocks.
        width: The size of a token's embedding.
        heads: The number of attention heads in a block.
        defaults: The values of the fields of `Training` whose default depends on the size.
    """

    layers: int
    width: int
    heads: int
    defaults: dict[str, Any]


_FULL_SIZE = {"tokenizer": "gpt2", "steps": 3000, "batch": 8, "context": 1024}
PRESETS = {
    "tiny": Preset(
        layers=2,
        width=64,
        heads=4,
        defaults={
            "tokenizer": "bytes",
            "steps": 200,
            "batch": 8,
            "context": 64,
            "learning_rate": 2e-3,
        },
    ),
    "small": Preset(layers=12, width=768, heads=12, defaults=_FULL_SIZE | {"learning_rate": 6e-4}),
    "medium": Preset(
        layers=24, width=1024, heads=16, defaults=_FULL_SIZE | {"learning_rate": 3e-4}
    ),
}
_PresetName = Annotated[str, OneOf(tuple(PRESETS))]


@dataclass(frozen=True, slots=True, kw_only=True)
class Training:
    """What all the runs of a study share: a spec's `[training]`. `training_from` makes one.

    Attributes:
        model: The size of the built-in GPT-2.
        text: The name of a known text, or the path of a text file, to train on.
        tokenizer: Whether a token is a byte or one of GPT-2's tokens.
        batch: The sequences in one step, on each rank.
        context: The tokens in a sequence.
        learning_rate: The peak of the schedule.
        clip: The largest norm of the gradients, or 0 for no clipping.
        loss_scale: The first loss scale. Only FP16 uses it.
        function: The user's own training function, as FILE:NAME. It replaces the built-in GPT-2,
            and so all the fields above.
        steps: The number of optimizer steps in a run.
        seed: The seed of the first weights and of the batches.
        evaluations: How many times a run measures its perplexity, and how far its weights are from
            those of the same training without the fault.
        twins: The number of nudged twins, for each format and each step at which a fault starts. A
            nudged twin is a fault-free run with every weight moved by one ulp, to measure rounding
            noise.
        threads: The number of torch's threads, on which the last bits of a result depend.
        device: Where to train. "auto" takes a GPU if there is one.
    """

    model: _PresetName = "tiny"
    text: Annotated[str, Text()] = "sotu"
    tokenizer: Annotated[str, OneOf(("bytes", "gpt2"))]
    batch: Annotated[int, WholeNumber(1, 4096)]
    context: Annotated[int, WholeNumber(2, 8192)]
    learning_rate: Annotated[float, Number(1e-12, 10)]
    clip: Annotated[float, Number(0, 1e12)] = 1.0
    loss_scale: Annotated[float, Number(1, 2.0**32)] = 1024.0
    function: Annotated[str | None, Text()] = None
    steps: Annotated[int, WholeNumber(1, MAX_STEPS)]
    seed: Seed = 0
    evaluations: Annotated[int, WholeNumber(1, 1000)] = 10
    twins: Annotated[int, WholeNumber(1, 1000)] = 4
    threads: Annotated[int, WholeNumber(1, 1024)] = 1
    device: Annotated[str, OneOf(("auto", "cpu", "cuda"))] = "auto"

    @property
    def evaluated_steps(self) -> list[int]:
        """The steps after whose update the model is evaluated. They include the last step."""
        parts = range(1, self.evaluations + 1)
        return sorted({max(self.steps * part // self.evaluations, 1) - 1 for part in parts})

    def in_use(self) -> dict[str, Any]:
        """Return the fields that apply: either GPT-2's own or `function`, and the common ones."""
        unused = _ONLY_FOR_GPT2 if self.function else ("function",)
        return {key: value for key, value in dataclasses.asdict(self).items() if key not in unused}


TRAINING_KEYS = tuple(annotated_fields(Training))
_ONLY_FOR_GPT2 = TRAINING_KEYS[: TRAINING_KEYS.index("function")]


def training_from(settings: dict[str, Any]) -> Training:
    """Check the user's training settings, and fill in the defaults of the model that they name."""
    for key in settings:
        if "function" in settings and key in _ONLY_FOR_GPT2:
            raise OptionError(f"{key} is for the built-in GPT-2; your function decides it itself")
    model = validated(_PresetName, settings.get("model", "tiny"), "model")
    training: Training = validated(Training, PRESETS[model].defaults | settings)
    return training


@dataclass(frozen=True, slots=True, kw_only=True)
class Detect:
    """How a study scores the detectors: a spec's `[detect]`. `detect_from` makes one.

    Attributes:
        clean_runs: The number of fault-free runs with other seeds, in each format. The detectors
            are calibrated on half of them, and false alarms are counted on the other half.
        false_alarm: The chance of a false alarm in one run, which calibration aims for.
        rerun_every: If set, the check "rerun" is scored too. It repeats the passes of one step in
            this many, and the suspicious ones.
        checksums: If set, a checksum of this many of the model's matmuls in each step is scored
            too. `watch` takes one.
        recomputations: The same for the check "recompute".
    """

    clean_runs: Annotated[int, WholeNumber(2, 100_000)] = 40
    false_alarm: Annotated[float, Number(1e-4, 0.5)] = 0.05
    rerun_every: Annotated[int | None, WholeNumber(1, MAX_STEPS)] = None
    checksums: Annotated[int | None, WholeNumber(2, 100)] = None
    recomputations: Annotated[int | None, WholeNumber(2, 100)] = None

    def in_use(self) -> dict[str, Any]:
        """Return the fields that are set."""
        return {key: value for key, value in dataclasses.asdict(self).items() if value is not None}


def detect_from(settings: dict[str, Any]) -> Detect:
    """Check the user's `[detect]` settings, which must ask for enough clean runs."""
    detect: Detect = validated(Detect, settings)
    if detect.clean_runs < (least := 2 * runs_needed(detect.false_alarm)):
        raise OptionError(
            f"a false_alarm of {detect.false_alarm:g} needs clean_runs of {least} or more: half to "
            "calibrate on, and half held out"
        )
    return detect


def _normalised_chip(text: str) -> str:
    name = text.lower().replace(" ", "")
    parse_chip(name)  # raises if there is no such chip
    return name


def _normalised_place(value: object) -> str:
    place = str(value).lower().replace(" ", "")
    if place != RANDOM and not re.fullmatch(r"\d{1,9},\d{1,9},\d{1,9}", place):
        raise unknown_name_error("place", str(value), (RANDOM, 'CORE,ROW,COL, such as "0,3,5"'))
    return place


def _normalised_mode(mode: str) -> str:
    """Give one name to "replay" and "replay:chain", which mean the same."""
    return "replay" if mode == "replay:chain" else mode


@dataclass(frozen=True, slots=True, kw_only=True)
class Conditions:
    """What differs between the runs of a study, as plain values that a table can hold.

    Attributes:
        fault: A fault's ID, `BIT_FLIP`, or None for a healthy run.
        format: The number format that training emulates.
        nan_check: Whether an update is skipped if its loss or gradients are not finite.
        mode: One of `MODES`.
        phase: The pass in which the fault acts, or `ALL`.
        layer: The name, glob or kind of the layers in which it acts, or `ALL`.
        rate: The chance that it acts in a step.
        duty: The chance that it acts in one operation of such a step. Below 1, it is a marginal
            defect.
        start: The first step in which it may act.
        stop: The step after the last in which it may act, or None to go on to the end.
        density: In replay, the chance that it corrupts an element. None takes the chance from the
            fault's signature.
        spread: In replay, the share of each chosen layer's output tiles that it corrupts. None
            means one tile of one layer.
        chip: In exact and matched mode, the chip's name, as `parse_chip` reads it.
        place: In exact and matched mode, the faulty unit's "CORE,ROW,COL", or `RANDOM`.
        site_seed: The seed of the fault's own random draws.
    """

    fault: str | None = None
    format: Annotated[str, OneOf(FORMATS)] = "bf16"
    nan_check: Annotated[bool, Boolean()] = False
    mode: Annotated[str, OneOf((*MODES, "replay:chain")), AfterValidator(_normalised_mode)] = (
        "exact"
    )
    phase: Annotated[str, OneOf((ALL, *PHASES))] = ALL
    layer: Annotated[str, Text()] = ALL
    rate: Annotated[float, Number(0, 1)] = 1.0
    duty: Annotated[float, Number(1e-9, 1)] = 1.0
    start: Annotated[int, WholeNumber(0, MAX_STEPS)] = 0
    stop: Annotated[int | None, WholeNumber(1, MAX_STEPS)] = None
    density: Annotated[float | None, Number(0, 1)] = None
    spread: Annotated[float | None, Number(0, 1)] = None
    chip: Annotated[str | None, Text(), AfterValidator(_normalised_chip)] = None
    place: Annotated[str | None, PlainValidator(_normalised_place)] = None
    site_seed: Seed = 0

    @property
    def replays(self) -> bool:
        """Whether the fault is replayed from its signature, and so has no chip and no place."""
        return self.mode.startswith("replay")

    def active_span(self, steps: int) -> range:
        """Return the steps in which the fault may act, given the run's number of `steps`."""
        return range(self.start, min(self.stop or steps, steps))


# The axes, with their types: the fields of `Conditions` that a sweep can vary, so all but `fault`.
AXES = annotated_fields(Conditions)
CHIP_AXES = ("chip", "place")  # only exact and matched mode use these
REPLAY_AXES = ("density", "spread")  # only replay uses these
# For each axis, a function that takes a name for messages and a value, and checks the value.
CONDITION_CHECKS = {
    axis: lambda name, value, kind=kind: validated(kind, value, name) for axis, kind in AXES.items()
}


def conditions_from(settings: Mapping[str, Any]) -> Conditions:
    """Check the user's values for some of the fields of `Conditions`."""
    conditions: Conditions = validated(Conditions, settings)
    return conditions


def place_from(chip: Chip, place: str) -> Place:
    """Parse "CORE,ROW,COL", and check that the chip has that place."""
    if place == RANDOM:
        raise OptionError('only a study draws a place; give one, such as "0,3,5"')
    return checked_place(chip, tuple(map(int, place.split(","))))


def site_of(conditions: Conditions, db: Database, rank: int = 0) -> FaultSite:
    """Turn a run's conditions into the `FaultSite` that the injector takes.

    Args:
        conditions: The run's conditions, which must name a fault.
        db: A database to search for the fault before the bundled one.
        rank: The rank whose hardware is faulty, under torchrun.
    """
    assert conditions.fault is not None
    mode, _, profile = conditions.mode.partition(":")
    chip = parse_chip(conditions.chip) if conditions.chip else None
    return FaultSite(
        BitFlip() if conditions.fault == BIT_FLIP else look_up(conditions.fault, db, mode),
        seed=conditions.site_seed,
        rank=rank,
        layer=None if conditions.layer == ALL else conditions.layer,
        phase=None if conditions.phase == ALL else conditions.phase,
        start=conditions.start,
        stop=conditions.stop,
        rate=conditions.rate,
        duty=conditions.duty,
        density=conditions.density,
        spread=conditions.spread,
        profile=profile or None,
        mode=mode,
        chip=chip,
        place=place_from(chip or Chip(), conditions.place) if conditions.place else None,
    )
