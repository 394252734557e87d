"""OpenAI-compatible servers on the loopback interface: a scripted one, and a real small model."""

import collections
import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


Request = collections.namedtuple("Request", "path authorization body headers")


def completion(text, finish_reason="stop", usage=None, **fields):
    choice = {"message": {"role": "assistant", "content": text, **fields}}
    return 200, json.dumps({"choices": [choice | {"finish_reason": finish_reason}], "usage": usage})


def error(status, message, **fields):
    return status, json.dumps({"error": {"message": message, **fields}})


def waits_of_the_client(monkeypatch):
    """Give a list that gets the seconds of each wait, and do not wait."""
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    return waits


@contextlib.contextmanager
def serving(answer, refuse=lambda _: None, headers=None):
    """Yield the options that reach a server, and the requests that it gets.

    `answer` gives a status and a body for a prompt, unless `refuse` gives them for the JSON.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(Request(self.path, self.headers["Authorization"], body, self.headers))
            status, text = refuse(body) or answer(body["messages"][-1]["content"])
            with contextlib.suppress(OSError):  # the client has given up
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
    """Like many a server, it refuses a prompt that is longer than its context."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype="float32")

    def answer(prompt):
        given = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        if (length := given["input_ids"].shape[1]) > context:
            return 400, "{}"
        reply = model.generate(**given, max_new_tokens=tokens, do_sample=False)[0, length:]
        # The first few tokens hold this model's answer, so they stand for its whole reply.
        return completion(tokenizer.decode(reply, skip_special_tokens=True))

    return answer
