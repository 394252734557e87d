"""Reading a study's spec. docs/studies.md describes the file."""

import contextlib
import dataclasses
import itertools
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stuckat.core.chip import chip_from
from stuckat.core.errors import OptionError, StuckatError, StudyError, unknown_name
from stuckat.core.files.text import read_text
from stuckat.detect.statistics.whitening import WARM_UP
from stuckat.study.spec import values
from stuckat.study.spec.population import CLASSES
from stuckat.study.spec.settings import (
    CONDITION_CHECKS,
    DEFAULT_CHIP,
    DETECT_CHECKS,
    IN_REPLAY,
    ON_A_CHIP,
    RANDOM,
    TRAINING_CHECKS,
    Conditions,
    Detect,
    Training,
    detect_from,
    place_from,
    training_from,
)
from stuckat.study.spec.sources import located

VERSION = 1
MAX_RUNS = 100_000
_MAX_FILE_BYTES = 16 << 20
_TOP_KEYS = ("version", "title", "seed", "training", "detect", "sweep")
_SAMPLING_KEYS = ("sample", "units", "oversample", "paired")
_SWEEP_KEYS = ("name", "faults", *_SAMPLING_KEYS, *CONDITION_CHECKS)


@dataclass(frozen=True, slots=True, kw_only=True)
class Sweep:
    """A grid of `faults` by `axes`, or a `sample` of faults, each dealt one cell of the axes."""

    name: str
    axes: Mapping[str, tuple[Any, ...]]  # fields of `Conditions`
    faults: tuple[str, ...] = ()
    sample: int = 0
    units: Mapping[str, float] = dataclasses.field(default_factory=dict)  # and each one's area
    oversample: Mapping[str, float] = dataclasses.field(default_factory=dict)  # by severity class
    paired: tuple[str, ...] = ()  # axes under all of whose values each sampled fault runs

    def in_words(self) -> str:
        if not self.sample:
            return f"A grid of {len(self.faults):,} chosen faults, which stand for no others."
        total = sum(self.units.values())
        areas = ", ".join(f"{name} ({area / total:.0%})" for name, area in self.units.items())
        factors = ", ".join(f"{name} by {each:g}" for name, each in self.oversample.items())
        return f"{self.sample:,} draws, by area, of the faults that silently corrupt {areas}." + (
            f" Chances were multiplied, {factors}; the weights undo that." if factors else ""
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Spec:
    path: Path
    title: str
    seed: int
    training: Training
    detect: Detect | None
    sweeps: tuple[Sweep, ...]


@contextlib.contextmanager
def within(place: object) -> Iterator[None]:
    """Say where in a spec an error lies."""
    try:
        yield
    except StuckatError as error:
        raise StudyError(f"{place}: {error}") from None


def _table(name: str, value: object, keys: tuple[str, ...] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise OptionError(f"{name} must be a table of keys and values, not {repr(value)[:80]}")
    table = {key.lower(): each for key, each in value.items()}
    if len(table) < len(value):
        raise OptionError(f"{name} has two keys that differ only in case")
    for key in table if keys else ():
        if keys and key not in keys:
            homes = (("[training]", TRAINING_CHECKS), ("a [[sweep]]", _SWEEP_KEYS))
            for home, known in (*homes, ("the top of the file", _TOP_KEYS)):
                if key in known:
                    raise OptionError(f"the key {key!r} belongs in {home}")
            raise unknown_name("key", key, keys)
    return table


def _units(value: object) -> dict[str, float]:
    if not isinstance(value, dict):
        return dict.fromkeys(values.each_of(values.text, "units", value), 1.0)
    if not value:
        raise OptionError("units is empty; name at least one")
    return {name: values.real(1e-9, 1e12)(f"units.{name}", each) for name, each in value.items()}


def _check_axes(axes: Mapping[str, tuple[Any, ...]], steps: int) -> None:
    last = max(axes.get("start", [0]))
    if last >= steps:
        raise OptionError(f"start is {last}, and the last of {steps} steps is {steps - 1}")
    if (stop := min(axes.get("stop", [steps]))) <= last:
        raise OptionError(f"stop ({stop}) must come after every start ({last})")
    for chip, place in itertools.product(axes.get("chip", [DEFAULT_CHIP]), axes.get("place", [])):
        if place != RANDOM:
            place_from(chip_from(chip), place)
    replays = {Conditions(mode=mode).replays for mode in axes.get("mode", [Conditions().mode])}
    for key in axes:
        if (key in ON_A_CHIP and replays == {True}) or (key in IN_REPLAY and replays == {False}):
            needs = "exact or matched" if key in ON_A_CHIP else "replay"
            raise OptionError(f"{key} has a meaning only where mode is {needs}")


def _sweep(table: dict[str, Any], name: str, steps: int) -> Sweep:
    given = [key for key in CONDITION_CHECKS if key in table]
    if isinstance(place := table.get("place"), list) and all(type(e) is int for e in place):
        table["place"] = ",".join(map(str, place))
    axes = {key: values.each_of(CONDITION_CHECKS[key], key, table[key]) for key in given}
    _check_axes(axes, steps)
    if "faults" in table:
        if extra := [key for key in _SAMPLING_KEYS if key in table]:
            raise OptionError(f"{extra[0]} is for a sample, and faults makes a grid; keep one")
        faults = values.each_of(values.text, "faults", table["faults"])
        return Sweep(name=name, axes=axes, faults=faults)
    if "sample" not in table or "units" not in table:
        raise OptionError('give faults = ["ID", ...] for a grid, or both sample = N and units')
    if "site_seed" in axes:
        raise OptionError("a sample draws each site_seed; change the seed at the top instead")
    paired = table.get("paired", [])
    paired = values.each_of(values.one_of(given), "paired axis", paired) if paired != [] else ()
    factors = _table("oversample", table.get("oversample", {}))
    return Sweep(
        name=name,
        axes=axes,
        sample=values.whole(1, MAX_RUNS)("sample", table["sample"]),
        units=_units(table["units"]),
        oversample={
            values.one_of(CLASSES)("severity", key): values.real(1e-3, 1e3)(key, each)
            for key, each in factors.items()
        },
        paired=paired,
    )


def _parsed(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise StudyError(f"{path} is too large for a spec: the limit is 16 MiB")
    try:
        return tomllib.loads(read_text(path, StudyError))
    except (ValueError, RecursionError) as error:
        raise StudyError(f"{path} is not valid TOML: {error}") from None


def read_spec(path: Path) -> Spec:
    """Check every key and value, but for names that only the database or the model knows."""
    parsed = _parsed(path)
    with within(path):
        top = _table("the spec", parsed, _TOP_KEYS)
        if values.whole(1, 10**6)("version", top.get("version", VERSION)) > VERSION:
            raise OptionError(f"this release reads specs up to version {VERSION}; upgrade stuckat")
        title = values.text("title", top.get("title", path.stem))
        seed = values.whole(0, 2**63 - 1)("seed", top.get("seed", 0))
        listed = top.get("sweep", [])
        if not (tables := listed if isinstance(listed, list) else [listed]):
            raise OptionError("it has no [[sweep]], so there is nothing to run")
    with within(f"{path}, [training]"):
        given = _table("training", top.get("training", {}), tuple(TRAINING_CHECKS))
        training = located(training_from(given), path.parent)
    with within(f"{path}, [detect]"):
        given = _table("detect", top.get("detect", {}), tuple(DETECT_CHECKS))
        detect = detect_from(given) if "detect" in top else None
        if detect and training.steps <= WARM_UP:
            raise OptionError(f"the statistics need more than {WARM_UP} steps, to warm up")
    sweeps: dict[str, Sweep] = {}
    for number, each in enumerate(tables, start=1):
        with within(f"{path}, [[sweep]] {number}"):
            table = _table("sweep", each, _SWEEP_KEYS)
            if (name := values.text("name", table.get("name", f"sweep {number}"))) in sweeps:
                raise OptionError(f"two sweeps are named {name!r}")
            sweeps[name] = _sweep(table, name, training.steps)
    return Spec(
        path=path,
        title=title,
        seed=seed,
        training=training,
        detect=detect,
        sweeps=(*sweeps.values(),),
    )
