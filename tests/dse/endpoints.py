"""A local OpenAI-compatible server, for testing how `stuckat dse` uses language models.

`serving` runs the server on the loopback interface. A test scripts its replies with `completion`
and `error`, or has a real model write them with `small_model`.
"""

import collections
import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


Request = collections.namedtuple("Request", "path authorization body headers")


def completion(text, finish_reason="stop", usage=None, **fields):
    """Give the HTTP status and the body of a chat completion. `fields` go into its message."""
    choice = {"message": {"role": "assistant", "content": text, **fields}}
    return 200, json.dumps({"choices": [choice | {"finish_reason": finish_reason}], "usage": usage})


def error(status, message, **fields):
    """Give the HTTP status and the body of an error, in OpenAI's format."""
    return status, json.dumps({"error": {"message": message, **fields}})


def record_sleeps(monkeypatch):
    """Make `time.sleep` return at once, and give a list that collects the seconds asked of it."""
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    return waits


@contextlib.contextmanager
def serving(answer, refuse=lambda _: None, headers=None):
    """Run a server for the length of a `with` block.

    Args:
        answer: Takes a prompt, and gives the status and the body of the reply.
        refuse: Takes a request's JSON. If it gives a status and a body, they are sent instead.
        headers: The headers of every reply.

    Yields:
        The command-line options that point at the server, and a list of the requests so far.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(Request(self.path, self.headers["Authorization"], body, self.headers))
            status, text = refuse(body) or answer(body["messages"][-1]["content"])
            with contextlib.suppress(OSError):  # The client may have stopped waiting.
                self.send_response(status)
                for name, value in (headers or {}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/v1"
            yield ("--llm", url, "--llm-model", "any"), requests
        finally:
            server.shutdown()


def small_model(context=700, tokens=6):
    """Give an `answer` for `serving` that runs a real model, and replies with `tokens` tokens.

    Like many servers, it refuses a prompt of more than `context` tokens.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype="float32")

    def answer(prompt):
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        if (length := inputs["input_ids"].shape[1]) > context:
            return 400, "{}"
        reply = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, length:]
        # We cut the reply short but report it as finished, because its first tokens are the answer.
        return completion(tokenizer.decode(reply, skip_special_tokens=True))

    return answer
