"""A multiple-choice benchmark of how well a language model reasons about GPU designs.

It follows the benchmark in the Lumina paper (arXiv 2603.05904), with the same three kinds of
question and the same number of each. A question is about a random design, and its answer comes from
our GPU model. `stuckat dse questions` writes the questions to a file, and `stuckat dse score` puts
them to a language model. Two scores are comparable only if the questions were the same, so do not
change the questions' wording or the order of the random draws.
"""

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
from stuckat.core.seeds import uniform_list
from stuckat.core.workers.progress import progress
from stuckat.dse.design.evaluation import AREA, PERFORMANCE, TPOT, TTFT
from stuckat.dse.design.evaluator import model_parts
from stuckat.dse.design.space import A100, SIZES, Design, describe_changes
from stuckat.dse.gpu.layer import PHASES, Model
from stuckat.dse.gpu.operators import RESOURCES
from stuckat.dse.llm.client import Endpoint
from stuckat.dse.llm.replies import ANSWERED, FINISHED, REPLIED

VERSION = 1
COUNTS = {"bottleneck": 308, "prediction": 127, "tuning": 30}  # The questions of each kind.

_OPTIONS = 4  # The options of each question.
_MAX_DESIGNS = 20_000  # Give up on a kind of question after drawing this many designs.
_MAX_BYTES = 64 << 20
_MAX_WITHOUT_REPLY = 5  # Scoring stops after this many questions in a row get no reply.
_BOTTLENECK_LEAD = 1.25  # A bottleneck must take this many times as long as the next resource.
_OPTION_RATIO = 1.2  # The ratio between neighbouring options, where the options are numbers.
_OBJECTIVE_NAMES = {TTFT: "time to first token", TPOT: "time per output token", AREA: "area"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """One question, with the keys that its line in the file has.

    Attributes:
        kind: A key of `COUNTS`.
        question: The text, without the options.
        options: The possible answers, in the order of their letters.
        answer: The letter of the right option.
        design: The sizes of the design that it is about.
    """

    kind: str
    question: str
    options: list[str]
    answer: str
    design: dict[str, int]


Draft = tuple[str, str, list[str]]  # A question's text, its right option, and its wrong options.
Draws = Iterator[float]  # An endless supply of seeded random numbers from 0 to 1.


def _pick(draws: Draws, choices: Sequence[Any]) -> Any:
    return choices[int(next(draws) * len(choices))]


def _shuffled(draws: Draws, items: Sequence[Any]) -> list[Any]:
    return sorted(items, key=lambda _: next(draws))


def _with_unit(objective: str, value: float) -> str:
    """Write an area in whole mm², or a time in milliseconds with three significant digits."""
    if objective == AREA:
        return f"{value:.0f} mm²"
    milliseconds = float(f"{1000 * value:.3g}")
    return f"{milliseconds:g} ms"


def _totals(model: Model, design: Design) -> dict[str, float]:
    return {name: sum(parts.values()) for name, parts in model_parts(model, design).items()}


def _introduction(model: Model, design: Design) -> str:
    """Describe a design and the workload. Every question opens with this."""
    sizes = ", ".join(f"{name} {design[name]}" for name in SIZES)
    workload = ", ".join(f"{key} {value}" for key, value in asdict(model.workload).items())
    return (
        f"A GPU at 1.41 GHz has {sizes}. Each of a core's sublanes has a square systolic array and "
        "a vector unit; a memory channel moves 410 GB/s, and a link 25 GB/s each way. It runs one "
        f"transformer layer in FP16, with {workload}."
    )


def _neighbours(design: Design) -> list[Design]:
    """List the designs that differ from this one by one step in one size."""
    neighbours: list[Design] = []
    for name, values in SIZES.items():
        current = values.index(design[name])
        for index in (current - 1, current + 1):
            if 0 <= index < len(values):
                neighbours.append({**design, name: values[index]})
    return neighbours


def _bottleneck(model: Model, design: Design, draws: Draws, _answer_index: int) -> Draft | None:
    """Ask which resource takes most of a time. The runner-up is always one of the options."""
    objective = _pick(draws, list(PHASES))
    parts = model_parts(model, design)[objective]
    first, second, *rest = sorted(parts, key=lambda resource: -parts[resource])
    if parts[first] < _BOTTLENECK_LEAD * parts[second]:
        return None
    wrong = _shuffled(draws, [second, *_shuffled(draws, rest)[: _OPTIONS - 2]])
    text = (
        f"{_introduction(model, design)} What takes the largest part of the "
        f"{_OBJECTIVE_NAMES[objective]}?"
    )
    return text, RESOURCES[first], [RESOURCES[resource] for resource in wrong]


def _prediction(model: Model, design: Design, draws: Draws, answer_index: int) -> Draft | None:
    """Ask for a time or the area after one step in one size. The options are in ascending order."""
    objective, changed = _pick(draws, PERFORMANCE), _pick(draws, _neighbours(design))
    before, after = _totals(model, design)[objective], _totals(model, changed)[objective]
    # After a small change, the option that is nearest to the old figure would be an easy guess.
    if 1 / _OPTION_RATIO < after / before < _OPTION_RATIO:
        return None
    wrong = [
        after * _OPTION_RATIO ** (index - answer_index)
        for index in range(_OPTIONS)
        if index != answer_index
    ]
    text = (
        f"{_introduction(model, design)} Its {_OBJECTIVE_NAMES[objective]} is "
        f"{_with_unit(objective, before)}. What is it after the change "
        f"{describe_changes(changed, design)}?"
    )
    return text, _with_unit(objective, after), [_with_unit(objective, value) for value in wrong]


def _tuning(model: Model, design: Design, draws: Draws, _answer_index: int) -> Draft | None:
    """Ask which of four changes lowers a time most, while adding at most 10% to the area."""
    objective, before = _pick(draws, list(PHASES)), _totals(model, design)
    area_limit = round(1.1 * before[AREA])
    candidates = _shuffled(draws, _neighbours(design))[:_OPTIONS]
    times = []
    for candidate in candidates:
        after = _totals(model, candidate)
        times.append(after[objective] if after[AREA] <= area_limit else float("inf"))
    best, second = sorted(times)[:2]
    # The best change must be 5% ahead of the next best, and of changing nothing.
    if 1.05 * best > min(second, before[objective]):
        return None
    parts = model_parts(model, design)[objective]
    shares = ", ".join(f"{part} {time / before[objective]:.0%}" for part, time in parts.items())
    text = (
        f"{_introduction(model, design)} Its area is {before[AREA]:.0f} mm², and its "
        f"{_OBJECTIVE_NAMES[objective]} goes to {shares}. Which change lowers that time most, and "
        f"keeps the area within {area_limit} mm²?"
    )
    options = [describe_changes(candidate, design) for candidate in candidates]
    answer = options.pop(times.index(best))
    return text, answer, options


# Each of these functions drafts a question about a design. Its last argument is the index that the
# right option will have. It returns None if the question would have no clear answer.
_DRAFTERS: dict[str, Callable[[Model, Design, Draws, int], Draft | None]] = {
    "bottleneck": _bottleneck,
    "prediction": _prediction,
    "tuning": _tuning,
}


def _questions_of_kind(model: Model, kind: str, seed: int) -> Iterator[Question]:
    """Draw designs until they have given enough clear and distinct questions of one kind.

    So that guessing gains little, every letter is right equally often, and no one text is the right
    answer to more than about a quarter of the questions.
    """
    draws = (uniform_list(seed, f"questions {kind}", 1, index)[0] for index in itertools.count())
    answer_indices = _shuffled(draws, [index % _OPTIONS for index in range(COUNTS[kind])])
    answer_counts, texts = Counter[str](), set[str]()
    for _ in range(_MAX_DESIGNS):
        design = {**A100, **{name: _pick(draws, values) for name, values in SIZES.items()}}
        answer_index = answer_indices[len(texts)]
        draft = _DRAFTERS[kind](model, design, draws, answer_index)
        if draft is None:
            continue
        text, answer, wrong = draft
        if text not in texts and answer_counts[answer] < COUNTS[kind] / _OPTIONS:
            texts.add(text)
            answer_counts[answer] += 1
            yield Question(
                kind=kind,
                question=text,
                options=[*wrong[:answer_index], answer, *wrong[answer_index:]],
                answer=string.ascii_uppercase[answer_index],
                design={name: design[name] for name in SIZES},
            )
            if len(texts) == COUNTS[kind]:
                return
    raise OptionError(f"this model and workload give too few {kind} questions with a clear answer")


def write_questions(model: Model, seed: int, path: Path) -> None:
    """Write the benchmark for `model` to `path` as JSON Lines. `seed` picks the designs."""
    lines = []
    with progress("questions", sum(COUNTS.values())) as advance:
        for kind in COUNTS:
            for question in _questions_of_kind(model, kind, seed):
                lines.append(json.dumps({"version": VERSION, **asdict(question)}) + "\n")
                advance(1)
    with new_file(path) as draft:
        draft.write_text("".join(lines), encoding="utf-8")


def _parse_question(line: str) -> Question:
    """Read one line of the file. An answer that names no option raises `KeyError`."""
    data = json.loads(line)
    if data["version"] > VERSION:
        raise OptionError("these questions have a later format than this release reads")
    texts = {key: str(data[key]) for key in ("kind", "question", "answer")}
    options = [str(option) for option in data["options"]]
    letters = list(string.ascii_uppercase[: len(options)])
    if len(options) > len(letters) or texts["answer"] not in letters:
        raise KeyError
    return Question(options=options, design=data.get("design", {}), **texts)


def read_questions(path: Path) -> list[Question]:
    """Read the questions in a file from `write_questions`. Any other file raises `OptionError`."""
    if path.stat().st_size > _MAX_BYTES:
        raise OptionError(f"{path} is too large for questions: the limit is 64 MiB")
    questions = []
    for line_number, line in enumerate(read_text(path, OptionError).split("\n"), 1):
        if not line.strip():
            continue
        try:
            questions.append(_parse_question(line))
        except (json.JSONDecodeError, KeyError, TypeError, RecursionError):
            raise OptionError(
                f"line {line_number} of {path} is not a question, as `stuckat dse questions` "
                "writes them"
            ) from None
    if not questions:
        raise OptionError(f"{path} holds no question")
    return questions


def score(llm: Endpoint, questions: Sequence[Question]) -> list[dict[str, Any]]:
    """Put `questions` to the language model `llm`, and give its accuracy on each kind.

    A finished reply that names no option is wrong, and also counts as `unanswered`. A question
    whose reply was cut off, or that got none, is neither right nor wrong: it counts only as
    `left_out`.

    Returns:
        A row for each kind that got any finished reply. `questions` counts those replies, and `low`
        and `high` are the 95% interval of `accuracy`.
    """
    tallies: dict[str, Counter[str]] = {}
    without_reply = 0  # How many consecutive questions have got no reply.
    with progress("asking", len(questions)) as advance:
        for question in questions:
            choice, outcome = llm.choose(question.question, question.options, insist=True)
            without_reply = 0 if outcome in REPLIED else without_reply + 1
            if without_reply == _MAX_WITHOUT_REPLY:
                break
            if outcome in FINISHED:
                is_right = choice is not None and string.ascii_uppercase[choice] == question.answer
                tally = tallies.setdefault(question.kind, Counter())
                tally.update(questions=1, right=int(is_right), unanswered=int(outcome != ANSWERED))
            advance(1)
    rows = []
    for kind, tally in tallies.items():
        low, high = binomtest(tally["right"], tally["questions"]).proportion_ci()
        total = sum(question.kind == kind for question in questions)
        rows.append(
            {
                "kind": kind,
                **tally,
                "left_out": total - tally["questions"],
                "accuracy": tally["right"] / tally["questions"],
                "low": float(low),
                "high": float(high),
            }
        )
    return rows
