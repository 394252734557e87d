"""The two uses of a language model: advising a design search, and answering a benchmark.

In a search, the model is first asked a short test question. It is then asked for a *map* of which
parameters each time and area depends on. After that it chooses each *move*, the next design to try.
The benchmark is the multiple-choice questions that `stuckat dse questions` writes.

The tests cover how a reply's choice is read, how a search goes on when the model fails, and whether
the benchmark's questions and scores are right. `test_chat.py` covers the HTTP client.
"""

import functools
import itertools
import json
import re
from collections import Counter

import pytest

from endpoints import SMALL_MODEL, completion, error, record_sleeps, serving, small_model
from stuckat.dse.design.evaluator import model_parts
from stuckat.dse.design.space import SIZES
from stuckat.dse.gpu.layer import Model
from stuckat.dse.gpu.operators import RESOURCES
from stuckat.dse.llm.replies import chosen_option, parse_reply
from support import run


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    record_sleeps(monkeypatch)


def lines_of(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def after_the_test_question(answer):
    """Reply well to a search's first test question, and pass all later prompts to `answer`."""
    first = iter([completion("A")])
    return lambda prompt: next(first, None) or answer(prompt)


def explore(out, budget, *options):
    """Run a search that must succeed, and give the lines of its log and its stderr."""
    result = run("dse", "explore", "--out", out, "--budget", budget, *options)
    assert result.exit_code == 0, result.stderr
    return lines_of(out), result.stderr


def designs(lines):
    return [[line[name] for name in SIZES] for line in lines]


@pytest.mark.parametrize(
    ("reply", "index"),
    [
        ("B", 1),
        (" c) more cores", 2),
        ("**D**", 3),
        ("The answer is: C.", 2),
        ("Looking at the options:\nA) no\nAnswer: B", 1),
        ("The answer is B, because A is small.", 1),
        ("The correct choice is B.", 1),
        ("B - main memory", 1),
        ("So \\boxed{B}", 1),
        ("It cannot be option A.", None),
        ("The answer is a larger array.", None),
        ("A larger array would help.", None),
        ("A) one\nB) another", None),
        ("E", None),
        ("", None),
    ],
)
def test_a_reply_chooses_an_option_only_if_it_clearly_names_one(reply, index):
    assert chosen_option(reply, 4) == index


@pytest.mark.parametrize(
    "content",
    [
        "The correct answer is **B**.\n\nThe second-best option is C.",
        "B\n\nThe next best choice is C, which is slower.",
        "<thought>Maybe the answer is A</thought>B",
        "<|channel|>analysis<|message|>the answer is A? no.<|end|><|channel|>final<|message|>B",
        "B is correct.",
        "The answer is b",
        "\\boxed{\\text{B}}",
        "<answer>B</answer>",
        "Answer: I would pick B",
        "A larger buffer helps most, so B.",
    ],
)
def test_a_right_answer_counts_however_it_is_worded(content):
    message = {"choices": [{"message": {"content": content}, "finish_reason": "stop"}]}
    assert chosen_option(parse_reply(message, None).text, 4) == 1


def test_a_search_takes_the_models_moves_and_drops_its_false_dependencies(tmp_path, monkeypatch):
    monkeypatch.setenv("STUCKAT_LLM_KEY", "a-secret")
    claims = json.dumps({"time.links": ["links", "cores"], "area.sram": ["cores", "sram_kb", 7]})
    out = tmp_path / "log.jsonl"

    def answer(prompt):
        asks_for_the_map = "```python" in prompt
        return completion(claims if asks_for_the_map else "B")

    with serving(answer) as (options, requests):
        lines, stderr = explore(out, 12, *options)
    sent = {(request.path, request.authorization) for request in requests}
    assert sent == {("/v1/chat/completions", "Bearer a-secret")}
    assert "a-secret" not in out.read_text() + stderr
    _, source, *prompts = (request.body["messages"][0]["content"] for request in requests)
    assert "def _all_reduce" in source
    assert re.search(r"map has 4 of the \d+ true dependencies, and 2 false ones", stderr)
    moves = [line for line in lines if line["kind"] == "move"]
    assert len(moves) >= 3
    for line, prompt in zip(moves, prompts, strict=True):
        assert f"\nB) {line['reason']};" in prompt
        assert line["llm"] == "answered"


def test_every_failure_falls_back_to_the_rules_and_is_counted(tmp_path):
    failures = {
        "bad_reply": completion("I cannot say."),
        "rate_limit": (429, ""),
        "cut_off": completion("Perhaps the answer is B, but", "length"),
        "refused": (307, ""),
    }
    turns = itertools.cycle(failures.values())
    # The cache makes a request that is sent again fail in the same way.
    with serving(after_the_test_question(functools.cache(lambda _: next(turns)))) as (options, _):
        result = run("dse", "explore", "--out", tmp_path / "a.jsonl", "--budget", 13, *options)
    lines, stderr = lines_of(tmp_path / "a.jsonl"), result.stderr
    assert designs(lines) == designs(explore(tmp_path / "b.jsonl", 13)[0])
    asked = [line["llm"] for line in lines if line["kind"] == "move"]
    # The first failure went to the request for the map, so the moves begin with the second.
    assert asked == (list(failures) * 3)[1 : len(asked) + 1]
    assert len(asked) >= 4
    assert "the LLM gave no map (bad reply)" in stderr
    assert "2 bad reply" in stderr
    assert (result.exit_code, "the LLM chose none of the" in stderr) == (1, True)


@pytest.mark.slow
def test_an_endpoint_that_keeps_failing_is_asked_less_often(tmp_path):
    good = iter([completion("A")] * 3)
    with serving(lambda _: next(good, (404, ""))) as (options, requests):
        lines, stderr = explore(tmp_path / "log.jsonl", 40, *options)
    counts = Counter(line["llm"] for line in lines)
    assert counts["refused"] == len(requests) - 3 < counts["not_asked"]
    assert "HTTP 404" in stderr


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (error(401, "wrong key"), "HTTP 401 Unauthorized: wrong key"),
        (error(429, "no quota"), "no quota"),
        (completion("Let me think", "length"), "raise --llm-max-tokens"),
    ],
)
def test_an_endpoint_that_fails_from_the_start_stops_the_search_before_it_writes(
    tmp_path, reply, message
):
    with serving(lambda _: reply) as (options, _):
        result = run("dse", "explore", "--out", tmp_path / "log.jsonl", "--budget", 12, *options)
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert message in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first_model", "next_model", "resumes"),
    [
        ("one", "one", True),
        ("one", "another", False),
        ("one", None, False),
        (None, "one", False),
        ("unnamed", "one", True),
        ("unnamed", None, False),
    ],
)
def test_a_search_resumes_only_with_the_same_language_model(
    tmp_path, first_model, next_model, resumes
):
    out = tmp_path / "log.jsonl"
    with serving(lambda _: completion("B")) as (options, _):

        def search_with(model, budget):
            adviser = [*options[:-1], model] if model else []
            return run("dse", "explore", "--out", out, "--budget", budget, *adviser)

        assert search_with(first_model, 8).exit_code == 0
        # The first release did not log the model's name. Removing "unnamed" imitates such a log.
        text = out.read_text().replace(', "language model": "unnamed"', "")
        out.write_text(text)
        result = search_with(next_model, 10)
        if resumes:
            assert (result.exit_code, len(lines_of(out))) == (0, 10)
            assert out.read_text().startswith(text)
            result, text = search_with("a third", 12), out.read_text()
        assert (result.exit_code, out.read_text()) == (2, text)
        assert "differs in its language model" in result.stderr


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    """Write the whole benchmark, and give its path and its questions."""
    path = tmp_path_factory.mktemp("questions") / "questions.jsonl"
    assert run("dse", "questions", "--out", path).exit_code == 0
    return path, [json.loads(line) for line in path.read_text().splitlines()]


def right_option(row):
    return row["options"]["ABCD".index(row["answer"])]


def objective_in(question):
    if "first token" in question:
        return "ttft_s"
    return "tpot_s" if "per output" in question else "area_mm2"


@pytest.mark.slow
def test_the_questions_are_balanced_and_their_answers_agree_with_the_gpu_model(questions):
    _, rows = questions
    assert Counter(row["kind"] for row in rows) == {
        "bottleneck": 308,
        "prediction": 127,
        "tuning": 30,
    }
    assert max(Counter(row["answer"] for row in rows).values()) <= 117
    assert max(Counter(map(right_option, rows)).values()) <= 77
    assert all(len(set(row["options"])) == 4 for row in rows)
    for row in rows[::5]:
        asked = row["question"]
        key = objective_in(asked)

        def after(change, key=key, row=row):
            """Give the objective and the area, after the change that this text names."""
            name, value = re.search(r"(\w+) \d+ → (\d+)", change).groups()
            parts = model_parts(Model(), row["design"] | {name: int(value)})
            return sum(parts[key].values()), sum(parts["area_mm2"].values())

        if row["kind"] == "bottleneck":
            parts = model_parts(Model(), row["design"])[key]
            assert RESOURCES[max(parts, key=parts.get)] == right_option(row)
        elif row["kind"] == "prediction":
            number, unit = right_option(row).split()
            scale = 1000 if unit == "ms" else 1
            assert float(number) == pytest.approx(after(asked)[0] * scale, 0.01)
        else:
            limit = int(re.search(r"within (\d+)", asked)[1])
            fitting = [option for option in row["options"] if after(option)[1] <= limit]
            assert min(fitting, key=after) == right_option(row)


@pytest.mark.slow
def test_each_kind_of_question_is_scored_separately(questions):
    path, rows = questions
    known = {row["question"]: row for row in rows}

    def answer(prompt):
        row = known[prompt.partition("\n")[0]]
        return completion({"bottleneck": row["answer"], "prediction": "A"}.get(row["kind"], "?"))

    with serving(answer) as (options, _):
        scored = json.loads(run("dse", "score", path, *options, "--json").stdout)
    assert [(row["right"], row["unanswered"]) for row in scored] == [(308, 0), (32, 0), (0, 30)]
    assert "there is no default address" in run("dse", "score", path).stderr


def test_rate_limits_cost_no_accuracy_and_an_endpoint_that_dies_is_reported(questions):
    path, rows = questions
    known, calls = {row["question"]: row["answer"] for row in rows}, itertools.count()

    def answer(prompt):
        # Four requests in ten hit a rate limit, and so does every request after the hundredth.
        call = next(calls)
        if call % 10 < 4 or call >= 100:
            return 429, ""
        return completion(known[prompt.partition("\n")[0]])

    with serving(answer) as (options, _):
        result = run("dse", "score", path, *options, "--json")
    assert [(row["questions"], row["accuracy"]) for row in json.loads(result.stdout)] == [(60, 1)]
    assert (result.exit_code, "405 of 465 questions got no finished" in result.stderr) == (1, True)


@pytest.mark.slow
def test_a_real_small_model_advises_a_search(tmp_path):
    try:
        answer = small_model()
    except OSError:
        pytest.skip(f"cannot download {SMALL_MODEL}")
    with serving(answer) as (options, _):
        lines, stderr = explore(tmp_path / "log.jsonl", 9, *options, "--llm-timeout", 300)
    assert "the LLM gave no map (refused)" in stderr
    asked = [line["llm"] for line in lines if line["kind"] == "move"]
    assert "answered" in asked
    assert set(asked) <= {"answered", "bad_reply"}
    assert any(line["better"] for line in lines)
