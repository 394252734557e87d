"""`Endpoint`, through which a design search or `stuckat dse score` asks a language model.

A failed request raises no error. `Endpoint` counts it and returns its outcome, such as "timeout",
so that a search can go on without the model's advice. `chat.py` does the sending.
"""

import string
from collections import Counter
from collections.abc import Sequence

from stuckat.core.extras import require_extra
from stuckat.dse.llm.replies import ANSWERED, BAD_REPLY, NOT_ASKED, REPLIED, Reply, chosen_option

# After this many prompts in a row get no reply, only one prompt in this many is sent.
_BACK_OFF_AFTER = 5
_RETRIES = 1  # For a question that the search's own rules can answer instead.
_INSISTENT_RETRIES = 5  # For a question that only the model can answer, as in `dse score`.


class Endpoint:
    """A language model on a server, with a count of how the requests to it have ended.

    Args:
        url: The server's address, such as "http://HOST:PORT/v1".
        model: The name of the model to ask for.
        timeout_s: How long to wait for each reply.
        max_tokens: The most tokens in a reply, including the model's thinking.

    Attributes:
        counts: How often each outcome has occurred. `replies.py` lists the outcomes.
    """

    def __init__(self, url: str, model: str, timeout_s: float, max_tokens: int) -> None:
        require_extra("dse", "openai")
        from stuckat.dse.llm.chat import Chat  # The `openai` package takes a second to import.

        self._chat = Chat(url, model, timeout_s, max_tokens)
        self._failures = 0
        self._last_problems: dict[str, str] = {}
        self.counts = Counter[str]()

    def ask(self, prompt: str, *, insist: bool = False) -> Reply:
        """Send a prompt, and give the reply.

        This does not update `counts`, because only the caller knows whether a reply is usable.

        Args:
            prompt: The whole text to send.
            insist: Retry more often, and send the prompt even if the server has kept failing.
        """
        keeps_failing = self._failures >= _BACK_OFF_AFTER
        is_due = (self._failures + 1) % _BACK_OFF_AFTER == 0
        if keeps_failing and not is_due and not insist:
            reply = Reply(NOT_ASKED)
        else:
            reply = self._chat.ask(prompt, _INSISTENT_RETRIES if insist else _RETRIES)
        self._failures = 0 if reply.outcome in REPLIED else self._failures + 1
        if reply.problem:
            self._last_problems[reply.outcome] = reply.problem
        return reply

    def choose(
        self, question: str, options: Sequence[str], *, insist: bool = False
    ) -> tuple[int | None, str]:
        """Ask a multiple-choice question, and count the outcome.

        Args:
            question: The question, without its options.
            options: Up to 26 answers, which are listed under the letters A, B, C and so on.
            insist: As in `ask`.

        Returns:
            The index of the option that the model chose (None if it chose none), and the outcome.
        """
        lines = [
            f"{letter}) {option}"
            for letter, option in zip(string.ascii_uppercase, options, strict=False)
        ]
        reply = self.ask("\n".join([question, *lines, "Answer with one letter."]), insist=insist)
        choice = chosen_option(reply.text, len(options))
        outcome = BAD_REPLY if reply.outcome == ANSWERED and choice is None else reply.outcome
        self.counts[outcome] += 1
        return choice, outcome

    def summary(self) -> str:
        """Say in one line how often each outcome occurred, and its latest error message."""
        parts = []
        for outcome, count in self.counts.most_common():
            part = f"{count:,} {outcome.replace('_', ' ')}"
            problem = self._last_problems.get(outcome)
            parts.append(f"{part} (last: {problem})" if problem else part)
        return f"the LLM: {', '.join(parts) or 'never asked'}"
