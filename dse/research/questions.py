"""A reasoning benchmark of Lumina's three kinds and sizes, with answers from our model."""

import itertools
import json
import string
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

from stuckat.core.errors import OptionError
from stuckat.core.files.atomic import new_file
from stuckat.core.files.text import read_text
from stuckat.core.seeds import few_uniform
from stuckat.core.workers.progress import progress
from stuckat.dse.design.evaluation import AREA, PERFORMANCE, TPOT, TTFT
from stuckat.dse.design.evaluator import modelled
from stuckat.dse.design.space import A100, SIZES, Design, changes
from stuckat.dse.gpu.layer import PHASES, Model
from stuckat.dse.gpu.operators import RESOURCES
from stuckat.dse.llm.client import Endpoint
from stuckat.dse.llm.replies import ANSWERED, FINISHED, REPLIED

VERSION = 1
COUNTS = {"bottleneck": 308, "prediction": 127, "tuning": 30}

_OPTIONS, _MOST_TRIES, _MOST_BYTES = 4, 20_000, 64 << 20
_MOST_SILENT = 5  # questions in a row without a reply, after which no more are asked
_CLEAR, _SPACING = 1.25, 1.2  # a bottleneck over the next resource; one number over the next
_NAMES = {TTFT: "time to first token", TPOT: "time per output token", AREA: "area"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    kind: str
    question: str
    options: list[str]
    answer: str  # a letter
    design: dict[str, int]


Draft = tuple[str, str, list[str]]  # a question, its answer, and the wrong options in their order
Draws = Iterator[float]


def _pick(draws: Draws, among: Sequence[Any]) -> Any:
    return among[int(next(draws) * len(among))]


def _shuffled(draws: Draws, among: Sequence[Any]) -> list[Any]:
    return sorted(among, key=lambda _: next(draws))


def _spelled(name: str, value: float) -> str:
    return f"{value:.0f} mm²" if name == AREA else f"{float(f'{1000 * value:.3g}'):g} ms"


def _totals(model: Model, design: Design) -> dict[str, float]:
    return {name: sum(own.values()) for name, own in modelled(model, design).items()}


def _setting(model: Model, design: Design) -> str:
    sizes = ", ".join(f"{name} {design[name]}" for name in SIZES)
    workload = ", ".join(f"{key} {value}" for key, value in asdict(model.workload).items())
    return (
        f"A GPU at 1.41 GHz has {sizes}. Each of a core's sublanes has a square systolic array and "
        "a vector unit; a memory channel moves 410 GB/s, and a link 25 GB/s each way. It runs one "
        f"transformer layer in FP16, with {workload}."
    )


def _neighbours(design: Design) -> list[Design]:
    return [
        {**design, name: values[at]}
        for name, values in SIZES.items()
        for at in (values.index(design[name]) + step for step in (-1, 1))
        if 0 <= at < len(values)
    ]


def _bottleneck(model: Model, design: Design, draws: Draws, _place: int) -> Draft | None:
    name = _pick(draws, list(PHASES))
    parts = modelled(model, design)[name]
    first, second, *rest = sorted(parts, key=lambda each: -parts[each])
    if parts[first] < _CLEAR * parts[second]:
        return None
    wrong = _shuffled(draws, [second, *_shuffled(draws, rest)[: _OPTIONS - 2]])
    asked = f"{_setting(model, design)} What takes the largest part of the {_NAMES[name]}?"
    return asked, RESOURCES[first], [RESOURCES[each] for each in wrong]


def _prediction(model: Model, design: Design, draws: Draws, place: int) -> Draft | None:
    name, other = _pick(draws, PERFORMANCE), _pick(draws, _neighbours(design))
    before, after = (_totals(model, each)[name] for each in (design, other))
    if 1 / _SPACING < after / before < _SPACING:  # or the nearest to the old figure would do
        return None
    wrong = [after * _SPACING ** (at - place) for at in range(_OPTIONS) if at != place]
    asked = (
        f"{_setting(model, design)} Its {_NAMES[name]} is {_spelled(name, before)}. What is it "
        f"after the change {changes(other, design)}?"
    )
    return asked, _spelled(name, after), [_spelled(name, each) for each in wrong]


def _tuning(model: Model, design: Design, draws: Draws, _place: int) -> Draft | None:
    name, own = _pick(draws, list(PHASES)), _totals(model, design)
    limit, moves = round(1.1 * own[AREA]), _shuffled(draws, _neighbours(design))[:_OPTIONS]
    totals = [_totals(model, each) for each in moves]
    times = [each[name] if each[AREA] <= limit else float("inf") for each in totals]
    best, second = sorted(times)[:2]
    if 1.05 * best > min(second, own[name]):
        return None
    parts = modelled(model, design)[name]
    shares = ", ".join(f"{key} {each / own[name]:.0%}" for key, each in parts.items())
    asked = (
        f"{_setting(model, design)} Its area is {own[AREA]:.0f} mm², and its {_NAMES[name]} goes "
        f"to {shares}. Which change lowers that time most, and keeps the area within {limit} mm²?"
    )
    options = [changes(each, design) for each in moves]
    return asked, options.pop(times.index(best)), options


def _of_kind(model: Model, kind: str, seed: int) -> Iterator[Question]:
    """No letter is right more often than another, and no one answer in over a quarter."""
    draft: Callable[..., Draft | None]
    draft = {"bottleneck": _bottleneck, "prediction": _prediction, "tuning": _tuning}[kind]
    draws = (few_uniform(seed, f"questions {kind}", 1, at)[0] for at in itertools.count())
    places = _shuffled(draws, [at % _OPTIONS for at in range(COUNTS[kind])])
    answers, seen = Counter[str](), set[str]()
    for _ in range(_MOST_TRIES):
        design = {**A100, **{name: _pick(draws, values) for name, values in SIZES.items()}}
        if not (found := draft(model, design, draws, place := places[len(seen)])):
            continue
        asked, answer, wrong = found
        if asked not in seen and answers[answer] < COUNTS[kind] / _OPTIONS:
            seen.add(asked)
            answers[answer] += 1
            yield Question(
                kind=kind,
                question=asked,
                options=[*wrong[:place], answer, *wrong[place:]],
                answer=string.ascii_uppercase[place],
                design={name: design[name] for name in SIZES},
            )
            if len(seen) == COUNTS[kind]:
                return
    raise OptionError(f"this model and workload give too few clear questions on {kind}")


def write_questions(model: Model, seed: int, path: Path) -> None:
    lines = []
    with progress("questions", sum(COUNTS.values())) as advance:
        for question in (each for kind in COUNTS for each in _of_kind(model, kind, seed)):
            lines.append(json.dumps({"version": VERSION, **asdict(question)}) + "\n")
            advance(1)
    with new_file(path) as draft:
        draft.write_text("".join(lines), encoding="utf-8")


def _question(line: str) -> Question:
    data = json.loads(line)
    if data["version"] > VERSION:
        raise OptionError("these questions have a later format than this release reads")
    texts = {key: str(data[key]) for key in ("kind", "question", "answer")}
    options = [str(each) for each in data["options"]]
    if len(options) > 26 or texts["answer"] not in list(string.ascii_uppercase[: len(options)]):
        raise KeyError
    return Question(options=options, design=data.get("design", {}), **texts)


def read_questions(path: Path) -> list[Question]:
    if path.stat().st_size > _MOST_BYTES:
        raise OptionError(f"{path} is too large for questions: the limit is 64 MiB")
    questions = []
    for at, line in enumerate(read_text(path, OptionError).split("\n"), 1):
        try:
            questions += [_question(line)] if line.strip() else []
        except (json.JSONDecodeError, KeyError, TypeError, RecursionError):
            raise OptionError(
                f"line {at} of {path} is not a question, as `stuckat dse questions` writes them"
            ) from None
    if not questions:
        raise OptionError(f"{path} holds no question")
    return questions


def score(llm: Endpoint, questions: Sequence[Question]) -> list[dict[str, Any]]:
    """Give a row for each kind of question that has a finished reply.

    A finished reply that names no option is wrong. A question whose reply was cut off, or that got
    none, is neither right nor wrong: it counts only as `left_out`.
    """
    tallies: dict[str, Counter[str]] = {}
    silent = 0  # questions in a row
    with progress("asking", len(questions)) as advance:
        for each in questions:
            at, how = llm.choose(each.question, each.options, insist=True)
            if (silent := 0 if how in REPLIED else silent + 1) == _MOST_SILENT:
                break
            if how in FINISHED:
                right = at is not None and string.ascii_uppercase[at] == each.answer
                own = tallies.setdefault(each.kind, Counter())
                own.update(questions=1, right=int(right), unanswered=int(how != ANSWERED))
            advance(1)
    rows = []
    for kind, own in tallies.items():
        low, high = binomtest(own["right"], own["questions"]).proportion_ci()
        shares = {
            "accuracy": own["right"] / own["questions"],
            "low": float(low),
            "high": float(high),
        }
        left_out = sum(question.kind == kind for question in questions) - own["questions"]
        rows.append({"kind": kind, **own, "left_out": left_out, **shares})
    return rows
