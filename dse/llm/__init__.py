"""A client for a language model at an OpenAI-compatible endpoint.

The `lumina` method of search may ask such a model for advice. `research/questions.py` scores a
model on multiple-choice questions.

- `client.py`: `Endpoint`, which both of those use. It counts failures, and does not raise them.
- `chat.py`: sends one prompt over HTTP.
- `replies.py`: reads a reply, and finds the option that it chose.
"""
