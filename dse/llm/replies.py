"""What a language model replied: whether it finished, and what it said after thinking."""

import re
import string
from typing import Any, NamedTuple

# How asking went. A search's log stores these words.
ANSWERED = "answered"
BAD_REPLY = "bad_reply"  # The model finished, and gave nothing that we can use.
CUT_OFF = "cut_off"  # The reply ended before the model had finished.
TIMEOUT = "timeout"
RATE_LIMIT = "rate_limit"
REFUSED = "refused"
UNREACHABLE = "unreachable"
NOT_ASKED = "not_asked"
FINISHED = (ANSWERED, BAD_REPLY)
REPLIED = (*FINISHED, CUT_OFF)

# The values of `finish_reason` with which servers say that the model ended its own turn.
_OWN_ENDINGS = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls")
_THOUGHT_START = re.compile(r"<(?:think|thinking|thought)>|\[THINK\]|<\|channel\|>analysis")
_THOUGHT_END = re.compile(
    r"</(?:think|thinking|thought)>|\[/THINK\]|<\|channel\|>final<\|message\|>"
)
_ANSWER = r"(?:\b(?i:answer) (?i:is)|\b(?i:answer)\W*:|\\boxed(?:\{\\text\w*)?|<answer>)"
_LETTER = r"\W*(?i:option )?([A-Z]\b(?!['\u2019]| would| think)|[a-z](?=\W*$))"
# The ways of naming an option, the most explicit first. Of a statement, the last one counts.
_STATED_ANSWER = re.compile(_ANSWER + _LETTER, re.M)
_BARE_LINE = re.compile(r"^\W*(?i:option )?([A-Za-z])\W*$", re.M)
_STATED_CHOICE = re.compile(rf"\b(?i:choice|option) (?i:is){_LETTER}", re.M)
_LISTED = re.compile(r"^\W*(?i:option )?([A-Za-z])(?:[).:*\]]| - |\s*$)", re.M)
# "A" and "I" before a word are English, unless that word is "is".
_MENTIONED = re.compile(r"(?<![\w'\u2019-])([B-HJ-Z]|[AI](?! (?!is\b)\w))(?![\w'\u2019-])")
_DENIAL = re.compile(r"\b(?:no|not|cannot|never|neither|wrong|incorrect)\b|n\Wt\b", re.I)


class Reply(NamedTuple):
    how: str
    text: str = ""  # what the model said after thinking; empty unless it answered
    problem: str = ""  # what went wrong, for the user


def reply_in(completion: Any, max_tokens: int | None) -> Reply:
    """Read a chat completion's JSON. Other JSON raises the error of the lookup that fails.

    A model's thinking is never its answer, whether it comes in a field of its own or between tags.
    A chat template may have opened the tag in the prompt, so that the reply only closes it. If such
    a reply is cut off it has no tag at all, and only the server's account shows that.
    """
    choice = completion["choices"][0]
    message, ending = choice["message"], str(choice.get("finish_reason") or "stop").lower()
    # A server that ignores the limit may pass it. One that stops exactly there has applied it.
    used = (completion.get("usage") or {}).get("completion_tokens")
    if ending == "length" or (max_tokens is not None and used == max_tokens):
        problem = "a reply ran out of tokens; raise --llm-max-tokens, or the server's own limit"
        return Reply(CUT_OFF, problem=problem)
    if ending not in _OWN_ENDINGS:
        return Reply(CUT_OFF, problem=f"the server ended a reply, for the reason {ending}")
    content = message.get("content")
    if content is None and (message.get("refusal") or message.get("tool_calls")):
        return Reply(BAD_REPLY)
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] == "text") or None
    *thoughts, text = _THOUGHT_END.split(content or "")
    has_thought = thoughts or message.get("reasoning") or message.get("reasoning_content")
    if content is None or _THOUGHT_START.search(text) or (has_thought and not text.strip()):
        return Reply(CUT_OFF, problem="a reply ended before its answer began")
    return Reply(ANSWERED, text.strip())


def letter_in(text: str, count: int) -> int | None:
    """Give the option that a text last states as its answer, or else the only one that it names."""
    named = (
        _STATED_ANSWER.findall(text)[-1:]
        or _BARE_LINE.findall(text)
        or _STATED_CHOICE.findall(text)[-1:]
        or _LISTED.findall(text)
        or ([] if _DENIAL.search(text) else _MENTIONED.findall(text))
    )
    own = {string.ascii_uppercase.index(letter.upper()) for letter in named}
    return own.pop() if len(own) == 1 and max(own) < count else None
