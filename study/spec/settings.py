"""What is trained, and the conditions under which a fault meets it, with their checks."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from stuckat.core.chip import Chip, Place, checked_place, chip_from
from stuckat.core.errors import OptionError, unknown_name
from stuckat.core.trace import PHASES
from stuckat.detect.statistics.calibration import runs_needed
from stuckat.injector.baselines import BitFlip
from stuckat.injector.site import FaultSite, look_up
from stuckat.signatures_db.database import Database
from stuckat.study.spec import values

MAX_STEPS = 10_000_000
FORMATS = ("fp32", "fp16", "bf16", "fp8")
MODES = ("exact", "replay", "replay:mask", "matched:chain", "matched:mask", "matched:flip")
ALL, RANDOM, BIT_FLIP = "all", "random", "bit_flip"
DEFAULT_CHIP = "1x16x16"


@dataclass(frozen=True, slots=True, kw_only=True)
class Preset:
    layers: int
    width: int
    heads: int
    defaults: dict[str, Any]  # of `Training`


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

TRAINING_CHECKS: dict[str, values.Check] = {
    "model": values.one_of(tuple(PRESETS)),
    "text": values.text,
    "tokenizer": values.one_of(("bytes", "gpt2")),
    "batch": values.whole(1, 4096),
    "context": values.whole(2, 8192),
    "learning_rate": values.real(1e-12, 10),
    "clip": values.real(0, 1e12),
    "loss_scale": values.real(1, 2.0**32),
    "function": values.text,
    "steps": values.whole(1, MAX_STEPS),
    "seed": values.whole(0, 2**63 - 1),
    "evaluations": values.whole(1, 1000),
    "twins": values.whole(1, 1000),
    "threads": values.whole(1, 1024),
    "device": values.one_of(("auto", "cpu", "cuda")),
}
ONLY_FOR_GPT2 = tuple(TRAINING_CHECKS)[: tuple(TRAINING_CHECKS).index("function")]


@dataclass(frozen=True, slots=True, kw_only=True)
class Training:
    """What all the runs of a study share. Get one from `training_from`."""

    model: str = "tiny"
    text: str = "sotu"
    tokenizer: str
    batch: int  # sequences a step, on each rank
    context: int
    learning_rate: float
    clip: float = 1.0  # the largest norm of the gradients; 0 for no clipping
    loss_scale: float = 1024.0  # in FP16
    function: str | None = None  # FILE:NAME, which stands in for all of the above
    steps: int
    seed: int = 0
    evaluations: int = 10
    twins: int = 4  # nudged ones, for each format and start
    threads: int = 1
    device: str = "auto"

    @property
    def evaluated_steps(self) -> list[int]:
        """The steps after whose update the model is evaluated. The last step is one."""
        parts = range(1, self.evaluations + 1)
        return sorted({max(self.steps * part // self.evaluations, 1) - 1 for part in parts})

    def in_use(self) -> dict[str, Any]:
        unused = ONLY_FOR_GPT2 if self.function else ("function",)
        return {key: each for key, each in dataclasses.asdict(self).items() if key not in unused}


def training_from(given: dict[str, Any]) -> Training:
    for key in given:
        if key not in TRAINING_CHECKS:
            raise unknown_name("key", key, TRAINING_CHECKS)
        if "function" in given and key in ONLY_FOR_GPT2:
            raise OptionError(f"{key} is for the built-in GPT-2; your function decides it itself")
    checked = {key: TRAINING_CHECKS[key](key, value) for key, value in given.items()}
    return Training(**PRESETS[checked.get("model", "tiny")].defaults | checked)


@dataclass(frozen=True, slots=True, kw_only=True)
class Detect:
    """How a study scores the detectors."""

    clean_runs: int = 40  # of each format: half to calibrate on, and half held out
    false_alarm: float = 0.05


DETECT_CHECKS = {"clean_runs": values.whole(2, 100_000), "false_alarm": values.real(1e-4, 0.5)}


def detect_from(given: dict[str, Any]) -> Detect:
    detect = Detect(**{key: DETECT_CHECKS[key](key, value) for key, value in given.items()})
    if detect.clean_runs < (least := 2 * runs_needed(detect.false_alarm)):
        raise OptionError(
            f"a false_alarm of {detect.false_alarm:g} needs clean_runs of {least} or more: half to "
            "calibrate on, and half held out"
        )
    return detect


def _chip(name: str, value: object) -> str:
    chip_from(spelled := values.text(name, value).lower().replace(" ", ""))
    return spelled


def _place(name: str, value: object) -> str:
    spelled = str(value).lower().replace(" ", "")
    if spelled != RANDOM and not re.fullmatch(r"\d{1,9},\d{1,9},\d{1,9}", spelled):
        raise unknown_name(name, str(value), (RANDOM, 'CORE,ROW,COL, such as "0,3,5"'))
    return spelled


def _mode(name: str, value: object) -> str:
    mode: str = values.one_of((*MODES, "replay:chain"))(name, value)
    return "replay" if mode == "replay:chain" else mode


CONDITION_CHECKS: dict[str, values.Check] = {
    "format": values.one_of(FORMATS),
    "nan_check": values.flag,
    "mode": _mode,
    "phase": values.one_of((ALL, *PHASES)),
    "layer": values.text,
    "rate": values.real(0, 1),
    "start": values.whole(0, MAX_STEPS),
    "stop": values.whole(1, MAX_STEPS),
    "density": values.real(0, 1),
    "spread": values.real(0, 1),
    "chip": _chip,
    "place": _place,
    "site_seed": values.whole(0, 2**63 - 1),
}
ON_A_CHIP, IN_REPLAY = ("chip", "place"), ("density", "spread")


@dataclass(frozen=True, slots=True, kw_only=True)
class Conditions:
    """What differs between the runs of a study, as plain values."""

    fault: str | None = None  # an ID, or `BIT_FLIP`
    format: str = "bf16"
    nan_check: bool = False
    mode: str = "exact"
    phase: str = ALL
    layer: str = ALL
    rate: float = 1.0
    start: int = 0
    stop: int | None = None
    density: float | None = None
    spread: float | None = None
    chip: str | None = None
    place: str | None = None
    site_seed: int = 0

    @property
    def replays(self) -> bool:
        return self.mode.startswith("replay")

    def active_span(self, steps: int) -> range:
        return range(self.start, min(self.stop or steps, steps))


def place_from(chip: Chip, place: str) -> Place:
    if place == RANDOM:
        raise OptionError('only a study draws a place; give one, such as "0,3,5"')
    return checked_place(chip, tuple(map(int, place.split(","))))


def site_of(conditions: Conditions, db: Database, rank: int = 0) -> FaultSite:
    assert conditions.fault is not None
    mode, _, profile = conditions.mode.partition(":")
    chip = chip_from(conditions.chip) if conditions.chip else None
    return FaultSite(
        BitFlip() if conditions.fault == BIT_FLIP else look_up(conditions.fault, db, mode),
        seed=conditions.site_seed,
        rank=rank,
        layer=None if conditions.layer == ALL else conditions.layer,
        phase=None if conditions.phase == ALL else conditions.phase,
        start=conditions.start,
        stop=conditions.stop,
        rate=conditions.rate,
        density=conditions.density,
        spread=conditions.spread,
        profile=profile or None,
        mode=mode,
        chip=chip,
        place=place_from(chip or Chip(), conditions.place) if conditions.place else None,
    )
