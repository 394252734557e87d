"""Send one prompt to an OpenAI-compatible server, and turn whatever happens into a `Reply`.

`Endpoint` in `client.py` is the only caller. The requests go through the `openai` package, with a
transport of our own that sends nothing but the request's body and the key in `STUCKAT_LLM_KEY`. If
the server's error text quotes that key, the key is masked before the user sees the text.
"""

import json
import os
import re
import ssl
import time
import urllib.parse
from typing import Any

import httpx2
import openai

from stuckat.core.errors import OptionError, ToolError
from stuckat.core.files.text import decode_text
from stuckat.core.workers.progress import print_status
from stuckat.dse.llm.replies import (
    CUT_OFF,
    RATE_LIMIT,
    REFUSED,
    TIMEOUT,
    UNREACHABLE,
    Reply,
    parse_reply,
)

KEY_VARIABLE = "STUCKAT_LLM_KEY"
_MAX_REPLY_BYTES = 1 << 20
_MAX_SHOWN_CHARS = 300
_KEY_PART_CHARS = 8  # A word that shares this many consecutive characters with the key is hidden.
_RETRY_HEADERS = ("Retry-After", "Retry-After-Ms")
# Some models refuse these settings. Each pattern matches the error text of such a refusal. The word
# "context" is included because servers refuse a token limit that exceeds the model's context.
_REFUSAL_PATTERNS = {
    "temperature": re.compile("temperature", re.I),
    "max_completion_tokens": re.compile(r"max_(completion_|new_)?tokens|context", re.I),
}


class _TooLongError(openai.OpenAIError):
    """The reply is over our limit on size.

    This is an `OpenAIError` because the `openai` client passes those on without trying again.
    """


class _Transport(httpx2.HTTPTransport):
    """Send only the body of each request, to one address, and bound the reply's size and time.

    The `openai` client takes keys and headers from `OPENAI_*` variables. Those are meant for
    OpenAI, but the address may be anyone's server, so none of the client's headers is sent.
    """

    def __init__(self, url: httpx2.URL, key: str, timeout_s: float) -> None:
        super().__init__(verify=ssl.create_default_context(), trust_env=False)
        self._url, self._timeout_s = url, timeout_s
        self._headers = {"Content-Type": "application/json", "User-Agent": "stuckat"}
        self._headers["Accept-Encoding"] = "identity"
        if key:
            self._headers["Authorization"] = f"Bearer {key}"

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        deadline = time.monotonic() + self._timeout_s
        bare_request = httpx2.Request(
            "POST",
            self._url,
            headers=self._headers,
            content=request.read(),
            extensions={"timeout": httpx2.Timeout(self._timeout_s).as_dict()},
        )
        response, body = super().handle_request(bare_request), bytearray()
        try:
            for chunk in response.iter_raw():
                body += chunk
                if len(body) > _MAX_REPLY_BYTES:
                    raise _TooLongError
                if time.monotonic() > deadline:
                    raise httpx2.ReadTimeout("the reply is too slow")
        finally:
            response.close()
        headers = {
            name: response.headers[name] for name in _RETRY_HEADERS if name in response.headers
        }
        return httpx2.Response(response.status_code, headers=headers, content=bytes(body))


def _completions_url(address: str) -> httpx2.URL:
    """Add "/chat/completions" to the address from `--llm`, unless it already ends with that."""
    try:
        parts = urllib.parse.urlsplit(address.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
        path = parts.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        return httpx2.URL(parts._replace(path=path, fragment="").geturl())
    except (ValueError, httpx2.InvalidURL):
        raise OptionError(
            f"--llm must be an address such as http://HOST:PORT/v1, not {address!r}"
        ) from None


def _explanation(error: openai.APIStatusError) -> str:
    """Give the reason in an error's body: its message if it has one, or else all of it."""
    message = error.body.get("message") if isinstance(error.body, dict) else error.body
    return message if isinstance(message, str) else error.response.text


class Chat:
    """A connection to one model on one server. It uses no proxy, and follows no redirect.

    Args:
        address: The server's address, such as "http://HOST:PORT/v1".
        model: The name of the model to ask for.
        timeout_s: How long to wait for each reply.
        max_tokens: The most tokens in a reply, including the model's thinking.

    Raises:
        OptionError: The address is not an HTTP or HTTPS URL, or the key cannot go in a header.
    """

    def __init__(self, address: str, model: str, timeout_s: float, max_tokens: int) -> None:
        url = _completions_url(address)
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise OptionError(f"{KEY_VARIABLE} must hold one line of ASCII; copy the key again")
        self._model, self._timeout_s = model, timeout_s
        self._settings: dict[str, Any] = {"temperature": 0, "max_completion_tokens": max_tokens}
        transport = _Transport(url, self._key, timeout_s)
        self._client = openai.OpenAI(
            base_url=str(url.copy_with(path="/", query=None, userinfo=b"")),
            api_key="unused",  # The client insists on one. Only the transport has the real key.
            timeout=timeout_s,
            http_client=httpx2.Client(transport=transport, trust_env=False, follow_redirects=False),
        )

    def ask(self, prompt: str, retries: int) -> Reply:
        """Send `prompt`, and give the reply or the way in which the request failed.

        A request that times out or finds the server busy is sent again, up to `retries` times. The
        client first waits for as long as `Retry-After` says, if that is at most two minutes.
        """
        reply = self._ask(prompt, retries)
        return reply._replace(problem=self._printable(reply.problem))

    def _ask(self, prompt: str, retries: int) -> Reply:
        try:
            body = self._post(prompt, retries)
        except _TooLongError:
            return Reply(CUT_OFF, problem="the reply is over 1 MiB")
        except openai.APITimeoutError:
            problem = f"no reply within {self._timeout_s:g} s; raise --llm-timeout"
            return Reply(TIMEOUT, problem=problem)
        except openai.APIConnectionError as error:
            return Reply(UNREACHABLE, problem=str(error.__cause__ or error))
        except openai.APIStatusError as error:
            if error.status_code in (400, 422) and self._drop_refused_settings(error):
                return self._ask(prompt, retries)
            status = f"HTTP {error.status_code} {error.response.reason_phrase}".strip()
            problem = ": ".join(filter(None, [status, _explanation(error)]))
            return Reply(RATE_LIMIT if error.status_code == 429 else REFUSED, problem=problem)
        try:
            text = decode_text(body, "the server's reply", ToolError)
        except ToolError:
            return Reply(REFUSED, problem="the server's reply is not UTF-8 text")
        try:
            return parse_reply(json.loads(text), self._settings.get("max_completion_tokens"))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return Reply(REFUSED, problem=f"the server's reply is not a chat completion: {text}")

    def _post(self, prompt: str, retries: int) -> bytes:
        self._client.max_retries = retries
        response = self._client.chat.completions.with_raw_response.create(
            model=self._model,
            messages=[{"role": "user", "content": prompt}],
            extra_body=self._settings,
            # The transport drops the client's headers anyway. They are left out here too, because a
            # malformed header from the environment would raise an error before the transport ran.
            extra_headers=dict.fromkeys(self._client.default_headers, openai.omit),
        )
        return response.http_response.content

    def _drop_refused_settings(self, error: openai.APIStatusError) -> bool:
        """If `error` refuses one of our settings, stop sending that setting and return True."""
        reason = _explanation(error)
        for name in self._settings:
            if name == error.param or _REFUSAL_PATTERNS[name].search(reason):
                value = self._settings.pop(name)
                print_status(
                    f"the LLM's server refuses {name}={value}, so its own "
                    f"default is used ({self._printable(reason)})"
                )
                return True
        return False

    def _printable(self, text: str) -> str:
        """Make one short line of a server's text, without the key or any long part of it."""
        key_parts = {
            word[start : start + _KEY_PART_CHARS]
            for word in self._key.split()
            for start in range(max(len(word) - _KEY_PART_CHARS, 0) + 1)
        }
        plain = "".join(
            char if char.isprintable() else " " for char in text[: 10 * _MAX_SHOWN_CHARS]
        )
        words = (
            "***" if any(part in word for part in key_parts) else word for word in plain.split()
        )
        return " ".join(words)[:_MAX_SHOWN_CHARS]
