"""The client for language models, tested through `stuckat dse score` against a local server.

The tests cover how each kind of reply is scored, how the client retries, and that it neither sends
nor prints a key where it should not.
"""

import itertools
import json
import os
import subprocess
import sys
import threading

import pytest

from endpoints import completion, error, record_sleeps, serving
from support import run

KEY = "sk-0123456789abcdefghij"
THOUGHT = "The answer is A. But wait, let me"


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    monkeypatch.delenv("STUCKAT_LLM_KEY", raising=False)
    return record_sleeps(monkeypatch)


@pytest.fixture
def questions(tmp_path):
    """Write two questions, with the texts "first" and "second". The answer to both is B."""
    common = {"version": 1, "kind": "tuning", "options": ["w", "x", "y", "z"], "answer": "B"}
    lines = [json.dumps(common | {"question": name}) + "\n" for name in ("first", "second")]
    path = tmp_path / "questions.jsonl"
    path.write_text("".join(lines))
    return path


def score_second(questions, reply, *more_options):
    """Score a server that gets the first question right, and gives `reply` to the second."""

    def answer(prompt):
        return completion("B") if prompt.startswith("first") else reply

    with serving(answer) as (options, _):
        result = run("dse", "score", questions, *options, *more_options, "--json")
    (row,) = json.loads(result.stdout)
    return row, result


# Replies in which the model did not finish an answer. Each must be left out of the score.
NO_ANSWER = {
    "cut off inside a think tag": completion(f"<think>{THOUGHT}", "length"),
    "inside a think tag, though reported as finished": completion(f"<think>{THOUGHT}"),
    "cut off in a tag that the prompt opened": completion(THOUGHT, "length"),
    "cut off just after the right letter": completion("The answer is B. But wait,", "length"),
    "at the token limit, with no finish reason": completion(
        THOUGHT, None, {"completion_tokens": 32768}
    ),
    "cut off after the thinking": completion("Hmm.</think>The answer", "length"),
    "thinking and nothing else": completion("The answer is B.</think>\n"),
    "cut off during hidden reasoning": completion("", "length"),
    "cut off in the reasoning field": completion(None, "length", reasoning_content=THOUGHT),
    "only a reasoning field, though reported as finished": completion("", reasoning=THOUGHT),
    "null content": completion(None),
    "stopped by a content filter": completion("A", "content_filter"),
    "aborted by the server": completion("A", "abort"),
    "over our limit on size": completion("A" + " " * (1 << 20)),
    "a web page": (200, "<html>Sign in</html>"),
    "an error with status 200": error(200, "the provider is down"),
    "no choices": (200, '{"choices": []}'),
}


@pytest.mark.parametrize("case", NO_ANSWER)
def test_a_reply_that_is_unfinished_is_neither_right_nor_wrong(questions, case):
    row, result = score_second(questions, NO_ANSWER[case])
    assert (row["questions"], row["right"], result.exit_code) == (1, 1, 1)
    assert row["left_out"] == 1
    assert "1 of 2 questions got no finished reply" in result.stderr


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        (completion(f"<think>{THOUGHT}</think>B"), True),
        (completion(f"{THOUGHT}</think>\n\nB"), True),
        (completion(f"[THINK]{THOUGHT}[/THINK]B"), True),
        (completion("B", reasoning_content=THOUGHT), True),
        (completion([{"type": "thinking", "text": THOUGHT}, {"type": "text", "text": "B"}]), True),
        (completion("B", None), True),
        (completion("B", usage={"completion_tokens": 40000}), True),
        (completion("The answer is B.</think>C"), False),
        (completion("I do not know.", reasoning="The answer is B."), False),
        (completion(None, refusal="I cannot help with that."), False),
    ],
)
def test_a_finished_reply_is_judged_by_what_follows_its_thinking(questions, reply, right):
    row, result = score_second(questions, reply)
    assert (row["questions"], row["right"], result.exit_code) == (2, 1 + right, 0)


def test_a_model_that_is_always_cut_off_gets_no_score_and_the_error_names_the_option(questions):
    with serving(lambda _: completion("", "length")) as (options, requests):
        result = run("dse", "score", questions, *options, "--llm-max-tokens", 50)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "2 cut off" in result.stderr
    assert "raise --llm-max-tokens" in result.stderr
    assert [request.body["max_completion_tokens"] for request in requests] == [50, 50]


def refuse_like_an_openai_reasoning_model(body):
    if "max_tokens" in body:
        return error(400, "Use 'max_completion_tokens' instead.", param="max_tokens")
    if body.get("temperature", 1) != 1:
        return error(400, "Only the default (1) value is supported.", param="temperature")
    return None


def refuse_like_vllm_with_a_short_context(body):
    if body.get("max_completion_tokens", 0) > 4096:
        return 400, json.dumps({"message": "This model's maximum context length is 4096 tokens."})
    return None


@pytest.mark.parametrize(
    ("refuse", "kept", "request_count"),
    [
        (lambda _: None, {"temperature": 0, "max_completion_tokens": 32768}, 2),
        (refuse_like_an_openai_reasoning_model, {"max_completion_tokens": 32768}, 3),
        (refuse_like_vllm_with_a_short_context, {"temperature": 0}, 3),
    ],
)
def test_a_setting_is_sent_until_the_server_refuses_it(questions, refuse, kept, request_count):
    with serving(lambda _: completion("B"), refuse) as (options, requests):
        result = run("dse", "score", questions, *options, "--json")
    assert [row["right"] for row in json.loads(result.stdout)] == [2]
    assert len(requests) == request_count
    body = requests[-1].body
    assert {key: body[key] for key in body if key not in ("model", "messages")} == kept
    assert result.stderr.count("so its own default is used") == request_count - 2


@pytest.mark.parametrize(
    "reply",
    [
        error(401, f"No such key: '{KEY}'.\x1b[2J"),
        error(401, f"No such key: {KEY[:12]}..."),
        error(400, f"No such key: {KEY}, for a temperature"),
        error(200, f"No such key: {KEY}"),
        (403, f"No such key: Bearer {KEY}"),
        (404, json.dumps({"detail": f"No such key: {KEY}"})),
        (500, "No such key: " + "x" * 250 + KEY),
    ],
)
def test_an_errors_body_is_shown_without_the_key(questions, monkeypatch, reply):
    monkeypatch.setenv("STUCKAT_LLM_KEY", KEY)
    with serving(lambda _: reply) as (options, _):
        result = run("dse", "score", questions, *options)
    assert result.exit_code == 2
    assert "No such key: " in result.stderr
    assert KEY[:8] not in result.output
    assert "\x1b" not in result.output


def test_a_key_that_no_header_can_hold_is_refused_without_being_shown(questions, monkeypatch):
    monkeypatch.setenv("STUCKAT_LLM_KEY", f"{KEY}\nmore")
    with serving(lambda _: completion("B")) as (options, requests):
        result = run("dse", "score", questions, *options)
    assert (result.exit_code, requests) == (2, [])
    assert "STUCKAT_LLM_KEY must hold one line" in result.stderr
    assert KEY not in result.output


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_is_given_the_time_that_it_asks_for(questions, waits, status):
    replies = itertools.chain([(status, "")], itertools.repeat(completion("B")))
    with serving(lambda _: next(replies), headers={"Retry-After": "17"}) as (options, _):
        assert run("dse", "score", questions, *options).exit_code == 0
    assert waits == [pytest.approx(17, abs=1)]


def test_the_client_does_not_obey_a_request_to_wait_for_a_day(questions, waits):
    with serving(lambda _: (503, ""), headers={"Retry-After": "86400"}) as (options, _):
        assert run("dse", "score", questions, *options).exit_code == 2
    assert sum(waits) <= 120


def test_a_server_that_never_replies_is_reported_as_a_timeout(questions):
    done = threading.Event()
    with serving(lambda _: done.wait() and completion("B")) as (options, _):
        result = run("dse", "score", questions, *options, "--llm-timeout", 0.02)
        done.set()
    assert result.exit_code == 2
    assert "2 timeout (last: no reply within 0.02 s; raise --llm-timeout)" in result.stderr


def test_a_redirect_is_not_followed(questions):
    with (
        serving(lambda _: completion("B")) as ((_, elsewhere, *_), stray_requests),
        serving(lambda _: (307, ""), headers={"Location": elsewhere}) as (options, requests),
    ):
        result = run("dse", "score", questions, *options)
    assert (result.exit_code, len(requests), stray_requests) == (2, 2, [])
    assert "HTTP 307" in result.stderr


def test_the_address_may_be_given_in_full_and_keeps_its_query(questions):
    with serving(lambda _: completion("B")) as ((_, url, *model), requests):
        run("dse", "score", questions, "--llm", f"{url}/chat/completions?api-version=1", *model)
    assert {request.path for request in requests} == {"/v1/chat/completions?api-version=1"}


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, KEY])
def test_nothing_from_the_environment_is_sent_but_our_own_key(questions, tmp_path, key):
    """Set each foreign credential to "theirs", and point each proxy and URL at a second server.

    No request may contain "theirs", and the second server must get no request.

    The command runs in a new process, because the client reads some variables when it is imported.
    """
    (tmp_path / ".netrc").write_text("default login theirs password theirs\n")
    names = ["API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"]
    names += ["API_TYPE", "API_VERSION"]
    variables = {f"OPENAI_{name}": "theirs" for name in names}
    variables |= {"AZURE_OPENAI_API_KEY": "theirs", "AZURE_OPENAI_AD_TOKEN": "theirs"}
    headers = ("Authorization", "Host", "User-Agent", "Content-Type", "Cookie", "X-Gateway-Key")
    variables["OPENAI_CUSTOM_HEADERS"] = "\n".join(f"{name}: theirs é" for name in headers)
    variables |= {"OPENAI_LOG": "debug", "HOME": str(tmp_path), "NETRC": str(tmp_path / ".netrc")}
    with (
        serving(lambda _: completion("B")) as ((_, elsewhere, *_), stray_requests),
        serving(lambda _: completion("B"), headers={"X-Request-Id": KEY}) as (options, requests),
    ):
        variables |= {"OPENAI_BASE_URL": elsewhere, "AZURE_OPENAI_ENDPOINT": elsewhere}
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            variables |= dict.fromkeys((name, name.upper()), elsewhere.removesuffix("/v1"))
        variables |= {"no_proxy": "", "NO_PROXY": ""}
        process = subprocess.run(
            [sys.executable, "-m", "stuckat", "dse", "score", questions, *options],
            env=os.environ | variables | ({"STUCKAT_LLM_KEY": key} if key else {}),
            capture_output=True,
            text=True,
        )
    assert (process.returncode, len(requests), stray_requests) == (0, 2, []), process.stderr
    for request in requests:
        assert request.authorization == (key and f"Bearer {key}")
        assert "theirs" not in f"{request.path} {request.headers} {request.body}"
    assert KEY not in process.stdout + process.stderr
