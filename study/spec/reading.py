"""Read a study's TOML file into a `Spec`, and name any mistake in it before anything runs.

The dataclasses here and in `settings.py` declare what each value may be. The functions add the
checks that involve several values, such as a fault that starts after the last step. `plan.py` then
turns the `Spec` into runs.
"""

import contextlib
import dataclasses
import itertools
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from stuckat.core.chip import parse_chip
from stuckat.core.errors import OptionError, StuckatError, StudyError, unknown_name_error
from stuckat.core.files.text import read_text
from stuckat.core.validation import (
    Number,
    OneOf,
    OneOrMore,
    Text,
    WholeNumber,
    annotated_fields,
    validated,
)
from stuckat.detect.statistics.whitening import WARM_UP
from stuckat.gates.netlist.fault_models import FAULT_MODELS, STUCK_AT
from stuckat.study.spec.population import SEVERITIES
from stuckat.study.spec.settings import (
    AXES,
    CHIP_AXES,
    DEFAULT_CHIP,
    RANDOM,
    REPLAY_AXES,
    TRAINING_KEYS,
    Conditions,
    Detect,
    Seed,
    Training,
    detect_from,
    place_from,
    training_from,
)
from stuckat.study.spec.sources import with_absolute_paths

VERSION = 1
MAX_RUNS = 100_000
# The report recognises a grid (see `Sweep`) by this start of its description, so never change it.
GRID_PREFIX = "A grid of"
_MAX_FILE_BYTES = 16 << 20

_Names = Annotated[tuple[Annotated[str, Text()], ...], OneOrMore()]
_Area = Annotated[float, Number(1e-9, 1e12)]
_Severity = Annotated[str, OneOf(SEVERITIES, noun="severity")]
_Factor = Annotated[float, Number(1e-3, 1e3)]


def _with_areas(units: object) -> object:
    """Turn one unit's name, or a list of names, into a table that gives them equal areas."""
    if not isinstance(units, dict):
        return dict.fromkeys(validated(_Names, units, "units"), 1.0)
    if not units:
        raise OptionError("units is empty; name at least one")
    return units


def _readable_version(version: int) -> int:
    if version > VERSION:
        raise OptionError(f"this release reads specs up to version {VERSION}; upgrade stuckat")
    return version


@dataclass(frozen=True, slots=True, kw_only=True)
class Sweep:
    """One `[[sweep]]` of a spec, which is either a grid or a sample.

    A sweep is a group of runs, and its axes are the settings that it varies. A grid runs each of
    its `faults` under every combination of the axes' values. A sample draws faults at random, and
    runs each under one combination.

    Attributes:
        name: What the tables and the report call it.
        axes: The values to try for some fields of `Conditions`.
        faults: A grid's fault IDs.
        sample: The number of faults that a sample draws, or 0 for a grid.
        units: The units or families that a sample draws from, each with its relative area.
        fault_model: The one model whose faults a sample draws.
        near_critical: If set, a sample draws only from sites on a path that is at least this share
            of its unit's longest.
        oversample: By severity class, a factor on a fault's chance of being drawn.
        paired: The axes for which each sampled fault runs under every value, not just one.
    """

    name: Annotated[str, Text()]
    axes: Mapping[str, tuple[Any, ...]]
    faults: _Names = ()
    sample: Annotated[int, WholeNumber(1, MAX_RUNS)] = 0
    units: Annotated[dict[str, _Area], BeforeValidator(_with_areas)] = dataclasses.field(
        default_factory=dict
    )
    fault_model: Annotated[str, OneOf(tuple(FAULT_MODELS), noun="fault model")] = STUCK_AT.name
    near_critical: Annotated[float | None, Number(0, 1)] = None
    oversample: dict[_Severity, _Factor] = dataclasses.field(default_factory=dict)
    paired: tuple[str, ...] = ()

    def description(self) -> str:
        """Say how the sweep chooses its faults, for the report."""
        if not self.sample:
            faults = "fault" if len(self.faults) == 1 else "faults"
            return (
                f"{GRID_PREFIX} {len(self.faults):,} {faults} that the spec names, "
                "so the results say nothing about other faults."
            )
        total = sum(self.units.values())
        areas = [f"{name} ({area / total:.0%} of the area)" for name, area in self.units.items()]
        units = f"{', '.join(areas[:-1])} and {areas[-1]}" if areas[1:] else next(iter(self.units))
        faults = "faults" if self.fault_model == STUCK_AT.name else f"{self.fault_model} faults"
        text = (
            f"A random sample of {self.sample:,} of the {faults} that silently corrupt results in "
            f"{units}. "
        )
        if self.near_critical is not None:
            text += (
                f"Each lies on a path that is at least {100 * self.near_critical:g}% as long as "
                "its unit's longest. "
            )
        text += "A fault's chance of being drawn follows its area."
        if self.oversample:
            factors = (f"{factor:g} for {name} faults" for name, factor in self.oversample.items())
            text += (
                f" That chance was multiplied by {' and by '.join(factors)}, "
                "and the runs are weighted to undo this."
            )
        return text


@dataclass(frozen=True, slots=True, kw_only=True)
class _Header:
    """The values at the top of a spec, before its first table."""

    version: Annotated[int, WholeNumber(1, 10**6), AfterValidator(_readable_version)] = VERSION
    title: Annotated[str, Text()]
    seed: Seed = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Spec:
    """A study, as its TOML file describes it.

    Attributes:
        path: The file, for messages.
        title: The heading of the report.
        seed: The seed with which samples draw their faults and places.
        training: What every run trains.
        detect: How the detectors are scored, or None if they are not.
        sweeps: The groups of runs, in the file's order.
    """

    path: Path
    title: str
    seed: int
    training: Training
    detect: Detect | None
    sweeps: tuple[Sweep, ...]


_HEADER_KEYS = tuple(annotated_fields(_Header))
_TOP_KEYS = (*_HEADER_KEYS, "training", "detect", "sweep")
_SAMPLE_KEYS = ("sample", "units", "fault_model", "near_critical", "oversample", "paired")
_SWEEP_KEYS = ("name", "faults", *_SAMPLE_KEYS, *AXES)
_KEYS_BY_SECTION = {
    "[training]": TRAINING_KEYS,
    "a [[sweep]]": _SWEEP_KEYS,
    "the top of the file": _TOP_KEYS,
}


@contextlib.contextmanager
def errors_located_at(location: object) -> Iterator[None]:
    """Turn any of our errors into a `StudyError` that starts with a `location` in the spec."""
    try:
        yield
    except StuckatError as error:
        raise StudyError(f"{location}: {error}") from None


def _lower_case_keys(name: str, value: object) -> dict[str, Any]:
    """Check that the value called `name` is a table, and put its keys in lower case."""
    original = validated(dict[str, Any], value, name)
    table = {key.lower(): item for key, item in original.items()}
    if len(table) < len(original):
        raise OptionError(f"{name} has two keys that differ only in case")
    return table


def _section(name: str, value: object, keys: tuple[str, ...]) -> dict[str, Any]:
    """Check that a TOML table holds only `keys`, and return it.

    If a key belongs in another section of the spec, the error names that section.
    """
    table = _lower_case_keys(name, value)
    for key in table:
        if key in keys:
            continue
        for section, section_keys in _KEYS_BY_SECTION.items():
            if key in section_keys:
                raise OptionError(f"the key {key!r} belongs in {section}")
        raise unknown_name_error("key", key, keys)
    return table


def _one_or_more(kind: Any, value: object, name: str) -> tuple[Any, ...]:
    """Check one value of type `kind`, or a list of different ones."""
    values: tuple[Any, ...] = validated(Annotated[tuple[kind, ...], OneOrMore()], value, name)
    return values


def _check_axes(axes: Mapping[str, tuple[Any, ...]], steps: int) -> None:
    """Refuse values that are valid alone, but conflict with each other or with the `steps`."""
    last_start = max(axes.get("start", [0]))
    if last_start >= steps:
        raise OptionError(f"start is {last_start}, and the last of {steps} steps is {steps - 1}")
    if (first_stop := min(axes.get("stop", [steps]))) <= last_start:
        raise OptionError(f"stop ({first_stop}) must come after every start ({last_start})")
    for chip, place in itertools.product(axes.get("chip", [DEFAULT_CHIP]), axes.get("place", [])):
        if place != RANDOM:
            place_from(parse_chip(chip), place)
    replays = [Conditions(mode=mode).replays for mode in axes.get("mode", [Conditions().mode])]
    for axis in axes:
        if axis in CHIP_AXES and all(replays):
            raise OptionError(f"{axis} has a meaning only where mode is exact or matched")
        if axis in REPLAY_AXES and not any(replays):
            raise OptionError(f"{axis} has a meaning only where mode is replay")


def _sweep_from(table: dict[str, Any], steps: int) -> Sweep:
    """Check the table of one `[[sweep]]`. `steps` is the number of steps in a run."""
    place = table.get("place")
    if isinstance(place, list) and all(type(part) is int for part in place):
        table["place"] = ",".join(map(str, place))  # [0, 3, 5] is one place, and not three
    axes = {
        axis: _one_or_more(kind, table[axis], axis) for axis, kind in AXES.items() if axis in table
    }
    _check_axes(axes, steps)
    fields = {key: value for key, value in table.items() if key not in AXES}
    if "faults" in fields:
        if misplaced := [key for key in _SAMPLE_KEYS if key in fields]:
            raise OptionError(f"{misplaced[0]} is for a sample, and faults makes a grid; keep one")
    elif "sample" not in fields or "units" not in fields:
        raise OptionError('give faults = ["ID", ...] for a grid, or both sample = N and units')
    elif "site_seed" in axes:
        raise OptionError("a sample draws each site_seed; change the seed at the top instead")
    elif isinstance(fields.get("fault_model"), list):
        raise OptionError("a sample keeps to one fault_model; give each model a sweep of its own")
    if fields.get("paired", []) != []:
        axis_name = Annotated[str, OneOf(tuple(axes))]
        fields["paired"] = _one_or_more(axis_name, fields["paired"], "paired axis")
    if "oversample" in fields:
        fields["oversample"] = _lower_case_keys("oversample", fields["oversample"])
    sweep: Sweep = validated(Sweep, fields | {"axes": axes})
    return sweep


def _read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise StudyError(f"{path} is too large for a spec: the limit is 16 MiB")
    try:
        return tomllib.loads(read_text(path, StudyError))
    except (ValueError, RecursionError) as error:
        raise StudyError(f"{path} is not valid TOML: {error}") from None


def read_spec(path: Path) -> Spec:
    """Read and check the spec at `path`. The names of faults, units and layers are checked later.

    Raises:
        StudyError: The spec has a mistake. The message names the file and the section.
    """
    document = _read_toml(path)
    with errors_located_at(path):
        top = _section("the spec", document, _TOP_KEYS)
        header_values = {key: top[key] for key in _HEADER_KEYS if key in top}
        header = validated(_Header, {"title": path.stem} | header_values)
        sweep_tables = top.get("sweep", [])
        if not isinstance(sweep_tables, list):  # the user wrote [sweep], with single brackets
            sweep_tables = [sweep_tables]
        if not sweep_tables:
            raise OptionError("it has no [[sweep]], so there is nothing to run")
    with errors_located_at(f"{path}, [training]"):
        table = _section("training", top.get("training", {}), TRAINING_KEYS)
        training = with_absolute_paths(training_from(table), path.parent)
    with errors_located_at(f"{path}, [detect]"):
        table = _section("detect", top.get("detect", {}), tuple(annotated_fields(Detect)))
        detect = detect_from(table) if "detect" in top else None
        if detect and training.steps <= WARM_UP:
            raise OptionError(f"the statistics need more than {WARM_UP} steps, to warm up")
    sweeps: dict[str, Sweep] = {}
    for number, sweep_table in enumerate(sweep_tables, start=1):
        with errors_located_at(f"{path}, [[sweep]] {number}"):
            table = {"name": f"sweep {number}"} | _section("sweep", sweep_table, _SWEEP_KEYS)
            sweep = _sweep_from(table, training.steps)
            if sweep.name in sweeps:
                raise OptionError(f"two sweeps are named {sweep.name!r}")
            sweeps[sweep.name] = sweep
    return Spec(
        path=path,
        title=header.title,
        seed=header.seed,
        training=training,
        detect=detect,
        sweeps=tuple(sweeps.values()),
    )
